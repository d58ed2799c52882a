"""The sampled softmax on a CPU, where `embedding_bag` sums weighted rows without copying them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opsreg.kernels.retrieval.softmax import sort_draws, weights_of

_ELEMENTS = 2**20
"""Of the rows that eager code copies at a time. Compiled code copies none."""
_PARTS = 4
"""Of the sum for a query, as one long run of additions would lose digits."""


def draws_of(positives: Tensor, negatives: Tensor, count: Any) -> tuple[Tensor, Tensor]:
    """Each token's positive and negatives within the catalogue, and whether they were."""
    ids = torch.cat([positives.long()[:, None], negatives.long().expand(positives.shape[0], -1)], 1)
    return ids.clamp(0, count - 1), ((ids >= 0) & (ids < count)).all(1)


def logits_of(dots: Tensor, ids: Tensor, is_known: Tensor, log_q: Tensor | None) -> Tensor:
    logits = dots if log_q is None else dots - log_q[ids].to(dots.dtype)
    is_hit = (ids == ids[:, :1]) & (torch.arange(ids.shape[1], device=ids.device) > 0)
    return logits.masked_fill(is_hit, -torch.inf).where(is_known[:, None], torch.nan)


def dots_of(queries: Tensor, items: Tensor, ids: Tensor) -> Tensor:
    return (queries.float()[:, None] * F.embedding(ids, items).float()).sum(2)


def forward(
    queries: Tensor, items: Tensor, positives: Tensor, negatives: Tensor, log_q: Tensor | None,
    temperature: float,
) -> tuple[Tensor, ...]:
    ids, is_known = draws_of(positives, negatives, items.shape[0])
    if type(ids) is Tensor:
        step = max(_ELEMENTS // (ids.shape[1] * items.shape[1] + 1), 1)
        pairs = zip(queries.split(step), ids.split(step), strict=True)
        dots = torch.cat([dots_of(x, items, own) for x, own in pairs])
    else:
        dots = dots_of(queries, items, ids)
    own, others = logits_of(dots / temperature, ids, is_known, log_q).tensor_split([1], 1)
    greatest = F.pad(others, (1, 0), value=-3e38).amax(1, keepdim=True)
    total = (others - greatest).exp().sum(1, keepdim=True)
    share = (odds := greatest - own + total.log()).sigmoid()
    saved = torch.cat([greatest, others], 1), torch.cat([share, share / total.clamp(min=1)], 1)
    return F.softplus(odds[:, 0]), *saved


def backward(
    grad: Tensor, queries: Tensor, items: Tensor, positives: Tensor, negatives: Tensor,
    temperature: float, logits: Tensor, shares: Tensor,
) -> dict[str, Tensor]:
    (tokens, each), count = logits.shape, items.shape[0]
    ids, weights = draws_of(positives, negatives, count)[0], weights_of(logits, shares, grad)
    draws, scaled = sort_draws(ids[:, 0], ids[:, 1:], count), weights.flatten() / temperature

    def sums(rows: Tensor, picked: Tensor, starts: Tensor, factors: Tensor) -> Tensor:
        return F.embedding_bag(picked, rows.float(), starts, mode="sum", per_sample_weights=factors)

    starts = torch.arange(tokens * _PARTS) * each // _PARTS
    parts = sums(items, ids.flatten(), starts, scaled).view(tokens, _PARTS, items.shape[1])
    return {
        "queries": parts.sum(1),
        "items": sums(queries, draws.order // each, draws.starts[:-1], scaled[draws.order]),
        "log_q": logits.new_zeros(count).index_add(0, ids.flatten(), -weights.flatten()),
    }
