"""The update on the Gluon stages.

The stage before the product also makes the output's gate, while it has y in its registers. So each
stage holds one operand, and the result is written over that gate.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opsreg.kernels.launch import ceil_div, is_multiple, multiprocessors
from opsreg.kernels.pair.multiplication.hopper import after, before
from opsreg.kernels.pair.multiplication.hopper.frame import BOTH, Form
from opsreg.kernels.pair.multiplication.hopper.norm import planes_norm_backward
from opsreg.kernels.pair.multiplication.hopper.tiles import SIDE
from opsreg.kernels.pair.multiplication.launchers import Layer, Problem
from opsreg.kernels.pair.multiplication.pixels import norm_into
from opsreg.launching import group, launch

_ROOM = 14
"""The slots that fit in shared memory."""


def _aligned(x: Any) -> Any:
    """TMA needs it."""
    return x if x is None or is_multiple(x.storage_offset(), 8) else x.clone()


def _weighed(layer: Layer) -> tuple[Any, Any]:
    return _aligned(layer.weight), layer.bias


@dataclass(frozen=True)
class HopperProblem(Problem):
    def planes_and_rows(self) -> tuple[Tensor, Tensor]:
        out = self.p_out.weight.new_empty(self.x.shape)
        y = None if self.x.dtype == out.dtype else self._normed(self.rows())
        return self._before(y, gates=out), out

    def result(self, gates: Tensor, t: Tensor, *, keeps_t: bool) -> Tensor:
        self._after(t, None, gates)
        return gates

    def output_gradients(self, t: Tensor, grad: Tensor) -> tuple[Any, ...]:
        y, grad_g, side = self.rows(), self.rows(), self.sides()[1]
        if self.x.dtype == y.dtype:
            b = side._before(None, keep=y, gates=grad_g)
        else:
            b = side._before(self._normed(y), gates=grad_g)
        u, grad_p = self.planes(t.shape[0]), self.rows()
        self._after(t, u, grad_g, _aligned(grad), grad_p)
        return y, u, grad_p, grad_g, b

    def product_gradients(self, t: Tensor, grad_u: Tensor) -> tuple[Tensor, ...]:
        return planes_norm_backward(t, self.norm_out.weight, grad_u, self.batch, self.n, self.eps)

    def side_gradients(
        self, y: Tensor, grad: Tensor, grad_mask: Any, *, remakes: bool
    ) -> tuple[Tensor, Tensor | None]:
        if grad_mask is not None or grad.dtype != y.dtype:
            return super().side_gradients(y, grad, grad_mask, remakes=remakes)
        return self._before(y, grad=grad, remakes=remakes), grad if remakes else None

    def _normed(self, y: Tensor) -> Tensor:
        return norm_into(y, self.x, self.norm_in, self.batch, self.n, self.eps)

    def _before(
        self, y: Any, *,
        keep: Any = None, grad: Any = None, remakes: bool = False, gates: Any = None,
    ) -> Tensor:
        channels, width = map(int, self.p_in.weight.shape)
        planes = self.planes(channels if grad is None else 2 * channels)
        given = group(
            before.Given, _aligned(self.x) if y is None else y, tuple(self.norm_in),
            *map(_weighed, (self.p_in, self.g_in, self.g_out)), self.mask, keep, planes, grad,
            gates, channels, self.mask is None or self.mask.dtype == torch.bool,
            gates is not None and gates.ndim == 2, remakes,
        )
        columns = 2 * channels + width * (gates is not None)
        written = ["given.y", "given.planes", "given.gates", *["given.grad"] * remakes]
        self._launch(before.before_kernel, given, width, columns, y is None, written)
        return planes

    def _after(
        self, t: Tensor, u: Any, gates: Tensor, grad: Any = None, grad_p: Any = None
    ) -> None:
        (width, channels), normalizes = map(int, self.p_out.weight.shape), t.dtype == gates.dtype
        if not normalizes:
            u = self.planes(channels) if u is None else u
            t, u = norm_into(u, t, self.norm_out, self.batch, self.n, self.eps), None
        given = group(
            after.Given, t, tuple(self.norm_out), u, _weighed(self.p_out), gates, grad, grad_p,
            width,
        )
        written = ["given.u", "given.gates", "given.grad_p"]
        self._launch(after.after_kernel, given, channels, width, normalizes, written)

    def _launch(
        self, kernel: Any, given: Any, depth: int, columns: int, normalizes: bool, writes: Any
    ) -> None:
        factor = depth // SIDE.value
        weights = factor * ceil_div(columns, BOTH.value)
        resident = weights if weights + max(factor, 2) + 2 <= _ROOM else 0
        exits = 2 if _ROOM - resident - 4 >= max(2 * factor + 2, 4) else 1
        form = group(
            Form, self.batch, self.n, self.eps, depth, normalizes, _ROOM - resident - 2 * exits,
            resident, exits,
        )
        programs = torch.sym_min(self.pixels // BOTH.value, multiprocessors(self.x.device))
        launch(kernel, (programs,), form, given, writes=writes)
