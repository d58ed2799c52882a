"""A whole layer, so that each stage's elementwise work can go into a neighbour's kernel.

u's SiLU is done by the gate. Every gradient of the projection is written straight into one buffer,
and the residual's is added by the input norm.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from opsreg.kernels.hstu import output, uvqk
from opsreg.kernels.hstu.attention import launchers
from opsreg.kernels.hstu.attention.arguments import Projection
from opsreg.kernels.hstu.attention.problem import Problem
from opsreg.kernels.hstu.norm import Norm
from opsreg.kernels.linear import linear


@dataclass(kw_only=True, slots=True)
class Layer:
    """`opsreg.ops.hstu_attention_layer` says what the fields mean."""

    x: Tensor
    offsets: Tensor
    uvqk_weight: Tensor
    output_weight: Tensor
    uvqk_bias: Tensor | None
    output_bias: Tensor | None
    input_norm_weight: Tensor | None
    input_norm_bias: Tensor | None
    output_norm_weight: Tensor | None
    output_norm_bias: Tensor | None
    position_bias: Tensor | None
    time_bias: Tensor | None
    heads: int
    qk_width: int
    v_width: int
    max_len: int
    alpha: float
    divisor: int
    eps: float
    silu_all: bool
    group_norm: bool
    concat_u: bool
    concat_attention: str | None
    dropout: float
    recompute: bool
    num_targets: Tensor | None
    context: int
    context_lengths: Tensor | None
    window: int
    target_group: int | None
    timestamps: Tensor | None
    query_timestamps: Tensor | None

    @property
    def attention_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _ATTENTION_OPTIONS}

    @property
    def input_norm(self) -> Norm:
        return Norm(self.x, self.input_norm_weight, self.input_norm_bias, self.eps)

    def parts(self, projected: Tensor) -> tuple[Tensor, Problem]:
        """u, and the attention on the other columns."""
        u, q, k, v = uvqk.split(projected, self.heads, self.qk_width, self.v_width)
        return u, Problem(q=q, k=k, v=v, scale=None, full_tail=0, **self.attention_options)

    def gate(self, attention: Tensor, u: Tensor, seed: Tensor | None, *, silu_u: bool) -> Norm:
        return Norm(
            attention, self.output_norm_weight, self.output_norm_bias, self.eps,
            groups=self.heads if self.group_norm else None, u=u, silu_u=silu_u,
            concat_u=self.concat_u, concat_x=self.concat_attention, dropout=self.dropout, seed=seed,
        )


_ATTENTION_OPTIONS = (
    *("offsets", "max_len", "alpha", "divisor", "num_targets", "context", "context_lengths"),
    *("window", "target_group", "position_bias", "time_bias", "timestamps", "query_timestamps"),
)
SAVES = ("attention", "seed", "z", "activated")


@dataclass(frozen=True)
class Stages:
    """The costly steps of a layer, in Triton and cuBLAS."""

    ones: ClassVar[int] = 0
    """Columns of 1 beside the normalised input. The weight's gradient then has the bias's."""

    def project(self, layer: Layer, *, for_backward: bool) -> tuple[Any, Any, Any]:
        """The normalised input if that was stored, the projection, and with `silu_all` its SiLU."""
        normed, weight, bias = layer.input_norm.forward(), layer.uvqk_weight, layer.uvqk_bias
        if layer.silu_all:
            return normed, *uvqk.project_and_activate(normed, weight, bias, for_backward)
        return normed, linear(normed, weight, bias), None

    def attend(self, p: Problem) -> Tensor:
        return launchers.attend(p)

    def gradients(self, p: Problem, *args: Any) -> dict[str, Any]:
        return launchers.gradients(p, *args)

    def output(self, layer: Layer, gate: Norm) -> Callable[[], Tensor]:
        """Makes y. What it gives makes the result, once the projection has been freed."""
        return partial(linear, gate.forward(), layer.output_weight, layer.output_bias, layer.x)


def forward(layer: Layer, stages: Stages) -> tuple[Tensor | None, ...]:
    z, activated = stages.project(layer, for_backward=not layer.recompute)[1:]
    u, problem = layer.parts(activated if layer.silu_all else z)
    attention, seed = stages.attend(problem).flatten(1), output.draw_seed(u, layer.dropout)
    finish = stages.output(layer, layer.gate(attention, u, seed, silu_u=not layer.silu_all))
    kept = (None, None) if layer.recompute else (z, activated)
    del z, activated, u, problem
    return finish(), attention, seed, *kept


def backward(
    layer: Layer, stages: Stages, grad: Tensor, needs_grad: tuple[str, ...], attention: Tensor,
    seed: Tensor | None, z: Any, activated: Any,
) -> dict[str, Any]:
    grad, normed = grad.contiguous(), None
    if layer.recompute:
        normed, z, activated = stages.project(layer, for_backward=True)
    grad_z = z.new_empty(z.shape)
    u, problem = layer.parts(z)
    y, gate = layer.gate(attention, u, seed, silu_u=True).backward(
        grad @ layer.output_weight.T, grad_u=grad_z
    )
    grads = {"output_norm_weight": gate.weight, "output_norm_bias": gate.bias}
    grads["output_weight"] = y.T @ grad if "output_weight" in needs_grad else None
    grads["output_bias"] = grad.sum(0) if "output_bias" in needs_grad else None
    del y

    if layer.silu_all:
        _, problem = layer.parts(activated)
    into = Projection(grad_z, z if layer.silu_all else None)
    grads |= stages.gradients(problem, gate.x.unflatten(1, (layer.heads, -1)), needs_grad, into)
    del z, activated, u, problem, into, gate

    ones = stages.ones if {"uvqk_weight", "uvqk_bias"} <= {*needs_grad} else 0
    again, norm = layer.input_norm.backward(
        grad_z @ layer.uvqk_weight.T, bypass=grad, wants_y=normed is None, ones=ones
    )
    normed = again if normed is None else normed
    grads |= {"x": norm.x, "input_norm_weight": norm.weight, "input_norm_bias": norm.bias}
    if ones:
        both, width = normed.T @ grad_z, layer.x.shape[1]
        return grads | {"uvqk_weight": both[:width], "uvqk_bias": both[width]}
    grads["uvqk_weight"] = normed.T @ grad_z if "uvqk_weight" in needs_grad else None
    grads["uvqk_bias"] = grad_z.sum(0) if "uvqk_bias" in needs_grad else None
    return grads
