"""What is static in a call, and the lines of Triton by which any part reads and writes a slot."""

import enum
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from opsreg.kernels.equivariant.terms import Slot, Term
from opsreg.polynomials import OWN, SHARED, Polynomial, Row


class Write(enum.Enum):
    STORE = enum.auto()
    STORE_IF_ALONE = enum.auto()
    """To a group's row, which has been zeroed if the group has more tiles."""
    ADD = enum.auto()


@dataclass(frozen=True)
class Problem:
    polynomial: Polynomial
    rows: tuple[Row, ...]
    group: int | None
    """The index by which the elements are sorted."""
    itemsize: int
    deterministic: bool
    passes: int
    """Of `products.multiply`."""
    arch: int
    """Of the GPU that it will run on, or 0 in the interpreter."""

    @property
    def dtype(self) -> str:
        return f"tl.float{8 * self.itemsize}"

    @property
    def gluon(self) -> bool:
        return self.arch > 0

    @property
    def vector_atomics(self) -> bool:
        return self.arch >= 90 and self.itemsize == 4

    def is_held(self, slot: Slot) -> bool:
        """Whether it is the same for all elements of a tile, and so stays in registers."""
        return self.rows[slot.operand] in (SHARED, self.group)

    def is_output(self, slot: Slot) -> bool:
        return slot.operand >= len(self.polynomial.inputs)

    def row(self, slot: Slot) -> str:
        """The variable with its row. In deterministic mode no two programs add to one row."""
        if self.deterministic and self.is_output(slot):
            return "tile" if self.is_held(slot) else "element"
        row = self.rows[slot.operand]
        return {OWN: "element", SHARED: "0", self.group: "group"}.get(row, f"row{row}")

    def lookups(self, slots: Iterable[Slot]) -> list[str]:
        """The numbers of the indices that are read for each element."""
        return sorted({row[3:] for slot in slots if (row := self.row(slot)).startswith("row")})

    def written(self, how: Write, address: str, value: str, mask: str) -> list[str]:
        store = f"tl.store({address}, {value}, {mask})"
        add = f"tl.atomic_add({address}, {value}, {mask}, 'relaxed')"
        if how is Write.STORE:
            return [store]
        if self.deterministic:
            earlier = f"tl.load({address}, {mask})"
            return ["tl.debug_barrier()", f"tl.store({address}, {earlier} + {value}, {mask})"]
        if how is Write.ADD:
            return [add]
        return ["if is_alone:", *indented([store]), "else:", *indented([add])]


Writes = Mapping[int, Write]
"""By operand."""


class Part(Protocol):
    """Some terms. A program computes one *task* of a part, for the elements of one tile."""

    @property
    def terms(self) -> Sequence[Term]: ...

    @property
    def tasks(self) -> int: ...

    @property
    def outputs(self) -> Mapping[Slot, int]:
        """With the size of each."""

    @property
    def contested(self) -> set[int]:
        """The operands in which several of its tasks add to one place."""

    def body(self, writes: Writes) -> tuple[list[str], list[int]]:
        """The lines of its function, and the values of `at0`, `at1` and so on in them."""


def indented(lines: Iterable[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]


def both(masks: Iterable[str]) -> str:
    return " & ".join(filter(None, masks)) or "None"
