"""A package's sizes, as linear sums of its dynamic ones, and the check of a request's."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from opsreg import _torch
from opsreg.errors import ArgumentError

Ranges = Mapping[str, tuple[int, int | None]]


@dataclass(frozen=True)
class Size:
    """constant + Σ factor · symbol."""

    constant: int
    factors: dict[str, int]

    @classmethod
    def of(cls, size: Any, names: Mapping[str, str]) -> Self | None:
        """None unless `size` is linear in the symbols that `names` renames."""
        if not isinstance(size, torch.SymInt):
            return cls(size, {}) if isinstance(size, int) else None
        terms = _torch.expression(size).as_coefficients_dict()
        if not all(f.is_Integer and (term == 1 or str(term) in names) for term, f in terms.items()):
            return None
        factors = {names[str(term)]: int(f) for term, f in terms.items() if term != 1}
        return cls(int(sum(f for term, f in terms.items() if term == 1)), factors)

    def at(self, values: Mapping[str, int]) -> int:
        total = self.constant
        for symbol, factor in self.factors.items():
            total += factor * values[symbol]
        return total

    def __str__(self) -> str:
        return spelled([*self.factors.items(), ("", self.constant)])


def spelled(terms: Iterable[tuple[str, int]]) -> str:
    """Such as `2 * a - b + 1`. The constant has no name."""
    text = ""
    for name, factor in terms:
        if factor:
            times = [str(abs(factor))] if abs(factor) != 1 or not name else []
            text += (" - " if factor < 0 else " + ") + " * ".join(filter(None, [*times, name]))
    return "0" if not text else text[3:] if text[1] == "+" else f"-{text[3:]}"


def solve(axes: Iterable[tuple[str, Size, int]], ranges: Ranges) -> dict[str, int]:
    """Each symbol's value, from each axis's name, declared size and actual size."""
    values: dict[str, int] = {}
    sources: dict[str, str] = {}
    for name, size, actual in sorted(axes, key=lambda axis: len(axis[1].factors)):
        unknown = [symbol for symbol in size.factors if symbol not in values]
        known = size.constant + sum(f * values.get(s, 0) for s, f in size.factors.items())
        if not unknown and actual != known:
            by = " and ".join(sources[symbol] for symbol in size.factors)
            why = f"to agree with {by}" if by else "as in the example; declare it in dynamic_shapes"
            raise ArgumentError(f"{name} is {actual}, but must be {known} {why}")
        if len(unknown) == 1:
            symbol = unknown[0]
            factor, (low, high) = size.factors[symbol], ranges.get(symbol, (0, None))
            value, rest = divmod(actual - known, factor)
            if rest or value < low or (high is not None and value > high):
                end = "up" if high is None else f"to {known + factor * high}"
                step = f" in steps of {factor}" if factor != 1 else ""
                raise ArgumentError(
                    f"{name} is {actual}, but must be from {known + factor * low} {end}{step}"
                )
            values[symbol], sources[symbol] = value, name
    return values
