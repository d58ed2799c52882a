"""Writes sums of monomials as few multiply-adds, by Horner's rule on the commonest factor."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from opsreg.kernels.equivariant.terms import Slot

Monomial = tuple[Slot, ...]
Sum = dict[Monomial, float]

_RANGE = 2**10
"""Coefficients further apart keep their own scales, lest a ratio overflow."""


class Value(NamedTuple):
    """`scale` times a variable, or times 1 if `name` is empty."""

    scale: float
    name: str
    rank: int
    """The most axes that any of its slots has."""

    def __str__(self) -> str:
        return _product(self.scale, self.name) if self.name else repr(self.scale)


class Horner:
    """Sums that are equal but for their scale are computed once.

    A *held* slot is the same in every turn of the loop. It is multiplied last, since the compiler
    would keep each multiple of it in a register of its own.
    """

    def __init__(self, name_of: Callable[[Slot], str], is_held: Callable[[Slot], bool]) -> None:
        self.lines: list[str] = []
        self._name_of, self._is_held = name_of, is_held
        self._known: dict[tuple[tuple[Monomial, str], ...], Value] = {}

    def value(self, total: Sum) -> Value:
        if not any(total):
            return Value(total.get((), 0.0), "", 0)
        unit = total[min(total)]
        key = tuple((monomial, f"{total[monomial] / unit:.14e}") for monomial in sorted(total))
        if key not in self._known:
            value = self._factored(total)
            self._known[key] = value._replace(scale=value.scale / unit)
            return value
        return self._known[key]._replace(scale=self._known[key].scale * unit)

    def _factored(self, total: Sum) -> Value:
        left = {monomial: self._outermost(monomial) for monomial in total if monomial}
        addends: list[tuple[Slot, Value]] = []
        while left:
            counts = Counter(slot for slots in left.values() for slot in slots)
            slot = min(counts, key=lambda x: (-len(x.axes), -counts[x], x))
            taken = [monomial for monomial, slots in left.items() if slot in slots]
            addends.append((slot, self.value({_without(x, slot): total[x] for x in taken})))
            for monomial in taken:
                del left[monomial]

        # A multiply-add has room for a constant or for a second variable, but not for both.
        scales = [abs(x.scale) for _, x in addends if x.name] or [addends[0][1].scale]
        scale = max(scales, key=lambda a: sum(_is_near(a, b) for b in scales))
        if not all(1 / _RANGE < abs(x.scale / scale) < _RANGE for _, x in addends):
            scale = 1.0
        parts = [self._addend(slot, x._replace(scale=x.scale / scale)) for slot, x in addends]
        parts.sort(key=lambda part: "*" in part)
        text = " + ".join([*parts, *([repr(total[()] / scale)] if () in total else [])])
        rank = max(max(len(slot.axes), x.rank) for slot, x in addends)
        if text.isidentifier():
            return Value(scale, text, rank)
        self.lines.append(f"t{len(self.lines)} = {text.replace('+ -', '- ')}")
        return Value(scale, f"t{len(self.lines) - 1}", rank)

    def _outermost(self, monomial: Monomial) -> list[Slot]:
        """The factors that may be taken out first."""
        held = [slot for slot in monomial if self._is_held(slot)]
        return [*dict.fromkeys(held if held and len(monomial) - len(held) < 2 else monomial)]

    def _addend(self, slot: Slot, inner: Value) -> str:
        name = self._name_of(slot)
        if not inner.name or _is_near(abs(inner.scale), 1):
            return _product(inner.scale, " * ".join(filter(None, (name, inner.name))))
        if len(slot.axes) < inner.rank and not self._is_held(slot):
            return f"{_product(inner.scale, name)} * {inner.name}"
        return f"{inner} * {name}"


def _without(monomial: Monomial, slot: Slot) -> Monomial:
    at = monomial.index(slot)
    return monomial[:at] + monomial[at + 1 :]


def _is_near(a: float, b: float) -> bool:
    return abs(a - b) <= 2**-48 * abs(b)


def _product(scale: float, text: str) -> str:
    if _is_near(abs(scale), 1):
        return text if scale > 0 else f"-{text}"
    return f"{scale!r} * {text}"
