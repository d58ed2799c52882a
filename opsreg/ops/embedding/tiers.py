"""Rows in two tiers: a large matrix, which may lie in host memory, and a small one on the GPU."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opsreg.declare import op
from opsreg.kernels.embedding import find, gather, promote
from opsreg.kernels.embedding.hashing import tags_of
from opsreg.ops.embedding.rows import (
    READABLE,
    WRITABLE,
    WRITTEN,
    completed,
    expect_rows,
    lines_of,
    read_rows,
    sample_cache,
    slot_bounds,
    wide,
)
from opsreg.ops.embedding.table import INT64, bucket_bounds, expect_table, sample_table
from opsreg.ops.expect import FLOATS, Shapes, at_least
from opsreg.ops.paged.rows import put
from opsreg.registry.requirements import at_most, contiguous

_MAPS = ("lines", "stamps", "clock")


@op("opsreg::embedding_promote", mutates=WRITTEN + _MAPS, keep_dtype=("state", "cache_state"))
def embedding_promote(
    weight: Tensor,
    cache: Tensor,
    lines: Tensor,
    stamps: Tensor,
    clock: Tensor,
    slots: Tensor,
    *,
    state: Tensor | None = None,
    cache_state: Tensor | None = None,
) -> None:
    """Brings the rows `slots` [N] of `weight` [R, D] into `cache` [C, D], as far as there is room.

    `lines` [R] has each row's line of the cache in int32, or -1. A row that has a line lives there,
    and is out of date in `weight`. So it is with `state` [R, S] and `cache_state` [C, S]. Slot -1
    is skipped.

    `clock` [2] counts the calls, and the rows that a hand has passed on its way round `weight`.
    `stamps` [C] has twice the call of each line's last use, plus 1 if its row was used again since
    it came and since the hand last passed it. The hand takes the lines without that 1 which the
    last two calls did not use. The least missing rows get them, and their own go home.
    """
    (now, hand), count, rows = clock.clone().unbind(), slots.shape[0], weight.shape[0]
    line = lines_of(slots := slots.long(), cache, lines)
    put(stamps[None], line, (2 * now + 1).expand(count))
    missing = torch.where((slots >= 0) & (line < 0), slots.clamp(max=rows), rows).sort().values
    is_first = (missing < rows) & (missing != torch.cat([missing.new_full((1,), -1), missing])[:-1])

    steps = torch.arange(promote.reach(count, rows, cache.shape[0]), device=slots.device)
    line = lines_of(passing := (hand + steps) % rows, cache, lines)
    stamp = stamps[line]
    is_cold = (line >= 0) & (stamp % 2 == 0) & (stamp // 2 < now - promote.KEPT_FOR)
    place = is_cold.cumsum(0) - is_cold.long()
    is_passed = place < is_first.sum()
    put(stamps[None], line.where(is_passed, -1), stamp - stamp % 2)
    clock.copy_(torch.stack([now + 1, hand + is_passed.sum()]))

    place = place.where(is_passed & is_cold, count)
    old = slots.new_full((count + 1,), -1).scatter(0, place, passing)[:count]
    new = missing.where(is_first, rows).sort().values.where(old >= 0, -1)
    taken = lines_of(old, cache, lines)
    for home, cached in (weight, cache), (state, cache_state):
        if home is not None and cached is not None:
            put(home[None], old, cached[taken])
            put(cached[None], taken, home[new])
    put(lines[None], torch.cat([old, new]), torch.cat([torch.full_like(old, -1), taken]).int())
    put(stamps[None], taken, (2 * now).expand(count))


def _expect_cache(weight: Tensor, state: Tensor | None = None, **given: Any) -> Shapes:
    Shapes().expect("weight", weight, "rows dim", FLOATS)
    Shapes().expect("state", state, "rows state_width", FLOATS)
    given = {"cache_state": None} | given
    return expect_rows(weight[None], state=None if state is None else state[None], **given)


@embedding_promote.fake
def _(stamps: Tensor, clock: Tensor, **rest: Any) -> None:
    shapes = _expect_cache(**rest)
    shapes.define("two", 2, "the op")
    shapes.expect("stamps", stamps, "cache_lines", INT64)
    shapes.expect("clock", clock, "two", INT64)


embedding_promote.bounds(slot_bounds)
embedding_promote.kernel("triton", requires=[*WRITABLE, contiguous(*_MAPS)], replay=True)(
    promote.forward
)


@embedding_promote.samples
def _(make: Any) -> Iterator[Any]:
    def sample(dim: int, width: int, slots: Tensor) -> dict[str, Any]:
        weight, state = make(12, dim), make(12, width).to(wide(make.dtype)) if width else None
        maps = {
            "stamps": make.integers(8, 14, 4, 0, 3),
            "clock": make.integers(9, 16),
            "slots": slots,
        }
        return {"weight": weight, "state": state} | sample_cache(make, weight, state) | maps

    yield sample(25, 1, make.integers(1, 11, -1, 7, 1, 9, 10, 4, 2))
    yield sample(300, 600, make.integers(6, 6).int())
    yield sample(8, 0, make.randint(6, 11, (1500,)))
    yield sample(8, 1, make.integers())


@op("opsreg::embedding_gather_cached", jagged={"offsets": "slots"})
def embedding_gather_cached(
    weight: Tensor,
    cache: Tensor,
    lines: Tensor,
    slots: Tensor,
    offsets: Tensor | None = None,
    *,
    seeds: Tensor | None = None,
    bound: float = 0.0,
) -> Tensor:
    """`embedding_gather`, with the rows that `embedding_promote` has put in `cache` read there."""
    is_outside = ((slots < 0) | (slots >= weight.shape[0]))[:, None]
    rows = read_rows(weight[None], cache, lines, slots).masked_fill(is_outside, torch.nan)
    return completed(rows, slots, offsets, seeds, bound)


@embedding_gather_cached.fake
def _(offsets: Tensor | None, seeds: Tensor | None, **rest: Any) -> Tensor:
    shapes = _expect_cache(**rest)
    shapes.expect("seeds", seeds, "entries", INT64)
    return _result(shapes, "entries", rest["weight"], offsets)


def _result(shapes: Shapes, entries: str, weight: Tensor, offsets: Tensor | None) -> Tensor:
    if offsets is not None:
        shapes.expect_offsets("offsets", offsets)
    return weight.new_empty(shapes[entries if offsets is None else "batch"], weight.shape[1])


embedding_gather_cached.bounds(slot_bounds)
embedding_gather_cached.kernel(
    "triton", requires=[*READABLE, contiguous("weight", "cache")], replay=True
)(gather.cached)


@embedding_gather_cached.samples
def _(make: Any) -> Iterator[Any]:
    def sample(dim: int, count: int) -> tuple[Any, ...]:
        cached = sample_cache(make, weight := make(12, dim), None)
        return weight, cached["cache"], cached["lines"], make.randint(-1, 12, (count,))

    yield sample(25, 30)
    yield *sample(520, 30), make.offsets(3, 0, 19, 1, start=2)
    yield sample(8, 0)


@op("opsreg::embedding_serve", jagged={"offsets": "ids"})
def embedding_serve(
    keys: Tensor,
    tags: Tensor,
    rows: Tensor,
    weight: Tensor,
    rest: Tensor,
    split: Tensor,
    ids: Tensor,
    buckets: Tensor,
    offsets: Tensor | None = None,
) -> Tensor:
    """`hash_find` and `embedding_gather` for a package, whose loader puts larger tables in place.

    Rows below `split` [1] are in `weight` [., D], and those from there on in `rest` [., D]. A
    bucket below -1, or a `split` below 0, gives NaN. Nothing is compared with the table's sizes, so
    `buckets` and `rows` must lie within it: use `hash_find` for a table that you do not trust.
    """
    bucket = buckets.long().clamp(min=0)
    matches = (keys[bucket] == ids[:, None]) & (tags[bucket] == tags_of(ids)[:, None])
    is_found, place = matches.to(torch.uint8).max(1)
    row = torch.where((is_found > 0) & (buckets >= 0), rows[bucket, place].long(), -1)
    row = torch.where((buckets < -1) | (split < 0), -2, row)
    is_first, is_rest = (row >= 0) & (row < split), (row >= 0) & (row >= split)
    found = torch.where(is_first[:, None], weight[row * is_first], rest[(row - split) * is_rest])
    return completed(found.masked_fill(row[:, None] < 0, torch.nan), row, offsets, None, 0.0)


@embedding_serve.fake
def _(weight: Tensor, rest: Tensor, split: Tensor, offsets: Tensor | None, **table: Any) -> Tensor:
    shapes = expect_table(**table)
    shapes.define("one", 1, "the op")
    shapes.expect("weight", weight, "first_rows dim", FLOATS)
    shapes.expect("rest", rest, "other_rows dim", (weight.dtype,))
    shapes.expect("split", split, "one", INT64)
    at_least("the rows of weight", weight.shape[0], 1)
    at_least("the rows of rest", rest.shape[0], 1)
    return _result(shapes, "ids", weight, offsets)


@embedding_serve.bounds
def _(**given: Any) -> Iterator[Any]:
    yield from (bound._replace(least=-2) for bound in bucket_bounds(**given))


embedding_serve.kernel(
    "triton",
    requires=[
        *READABLE,
        at_most("keys", 1, find.LARGEST_BUCKET),
        contiguous("keys", "tags", "weight", "rest"),
    ],
    replay=True,
)(gather.served)


@embedding_serve.samples
def _(make: Any) -> Iterator[Any]:
    def sample(dim: int, count: int, split: int) -> dict[str, Any]:
        held = {"weight": make(max(split, 1), dim), "rest": make(max(9 - split, 1), dim)}
        index = {"rows": make.randint(0, 9, (3, 8)).int(), "split": make.integers(split)}
        return sample_table(make, 3, 8, count) | held | index

    yield sample(25, 40, 4)
    yield sample(520, 30, 0) | {"offsets": make.offsets(3, 0, 19, 1, start=2)}
    yield sample(8, 9, 9)
    yield sample(8, 0, 4)
