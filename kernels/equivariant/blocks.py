"""Terms with a matrix that a tile's elements share, as products on the matrix unit.

The matrix is either applied to the elements, or is the sum of their outer products. A third axis is
a loop, which skips the turns whose factor is zero throughout, as most of a one-hot vector's are.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from opsreg.kernels.equivariant.horner import Horner, Value
from opsreg.kernels.equivariant.problem import Problem, Writes, both, indented
from opsreg.kernels.equivariant.terms import Slot, Term, slots_of
from opsreg.kernels.launch import ceil_div, power_of_two

ELEMENTS = 64
"""In a tile that a matrix is applied to."""
_SHORTEST = 8
_ROWS, _COLUMNS, _DEPTH = 64, 128, 32
"""Of a block in float32. In float64 each is half of that."""


class Product(NamedTuple):
    """What the terms of one matrix product have in common."""

    extents: tuple[int, ...]
    matrix: Slot
    row: int
    column: int
    right: tuple[Slot, ...]
    """The factors along the columns."""

    @property
    def third(self) -> int | None:
        return next((n for n in self.matrix.axes if n not in (self.row, self.column)), None)


def product_of(problem: Problem, term: Term) -> Product | None:
    """None if it is not one."""
    extents, axes = term.extents, range(len(term.extents))
    held = [slot for slot in term.slots if problem.is_held(slot)]
    others = [slot.axes for slot in term.slots if not problem.is_held(slot)]
    if len(extents) not in (2, 3) or sorted(extents)[-2] < _SHORTEST or len(held) != 1:
        return None
    if held[0].axes != tuple(axes) or {*others} - {()} != {(axis,) for axis in axes}:
        return None
    longest = sorted(axes, key=lambda axis: (extents[axis], axis), reverse=True)
    column = term.output.axes[0] if len(term.output.axes) == 1 else max(longest[:2])
    row = next(axis for axis in longest if axis != column)
    right = tuple(slot for slot in term.factors if slot.axes == (column,))
    return Product(extents, held[0], row, column, right)


Products = dict[Product, list[Term]]


def divide(problem: Problem, terms: Iterable[Term]) -> "tuple[list[Applied], list[Outer]]":
    outputs: dict[tuple[int, int, int], Products] = {}
    outer: Products = {}
    for term in terms:
        product = product_of(problem, term)
        assert product is not None
        place = *term.output[:2], product.extents[product.column]
        own = outer if product.matrix == term.output else outputs.setdefault(place, {})
        own.setdefault(product, []).append(term)
    applied = [Applied(problem, products) for products in outputs.values()]
    return applied, [Outer(problem, product, own) for product, own in outer.items()]


def _block(problem: Problem, extent: int, most: int) -> int:
    return min(power_of_two(extent, 16), max(most * 4 // problem.itemsize, 16))


@dataclass(frozen=True)
class Applied:
    """All products that add to one slot. A task is a block of its columns."""

    problem: Problem
    products: Products

    @cached_property
    def _first(self) -> tuple[Product, Slot]:
        product, terms = next(iter(self.products.items()))
        return product, terms[0].output

    @cached_property
    def terms(self) -> list[Term]:
        return [term for own in self.products.values() for term in own]

    @cached_property
    def width(self) -> int:
        return self._first[0].extents[self._first[0].column]

    @cached_property
    def tasks(self) -> int:
        return ceil_div(self.width, _block(self.problem, self.width, _COLUMNS))

    @cached_property
    def outputs(self) -> dict[Slot, int]:
        return {self._first[1]: self.width if self._first[1].axes else 1}

    @cached_property
    def contested(self) -> set[int]:
        return {slot.operand for slot in self.outputs if self.tasks > 1 and not slot.axes}

    def body(self, writes: Writes) -> tuple[list[str], list[int]]:
        problem, (_, output), offsets = self.problem, self._first, list[int]()
        columns = _block(problem, self.width, _COLUMNS)
        lines = [*_elements(problem, self.terms, "start", ELEMENTS)]
        lines += [f"column = task * {columns} + tl.arange(0, {columns})"]
        for n, (product, own) in enumerate(self.products.items()):
            extent = product.extents[product.row]
            depth = _block(problem, extent, _DEPTH)
            tiles = _Tiles(problem, product, {product.row: depth, product.column: columns}, offsets)
            steps, left = tiles.left(own)
            steps = [f"inner = first + tl.arange(0, {depth})", *steps]
            steps += [_multiplied(problem, left.name, tiles.load(product.matrix))]
            loop = [f"for first in range(0, {extent}, {depth}):", *indented(steps)]
            if product.third is not None:
                turn = tiles.unless_zero(own, loop)
                loop = [f"for third in range({product.extents[product.third]}):", *indented(turn)]
            lines += [f"acc = tl.zeros(({ELEMENTS}, {columns}), {problem.dtype})", *loop]
            factors = repr(left.scale), "acc", *map(tiles.load, product.right)
            lines += [f"total {'+=' if n else '='} {' * '.join(factors)}"]
        if not output.axes:
            inside = f"column[None, :] < {self.width}"
            lines += [f"total = tl.sum(tl.where({inside}, total, 0), 1, keep_dims=True)"]
        return lines + tiles.written(writes, output, "total"), offsets


@dataclass(frozen=True)
class Outer:
    """One product that adds to a matrix. A task is a block of that."""

    problem: Problem
    product: Product
    terms: list[Term]

    @cached_property
    def blocks(self) -> dict[int, int]:
        extents, row, column = self.product.extents, self.product.row, self.product.column
        return {
            axis: _block(self.problem, extents[axis], most)
            for axis, most in ((column, _COLUMNS), (row, _ROWS))
        }

    @cached_property
    def counts(self) -> list[int]:
        return [
            ceil_div(n, self.blocks.get(axis, 1)) for axis, n in enumerate(self.product.extents)
        ]

    @cached_property
    def tasks(self) -> int:
        return math.prod(self.counts)

    @cached_property
    def outputs(self) -> dict[Slot, int]:
        return {self.product.matrix: math.prod(self.product.extents)}

    @property
    def contested(self) -> set[int]:
        return set()

    def body(self, writes: Writes) -> tuple[list[str], list[int]]:
        problem, product, offsets = self.problem, self.product, list[int]()
        rows, columns = self.blocks[product.row], self.blocks[product.column]
        down, across = self.counts[product.row], self.counts[product.column]
        tiles = _Tiles(problem, product, self.blocks, offsets)
        depth = _block(problem, _DEPTH, _DEPTH)
        steps, left = tiles.left(self.terms)
        right = " * ".join(map(tiles.load, product.right))
        steps += [_multiplied(problem, f"tl.trans({left.name})", right)]
        if product.third is not None:
            steps = tiles.unless_zero(self.terms, steps)
        return [
            f"column = task % {across} * {columns} + tl.arange(0, {columns})",
            f"inner = task // {across} % {down} * {rows} + tl.arange(0, {rows})",
            f"third = task // {across * down}",
            f"acc = tl.zeros(({rows}, {columns}), {problem.dtype})",
            f"for first in range(start, stop, {depth}):",
            *indented([*_elements(problem, self.terms, "first", depth), *steps]),
            *tiles.written(writes, product.matrix, f"{left.scale!r} * acc"),
        ], offsets


def _elements(problem: Problem, terms: list[Term], first: str, count: int) -> Iterator[str]:
    yield f"position = {first} + tl.arange(0, {count})[:, None]"
    yield "element, real = element_at(order, position, stop), position < stop"
    for n in problem.lookups(slots_of(terms)):
        yield f"row{n} = row_at(index{n}, rows{n}, element)"


def _multiplied(problem: Problem, left: str, right: str) -> str:
    if problem.itemsize == 8:
        return f"acc = tl.fma(tl.dot({left}, {right}, out_dtype=tl.float64), 1.0, acc)"
    return f"acc = multiply_now({left}, {right}, acc, {problem.passes})"


class _Tiles(NamedTuple):
    """Writes one product's loads. Offsets are arguments, so that like parts share their code."""

    problem: Problem
    product: Product
    blocks: dict[int, int]
    offsets: list[int]

    def load(self, slot: Slot) -> str:
        address, mask = self._place(slot)
        return f"tl.load({address})" if mask == "None" else f"tl.load({address}, {mask}, other=0.0)"

    def written(self, writes: Writes, slot: Slot, value: str) -> list[str]:
        address, mask = self._place(slot)
        return self.problem.written(writes[slot.operand], address, value, mask)

    def left(self, terms: list[Term]) -> tuple[list[str], Value]:
        """The lines that compute all but the matrix and the factors along the columns."""
        others = {self.product.matrix, *self.product.right}
        total = {tuple(x for x in t.factors if x not in others): t.coefficient for t in terms}
        names = {slot: f"v{n}" for n, slot in enumerate(sorted({x for m in total for x in m}))}
        value = (horner := Horner(names.__getitem__, self.problem.is_held)).value(total)
        return [*(f"{name} = {self.load(x)}" for x, name in names.items()), *horner.lines], value

    def unless_zero(self, terms: list[Term], lines: list[str]) -> list[str]:
        slots = sorted(
            {x for term in terms for x in term.factors if x.axes == (self.product.third,)}
        )
        is_used = " | ".join(f"({self.load(slot)} != 0)" for slot in slots)
        return [f"if tl.max(({is_used}).to(tl.int32)) > 0:", *indented(lines)]

    def _place(self, slot: Slot) -> tuple[str, str]:
        problem, product = self.problem, self.product
        is_matrix = slot == product.matrix
        inner = "inner[:, None]" if is_matrix else "inner[None, :]"
        places = {product.row: inner, product.column: "column[None, :]", product.third: "third"}
        address = (
            f"x{slot.operand} + {problem.row(slot)} * {problem.polynomial.sizes[slot.operand]}"
        )
        address += f" + at{len(self.offsets)}"
        address += "".join(f" + {places[axis]} * {slot.strides[axis]}" for axis in slot.axes)
        self.offsets.append(slot.offset)
        ragged = (n for n in slot.axes if product.extents[n] % self.blocks.get(n, 1))
        masks = (f"({places[axis]} < {product.extents[axis]})" for axis in ragged)
        return address, both(["real" * (not is_matrix), *masks])
