"""Unrolls a polynomial's paths into terms, which have one number for a coefficient."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from opsreg.polynomials import Factor, Path, Polynomial

MOST_TERMS = 50_000
MOST_AXES = 4
_LONGEST_UNROLLED = 32


class Slot(NamedTuple):
    """A strided piece of a row. Two slots of an operand have the same offset, or are disjoint."""

    operand: int
    offset: int
    strides: tuple[int, ...]
    """Along each axis of its term, with 0 for those that it lacks."""

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, stride in enumerate(self.strides) if stride)

    def size(self, extents: tuple[int, ...]) -> int:
        return math.prod(extents[axis] for axis in self.axes)


class Term(NamedTuple):
    """output += coefficient · Π factors, summed along the axes that the output lacks."""

    extents: tuple[int, ...]
    output: Slot
    factors: tuple[Slot, ...]
    coefficient: float

    @property
    def slots(self) -> tuple[Slot, ...]:
        return self.output, *self.factors


def slots_of(terms: Iterable[Term]) -> set[Slot]:
    return {slot for term in terms for slot in term.slots}


@functools.lru_cache(256)
def unrolled(polynomial: Polynomial) -> tuple[Term, ...] | None:
    """None if there would be too many, or a term would have too many axes."""
    paths = [path for path in polynomial.paths if all(polynomial.extents(path).values())]
    every = (
        term
        for path, letters in zip(paths, _letters_to_unroll(polynomial, paths), strict=True)
        for term in _terms_of(polynomial, path, letters)
    )
    terms = tuple(itertools.islice(every, MOST_TERMS + 1))
    fits = len(terms) <= MOST_TERMS and all(len(term.extents) <= MOST_AXES for term in terms)
    sums: dict[Term, float] = {}
    for term in terms:
        key = term._replace(coefficient=0.0)
        sums[key] = sums.get(key, 0.0) + term.coefficient
    return tuple(key._replace(coefficient=c) for key, c in sums.items() if c) if fits else None


def _letters_to_unroll(polynomial: Polynomial, paths: list[Path]) -> list[set[str]]:
    """Those of the coefficients, and a short one that only repeats a matrix product.

    An axis of a segment is unrolled in all paths or in none, which keeps slots apart.
    """
    chosen = [{*path.subscripts, *_repeating(polynomial, path)} for path in paths]
    axes: set[tuple[int, int, int]] = set()
    while True:
        known = len(axes)
        for path, letters in zip(paths, chosen, strict=True):
            own = [
                ((factor.operand, factor.segment, n), letter)
                for factor in (*path.inputs, path.output)
                for n, letter in enumerate(factor.subscripts)
            ]
            letters.update(letter for axis, letter in own if axis in axes)
            axes.update(axis for axis, letter in own if letter in letters)
        if len(axes) == known:
            return chosen


def _repeating(polynomial: Polynomial, path: Path) -> set[str]:
    extents = polynomial.extents(path)
    free = {x for x, n in extents.items() if n > 1 and x not in path.subscripts}
    largest = _largest(polynomial, path, free)
    return {x for x in free - {*largest.subscripts} if extents[x] <= _LONGEST_UNROLLED}


def _largest(polynomial: Polynomial, path: Path, free: set[str]) -> Factor:
    extents = polynomial.extents(path)
    factors = sorted((*path.inputs, path.output), key=lambda factor: factor.subscripts)
    return max(factors, key=lambda f: math.prod(extents[x] for x in f.subscripts if x in free))


def _terms_of(polynomial: Polynomial, path: Path, letters: set[str]) -> Iterator[Term]:
    extents = polynomial.extents(path)
    free = {x for x, n in extents.items() if n > 1 and x not in letters}
    # The largest segment's axes come last and in its own order, so its loads are contiguous.
    inner = [x for x in _largest(polynomial, path, free).subscripts if x in free]
    axes = [*sorted(free - {*inner}), *inner]

    def slot(factor: Factor, at: dict[str, int]) -> Slot:
        shape = polynomial.shape(factor)
        strides = {x: math.prod(shape[n + 1 :]) for n, x in enumerate(factor.subscripts)}
        offset = polynomial.offsets[factor.operand][factor.segment]
        offset += sum(stride * at.get(x, 0) for x, stride in strides.items())
        return Slot(factor.operand, offset, tuple(strides.get(x, 0) for x in axes))

    def places(names: str) -> Iterator[dict[str, int]]:
        ranges = (range(extents[x]) for x in names)
        return (dict(zip(names, at, strict=True)) for at in itertools.product(*ranges))

    others = "".join(sorted(letters - {*path.subscripts}))
    for place, coefficient in zip(places(path.subscripts), path.coefficients, strict=True):
        for rest in places(others) if coefficient else ():
            output, *factors = (slot(f, place | rest) for f in (path.output, *path.inputs))
            own = tuple(extents[x] for x in axes)
            yield Term(own, output, tuple(sorted(factors)), float(coefficient))
