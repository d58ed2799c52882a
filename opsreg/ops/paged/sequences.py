"""What paged attention and MLA share: the formula, and their batches' checks and samples."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from opsreg.errors import ArgumentError
from opsreg.kernels.paged.attention.hopper.pages import LEAST_BOX
from opsreg.kernels.paged.attention.problem import UNBOUNDED, Problem
from opsreg.ops.expect import INTEGERS, Shapes, at_least
from opsreg.ops.fp8 import FLOATS_OR_FP8, FP8
from opsreg.ops.jagged.rows import Tiling
from opsreg.ops.paged.rows import read, slots_at
from opsreg.ops.ranges import roomy, widened
from opsreg.registry.entry import Bound
from opsreg.registry.requirements import (
    Requirement,
    gpu,
    multiple_of,
    on_hopper,
)

OPTIONS: dict[str, Any] = {"replay": True, "checks_offsets": True}
"""Of every kernel."""


def sides(causal: bool, window_size: Sequence[int] | None = None) -> tuple[int, int]:
    """How far behind and ahead of its position a query sees."""
    left, right = (UNBOUNDED if n < 0 else min(n, UNBOUNDED) for n in window_size or (-1, -1))
    return left, 0 if causal else right


def attend(p: Problem) -> Tensor:
    q, offsets, lengths, table, window = p.q, p.offsets, p.lengths, p.table, p.window
    key_caches, value_cache = [p.keys], p.keys if p.values is None else p.values
    if p.q_rope is not None:
        q, key_caches = torch.cat([q, p.q_rope], dim=2), [p.keys, p.ropes]
    tiles, (page_size, key_heads) = Tiling.of(offsets, q.shape[0]), value_cache.shape[1:3]
    key = torch.arange(table.shape[1] * page_size, device=q.device)
    length = lengths[tiles.sequence, None].clamp(0, key.shape[0])
    first = length - offsets.diff()[tiles.sequence, None]
    needed = (key < length) & (key >= first - window[0])
    slots = slots_at(value_cache, table[tiles.sequence][:, key // page_size], key)
    if p.skip_missing_pages:
        needed = needed & (slots >= 0)
    *parts, v = (
        read(cache, slots.where(needed, -1).flatten(), q.dtype).unflatten(0, slots.shape)
        for cache in (*key_caches, value_cache)
    )
    grouped = tiles.pad(q).unflatten(2, (key_heads, -1))
    scores = torch.einsum("tihgd,tjhd->thgij", roomy(grouped), roomy(torch.cat(parts, dim=3)))
    scores = p.scale * widened(scores)
    if p.k_scale is not None:
        scores = scores * p.k_scale[:, None, None, None]
    if p.softcap > 0:
        scores = p.softcap * torch.tanh(scores / p.softcap)
    behind = ((first + tiles.position)[:, :, None] - key)[:, None, None]
    if p.slopes is not None:
        scores = scores - p.slopes.reshape(key_heads, -1, 1, 1) * behind.abs()
    seen = (behind <= window[0]) & (behind >= -window[1]) & needed[:, None, None, None]
    blind = ~seen.any(4, keepdim=True)
    scores = scores.masked_fill(~seen, -torch.inf).masked_fill(blind, 0)
    weights = scores.softmax(4).masked_fill(blind, 0)
    if p.sinks is not None:
        above_sink = scores.logsumexp(4, keepdim=True) - p.sinks.reshape(key_heads, -1, 1, 1)
        weights = weights * above_sink.sigmoid()
    out = torch.einsum("thgij,tjhd->tihgd", weights.to(q.dtype), v)
    if p.v_scale is not None:
        out = (widened(out) * p.v_scale[:, None, None]).to(q.dtype)
    return tiles.unpad(out.flatten(2, 3)).contiguous()


def readable(cache: str) -> list[Requirement]:
    """What the Triton kernel needs."""
    return [
        gpu(),
        *FLOATS_OR_FP8,
        Requirement(
            lambda call: call[cache].dtype in (call["q"].dtype, FP8),
            f"{cache} has another dtype than q",
            f"keep {cache} in q's dtype, or in float8_e4m3fn",
        ),
    ]


def fits_hopper(cache: str, *more: Requirement) -> Requirement:
    return on_hopper("q", *readable(cache), multiple_of(cache, 1, LEAST_BOX), *more)


def expect_batch(
    shapes: Shapes, cu_seqlens_q: Tensor, seqused_k: Tensor, block_table: Tensor, **_: Any
) -> None:
    at_least("the slots of the cache", shapes["pages"] * shapes["page_size"], 1)
    shapes.expect_offsets("cu_seqlens_q", cu_seqlens_q)
    shapes.expect("seqused_k", seqused_k, "batch", INTEGERS)
    shapes.expect("block_table", block_table, "batch columns", INTEGERS)
    pages, keys = shapes["pages"], shapes["columns"] * shapes["page_size"]
    if isinstance(pages, int) and pages >= 2**31:
        raise ArgumentError(f"the cache has {pages:,} pages, but may have under 2^31")
    if isinstance(keys, int) and keys >= UNBOUNDED:
        raise ArgumentError(f"block_table lists {keys:,} keys a row, but may list under 2^30")


def batch_bounds(cache: Tensor, seqused_k: Tensor, block_table: Tensor) -> Iterator[Bound]:
    yield Bound("block_table", block_table, cache.shape[0] - 1, "the last page", least=-1)
    listed = block_table.shape[1] * cache.shape[1]
    yield Bound("seqused_k", seqused_k, listed, "what block_table can list")


def check_pages(
    cache: Tensor, cu_seqlens_q: Tensor, seqused_k: Tensor, block_table: Tensor, left: int
) -> None:
    starts = torch.arange(block_table.shape[1], device=cache.device) * cache.shape[1]
    queries = cu_seqlens_q.diff()[:, None]
    earliest = seqused_k[:, None] - queries - left
    needed = (starts < seqused_k[:, None]) & (starts + cache.shape[1] > earliest) & (queries > 0)
    if (missing := needed & (block_table < 0)).any():
        b, column = missing.nonzero()[0].tolist()
        raise ArgumentError(
            f"block_table[{b}, {column}] is -1, but seqused_k[{b}] is {int(seqused_k[b])}, "
            "which needs that page"
        )


def sample_batch(
    make: Any, queries: Sequence[int], keys: Sequence[int], page_size: int, start: int = 0
) -> tuple[int, dict[str, Tensor]]:
    """How many pages it takes, and a batch that has them shuffled."""
    columns = max(keys, default=0) // page_size + 1
    lengths, pages = make.integers(*keys), len(keys) * columns + 1
    table = make.randint(0, 10**6, (pages,)).argsort()[1:].view(len(keys), columns)
    table = table.masked_fill(make.integers(*range(columns)) * page_size >= lengths[:, None], -1)
    batch = {"cu_seqlens_q": make.offsets(*queries, start=start), "seqused_k": lengths}
    return pages, {name: x.int() for name, x in (batch | {"block_table": table}).items()}
