"""Attention's bias from a pair, alone or in the same pass as the pair's residual."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opsreg.declare import op
from opsreg.errors import ArgumentError
from opsreg.kernels.pair.bias import launchers as kernel
from opsreg.ops.expect import FLOATS, KERNEL_FLOATS, Shapes, at_least, one_of
from opsreg.ops.pair.norm import normalize, refuse_rms_biases
from opsreg.ops.ranges import widened
from opsreg.registry.requirements import at_most, dtypes, gpu

_KEPT = ("pair", "norm_weight", "norm_bias", "mask")
_LARGEST = torch.finfo(torch.bfloat16).max


@op("opsreg::pair_bias", autocast="lower", keep_dtype=_KEPT)
def pair_bias(
    pair: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    norm: str | None = "layer_norm",
    eps: float = 1e-5,
    inf: float = 1e6,
) -> Tensor:
    """norm(pair) @ weightᵀ + bias - inf · (1 - mask), as [B, H, Q, K].

    `pair` is [B, Q, K, Z] and `weight` [H, Z]. `norm` is `"layer_norm"`, `"rms_norm"` or None.
    `mask` is [B, K] or [B, Q, K], and gets no gradient. The result has the weight's dtype, except
    that with a mask float16 becomes float32, which can hold `inf`.
    """
    y = pair if norm is None else normalize(pair, norm_weight, norm_bias, eps, norm)
    return masked(F.linear(y.to(weight.dtype), weight, bias).permute(0, 3, 1, 2), mask, inf)


def masked(bias: Tensor, mask: Tensor | None, inf: float) -> Tensor:
    if mask is None:
        return bias.contiguous()
    valid = widened(mask.detach())[:, None]
    out = widened(bias) - min(inf, _LARGEST) * (1 - (valid[:, None] if mask.ndim == 2 else valid))
    return out.to(_result_dtype(bias, mask)).contiguous()


@op("opsreg::pair_update_bias", autocast="lower", keep_dtype=(*_KEPT, "update"))
def pair_update_bias(
    pair: Tensor,
    update: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    norm: str | None = "layer_norm",
    eps: float = 1e-5,
    inf: float = 1e6,
) -> tuple[Tensor, Tensor]:
    """z = pair + update in the pair's dtype, and the `pair_bias` of z."""
    z = (pair + update).to(pair.dtype).contiguous()
    project = pair_bias._entry.reference
    return z, project(z, weight, bias, norm_weight, norm_bias, mask, norm=norm, eps=eps, inf=inf)


def _result_dtype(weight: Tensor, mask: Tensor | None) -> torch.dtype:
    return torch.float32 if mask is not None and weight.dtype == torch.float16 else weight.dtype


@pair_bias.fake
def _fake(
    pair: Tensor, weight: Tensor, mask: Tensor | None, norm: str | None, **rest: Any
) -> Tensor:
    one_of("norm", norm, kernel.NORMS)
    at_least("eps", rest["eps"], 0)
    at_least("inf", rest["inf"], 0)
    shapes = Shapes()
    shapes.expect("pair", pair, "batch queries keys width", FLOATS)
    shapes.expect("update", rest.get("update"), "batch queries keys width", FLOATS)
    shapes.expect("weight", weight, "heads width", FLOATS)
    shapes.expect("bias", rest["bias"], "heads", "weight")
    by_query = mask is not None and mask.ndim > 2
    shapes.expect("mask", mask, "batch queries keys" if by_query else "batch keys")
    for name in ("norm_weight", "norm_bias"):
        shapes.expect(name, rest[name], "width", FLOATS)
        if norm is None and rest[name] is not None:
            raise ArgumentError(f"{name} is given, but norm is None")
    refuse_rms_biases(norm, norm_bias=rest["norm_bias"])
    at_least("the width of pair", shapes["width"], 1)
    at_least("the head count of weight", shapes["heads"], 1)
    shape = [shapes[axis] for axis in ("batch", "heads", "queries", "keys")]
    return pair.new_empty(shape, dtype=_result_dtype(weight, mask))


@pair_update_bias.fake
def _(pair: Tensor, **rest: Any) -> tuple[Tensor, Tensor]:
    return pair.new_empty(pair.shape), _fake(pair, **rest)


def _forward(
    needs_grad: tuple[str, ...], inf: float, update: Tensor | None = None, **rest: Any
) -> tuple[Tensor, kernel.Saved]:
    dtype = _result_dtype(rest["weight"], rest["mask"])
    return kernel.forward(
        update=update, inf=min(inf, _LARGEST), dtype=dtype, keep=bool(needs_grad), **rest
    )


def _update_backward(
    grad_pair: Tensor | None, grad: Tensor, weight: Tensor, norm_weight: Any, norm_bias: Any,
    mask: Any, norm: str | None, needs_grad: tuple[str, ...],
    updated: Tensor, centered: Tensor, standard: Any, means: Any, inverse_deviations: Any,
) -> dict[str, Any]:  # fmt: skip
    saved = kernel.Saved(updated, centered, standard, means, inverse_deviations)
    grads = kernel.backward(
        grad, grad_pair, saved, weight, norm_weight, norm_bias, norm, needs_grad
    )
    unused = torch.zeros_like(mask) if "mask" in needs_grad else None
    return grads | {"update": grads["pair"], "mask": unused}


def _backward(
    grad: Tensor, weight: Tensor, norm_weight: Any, norm_bias: Any,
    mask: Any, norm: str | None, needs_grad: tuple[str, ...],
    updated: Tensor, centered: Tensor, standard: Any, means: Any, inverse_deviations: Any,
) -> dict[str, Any]:  # fmt: skip
    saved = updated, centered, standard, means, inverse_deviations
    return _update_backward(
        None, grad, weight, norm_weight, norm_bias, mask, norm, needs_grad, *saved
    )


_TRITON = [
    gpu(),
    dtypes(*KERNEL_FLOATS),
    at_most("weight", 0, kernel.MOST_HEADS),
    at_most("weight", 1, kernel.WIDEST),
]


@pair_bias.kernel(
    "triton", requires=_TRITON, backward=_backward, saves=kernel.Saved._fields, replay=True
)
def _(needs_grad: tuple[str, ...], **arguments: Any) -> tuple[Any, ...]:
    out, saved = _forward(needs_grad, **arguments)
    return out, *saved


@pair_update_bias.kernel(
    "triton", requires=_TRITON, backward=_update_backward, saves=kernel.Saved._fields, replay=True
)
def _(needs_grad: tuple[str, ...], **arguments: Any) -> tuple[Any, ...]:
    out, saved = _forward(needs_grad, **arguments)
    return saved.updated, out, *saved


def _sample(
    make: Any, shape: tuple[int, ...], heads: int, *affine: str, **options: Any
) -> dict[str, Any]:
    width = shape[-1]
    given = {name: make(heads if name == "bias" else width) for name in affine}
    return {
        "pair": make(*shape),
        "weight": make(heads, width, scale=width**-0.5),
        **given,
        **options,
    }


@pair_bias.samples
def _(make: Any) -> Iterator[Any]:
    yield _sample(make, (2, 5, 7, 50), 3, "bias", "norm_weight", "norm_bias")
    yield _sample(make, (1, 9, 9, 200), 20, "norm_weight", norm="rms_norm", eps=1e-3)
    yield _sample(make, (2, 3, 4, 16), 2, norm=None, mask=make.randint(0, 3, (2, 3, 4)) > 0)
    yield _sample(make, (1, 3, 3, 40), 4, pair=make(1, 3, 3, 40).float() + 30)
    yield _sample(make, (2, 0, 0, 8), 2, "bias", "norm_weight")


@pair_update_bias.samples
def _(make: Any) -> Iterator[Any]:
    for shape, options in (
        ((2, 5, 7, 40), {"norm": "rms_norm", "mask": make(2, 7).sigmoid(), "inf": 3.0}),
        ((1, 4, 4, 70), {"norm_bias": make(70), "mask": make.randint(0, 3, (1, 4, 4)) > 0}),
    ):
        yield _sample(make, shape, 3, "bias", "norm_weight", update=make(*shape), **options)


@pair_bias.workloads
def _(make: Any) -> Iterator[Any]:
    yield _sample(make, (1, 700, 700, 128), 16, "norm_weight", "norm_bias")
    yield _sample(make, (1, 640, 640, 384), 12, "norm_weight", norm="rms_norm")
