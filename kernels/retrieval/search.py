"""Each query's best items, exactly, without all its scores in memory.

A product keeps only the best score of each *group* of items. The k best items lie in the k best
groups, so only those are scored again.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range
from opsreg.kernels.launch import ceil_div, packed, power_of_two, unit_stride, uses_tf32
from opsreg.kernels.products import multiply_deep
from opsreg.kernels.retrieval.ranks import best_of, ordered, rank, ranks_of
from opsreg.launching import grouped, launch

_USERS = 64
_FEWEST_IN_A_BLOCK, _MOST_BLOCKS = 4096, 32


class _Problem(NamedTuple):
    queries: Any
    query_stride: Any
    items: Any
    stride: Any
    scales: Any
    bias: Any


@triton.jit
def _ordered_scores(dots, p, item, count):
    if p.scales is not None:
        dots *= tl.load(p.scales + item, item < count, other=0.0).to(tl.float32)
    if p.bias is not None:
        bias = tl.load(p.bias + item, item < count, other=0.0).to(tl.float32)
        dots = tl.where(bias == -float("inf"), bias, dots + bias)
    return ordered(tl.where(item < count, dots, -float("inf")))


@grouped
@triton.jit(do_not_specialize=["users", "count"])
def _group_kernel(
    p, ranks, users, count, WIDTH: tl.constexpr, GROUP: tl.constexpr, TF32: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):
    program, down = tl.program_id(0).to(tl.int64), tl.cdiv(users, BLOCK_M)
    user, first = block_range(program % down * BLOCK_M, BLOCK_M)[:, None], program // down * BLOCK_N
    item, dots = block_range(first, BLOCK_N)[None, :], tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, WIDTH, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        left_at, right_at = user * p.query_stride + k[None, :], item * p.stride + k[:, None]
        left = tl.load(p.queries + left_at, (user < users) & (k < WIDTH)[None, :], other=0.0)
        right = tl.load(p.items + right_at, (item < count) & (k < WIDTH)[:, None], other=0.0)
        dots = multiply_deep(left, right, dots, TF32)
    scores = _ordered_scores(dots, p, item, count).reshape(BLOCK_M, BLOCK_N // GROUP, GROUP)
    group, groups = block_range(first // GROUP, BLOCK_N // GROUP)[None, :], tl.cdiv(count, GROUP)
    inside = (user < users) & (group < groups)
    tl.store(ranks + user * groups + group, rank(tl.max(scores, 2), group), inside)


@grouped
@triton.jit(do_not_specialize=["kept", "count"])
def _item_kernel(
    p, groups, ranks, kept, count, WIDTH: tl.constexpr, GROUP: tl.constexpr, BLOCK_K: tl.constexpr
):
    program, products = tl.program_id(0).to(tl.int64), tl.zeros((GROUP, BLOCK_K), tl.float32)
    item = block_range(tl.load(groups + program) * GROUP, GROUP)
    for start in range(0, WIDTH, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        query = tl.load(p.queries + program // kept * p.query_stride + k, k < WIDTH, other=0.0)
        inside = (item < count)[:, None] & (k < WIDTH)
        rows = tl.load(p.items + item[:, None] * p.stride + k, inside, other=0.0)
        products += rows.to(tl.float32) * query.to(tl.float32)
    scores = _ordered_scores(tl.sum(products, 1), p, item, count)
    tl.store(ranks + program * GROUP + tl.arange(0, GROUP), rank(scores, item))


def forward(
    queries: Tensor, items: Tensor, k: int, scales: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, ...]:
    queries, items, is_narrow = unit_stride(queries), unit_stride(items), items.element_size() == 2
    p = _Problem(queries, queries.stride(0), items, items.stride(0), packed(scales), packed(bias))
    users, count, width, k = queries.shape[0], items.shape[0], int(items.shape[1]), int(k)
    side, depth = (256, 64) if is_narrow else (64, 32)
    size = 64 if k <= 64 else 32
    shared = {"WIDTH": width, "GROUP": size, "BLOCK_K": min(power_of_two(width, 16), depth)}
    ranks = items.new_empty(users, ceil_div(count, size), dtype=torch.int64)
    launch(
        _group_kernel, (ceil_div(users, _USERS) * ceil_div(count, side),), p, ranks, users, count,
        TF32=uses_tf32(items), BLOCK_M=_USERS, BLOCK_N=side, **shared,
    )
    kept = torch.sym_min(k, ranks.shape[1])
    groups = packed(ranks.topk(kept, sorted=False).indices)
    ranks = ranks.new_empty(users, kept * size)
    launch(_item_kernel, (users * kept,), p, groups, ranks, kept, count, **shared)
    return best_of(ranks, k)


def scores_of(queries: Tensor, items: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
    dtype = torch.promote_types(items.dtype, torch.float32)
    scores = queries.to(dtype) @ items.to(dtype).T
    scores = scores if scales is None else scores * scales.to(dtype)
    if bias is None:
        return scores
    return (scores + bias.to(dtype)).masked_fill(bias == -torch.inf, -torch.inf)


def by_blocks(
    queries: Tensor, items: Tensor, k: int, scales: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, ...]:
    """For a CPU. The blocks are few, since the compiler unrolls them."""
    count, best = int(items.shape[0]), []
    size = max(_FEWEST_IN_A_BLOCK, ceil_div(count, _MOST_BLOCKS))
    for first in range(0, count, size):
        own: Any = (x if x is None else x[first : first + size] for x in (items, scales, bias))
        ranks = ranks_of(scores_of(queries, *own), first)
        best.append(ranks.topk(min(int(k), ranks.shape[1]), sorted=False).values)
    return best_of(torch.cat(best, 1), int(k))
