"""MACE's symmetric contraction."""

from typing import Any

import torch
from torch import Tensor, nn

from opsreg.errors import ArgumentError
from opsreg.nn.equivariant.irreps import IR_MUL, TransposeIrrepsLayout, irreps_of, layout_of
from opsreg.nn.equivariant.polynomial import SegmentedPolynomial
from opsreg.ops.expect import at_least


class SymmetricContraction(nn.Module):
    """Each channel's equivariant polynomials up to `contraction_degree`, weighted by element.

    With `original_mace`, `weight` is in MACE's redundant basis, which `projection` reduces.
    """

    projection: Tensor | None

    def __init__(
        self,
        irreps_in: Any,
        irreps_out: Any,
        contraction_degree: int,
        num_elements: int,
        *,
        layout: Any = None,
        layout_in: Any = None,
        layout_out: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        math_dtype: torch.dtype | str | None = None,
        original_mace: bool = False,
    ) -> None:
        super().__init__()
        self.irreps_in, self.irreps_out = irreps_of(irreps_in=irreps_in, irreps_out=irreps_out)
        at_least("contraction_degree", contraction_degree, 1)
        at_least("num_elements", num_elements, 1)
        if len(multiplicities := {*self.irreps_in.muls, *self.irreps_out.muls}) != 1:
            raise ArgumentError(
                f"irreps_in is {self.irreps_in} and irreps_out {self.irreps_out}, "
                "but all their blocks must have one multiplicity"
            )
        from cuequivariance.group_theory.experimental.mace import symmetric_contractions

        degrees = tuple(range(1, contraction_degree + 1))
        descriptor, projection = symmetric_contractions.symmetric_contraction(
            self.irreps_in, self.irreps_out, degrees
        )
        self.contraction_degree, self.num_elements = contraction_degree, num_elements
        basis, channels = projection.shape[0 if original_mace else 1], multiplicities.pop()
        self.weight_numel = basis * channels
        self.weight = nn.Parameter(
            torch.randn(num_elements, basis, channels, device=device, dtype=dtype)
        )
        kept = torch.tensor(projection, dtype=self.weight.dtype, device=device)
        self.register_buffer("projection", kept if original_mace else None)
        source, target = layout_of(layout_in, layout), layout_of(layout_out, layout)
        self.transpose_in = TransposeIrrepsLayout(self.irreps_in, source=source, target=IR_MUL)
        self.f = SegmentedPolynomial(descriptor, math_dtype=math_dtype, names=["weight", "x"])
        self.transpose_out = TransposeIrrepsLayout(self.irreps_out, source=IR_MUL, target=target)

    def forward(self, x: Tensor, indices: Tensor) -> Tensor:
        """`indices` [atoms] has each atom's element, in any order."""
        weight: Tensor = self.weight
        if self.projection is not None:
            with torch.autocast(weight.device.type, enabled=False):
                weight = torch.bmm(self.projection.T.expand(len(weight), -1, -1), weight)
        [out] = self.f([weight.flatten(1), self.transpose_in(x)], {0: indices})
        return self.transpose_out(out)
