"""Irreps, their two layouts, and the change from one to the other."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from opsreg.errors import ArgumentError
from opsreg.ops.expect import Shapes, one_of
from opsreg.polynomials import Polynomial

IR_MUL, MUL_IR = "ir_mul", "mul_ir"


def library() -> Any:
    try:
        import cuequivariance
    except ModuleNotFoundError as error:
        error.add_note('Equivariant layers need it: pip install "opsreg[equivariant]"')
        raise
    return cuequivariance


def irreps_of(**given: Any) -> list[Any]:
    """Text means the group of `cuequivariance.assume`, or else O(3)."""
    cue = library()
    group = cue.get_irrep_scope(False) or cue.O3
    found = {n: x if isinstance(x, cue.Irreps) else cue.Irreps(group, x) for n, x in given.items()}
    if len({x.irrep_class for x in found.values()}) > 1:
        groups = ", ".join(f"{name} of {x.irrep_class.__name__}" for name, x in found.items())
        raise ArgumentError(f"irreps must be of one group, but these are {groups}")
    return [*found.values()]


def layout_of(*choices: Any) -> str:
    """The first that is given, or that of `cuequivariance.assume`, or else e3nn's."""
    chosen = next(x for x in (*choices, library().get_layout_scope(False), MUL_IR) if x is not None)
    one_of("layout", name := getattr(chosen, "name", chosen), (MUL_IR, IR_MUL))
    return name


def in_layouts(descriptor: Any, layouts: Mapping[int, str]) -> Polynomial:
    """Of a descriptor with a segment for each block. Kernels read either layout as it is."""
    turned = [operand for operand, layout in layouts.items() if layout == MUL_IR]
    return Polynomial.from_descriptor(descriptor).transposed(turned)


class TransposeIrrepsLayout(nn.Module):
    """Changes features [..., irreps.dim] from the layout `source` to `target`."""

    def __init__(self, irreps: Any, *, source: Any, target: Any) -> None:
        super().__init__()
        [self.irreps] = irreps_of(irreps=irreps)
        self.source, self.target = layout_of(source), layout_of(target)
        order = 1 if self.source == MUL_IR else -1
        self.blocks = [(int(mul), int(ir.dim))[::order] for mul, ir in self.irreps]
        self.sizes = [rows * columns for rows, columns in self.blocks]

    def extra_repr(self) -> str:
        return f"{self.irreps}, {self.source} -> {self.target}"

    def forward(self, x: Tensor) -> Tensor:
        shapes = Shapes()
        shapes.define("size", sum(self.sizes), "the irreps")
        shapes.expect("x", x, " ".join([*(f"axis{n}" for n in range(x.ndim - 1)), "size"]))
        if self.source == self.target or not self.blocks:
            return x
        pairs = zip(x.split(self.sizes, -1), self.blocks, strict=True)
        return torch.cat([part.unflatten(-1, shape).mT.flatten(-2) for part, shape in pairs], -1)
