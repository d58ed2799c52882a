"""Triangle attention: every row of a pair attends along itself, under one bias."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opsreg.declare import op
from opsreg.errors import ArgumentError
from opsreg.kernels.pair.attention.launchers import BLANK_SCORE, WIDEST, Attention, Saved
from opsreg.ops.expect import FLOATS, INTEGERS, KERNEL_FLOATS, Shapes, at_least
from opsreg.ops.pair import softmax
from opsreg.registry.requirements import at_most, dtypes, gpu


@op("opsreg::triangle_attention", autocast="lower", keep_dtype=("bias", "mask"))
def triangle_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    *,
    scale: float | None = None,
) -> Tensor:
    """softmax(scale · q @ kᵀ + bias) @ v, for each row and head.

    `q` and the result are [B, N, H, Q, A], `k` and `v` are [B, N, H, K, A], and `bias` is
    [B, H, Q, K]. `scale` defaults to 1 / √A. A row's keys are those where `mask` [B, N, K] is not
    zero, or else its first `kv_lengths` [B, N]. The others are never read. A row that is masked
    whole gives the mean of its values, and one of length 0 gives zero.
    """
    scores, values, _ = _scores(q, k, v, bias, mask, kv_lengths, scale)
    return softmax.weighted_mean(scores, values)


@op("opsreg::triangle_attention_aux", autocast="lower", keep_dtype=("bias", "mask"))
def triangle_attention_aux(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    *,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`triangle_attention`, then each query's ln Σ exp(score) and its greatest score.

    Those are [B, N, H, Q] in float32, and the second passes no gradient. Both are -∞ at length 0.
    In a row that is masked whole every score is -1e9.
    """
    scores, values, lift = _scores(q, k, v, bias, mask, kv_lengths, scale)
    row_max = softmax.greatest(scores)
    lse = scores.masked_fill(row_max.isneginf(), 0).logsumexp(-1, keepdim=True)
    lse = lse.masked_fill(row_max.isneginf(), -torch.inf)
    return softmax.weighted_mean(scores, values), (lse + lift)[..., 0], (row_max + lift)[..., 0]


def _scores(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor,
    mask: Tensor | None, kv_lengths: Tensor | None, scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The scores less the third result, and the values with the unread ones zero."""
    lift = softmax.lift(bias)[:, None]
    bias = bias[:, None] - lift
    if kv_lengths is not None:
        valid = torch.arange(k.shape[3], device=k.device) < kv_lengths[..., None]
    elif mask is not None:
        valid = mask != 0
    else:
        return (softmax.products(q, k, scale) + bias).contiguous(), v, lift
    valid = valid[:, :, None, None]
    blank = ~valid.any(-1, keepdim=True) & (mask is not None)
    scores = softmax.products(q, k.where(valid.mT, 0), scale) + bias
    scores = scores.masked_fill(~valid, -torch.inf).masked_fill(blank, 0)
    return scores, v.where(valid.mT | blank, 0), lift.masked_fill(blank, BLANK_SCORE)


@triangle_attention.fake
def _fake(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Any, kv_lengths: Any, **_: Any
) -> Tensor:
    if mask is not None and kv_lengths is not None:
        raise ArgumentError("mask and kv_lengths are both given, but at most one may be")
    shapes = Shapes()
    shapes.expect("q", q, "batch rows heads queries width", FLOATS)
    shapes.expect("k", k, "batch rows heads keys width", "q")
    shapes.expect("v", v, "batch rows heads keys width", "q")
    shapes.expect("bias", bias, "batch heads queries keys", FLOATS)
    shapes.expect("mask", mask, "batch rows keys")
    shapes.expect("kv_lengths", kv_lengths, "batch rows", INTEGERS)
    at_least("the width of q", shapes["width"], 1)
    return q.new_empty(q.shape)


@triangle_attention_aux.fake
def _(q: Tensor, bias: Tensor, **rest: Any) -> tuple[Tensor, ...]:
    wide = torch.float64 if torch.float64 in (q.dtype, bias.dtype) else torch.float32
    return _fake(q, bias=bias, **rest), *(q.new_empty(q.shape[:4], dtype=wide) for _ in range(2))


def _forward(
    aux: bool, /, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Any, kv_lengths: Any,
    scale: float | None, needs_grad: tuple[str, ...],
) -> tuple[Any, ...]:  # fmt: skip
    saved, *statistics = Attention(q, k, v, scale).forward(
        bias, keep=bool(needs_grad), aux=aux, mask=mask, lengths=kv_lengths
    )
    return saved.result, *statistics[: 2 * aux], *saved


def _aux_backward(
    grad: Tensor, grad_lse: Tensor | None, _: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any,
    scale: float | None, needs_grad: tuple[str, ...], result: Tensor, packed_bias: Tensor,
    key_bias: Any, extents: Any, log_sums: Tensor, bias_dtype: torch.dtype,
) -> dict[str, Any]:  # fmt: skip
    saved = Saved(result, packed_bias, key_bias, extents, log_sums)
    grads = Attention(q, k, v, scale).backward(
        grad, grad_lse, saved, bias_dtype if "bias" in needs_grad else None
    )
    return grads | {"mask": torch.zeros_like(mask) if "mask" in needs_grad else None}


def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Any,
    scale: float | None, needs_grad: tuple[str, ...], result: Tensor, packed_bias: Tensor,
    key_bias: Any, extents: Any, log_sums: Tensor, bias_dtype: torch.dtype,
) -> dict[str, Any]:  # fmt: skip
    saved = result, packed_bias, key_bias, extents, log_sums
    return _aux_backward(grad, None, None, q, k, v, mask, scale, needs_grad, *saved, bias_dtype)


TRITON = [gpu(), dtypes(*KERNEL_FLOATS), at_most("q", -1, WIDEST)]
for _op, _back in (triangle_attention, _backward), (triangle_attention_aux, _aux_backward):
    _op.kernel("triton", requires=TRITON, backward=_back, saves=Saved._fields, replay=True)(
        partial(_forward, _op is triangle_attention_aux)
    )


def _sample(
    make: Any,
    batch: int,
    rows: int,
    heads: int,
    queries: int,
    keys: int,
    width: int,
    **options: Any,
) -> dict[str, Any]:
    given = {name: make(batch, rows, heads, keys, width) for name in "kv"}
    bias = make(batch, heads, queries, keys)
    return {"q": make(batch, rows, heads, queries, width), **given, "bias": bias, **options}


def _with_blank_row(mask: Tensor) -> Tensor:
    mask[0, 1] = 0
    return mask


@triangle_attention.samples
def _(make: Any) -> Iterator[Any]:
    yield _sample(
        make, 2, 3, 1, 5, 11, 25, mask=_with_blank_row(make.randint(0, 3, (2, 3, 11)) > 0)
    )
    lengths = make.integers(70, 0, -3, 99, 64, 33, 1, *[70] * 10).int()[None]
    yield _sample(make, 1, 17, 1, 3, 70, 8, kv_lengths=lengths, scale=0.3)
    yield _sample(make, 1, 1, 2, 70, 40, 32, bias=make(1, 2, 70, 40).float())
    yield _sample(make, 1, 2, 1, 9, 6, 128, mask=make(1, 2, 6).relu())
    yield _sample(make, 1, 0, 2, 3, 4, 8)
    yield _sample(make, 1, 2, 2, 3, 0, 8)


@triangle_attention_aux.samples
def _(make: Any) -> Iterator[Any]:
    yield _sample(make, 1, 3, 2, 5, 11, 12, kv_lengths=make.integers(4, 0, 11)[None])
    yield _sample(make, 1, 2, 1, 5, 7, 8, mask=_with_blank_row(make.randint(0, 3, (1, 2, 7)) > 0))
    yield _sample(make, 1, 2, 1, 5, 7, 8, bias=make(1, 1, 5, 7).float() - 300)


@triangle_attention.workloads
def _(make: Any) -> Iterator[Any]:
    for n, width in ((320, 32), (600, 32), (400, 16), (400, 64), (300, 128)):
        mask = make.randint(1, 2, (1, n, n)).bool()
        yield _sample(make, 1, n, 4, n, n, width, mask=mask)


@triangle_attention.flops
@triangle_attention_aux.flops
def _(q: Tensor, k: Tensor, **_: Any) -> float:
    return 4 * math.prod(q.shape) * k.shape[3]


for _op in triangle_attention, triangle_attention_aux:
    _op.shard("batch", dict.fromkeys(_op._entry.tensors, 0), outputs=0)
    _op.shard("rows", dict.fromkeys(("q", "k", "v", "mask", "kv_lengths"), 1), outputs=1)
    _op.shard("heads", {"q": 2, "k": 2, "v": 2, "bias": 1}, outputs=2)
