"""Spherical harmonics and rotations, in e3nn's basis."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opsreg.errors import ArgumentError
from opsreg.nn.equivariant.irreps import (
    IR_MUL,
    TransposeIrrepsLayout,
    irreps_of,
    layout_of,
    library,
)
from opsreg.nn.equivariant.polynomial import SegmentedPolynomial
from opsreg.ops.expect import FLOATS, Shapes


class SphericalHarmonics(nn.Module):
    """Of the degrees `ls`, for vectors [E, 3], in e3nn's "component" normalisation."""

    def __init__(
        self, ls: Sequence[int], normalize: bool = True, *, math_dtype: Any = None
    ) -> None:
        super().__init__()
        self.ls, self.normalize, cue = [*ls], normalize, library()
        if not self.ls or self.ls[0] < 0 or self.ls != sorted({*self.ls}):
            raise ArgumentError(f"ls is {self.ls}, but must be degrees that rise from 0 or more")
        descriptor = cue.descriptors.spherical_harmonics(cue.SO3(1), self.ls)
        self.f = SegmentedPolynomial(descriptor, math_dtype=math_dtype)

    def forward(self, vectors: Tensor) -> Tensor:
        shapes = Shapes()
        shapes.define("coordinates", 3, "space")
        shapes.expect("vectors", vectors, "count coordinates", FLOATS)
        return self.f([F.normalize(vectors, dim=1) if self.normalize else vectors])[0]


class Rotation(nn.Module):
    """Turns features about y by `gamma`, then about x by `beta`, then about y by `alpha`."""

    def __init__(
        self,
        irreps: Any,
        *,
        layout: Any = None,
        layout_in: Any = None,
        layout_out: Any = None,
        math_dtype: torch.dtype | str | None = None,
    ) -> None:
        super().__init__()
        [self.irreps], cue = irreps_of(irreps=irreps), library()
        if not issubclass(self.irreps.irrep_class, cue.SO3 | cue.O3):
            raise ArgumentError(
                f"irreps is of {self.irreps.irrep_class.__name__}, but needs O3 or SO3"
            )
        self.lmax = max((ir.l for _, ir in self.irreps), default=0)
        source, target = layout_of(layout_in, layout), layout_of(layout_out, layout)
        self.transpose_in = TransposeIrrepsLayout(self.irreps, source=source, target=IR_MUL)
        self.f = SegmentedPolynomial(
            cue.descriptors.yxy_rotation(self.irreps), math_dtype=math_dtype
        )
        self.transpose_out = TransposeIrrepsLayout(self.irreps, source=IR_MUL, target=target)

    def forward(self, gamma: Any, beta: Any, alpha: Any, x: Tensor) -> Tensor:
        """Each angle is [E], [1] or a number."""
        angles = [self._encoded(angle, x) for angle in (gamma, beta, alpha)]
        return self.transpose_out(self.f([*angles, self.transpose_in(x)])[0].to(x.dtype))

    def _encoded(self, angle: Any, x: Tensor) -> Tensor:
        """cos Lt, ..., cos t, 1, sin t, ..., sin Lt."""
        dtype = torch.promote_types(x.dtype, torch.float32)
        angle = torch.as_tensor(angle, dtype=dtype, device=x.device).reshape(-1, 1)
        multiples = angle * torch.arange(-self.lmax, self.lmax + 1, device=x.device)
        return torch.cat(
            [multiples[:, : self.lmax + 1].cos(), multiples[:, self.lmax + 1 :].sin()], 1
        )
