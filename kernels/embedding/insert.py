"""Inserts ids with no locks: the batch is sorted, and one warp serves all of a bucket's ids.

So duplicates cost nothing, nothing spins, and the result repeats exactly.
"""

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, clamp, program_range
from opsreg.kernels.embedding.hashing import tag_of
from opsreg.kernels.embedding.runs import are_admitted
from opsreg.kernels.embedding.sorting import by_bucket
from opsreg.kernels.launch import ceil_div, packed, power_of_two
from opsreg.launching import launch

_BLOCK, _RUNS = 512, 32
_MOST = tl.constexpr(2**63 - 1)
_NEW, _FILLED, _SLOT = tl.constexpr(1), tl.constexpr(2), tl.constexpr(4)
"""A run's answer is the sum of its slot times the last, and of each other that is true of it."""


@triton.jit(do_not_specialize=["count", "bucket_count"])
def _list_kernel(
    order, ids, buckets, is_last, ended, new_scores, admitted, by_id, misses, sizes, capacities,
    run_ids, run_buckets, run_scores, run_admitted, run_displaced, answers, fills,
    count, bucket_count, BLOCK: tl.constexpr,
):
    """Lists the runs, and then buckets of -1.

    Without `new_scores` a run's score is where it ends, from which its length follows. A lone
    table has no `admitted`, but `misses`, which counts the ids that it lacks up to each.
    """
    at = program_range(0, BLOCK)
    bucket = tl.load(buckets + at, at < count, other=0)
    last = tl.load(is_last + at, at < count, other=0) != 0
    run, score = tl.load(ended + at, last, other=0) - 1, at + 1
    if new_scores is not None:
        score = tl.load(new_scores + tl.load(order + at, last, other=0), last)
    tl.store(run_ids + run, tl.load(ids + at, last), last)
    tl.store(run_buckets + run, tl.where(bucket < bucket_count, bucket, -1), last)
    tl.store(run_buckets + at + 1, -1, (at < count) & (at + 1 >= tl.load(ended + count - 1)))
    tl.store(run_scores + run, score, last)
    if admitted is not None:
        tl.store(run_admitted + run, tl.load(admitted + at, last), last)
    if misses is not None:
        before = tl.load(misses + tl.load(by_id + at, last), last, other=0)
        tl.store(run_admitted + run, before <= tl.load(capacities) - tl.load(sizes), last)
    tl.store(fills + at, 0, at < count)
    if run_displaced is not None:
        tl.store(run_displaced + run, tl.load(ids + at, last), last)
    tl.store(answers + at, -_SLOT, at < count)


@triton.jit
def _first(lanes):
    """The first that is true, or else their number."""
    return tl.min(tl.where(lanes, tl.arange(0, lanes.shape[0]), lanes.shape[0]))


@triton.jit
def _least(values, among):
    return among & (values == tl.min(tl.where(among, values, _MOST)))


@triton.jit
def _serve_bucket(
    keys, tags, scores, losses, evicting, sizes, bucket_tables, table_count,
    run_ids, run_buckets, run_scores, run_admitted, run_displaced, answers, run_fills,
    bucket, begin, SIZE: tl.constexpr, LANES: tl.constexpr, COUNTS: tl.constexpr,
):
    """Serves the bucket's runs from `begin` on, and gives where they end."""
    lane = tl.arange(0, LANES)
    slot, free = bucket * SIZE + lane, lane < SIZE
    slot_keys = tl.load(keys + slot, free, other=0)
    slot_tags = tl.load(tags + slot, free, other=0)
    slot_scores = tl.load(scores + slot, free, other=0)
    may_evict = bucket >= 0
    if evicting is not None:
        may_evict = tl.load(evicting + bucket) != 0

    end = begin
    while tl.load(run_buckets + end) == bucket:
        key = tl.load(run_ids + end)
        free &= lane != _first((slot_keys == key) & (slot_tags == tag_of(key)))
        end += 1

    filled, evicted, unplaced = 0, 0, 0
    for run in range(begin, end):
        key = tl.load(run_ids + run)
        tag = tag_of(key)
        place = _first((slot_keys == key) & (slot_tags == tag))
        is_new, fills = place == LANES, 0
        if is_new:
            empty = free & (slot_tags == 0)
            if sizes is not None:
                empty &= tl.load(run_admitted + run) != 0
            place = _first(empty)
            fills = (place < LANES).to(tl.int32)
            if (place == LANES) & may_evict:
                place = _first(_least(slot_keys, _least(slot_scores, free & (slot_tags != 0))))
                evicted += (place < LANES).to(tl.int32)
                if run_displaced is not None:
                    tl.store(run_displaced + run + 0 * lane, slot_keys, lane == place)
            filled += fills
            unplaced += (place == LANES).to(tl.int32)
            free &= lane != place
            tl.store(keys + slot, key, lane == place)
            tl.store(tags + slot, tag, lane == place)
        score = tl.load(run_scores + run) + tl.zeros_like(slot_scores)
        if COUNTS:
            score += tl.where(is_new, 0, slot_scores) - tl.load(run_scores + run - 1, run > 0, 0)
        tl.store(scores + slot, score, lane == place)
        answer = _SLOT * (bucket * SIZE + place) + _FILLED * fills + _NEW * is_new.to(tl.int32)
        tl.store(answers + run, answer, place < LANES)
        tl.store(run_fills + run, 1, fills > 0)
    if sizes is not None:
        if filled > 0:
            size = sizes
            if bucket_tables is not None:
                size += clamp(tl.load(bucket_tables + bucket), 0, table_count - 1)
            tl.atomic_add(size, tl.cast(filled, tl.int64), sem="relaxed")
    if evicted + unplaced > 0:
        kind = tl.arange(0, 2)
        before = tl.load(losses + 2 * bucket + kind)
        tl.debug_barrier()
        tl.store(losses + 2 * bucket + kind, before + tl.where(kind == 0, evicted, unplaced))
    return end


@triton.jit(do_not_specialize=["table_count", "count"])
def _place_kernel(
    keys, tags, scores, losses, evicting, sizes, bucket_tables, table_count,
    run_ids, run_buckets, run_scores, run_admitted, run_displaced, answers, fills, count,
    SIZE: tl.constexpr, LANES: tl.constexpr, COUNTS: tl.constexpr, RUNS: tl.constexpr,
):
    """Each program serves the buckets whose first run is among its own."""
    start = tl.program_id(0).to(tl.int64) * RUNS
    run = block_range(start, RUNS)
    before = tl.load(run_buckets + run - 1, (run > 0) & (run < count), other=-1)
    begin = start + _first(tl.load(run_buckets + run, run < count, other=-1) > before)
    bucket = tl.load(run_buckets + begin, begin < count, other=-1).to(tl.int64)
    while (begin < start + RUNS) & (bucket >= 0):
        begin = _serve_bucket(
            keys, tags, scores, losses, evicting, sizes, bucket_tables, table_count,
            run_ids, run_buckets, run_scores, run_admitted, run_displaced, answers, fills,
            bucket, begin, SIZE, LANES, COUNTS,
        )
        bucket = tl.load(run_buckets + begin).to(tl.int64)


@triton.jit(do_not_specialize=["count"])
def _answer_kernel(
    order, is_last, ended, answers, run_displaced, rows, used, fills, found, is_new, displaced,
    count, BLOCK: tl.constexpr,
):
    """`fills` counts the runs that have taken an empty slot, up to each."""
    at = program_range(0, BLOCK)
    inside = at < count
    last = tl.load(is_last + at, inside, other=0) != 0
    run = tl.load(ended + at, inside, other=0) - last.to(tl.int64)
    answer = tl.load(answers + run, inside, other=-_SLOT)
    place, slot = tl.load(order + at, inside, other=0), answer >> 2
    if rows is not None:
        filled = (answer & _FILLED) != 0
        row = tl.load(used) + tl.load(fills + run, filled, other=0) - 1
        tl.store(rows + slot, row, filled & last)
        slot = tl.where(filled, row, tl.load(rows + slot, ~filled & (slot >= 0), other=-1))
    if displaced is not None:
        tl.store(displaced + place, tl.load(run_displaced + run, inside), inside)
    tl.store(found + place, slot, inside)
    tl.store(is_new + place, last & ((answer & _NEW) != 0), inside)


def forward(
    keys: Tensor, tags: Tensor, scores: Tensor, losses: Tensor, ids: Tensor, buckets: Tensor,
    new_scores: Tensor | None, evicting: Tensor | None, rows: Tensor | None, sizes: Tensor | None,
    capacities: Tensor | None, bucket_tables: Tensor | None, displaced: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The table is contiguous."""
    count, size = ids.shape[0], int(keys.shape[1])
    missing = None if sizes is None else ids.new_empty(count, dtype=torch.int32)
    order, ids, buckets, is_last, by_id = runs = by_bucket(keys, tags, ids, buckets, missing)
    ended, grid = is_last.cumsum(0), (ceil_div(count, _BLOCK),)
    admitted = misses = run_admitted = used = None
    if missing is not None and sizes is not None and capacities is not None:
        run_admitted, used = is_last.new_empty(count), sizes.sum()
        if bucket_tables is None:
            misses = missing.cumsum(0, dtype=torch.int32)
        else:
            is_missing = missing[by_id] > 0
            admitted = packed(are_admitted(runs, is_missing, capacities - sizes, bucket_tables))
    # Kernels fill these, since the compiler merges equal `full` tensors and must then copy them.
    run_displaced = None if displaced is None else ids.new_empty(count)
    listed = (
        ids.new_empty(count), buckets.new_empty(count + 1), ids.new_empty(count), run_admitted,
        run_displaced,
    )
    answers, fills = ids.new_empty(count), ids.new_empty(count, dtype=torch.int32)
    launch(
        _list_kernel, grid, order, ids, buckets, is_last, ended, packed(new_scores), admitted,
        by_id, misses, sizes, packed(capacities), *listed, answers, fills, count, keys.shape[0],
        BLOCK=_BLOCK,
    )
    launch(
        _place_kernel, (ceil_div(count, _RUNS),), keys, tags, scores, losses, packed(evicting),
        sizes, packed(bucket_tables), 0 if sizes is None else sizes.shape[0],
        *listed, answers, fills, count,
        SIZE=size, LANES=power_of_two(size), COUNTS=new_scores is None, RUNS=_RUNS, num_warps=1,
    )
    if rows is not None:
        fills = fills.cumsum(0, dtype=torch.int32)
    found, is_new = ids.new_empty(count), ids.new_empty(count, dtype=torch.bool)
    launch(
        _answer_kernel, grid, order, is_last, ended, answers, run_displaced, rows, used, fills,
        found, is_new, displaced, count, BLOCK=_BLOCK,
    )
    return found, is_new
