"""Chooses, for each step of a layer, between its Gluon kernel and the portable ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from opsreg.kernels.hstu.attention.hopper import launchers
from opsreg.kernels.hstu.attention.problem import Problem
from opsreg.kernels.hstu.hopper.output import add_output
from opsreg.kernels.hstu.hopper.projection import DEPTHS, project
from opsreg.kernels.hstu.layer import Layer, Stages
from opsreg.kernels.hstu.norm import Norm
from opsreg.kernels.launch import hint
from opsreg.launching.ahead import either

_FEW_ROWS = 2**13


@dataclass(frozen=True)
class HopperStages(Stages):
    always: bool
    """Whether the Gluon kernels take small batches too."""
    ones = 64

    def project(self, layer: Layer, *, for_backward: bool) -> tuple[Any, Any, Any]:
        """The normalised input is dropped at every size, so the backward needs one binary."""
        chosen = partial(super().project, layer, for_backward=for_backward)
        if int(layer.x.shape[1]) in DEPTHS:
            fused = partial(
                project, layer.input_norm, layer.uvqk_weight, layer.uvqk_bias,
                plain=for_backward or not layer.silu_all, silu=layer.silu_all,
            )
            chosen = self._faster(layer, fused, chosen)
        z, activated = chosen()[-2:]
        return None, z, activated

    def attend(self, p: Problem) -> Tensor:
        return launchers.attend(p, always=self.always)

    def gradients(self, p: Problem, *args: Any) -> dict[str, Any]:
        return launchers.gradients(p, *args, always=self.always)

    def output(self, layer: Layer, gate: Norm) -> Callable[[], Tensor]:
        portable = partial(super().output, layer, gate)
        if int(layer.x.shape[1]) % 128:
            return portable()
        fused = partial(add_output, gate, layer.output_weight, layer.output_bias, layer.x)
        chosen = self._faster(layer, fused, lambda: portable()())
        return fused if chosen is fused else portable()

    def _faster(self, layer: Layer, fused: Callable[[], Any], portable: Callable[[], Any]) -> Any:
        has_many_rows = hint(layer.x.shape[0]) >= _FEW_ROWS
        return fused if self.always else either(has_many_rows, fused, portable)
