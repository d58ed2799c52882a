"""A score and its item as one int64 *rank*, so that `topk` gives a tie to the earlier item."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opsreg._triton import tl, triton

_LAST, _NAN = map(tl.constexpr, (0x7FFFFFFF, 0x7FC00000))
_HIDDEN = -0x7F800001 << 32
"""The least rank of a score of -∞."""


@triton.jit
def ordered(scores):
    """Int32 in the order of the scores, with NaN above all, as a sort has it."""
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
    return tl.where(scores != scores, _NAN, bits ^ (bits >> 31 & _LAST))


@triton.jit
def rank(order, item):
    return (order.to(tl.int64) << 32) + (_LAST - item)


def _reflected(bits: Tensor) -> Tensor:
    return torch.where(bits < 0, bits ^ _LAST.value, bits)


def ranks_of(scores: Tensor, first: int) -> Tensor:
    """Of consecutive items."""
    order = _reflected(scores.view(torch.int32)).masked_fill(scores == 0, 0)
    order = order.masked_fill(scores.isnan(), _NAN.value)
    return order.long() * 2**32 + (_LAST.value - first - torch.arange(scores.shape[1]))


def best_of(ranks: Tensor, k: int) -> tuple[Tensor, ...]:
    """The op's two results, and the items again for the backward."""
    best = F.pad(ranks, (0, k), value=_HIDDEN).topk(k).values
    scores = _reflected((best >> 32).int()).view(torch.float32)
    items = (_LAST.value - (best & _LAST.value)).masked_fill(scores == -torch.inf, -1)
    return scores, items, items.clone()


def backward(
    grad: Tensor, _: Any, queries: Tensor, items: Tensor, scales: Tensor | None, chosen: Tensor
) -> dict[str, Tensor]:
    grad, chosen = grad.masked_fill(chosen < 0, 0), chosen.clamp(0, items.shape[0] - 1)
    rows, wide = items[chosen].float(), queries.float()[:, None]
    scaled = (grad if scales is None else grad * scales[chosen].float())[..., None]

    def by_item(x: Tensor) -> Tensor:
        sums = x.new_zeros(items.shape[0], *x.shape[2:])
        return sums.index_add(0, chosen.flatten(), x.flatten(0, 1))

    return {
        "queries": (scaled * rows).sum(1).to(queries.dtype),
        "items": by_item(scaled * wide).to(items.dtype),
        "scales": by_item(grad * (rows * wide).sum(2)),
        "bias": by_item(grad),
    }
