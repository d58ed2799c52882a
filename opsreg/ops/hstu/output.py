"""The output stage: normalise, gate, project and add to the residual."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opsreg.declare import op
from opsreg.errors import ArgumentError
from opsreg.kernels.hstu import output as kernel
from opsreg.kernels.hstu.norm import WIDEST
from opsreg.ops.expect import FLOATS, KERNEL_FLOATS, Shapes, at_least, one_of, rate
from opsreg.ops.hstu.norm import float32_norm, layer_norm, torch_norm
from opsreg.registry.requirements import at_most, dtypes, gpu, pays_in_compiled_training_with

ACTIVATIONS: dict[str, Any] = {"none": lambda u: u, "silu": F.silu, "sigmoid": torch.sigmoid}
CONCATENATIONS = (None, "raw", "normalized")


def gated_parts(concat_u: bool, concat_attention: str | None) -> int:
    """How many times as wide as the attention the output matrix's input is."""
    return 1 + concat_u + (concat_attention is not None)


@op(
    "opsreg::hstu_output",
    autocast="lower",
    keep_dtype=("norm_weight", "norm_bias"),
    dropout="dropout",
)
def hstu_output(
    attention: Tensor,
    u: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    norm_groups: int | None = None,
    activation: str = "none",
    concat_u: bool = False,
    concat_attention: str | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """residual + dropout(y) @ weight + bias, where y = activation(u) · LN(attention).

    `attention` and `u` are [T, W], `residual` is [T, D]. Before the product, y's columns take u if
    `concat_u`, then the `"raw"` or `"normalized"` attention as `concat_attention` says, so `weight`
    is [W, D], [2W, D] or [3W, D]. The norm's weight and bias are [W], or [norm_groups] if that many
    runs of columns are normalised apart. `activation` is `"none"`, `"silu"` or `"sigmoid"`.
    """
    normed = layer_norm(attention, norm_weight, norm_bias, eps, norm_groups)
    return _gate_and_project(
        normed,
        attention,
        u,
        residual,
        weight,
        bias,
        activation,
        concat_u,
        concat_attention,
        dropout,
    )


def _gate_and_project(
    normed: Tensor, attention: Tensor, u: Tensor, residual: Tensor, weight: Tensor,
    bias: Tensor | None, activation: str, concat_u: bool, concat_attention: str | None,
    dropout: float,
) -> Tensor:  # fmt: skip
    parts = [u] if concat_u else []
    if concat_attention is not None:
        parts.append(attention if concat_attention == "raw" else normed)
    y = torch.cat([*parts, ACTIVATIONS[activation](u) * normed], dim=1)
    return F.linear(F.dropout(y, dropout), weight.T, bias) + residual


def _with_norm(
    norm: Any, /, norm_weight: Any, norm_bias: Any, eps: float, norm_groups: Any, **rest: Any
) -> Tensor:
    normed = norm(rest["attention"], norm_weight, norm_bias, eps, norm_groups)
    return _gate_and_project(normed, **rest)


hstu_output.spelling(partial(_with_norm, torch_norm))
hstu_output.spelling(partial(_with_norm, float32_norm))


@hstu_output.fake
def _(attention: Tensor, residual: Tensor, norm_groups: int | None, **rest: Any) -> Tensor:
    one_of("activation", rest["activation"], ACTIVATIONS)
    one_of("concat_attention", rest["concat_attention"], CONCATENATIONS)
    rate("dropout", rest["dropout"])
    at_least("eps", rest["eps"], 0)
    at_least("norm_groups", norm_groups, 1)
    shapes = Shapes()
    shapes.expect("attention", attention, "tokens width", FLOATS)
    shapes.expect("u", rest["u"], "tokens width", "attention")
    shapes.expect("residual", residual, "tokens model_width", "attention")
    width = shapes["width"]
    at_least("the width of attention", width, 1)
    if norm_groups is not None and width % norm_groups != 0:
        raise ArgumentError(f"norm_groups is {norm_groups}, but must divide the width, {width}")
    parts = gated_parts(rest["concat_u"], rest["concat_attention"])
    shapes.define("columns", parts * width, "attention, concat_u and concat_attention")
    shapes.define("scales", norm_groups or width, "attention and norm_groups")
    shapes.expect("weight", rest["weight"], "columns model_width", "attention")
    shapes.expect("bias", rest["bias"], "model_width", "attention")
    shapes.expect("norm_weight", rest["norm_weight"], "scales", FLOATS)
    shapes.expect("norm_bias", rest["norm_bias"], "scales", FLOATS)
    return residual.new_empty(residual.shape)


hstu_output.kernel(
    "triton",
    requires=[
        gpu(),
        dtypes(*KERNEL_FLOATS),
        at_most("attention", 1, WIDEST),
        pays_in_compiled_training_with("dropout"),
    ],
    backward=kernel.backward,
    saves=["seed"],
    replay=True,
)(kernel.forward)


@hstu_output.samples
def _(make: Any) -> Iterator[Any]:
    def sample(rows: int, width: int, parts: int, scales: int, **options: Any) -> dict[str, Any]:
        given = {"attention": make(rows, width), "u": make(rows, width), "residual": make(rows, 24)}
        given["weight"] = make(parts * width, 24, scale=width**-0.5)
        if scales:
            given |= {"norm_weight": make(scales), "norm_bias": make(scales)}
        return given | options

    yield sample(37, 50, 3, 50, concat_u=True, concat_attention="raw")
    yield sample(21, 75, 1, 3, norm_groups=3, activation="silu")
    yield sample(5, 1100, 3, 0, concat_u=True, concat_attention="normalized", bias=make(24))
    yield sample(9, 16, 2, 16, concat_attention="raw", activation="sigmoid", eps=1e-3)
    yield sample(0, 8, 2, 8, concat_u=True)
    yield sample(7, 40, 1, 40, bias=make(24))


@hstu_output.workloads
def _(make: Any) -> Iterator[Any]:
    for width in (256, 512, 1024):
        for parts, dropout in ((3, 0.0), (3, 0.1), (1, 0.1)):
            given = {name: make(2**25 // width, width) for name in ("attention", "u", "residual")}
            given |= {"weight": make(parts * width, width, scale=width**-0.5), "dropout": dropout}
            given |= {"norm_weight": make(width), "norm_bias": make(width)}
            yield given | (
                {"concat_u": True, "concat_attention": "raw"}
                if parts == 3
                else {"bias": make(width)}
            )


hstu_output.shard("tokens", {"attention": 0, "u": 0, "residual": 0}, outputs=0)
