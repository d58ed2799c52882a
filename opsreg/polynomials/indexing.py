"""Which row of each operand an element of the batch reads, or adds to."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from opsreg.errors import ArgumentError

OWN, SHARED = "e", "s"

Row = str | int
"""`OWN` for the element's own row, `SHARED` for the only row, or the number of an index."""

_SIDE = r"(?:[es]|\d{1,3})(?:,(?:[es]|\d{1,3}))*"


class Indexing(NamedTuple):
    inputs: tuple[Row, ...]
    outputs: tuple[Row, ...]

    @property
    def operands(self) -> tuple[Row, ...]:
        return self.inputs + self.outputs

    @staticmethod
    def spelt(inputs: Iterable[Row], outputs: Iterable[Row]) -> str:
        return "->".join([",".join([str(row) for row in side]) for side in (inputs, outputs)])

    @staticmethod
    @functools.lru_cache(1024)
    def of(text: str, inputs: int, outputs: int) -> "Indexing":
        """From text like `"e,0,e->1"`."""
        if not re.fullmatch(f"(?a){_SIDE}->{_SIDE}", bare := text.replace(" ", "")):
            raise ArgumentError(f"indexing is {text!r}, but must be like 'e,0,s->1'")
        sides = (side.split(",") for side in bare.split("->"))
        found = Indexing(*(tuple(int(x) if x.isdigit() else x for x in side) for side in sides))
        if (len(found.inputs), len(found.outputs)) != (inputs, outputs):
            raise ArgumentError(
                f"indexing is {text!r}, but the polynomial has {inputs} inputs "
                f"and {outputs} outputs"
            )
        return found
