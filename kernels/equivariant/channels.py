"""Divides any terms into parts that fit a warp's registers, and their axes into blocks.

A thread takes several channels where it can, as it then loads and multiplies each scalar once for
all of them.
"""

import math
from collections.abc import Iterable, Iterator

from opsreg.kernels.equivariant import walk
from opsreg.kernels.equivariant.problem import Problem
from opsreg.kernels.equivariant.terms import Slot, Term
from opsreg.kernels.equivariant.walk import LANES, Channels
from opsreg.kernels.launch import power_of_two
from opsreg.polynomials import OWN

_REGISTERS = 160
"""For a part's slots. The rest are for what is computed from them."""
_WORDS = 4
"""Of a vector, for each thread."""
_MATRIX_WORDS = 8
_MOST_WASTE = 1.5


def divide(problem: Problem, terms: Iterable[Term]) -> Iterator[Channels]:
    alike: dict[tuple[int, ...], list[Term]] = {}
    for term in terms:
        alike.setdefault(term.extents, []).append(term)
    for extents, own in alike.items():
        words = problem.itemsize // 4
        volume = math.prod(map(power_of_two, extents))
        depth = max(min((_MATRIX_WORDS if extents[1:] else _WORDS) // words, volume // LANES), 1)
        whole = _traffic(problem, [own])
        while _traffic(problem, parts := _partition(problem, own, depth)) > _MOST_WASTE * whole:
            if depth == 1:
                break
            depth //= 2
        room, blocks = LANES * depth, []
        for axis, extent in reversed([*enumerate(extents)]):
            most = max(LANES, room // math.prod(map(power_of_two, extents[:axis])))
            blocks.append(min(power_of_two(extent), room, most))
            room //= blocks[-1]
        elements = max(LANES // volume, 1)
        yield from (Channels(problem, tuple(x), tuple(blocks[::-1]), elements) for x in parts)


def _slots(terms: Iterable[Term]) -> set[Slot]:
    return {slot for term in terms for slot in term.slots}


def _cost(problem: Problem, slot: Slot) -> float:
    """Of moving one of its numbers, beside that of streaming one from memory."""
    if problem.is_held(slot):
        return 0.05
    return 1 if problem.is_output(slot) or problem.rows[slot.operand] == OWN else 0.25


def _traffic(problem: Problem, parts: list[list[Term]]) -> float:
    extents = parts[0][0].extents
    return sum(_cost(problem, x) * x.size(extents) for part in parts for x in _slots(part))


def _partition(problem: Problem, terms: list[Term], depth: int) -> list[list[Term]]:
    """Joins the terms that share a slot while they fit, from the slot that is dearest to repeat."""

    def registers(slot: Slot) -> int:
        is_whole = len(slot.axes) == len(slot.strides) or (problem.is_held(slot) and problem.is_output(slot))
        is_prefetched = walk.PREFETCH > 1 and problem.row(slot) == "element" and not problem.is_output(slot)
        count = depth if is_whole else min(depth, 4 if slot.axes else 1)
        return count * problem.itemsize // 4 * (1 + (is_prefetched and bool(slot.axes)))

    def urgency(slot: Slot) -> tuple[object, ...]:
        is_scattered = problem.rows[slot.operand] != OWN and not problem.is_held(slot)
        return -len(slot.axes), is_scattered, not problem.is_output(slot), problem.is_held(slot), slot

    needs = {slot: registers(slot) for slot in _slots(terms)}
    parts = [([term], {*term.slots}) for term in terms]
    for slot in *sorted(needs, key=urgency), None:
        joined: list[tuple[list[Term], set[Slot]]] = []
        for own, slots in (part for part in parts if slot is None or slot in part[1]):
            fits = (x for x in joined if sum(map(needs.__getitem__, x[1] | slots)) <= _REGISTERS)
            if host := next(fits, None):
                host[0].extend(own)
                host[1].update(slots)
            else:
                joined.append((own, slots))
        parts = joined + [part for part in parts if slot is not None and slot not in part[1]]
    return [own for own, _ in parts]


