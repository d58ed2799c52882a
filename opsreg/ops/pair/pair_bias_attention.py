"""Attention over single tokens, under a bias that comes from the pair."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opsreg.declare import op
from opsreg.kernels.pair.attention.launchers import Attention, Saved
from opsreg.ops.expect import FLOATS, Shapes, at_least
from opsreg.ops.pair import softmax
from opsreg.ops.pair.triangle_attention import TRITON
from opsreg.ops.ranges import widened


@op("opsreg::pair_bias_attention", autocast="lower", keep_dtype=("bias", "mask"))
def pair_bias_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    inf: float = 1e6,
) -> Tensor:
    """softmax(scale · q @ kᵀ + bias - inf · (1 - mask)) @ v, for each head.

    `q` and the result are [B, M, Q, H, A], and `k` and `v` [B, M, K, H, A]. The M samples of an
    entry share its `bias`, which is [B, H, Q, K]. `mask` is [B, K] or [B, M, K], and gets no
    gradient. `scale` defaults to 1 / √A. A sample that is masked whole attends as if unmasked.
    """
    scores = softmax.products(q.transpose(2, 3), k.transpose(2, 3), scale)
    scores = scores + (bias - softmax.lift(bias))[:, None]
    if mask is not None:
        scores = scores + _penalty(mask, inf, k)[:, :, None, None]
    return softmax.weighted_mean(scores, v.transpose(2, 3)).transpose(2, 3).contiguous()


def _penalty(mask: Tensor, inf: float, k: Tensor) -> Tensor:
    """[B, M, K], measured from the least masked key, as float32 would round scores away at -inf."""
    mask = widened(mask.detach() if mask.ndim == 3 else mask.detach()[:, None])
    short = mask - softmax.greatest(mask)
    return (short * inf).where(short != 0, 0).expand(k.shape[:3])


@pair_bias_attention.fake
def _(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Any, inf: float, **_: Any) -> Tensor:
    shapes = Shapes()
    shapes.expect("q", q, "batch samples queries heads width", FLOATS)
    shapes.expect("k", k, "batch samples keys heads width", "q")
    shapes.expect("v", v, "batch samples keys heads width", "q")
    shapes.expect("bias", bias, "batch heads queries keys", FLOATS)
    by_sample = mask is not None and mask.ndim > 2
    shapes.expect("mask", mask, "batch samples keys" if by_sample else "batch keys")
    at_least("the width of q", shapes["width"], 1)
    at_least("inf", inf, 0)
    return q.new_empty(q.shape)


def _attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Attention:
    return Attention(
        q.transpose(2, 3), k.transpose(2, 3), v.transpose(2, 3), scale, heads_last=True
    )


def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Any,
    scale: float | None, needs_grad: tuple[str, ...], result: Tensor, packed_bias: Tensor,
    key_bias: Any, extents: Any, log_sums: Tensor, bias_dtype: torch.dtype,
) -> dict[str, Any]:  # fmt: skip
    saved = Saved(result, packed_bias, key_bias, extents, log_sums)
    attention = _attention(q, k, v, scale)
    grads = attention.backward(
        grad.transpose(2, 3), None, saved, bias_dtype if "bias" in needs_grad else None
    )
    return grads | {"mask": torch.zeros_like(mask) if "mask" in needs_grad else None}


@pair_bias_attention.kernel(
    "triton", requires=TRITON, backward=_backward, saves=Saved._fields, replay=True
)
def _(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Any,
    scale: float | None, inf: float, needs_grad: tuple[str, ...],
) -> tuple[Any, ...]:  # fmt: skip
    added = None if mask is None else _penalty(mask, inf, k)
    saved, *_ = _attention(q, k, v, scale).forward(bias, keep=bool(needs_grad), added=added)
    return saved.result, *saved


def _sample(
    make: Any,
    batch: int,
    samples: int,
    queries: int,
    keys: int,
    heads: int,
    width: int,
    **options: Any,
) -> dict[str, Any]:
    given = {name: make(batch, samples, keys, heads, width) for name in "kv"}
    bias = make(batch, heads, queries, keys)
    return {"q": make(batch, samples, queries, heads, width), **given, "bias": bias, **options}


@pair_bias_attention.samples
def _(make: Any) -> Iterator[Any]:
    mask = make.randint(0, 3, (2, 9)) > 0
    mask[1] = False
    yield _sample(make, 2, 1, 7, 9, 3, 24, mask=mask)
    yield _sample(make, 1, 3, 5, 40, 2, 8, mask=make(1, 3, 40).sigmoid(), inf=3.0, scale=0.2)
    yield _sample(make, 1, 1, 4, 4, 1, 50, bias=make(1, 1, 4, 4).float() - 1e6)
    yield _sample(make, 0, 2, 3, 3, 2, 8)


@pair_bias_attention.workloads
def _(make: Any) -> Iterator[Any]:
    for samples, n, heads, width in ((1, 700, 16, 24), (1, 900, 12, 64), (5, 500, 16, 48)):
        yield _sample(make, 1, samples, n, n, heads, width, mask=make.randint(1, 2, (1, n)).bool())


@pair_bias_attention.flops
def _(q: Tensor, k: Tensor, **_: Any) -> float:
    return 4 * math.prod(q.shape) * k.shape[2]


pair_bias_attention.shard("batch", dict.fromkeys(("q", "k", "v", "bias", "mask"), 0), outputs=0)
pair_bias_attention.shard("heads", {"q": 3, "k": 3, "v": 3, "bias": 1}, outputs=3)
