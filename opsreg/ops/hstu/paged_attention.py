"""HSTU attention for new rows, whose histories lie in a paged cache."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opsreg.declare import op
from opsreg.errors import ArgumentError
from opsreg.kernels.hstu.attention import launchers
from opsreg.kernels.hstu.attention.problem import Paged, Problem
from opsreg.kernels.hstu.attention.tiles import MOST_BUCKETS, WIDEST, WIDTHS
from opsreg.ops.expect import FLOATS, INTEGERS, KERNEL_FLOATS, Shapes, at_least
from opsreg.ops.hstu.attention import TABLES, check_sequences, count_bounds, hstu_delta_attention
from opsreg.ops.jagged.concat import jagged_concat
from opsreg.ops.jagged.offsets import jagged_offsets
from opsreg.ops.paged.rows import read, slots_of
from opsreg.ops.paged.write import CACHES
from opsreg.registry.entry import Bound
from opsreg.registry.requirements import at_most, dtypes, gpu, same_dtype


@op(
    "opsreg::hstu_paged_attention",
    autocast="lower",
    keep_dtype=(*CACHES, *TABLES),
    jagged={"offsets": ("q", "k", "v", "timestamps", "query_timestamps")},
)
def hstu_paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    cached_lengths: Tensor,
    *,
    max_len: int,
    alpha: float = 1.0,
    divisor: int = 1,
    num_targets: Tensor | None = None,
    context: int = 0,
    context_lengths: Tensor | None = None,
    window: int = 0,
    target_group: int | None = None,
    position_bias: Tensor | None = None,
    time_bias: Tensor | None = None,
    timestamps: Tensor | None = None,
    query_timestamps: Tensor | None = None,
    time_cache: Tensor | None = None,
) -> Tensor:
    """`hstu_attention` for the rows `q`, `k` and `v`, which follow each sequence's cached rows.

    Sequence b has `cached_lengths[b]` of those. Its row j is at [page_table[b, j // P], j % P] of
    `key_cache` [pages, P, H, A] and `value_cache` [pages, P, H, V]. Later rows of the caches are
    not read, and later entries of `page_table` [B, W] may be -1. The keywords describe whole
    sequences, except that `timestamps` and `query_timestamps` [T] are the new rows'. A `time_bias`
    needs those of the cached rows too, in `time_cache` [pages, P].
    """
    capacity = page_table.shape[1] * key_cache.shape[1]
    past = jagged_offsets(cached_lengths.long().clamp(0, capacity))
    slots = slots_of(key_cache, page_table, past, page_table.shape[0] * capacity)
    k, v = (
        jagged_concat(read(cache, slots).to(new.dtype), new, past, offsets)
        for cache, new in ((key_cache, k), (value_cache, v))
    )
    query_timestamps = timestamps if query_timestamps is None else query_timestamps
    if timestamps is not None and time_cache is not None:
        timestamps = jagged_concat(read(time_cache, slots).long(), timestamps.long(), past, offsets)
    return hstu_delta_attention(
        q, k, v, offsets, past + offsets, max_len=max_len, alpha=alpha, divisor=divisor,
        num_targets=num_targets, context=context, context_lengths=context_lengths, window=window,
        target_group=target_group, position_bias=position_bias, time_bias=time_bias,
        timestamps=timestamps, query_timestamps=query_timestamps,
    )  # fmt: skip


_PAGED = (*CACHES, "page_table", "cached_lengths", "time_cache")


def _problem(**given: Any) -> Problem:
    paged = Paged(*(given.pop(name) for name in _PAGED))
    if given["query_timestamps"] is None:
        given["query_timestamps"] = given["timestamps"]
    return Problem(**given, scale=None, full_tail=0, query_offsets=given["offsets"], paged=paged)


@hstu_paged_attention.fake
def _(**given: Any) -> Tensor:
    p, shapes = _problem(**given), Shapes()
    shapes.expect("q", p.q, "tokens heads qk_width", FLOATS)
    shapes.expect("k", p.k, "tokens heads qk_width", "q")
    shapes.expect("v", p.v, "tokens heads v_width", "q")
    shapes.expect("key_cache", given["key_cache"], "pages page_size heads qk_width", FLOATS)
    shapes.expect("value_cache", given["value_cache"], "pages page_size heads v_width", "key_cache")
    at_least("the slots of key_cache", shapes["pages"] * shapes["page_size"], 1)
    shapes.expect("timestamps", p.timestamps, "tokens", INTEGERS)
    shapes.expect("query_timestamps", p.query_timestamps, "tokens", INTEGERS)
    check_sequences(p, shapes)
    shapes.expect("time_cache", given["time_cache"], "pages page_size", INTEGERS)
    if (given["time_cache"] is None) != (p.time_bias is None):
        raise ArgumentError("time_bias and time_cache must be given together")
    shapes.expect("page_table", given["page_table"], "batch columns", INTEGERS)
    shapes.expect("cached_lengths", given["cached_lengths"], "batch", INTEGERS)
    return p.q.new_empty(p.v.shape)


@hstu_paged_attention.bounds
def _(**given: Any) -> Iterator[Bound]:
    p, paged = _problem(**given), Paged(*(given[name] for name in _PAGED))
    yield Bound("page_table", paged.table, paged.keys.shape[0] - 1, "the last page", least=-1)
    yield Bound("cached_lengths", paged.lengths, paged.capacity, "what page_table can list")
    yield from count_bounds(p, paged.lengths + p.offsets.diff())


@hstu_paged_attention.check_values
def _(key_cache: Tensor, page_table: Tensor, cached_lengths: Tensor, **_: Any) -> None:
    starts = torch.arange(page_table.shape[1], device=page_table.device) * key_cache.shape[1]
    if (missing := (page_table < 0) & (starts < cached_lengths[:, None])).any():
        b, column = missing.nonzero()[0].tolist()
        raise ArgumentError(
            f"page_table[{b}, {column}] is -1, but cached_lengths[{b}] is "
            f"{int(cached_lengths[b])}, which needs that page"
        )


@hstu_paged_attention.kernel(
    "triton",
    requires=[
        gpu(),
        dtypes(*KERNEL_FLOATS),
        same_dtype("q", "key_cache"),
        at_most("q", 2, WIDEST),
        at_most("v", 2, WIDEST),
        at_most("time_bias", 0, MOST_BUCKETS),
    ],
    replay=True,
)
def _(**given: Any) -> Tensor:
    return launchers.attend(_problem(**given))


def _sample(
    make: Any, offsets: Tensor, cached: Sequence[int], size: int, h: int, a: int, v: int,
    spare: int = 0,
) -> dict[str, Any]:  # fmt: skip
    rows, columns = int(offsets[-1]) + spare, max(cached, default=0) // size + 1
    lengths, pages = make.integers(*cached), len(cached) * columns + 1
    shuffled = make.randint(0, 10**6, (pages,)).argsort()[1:].view(len(cached), columns)
    unused = make.integers(*range(columns)) * size >= lengths[:, None]
    return {
        **{"q": make(rows, h, a), "k": make(rows, h, a), "v": make(rows, h, v)},
        **{"key_cache": make(pages, size, h, a), "value_cache": make(pages, size, h, v)},
        **{"page_table": shuffled.masked_fill(unused, -1), "cached_lengths": lengths},
        **{"offsets": offsets, "max_len": max(cached, default=0) + rows},
        **{"alpha": a**-0.5, "divisor": 7},
    }


@hstu_paged_attention.samples
def _(make: Any) -> Iterator[Any]:
    sample = partial(_sample, make)
    offsets, counts = make.offsets, make.integers
    ranked = {"num_targets": counts(2, 0, 4, 1), "target_group": 1}
    yield sample(offsets(5, 0, 4, 3), (9, 2, 70, 0), 6, 2, 25, 50) | ranked
    windowed = {"context": 2, "window": 50, "position_bias": make(41)}
    yield sample(offsets(70, 6, start=1).int(), (120, 1), 1, 1, 16, 16, spare=2) | windowed
    yield sample(offsets(2, 1), (1100, 64), 64, 1, 96, 128) | {"context_lengths": counts(3, 0)}
    yield sample(offsets(0, 0), (4, 0), 16, 2, 8, 8)
    yield sample(offsets(), (), 16, 2, 8, 8, spare=2)
    timed = sample(offsets(40, 0, 3), (45, 7, 0), 6, 2, 16, 16, spare=1)
    shapes = {"timestamps": (44,), "time_cache": timed["key_cache"].shape[:2]}
    times = {name: 1_700_000_000 + make.randint(0, 100, size) ** 2 for name, size in shapes.items()}
    yield timed | times | {"time_bias": make(30), "position_bias": make(41)}


@hstu_paged_attention.workloads
def _(make: Any) -> Iterator[Any]:
    for width in WIDTHS:
        for batch, longest, most_new in ((2, 8000, 40), (12, 3000, 300), (60, 1500, 600)):
            offsets = make.random_offsets(batch, most_new)
            cached = make.randint(longest // 4, longest, (batch,)).tolist()
            sample = _sample(make, offsets, cached, 64, 4, width, width)
            sample |= {name: sample[name].detach() for name in ("q", "k", "v", *CACHES)}
            yield sample | {"num_targets": offsets.diff() * 3 // 4, "max_len": longest + most_new}


@hstu_paged_attention.flops
def _(q: Tensor, v: Tensor, key_cache: Tensor, page_table: Tensor, **_: Any) -> float:
    """As if each sequence filled half of its table."""
    seen = (page_table.shape[1] * key_cache.shape[1] + len(q) / max(len(page_table), 1)) / 2
    return 2 * len(q) * seen * q.shape[1] * (q.shape[2] + v.shape[2])


hstu_paged_attention.shard(
    "heads", {"q": 1, "k": 1, "v": 1, "key_cache": 2, "value_cache": 2}, outputs=1
)
