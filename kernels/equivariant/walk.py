"""The source of a part that one warp computes in registers, as it walks a tile's elements.

On a GPU it is Gluon, since Triton takes ten times as long to choose layouts as to build all the
rest. For the interpreter it is the same without layouts and prefetches.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from opsreg.kernels.equivariant.horner import Horner
from opsreg.kernels.equivariant.problem import Problem, Write, Writes, both, indented
from opsreg.kernels.equivariant.terms import Slot, Term, slots_of
from opsreg.kernels.launch import ceil_div, power_of_two

LANES = 32
_AHEAD = 3
"""How many turns ahead rows are fetched into the cache. Registers would hold too few of them."""
_PACKED = 16
"""The most sums over channels that share their shuffles and their atomic."""


@dataclass(frozen=True)
class Channels:
    """A task is one block of each axis."""

    problem: Problem
    terms: tuple[Term, ...]
    blocks: tuple[int, ...]
    elements: int
    """How many each turn takes. It is 1 unless the axes are too short to fill a warp."""

    @cached_property
    def extents(self) -> tuple[int, ...]:
        return self.terms[0].extents

    @cached_property
    def counts(self) -> list[int]:
        return [*map(ceil_div, self.extents, self.blocks)]

    @cached_property
    def tasks(self) -> int:
        return math.prod(self.counts)

    @cached_property
    def outputs(self) -> dict[Slot, int]:
        return {term.output: term.output.size(self.extents) for term in self.terms}

    @cached_property
    def contested(self) -> set[int]:
        divided = {axis for axis, count in enumerate(self.counts) if count > 1}
        return {slot.operand for slot in self.outputs if divided - {*slot.axes}}

    def body(self, writes: Writes) -> tuple[list[str], list[int]]:
        return [*_Walk(self, writes).lines()], []


class _Walk:
    def __init__(self, part: Channels, writes: Writes) -> None:
        self.part, self.problem, self.writes = part, part.problem, writes
        self.is_wide = part.elements > 1
        self.shape = (*[part.elements] * self.is_wide, *part.blocks)
        slots = sorted(slots_of(part.terms))
        self.names = {slot: f"v{n}" for n, slot in enumerate(slots)}
        self.ragged = [n for n, extent in enumerate(part.extents) if extent % part.blocks[n]]
        self.depth = math.prod(self.shape) // LANES
        self.run = math.gcd(self._longest_run(), self.depth, *part.extents[-1:])
        """A thread's neighbours on the last axis."""
        self.scales: dict[Slot, float] = {}
        """Of the held outputs, which are applied after the loop."""
        self._numbers = itertools.count()

    def lines(self) -> Iterator[str]:
        part, problem, names, step = self.part, self.problem, self.names, self.part.elements
        inputs = [slot for slot in names if not problem.is_output(slot)]
        varying = [slot for slot in inputs if not problem.is_held(slot)]
        lookups = problem.lookups(names)
        prefetches = problem.gluon and len(part.blocks) < 2
        ahead = _AHEAD if prefetches else 1
        elements = ["element", *(f"element{n + 1}" for n in range(ahead + 1))]

        yield from self._axes()
        yield from self._loads([slot for slot in inputs if problem.is_held(slot)])
        for slot in filter(problem.is_held, part.outputs):
            yield f"{names[slot]} = {self._zeros(self.shape)}"
        for n, name in enumerate(elements[:-1]):
            yield f"{name} = element_at(order, start + lane + {n * step}, stop)"
        yield from (f"row{n} = row_at(index{n}, rows{n}, element)" for n in lookups)
        yield f"for first in range(start, stop, {step}):"
        yield from indented(
            [
                *self._loads(varying),
                *(f"next_row{n} = row_at(index{n}, rows{n}, element1)" for n in lookups),
                *(self._prefetches(varying, elements[-2]) if prefetches else ()),
                f"{elements[-1]} = element_at(order, first + lane + {(ahead + 1) * step}, stop)",
                "real = first + lane < stop",
                *self._arithmetic(),
                *(f"row{n} = next_row{n}" for n in lookups),
                *(f"{name} = {later}" for name, later in itertools.pairwise(elements)),
            ]
        )
        for slot, scale in self.scales.items():
            yield from self._written(slot, f"{scale!r} * {names[slot]}", {})

    def _longest_run(self) -> int:
        """That of one load. Atomics of single numbers fill their sectors only if it is 1."""
        problem = self.problem
        streamed = (x for x in self.part.outputs if x.axes and not problem.is_held(x))
        adds = any(self.writes[slot.operand] is Write.ADD for slot in streamed)
        return 1 if adds and not problem.vector_atomics else 16 // problem.itemsize

    def _axes(self) -> Iterator[str]:
        part = self.part
        if self.problem.gluon:
            yield f"LAYOUT: gl.constexpr = {self._layout(self.run)}"
        yield f"lane = {self._range(0) if self.is_wide else 0}"
        for axis, block in enumerate(part.blocks):
            nth = f"task // {math.prod(part.counts[axis + 1 :])} % {part.counts[axis]}"
            yield f"a{axis} = {nth} * {block} + {self._range(axis + self.is_wide)}"
            yield from [f"in{axis} = a{axis} < {part.extents[axis]}"] * (axis in self.ragged)

    def _layout(self, run: int) -> str:
        rank = len(self.shape)
        lanes = [1] * rank
        for dim in reversed(range(rank)):
            left = LANES // math.prod(lanes)
            wanted = self.shape[dim] // (self.run if dim == rank - 1 else 1)
            lanes[dim] = min(wanted, left) if dim else left
        runs, order = [*[1] * (rank - 1), run], [*range(rank)][::-1]
        return f"gl.BlockedLayout({runs}, {lanes}, {[1] * rank}, {order})"

    def _range(self, dim: int) -> str:
        dims, layout = range(len(self.shape)), "LAYOUT"
        for other in (n for n in reversed(dims) if n != dim):
            layout = f"gl.SliceLayout({other}, {layout})"
        form = "gl.arange(0, {}, {})" if self.problem.gluon else "tl.arange(0, {})"
        places = ", ".join(":" if n == dim else "None" for n in dims)
        return f"{form.format(self.shape[dim], layout)}[{places}]"

    def _arithmetic(self) -> Iterator[str]:
        problem, pointers = self.problem, dict[str, str]()
        horner, done = Horner(self.names.__getitem__, problem.is_held), 0
        scalars: dict[int, dict[Slot, str]] = {}
        sums: dict[Slot, dict[tuple[Slot, ...], float]] = {}
        for term in self.part.terms:
            sums.setdefault(term.output, {})[term.factors] = term.coefficient
        for slot in sorted(sums, key=lambda slot: (-len(slot.axes), slot)):
            value = horner.value(sums[slot])
            yield from horner.lines[done:]
            done, name = len(horner.lines), value.name or f"(task * 0 + 1).to({problem.dtype})"
            if problem.is_held(slot):
                self.scales[slot] = value.scale
                addend = f"tl.where(real, {name}, 0)" if self.is_wide else name
                yield f"{self.names[slot]} += {addend}"
            elif len(self.shape) == len(slot.strides) == 1 and not slot.axes:
                scalars.setdefault(slot.operand, {})[slot] = str(value._replace(name=name))
            else:
                yield from self._written(slot, str(value._replace(name=name)), pointers)
        for own in scalars.values():
            items = [*own.items()]
            for first in range(0, len(items), _PACKED):
                yield from self._written_together(dict(items[first : first + _PACKED]))

    def _written_together(self, values: dict[Slot, str]) -> Iterator[str]:
        """Sums over the one axis. After a transposition each lane adds up one of them."""
        problem, number, count = self.problem, next(self._numbers), power_of_two(len(values))
        names = [f"sum{number}_{n}" for n in range(len(values))]
        for name, value in zip(names, values.values(), strict=True):
            value = f"tl.where(in0, {value}, 0)" if self.ragged else value
            by_lane = self.depth // self.run, LANES, self.run
            yield f"{name} = tl.sum(tl.sum(tl.reshape({value}, {by_lane}), 2), 0)"
        table = f"tl.reshape({_joined((names * 2)[:count])}, ({LANES}, {count}))"
        total, which = f"tl.sum({table}, 0)", f"tl.arange(0, {count})"
        if problem.gluon:
            turned = f"gl.BlockedLayout([{count}, 1], [{LANES // count}, {count}], [1, 1], [1, 0])"
            plain = f"gl.BlockedLayout([1], [{LANES}], [1], [0])"
            total = f"gl.convert_layout(tl.sum(gl.convert_layout({table}, {turned}), 0), {plain})"
            which = f"gl.arange(0, {count}, {plain})"
        yield f"sum{number}, which{number} = {total}, {which}"
        offset = " + ".join(f"(which{number} == {n}) * {x.offset}" for n, x in enumerate(values))
        slot = next(iter(values))
        row = f"{problem.row(slot)} * {problem.polynomial.sizes[slot.operand]}"
        address, mask = f"x{slot.operand} + {row} + ({offset})", f"which{number} < {len(values)}"
        yield from problem.written(self.writes[slot.operand], address, f"sum{number}", mask)

    def _written(self, slot: Slot, value: str, pointers: dict[str, str]) -> Iterator[str]:
        lacking = [axis for axis in range(len(self.part.blocks)) if axis not in slot.axes]
        has_elements = self.is_wide and not self.problem.is_held(slot)
        if padding := [f"in{axis}" for axis in lacking if axis in self.ragged]:
            value = f"tl.where({both(padding)}, {value}, 0)"
        dims = [0] * (self.is_wide and not has_elements) + [n + self.is_wide for n in lacking]
        for dim in reversed(dims):
            value = f"tl.sum({value}, {dim}, keep_dims={bool(slot.axes or has_elements)})"
        *lines, address = self._address(slot, self.problem.row(slot), pointers)
        if self._is_broadcast(slot):  # Gluon's stores would not do it, nor interpreted atomics.
            value += f" + {self._zeros(f'({address}).shape')}"
        lines.append(f"{(name := f'sum{next(self._numbers)}')} = {value}")
        mask = both([*self._masks(slot), "real" * has_elements])
        operands = [address, name, mask]
        is_narrow = (slot.axes or has_elements) and len(self.part.blocks) - 1 in lacking
        if self.problem.gluon and self.run > 1 and is_narrow:
            # Each register of a run would hold the sum, and an atomic would add every copy.
            single = self._layout(1)
            operands = [x if x == "None" else f"gl.convert_layout({x}, {single})" for x in operands]
        yield from (*lines, *self.problem.written(self.writes[slot.operand], *operands))

    def _prefetches(self, slots: list[Slot], row: str) -> Iterator[str]:
        """Into the L2 cache, which takes no register. Scalars share their sectors."""
        pointers, sectors = dict[str, str](), dict[tuple[int, int], Slot]()
        for slot in (slot for slot in slots if self.problem.row(slot) == "element"):
            sectors[slot.operand, slot.offset * self.problem.itemsize // 32] = slot
        for slot in sectors.values():
            *lines, address = self._address(slot, row, pointers, wrapped=True)
            pack = self.run if len(self.part.blocks) - 1 in slot.axes else 1
            asm, constraints = (
                f"prefetch.global.L2 [${pack}];",
                ",".join(["=r"] * pack + ["l"] * pack),
            )
            yield from lines
            arguments = f"{asm!r}, {constraints!r}, [{address}], tl.int32, False, {pack}"
            yield f"tl.inline_asm_elementwise({arguments})"

    def _loads(self, slots: list[Slot]) -> Iterator[str]:
        pointers: dict[str, str] = {}
        for slot in slots:
            *lines, address = self._address(slot, self.problem.row(slot), pointers)
            yield from lines
            yield f"{self.names[slot]} = tl.load({address}, {both(self._masks(slot))})"

    def _address(
        self, slot: Slot, row: str, pointers: dict[str, str], wrapped: bool = False
    ) -> Iterator[str]:
        """Any line that it needs, and then the address.

        A prefetch takes no mask, so its lanes past the end are `wrapped` to the segment's start.
        One spare address for all of them would be a bottleneck.
        """
        start = f"x{slot.operand} + {row} * {self.problem.polynomial.sizes[slot.operand]}"
        for axis in slot.axes:
            wrap = f" % {self.part.extents[axis]}" * (wrapped and axis in self.ragged)
            start += f" + a{axis}{wrap} * {slot.strides[axis]}"
        if start not in pointers:
            pointers[start] = f"p{next(self._numbers)}"
            yield f"{pointers[start]} = {start}"
        yield f"{pointers[start]} + {slot.offset}"

    def _is_broadcast(self, slot: Slot) -> bool:
        factors = {x for term in self.part.terms if term.output == slot for x in term.factors}
        lacks_axis = {*slot.axes} - {axis for factor in factors for axis in factor.axes}
        lacks_elements = self.is_wide and all(map(self.problem.is_held, factors))
        return bool(lacks_axis or lacks_elements) and not self.problem.is_held(slot)

    def _zeros(self, shape: object) -> str:
        form = "gl.zeros({}, {}, LAYOUT)" if self.problem.gluon else "tl.zeros({}, {})"
        return form.format(shape, self.problem.dtype)

    def _masks(self, slot: Slot) -> list[str]:
        return [f"in{axis}" for axis in slot.axes if axis in self.ragged]


def _joined(names: list[str]) -> str:
    """With a new last axis for each halving, which flatten to the names' order."""
    return f"tl.join({_joined(names[::2])}, {_joined(names[1::2])})" if names[1:] else names[0]
