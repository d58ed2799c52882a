"""What paged attention and MLA share: the formula, and their batches' checks and samples."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from opsreg.errors import ArgumentError
from opsreg.kernels.paged.attention.launchers import UNBOUNDED
from opsreg.ops.expect import INTEGERS, Shapes, at_least
from opsreg.ops.jagged.rows import Tiling
from opsreg.ops.paged.rows import read, slots_at
from opsreg.ops.ranges import roomy
from opsreg.registry.entry import Bound


def sides(causal: bool, window_size: Sequence[int] | None = None) -> tuple[int, int]:
    """How far behind and ahead of its position a query sees."""
    left, right = (UNBOUNDED if n < 0 else min(n, UNBOUNDED) for n in window_size or (-1, -1))
    return left, 0 if causal else right


def attend(
    q: Tensor, key_caches: Sequence[Tensor], value_cache: Tensor,
    offsets: Tensor, lengths: Tensor, table: Tensor, *,
    scale: float, window: tuple[int, int], softcap: float = 0.0, slopes: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """A key is its rows of `key_caches`, side by side. Each cache is [pages, P, heads, width]."""
    tiles, (page_size, key_heads) = Tiling.of(offsets, q.shape[0]), value_cache.shape[1:3]
    key = torch.arange(table.shape[1] * page_size, device=q.device)
    length = lengths[tiles.sequence, None].clamp(0, key.shape[0])
    first = length - offsets.diff()[tiles.sequence, None]
    needed = (key < length) & (key >= first - window[0])
    slots = slots_at(value_cache, table[tiles.sequence][:, key // page_size], key)
    *parts, v = (
        read(cache, slots.where(needed, -1).flatten()).unflatten(0, slots.shape).to(q.dtype)
        for cache in (*key_caches, value_cache)
    )
    grouped = tiles.pad(q).unflatten(2, (key_heads, -1))
    scores = torch.einsum("tihgd,tjhd->thgij", roomy(grouped), roomy(torch.cat(parts, dim=3)))
    scores = scale * scores.to(torch.promote_types(q.dtype, torch.float32))
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    behind = ((first + tiles.position)[:, :, None] - key)[:, None, None]
    if slopes is not None:
        scores = scores - slopes.reshape(key_heads, -1, 1, 1) * behind.abs()
    seen = (behind <= window[0]) & (behind >= -window[1]) & needed[:, None, None, None]
    blind = ~seen.any(4, keepdim=True)
    weights = scores.masked_fill(~seen, -torch.inf).masked_fill(blind, 0).softmax(4)
    out = torch.einsum("thgij,tjhd->tihgd", weights.masked_fill(blind, 0).to(q.dtype), v)
    return tiles.unpad(out.flatten(2, 3)).contiguous()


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
