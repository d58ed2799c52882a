"""Inserts ids with no atomics: the batch is sorted, and one warp serves all of a bucket's ids.

So duplicates cost nothing, nothing spins on a lock, and the result repeats exactly.
"""

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, program_range
from opsreg.kernels.embedding.hashing import tag_of
from opsreg.kernels.embedding.runs import id_runs
from opsreg.kernels.launch import ceil_div, launch, packed, power_of_two

_BLOCK, _RUNS = 512, 32
_MOST = tl.constexpr(2**63 - 1)


@triton.jit(do_not_specialize=["count", "bucket_count"])
def _list_kernel(
    order, ids, buckets, is_last, ended, new_scores, run_ids, run_buckets, run_scores, run_slots,
    count, bucket_count, BLOCK: tl.constexpr,
):
    """Lists the runs, and then buckets of -1.

    Without `new_scores` a run's score is where it ends, from which its length follows. Its entry of
    `run_slots` becomes twice its slot, plus 1 if that is new.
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
    tl.store(run_slots + at, -2, at < count)


@triton.jit
def _first(lanes):
    """The first that is true, or else their number."""
    return tl.min(tl.where(lanes, tl.arange(0, lanes.shape[0]), lanes.shape[0]))


@triton.jit
def _least(values, among):
    return among & (values == tl.min(tl.where(among, values, _MOST)))


@triton.jit
def _serve_bucket(
    keys, tags, scores, losses, evicting, run_ids, run_buckets, run_scores, run_slots,
    bucket, begin, SIZE: tl.constexpr, LANES: tl.constexpr, COUNTS: tl.constexpr,
):
    """Serves the bucket's runs from `begin` on, and gives where they end."""
    lane = tl.arange(0, LANES)
    slot, free = bucket * SIZE + lane, lane < SIZE
    held = tl.load(keys + slot, free, other=0)
    held_tags = tl.load(tags + slot, free, other=0)
    held_scores = tl.load(scores + slot, free, other=0)
    may_evict = bucket >= 0
    if evicting is not None:
        may_evict = tl.load(evicting + bucket) != 0

    end = begin
    while tl.load(run_buckets + end) == bucket:
        key = tl.load(run_ids + end)
        free &= lane != _first((held == key) & (held_tags == tag_of(key)))
        end += 1

    evicted, unplaced = 0, 0
    for run in range(begin, end):
        key = tl.load(run_ids + run)
        tag = tag_of(key)
        place = _first((held == key) & (held_tags == tag))
        is_new = place == LANES
        if is_new:
            place = _first(free & (held_tags == 0))
            if (place == LANES) & may_evict:
                place = _first(_least(held, _least(held_scores, free)))
                evicted += (place < LANES).to(tl.int32)
            unplaced += (place == LANES).to(tl.int32)
            free &= lane != place
            tl.store(keys + slot, key, lane == place)
            tl.store(tags + slot, tag, lane == place)
        score = tl.load(run_scores + run) + tl.zeros_like(held_scores)
        if COUNTS:
            score += tl.where(is_new, 0, held_scores) - tl.load(run_scores + run - 1, run > 0, 0)
        tl.store(scores + slot, score, lane == place)
        tl.store(run_slots + run, 2 * (bucket * SIZE + place) + is_new.to(tl.int64), place < LANES)
    if evicted + unplaced > 0:
        kind = tl.arange(0, 2)
        before = tl.load(losses + 2 * bucket + kind)
        tl.debug_barrier()
        tl.store(losses + 2 * bucket + kind, before + tl.where(kind == 0, evicted, unplaced))
    return end


@triton.jit(do_not_specialize=["count"])
def _place_kernel(
    keys, tags, scores, losses, evicting, run_ids, run_buckets, run_scores, run_slots, count,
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
            keys, tags, scores, losses, evicting, run_ids, run_buckets, run_scores, run_slots,
            bucket, begin, SIZE, LANES, COUNTS,
        )
        bucket = tl.load(run_buckets + begin).to(tl.int64)


@triton.jit(do_not_specialize=["count"])
def _answer_kernel(order, is_last, ended, run_slots, slots, is_new, count, BLOCK: tl.constexpr):
    at = program_range(0, BLOCK)
    inside = at < count
    last = tl.load(is_last + at, inside, other=0) != 0
    run = tl.load(ended + at, inside, other=0) - last.to(tl.int64)
    answer, place = tl.load(run_slots + run, inside, other=0), tl.load(order + at, inside, other=0)
    tl.store(slots + place, answer >> 1, inside)
    tl.store(is_new + place, last & ((answer & 1) != 0), inside)


def forward(
    keys: Tensor, tags: Tensor, scores: Tensor, losses: Tensor, ids: Tensor, buckets: Tensor,
    new_scores: Tensor | None, evicting: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The table is contiguous."""
    count, size = ids.shape[0], int(keys.shape[1])
    order, ids, buckets, is_last = map(packed, id_runs(ids, buckets, keys.shape[0]))
    ended, grid = is_last.cumsum(0), (ceil_div(count, _BLOCK),)
    # Kernels fill these, since the compiler merges equal `full` tensors and must then copy them.
    listed = ids.new_empty(count), buckets.new_empty(count + 1), ids.new_empty(count)
    answers = ids.new_empty(count)
    launch(
        _list_kernel, grid, order, ids, buckets, is_last, ended, packed(new_scores), *listed,
        answers, count, keys.shape[0], BLOCK=_BLOCK,
    )
    launch(
        _place_kernel, (ceil_div(count, _RUNS),),
        keys, tags, scores, losses, packed(evicting), *listed, answers, count,
        SIZE=size, LANES=power_of_two(size), COUNTS=new_scores is None, RUNS=_RUNS, num_warps=1,
    )
    slots, is_new = ids.new_empty(count), ids.new_empty(count, dtype=torch.bool)
    launch(_answer_kernel, grid, order, is_last, ended, answers, slots, is_new, count, BLOCK=_BLOCK)
    return slots, is_new
