"""What the values of a package's integer inputs must obey, as linear relations between them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy
from numpy.typing import NDArray

from opsreg.export.manifest.sizes import Size, spelled

Relation = Literal["<=", ">=", "=="]
Values = Mapping[str, NDArray[Any]]

BROKEN = {"<=": numpy.greater, ">=": numpy.less, "==": numpy.not_equal}
_WORDS = {"<=": "at most ", ">=": "at least ", "==": ""}


@dataclass(frozen=True)
class Part:
    """An input, sliced from `start` to `stop` on `axis` as Python would, then flattened."""

    input: str
    kind: Literal["each", "running", "sum"] = "each"
    """Its elements, their running sums, or their sum."""
    axis: int = 0
    start: int = 0
    stop: int | None = None

    @property
    def is_whole(self) -> bool:
        return self.start == 0 and self.stop is None

    @cached_property
    def _index(self) -> Any:
        return ... if self.is_whole else (*[slice(None)] * self.axis, slice(self.start, self.stop))

    def sliced(self, x: NDArray[Any]) -> NDArray[Any]:
        return x[self._index]

    def of(self, values: Values) -> NDArray[Any]:
        x = values[self.input][self._index].ravel()
        if self.kind == "each":
            return x
        return x.cumsum() if self.kind == "running" else x.sum(keepdims=True)

    def element(self, values: Values, index: int) -> str:
        """The name of one element."""
        if self.kind != "each":
            return f"{self}[{index}]" if self.kind == "running" else str(self)
        x = values[self.input]
        shape = self.sliced(x).shape
        at = [int(n) for n in numpy.unravel_index(index % numpy.prod(shape, dtype=int), shape)]
        if at:
            at[self.axis] += slice(self.start, self.stop).indices(x.shape[self.axis])[0]
        return f"{self.input}{at or ''}"

    def __str__(self) -> str:
        span = f"{self.start or ''}:{'' if self.stop is None else self.stop}"
        if self.start + 1 == (self.stop or 0):
            span = str(self.start)
        name = self.input if self.is_whole else f"{self.input}[{':, ' * self.axis}{span}]"
        return name + {"each": "", "running": ".cumsum()", "sum": ".sum()"}[self.kind]


@dataclass(frozen=True)
class Rule:
    """Σ factor · part, element by element, stands in `relation` to `limit`."""

    terms: tuple[tuple[Part, int], ...]
    relation: Relation
    limit: Size
    why: str

    @property
    def inputs(self) -> set[str]:
        return {part.input for part, _ in self.terms}

    @property
    def is_range(self) -> bool:
        """Whether an input's least and greatest element decide it."""
        (part, _), *others = self.terms
        return not others and part.kind == "each" and part.is_whole

    def breach(self, values: Values, sizes: Mapping[str, int]) -> str | None:
        """Give `values` as float64, in which no sum wraps around."""
        total = None
        for part, factor in self.terms:
            x = part.of(values)
            if not x.size:
                return None
            if total is not None and factor == -1:
                total = total - x
            else:
                x = x if factor == 1 else factor * x
                total = x if total is None else total + x
        limit = self.limit.at(sizes)
        if total is None or self._holds(total, limit):
            return None
        index = int(BROKEN[self.relation](total, limit).argmax())
        name = spelled((part.element(values, index), factor) for part, factor in self.terms)
        need = f"{_WORDS[self.relation]}{limit}"
        return f"{name} is {int(total[index])}, but must be {need} ({self.why})"

    def _holds(self, total: NDArray[Any], limit: int) -> bool:
        """On a few elements, argmax takes a fraction of the time of max or of a comparison."""
        if self.relation != ">=" and total.item(total.argmax()) > limit:
            return False
        return self.relation == "<=" or total.item(total.argmin()) >= limit

    def __str__(self) -> str:
        left = spelled((str(part), factor) for part, factor in self.terms)
        return f"{left} {self.relation} {self.limit}"
