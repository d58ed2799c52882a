"""Divides any terms into parts that fit a warp's registers, and their axes into blocks.

A thread takes several channels where it can, as it then loads and multiplies each scalar once for
all of them.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

from opsreg.kernels.equivariant.problem import Problem
from opsreg.kernels.equivariant.terms import Slot, Term, slots_of
from opsreg.kernels.equivariant.walk import LANES, Channels
from opsreg.kernels.launch import power_of_two
from opsreg.polynomials import OWN

_REGISTERS = 160
"""For a part's slots. The rest are for what is computed from them."""
_WORDS, _MATRIX_WORDS = 4, 8
"""The most that a thread takes of a vector, and of a matrix."""
_MOST_WASTE = 1.5
"""By how much the parts together may move more than one part would."""
_DENSE = 6
"""Terms for each slot."""


def divide(problem: Problem, terms: Iterable[Term]) -> Iterator[Channels]:
    alike: dict[tuple[int, ...], list[Term]] = {}
    for term in terms:
        alike.setdefault(term.extents, []).append(term)
    for extents, own in alike.items():
        padded = [*map(power_of_two, extents)]
        words = 1 if is_dense(own) else _MATRIX_WORDS if extents[1:] else _WORDS
        depth = max(min(words * 4 // problem.itemsize, math.prod(padded) // LANES), 1)
        parts, most = _partition(problem, own, depth), _MOST_WASTE * _traffic(problem, [own])
        while depth > 1 and _traffic(problem, parts) > most:
            parts = _partition(problem, own, depth := depth // 2)
        blocks, elements = _blocks(padded, LANES * depth), max(LANES // math.prod(padded), 1)
        yield from (Channels(problem, tuple(part), blocks, elements) for part in parts)


def _blocks(extents: list[int], room: int) -> tuple[int, ...]:
    """The last axis gets a warp's width, or what the others leave."""
    if not extents:
        return ()
    *others, last = extents
    block = min(last, room, max(LANES, room // math.prod(others)))
    return *_blocks(others, room // block), block


def is_dense(terms: Sequence[Term]) -> bool:
    """Whether arithmetic bounds them, with no scalar to share, so that they need every register."""
    slots = slots_of(terms)
    return len(terms) > _DENSE * len(slots) and all(all(slot.strides) for slot in slots)


def _cost(problem: Problem, slot: Slot) -> float:
    """Of moving one of its numbers, beside that of streaming one from memory."""
    if problem.is_held(slot):
        return 0.05
    return 1 if problem.is_output(slot) or problem.rows[slot.operand] == OWN else 0.25


def _traffic(problem: Problem, parts: list[list[Term]]) -> float:
    extents = parts[0][0].extents
    return sum(_cost(problem, x) * x.size(extents) for part in parts for x in slots_of(part))


def _partition(problem: Problem, terms: list[Term], depth: int) -> list[list[Term]]:
    """Joins the terms that share a slot while they fit, from the slot that is dearest to repeat."""

    def registers(slot: Slot) -> int:
        is_summed = problem.is_held(slot) and problem.is_output(slot)
        is_whole = is_summed or len(slot.axes) == len(slot.strides)
        return (depth if is_whole else min(depth, 4 if slot.axes else 1)) * problem.itemsize // 4

    def urgency(slot: Slot) -> tuple[object, ...]:
        is_scattered = problem.rows[slot.operand] != OWN and not problem.is_held(slot)
        return (
            -len(slot.axes),
            is_scattered,
            not problem.is_output(slot),
            problem.is_held(slot),
            slot,
        )

    needs = {slot: registers(slot) for slot in slots_of(terms)}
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
