"""Finds ids' buckets and slots. A search reads a bucket's 2-byte tags, and then just one key."""

from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import program_range
from opsreg.kernels.embedding.hashing import high_bits, mix, tag_of
from opsreg.kernels.launch import ceil_div, packed
from opsreg.launching import launch

LARGEST_BUCKET = 512
_BLOCK = 512
IDS, LANES = 128, 8
"""A thread for each id, which reads 16 bytes of tags at a time."""


@triton.jit(do_not_specialize=["count", "table_count"])
def _buckets_kernel(ids, offsets, tables, out, count, table_count, BLOCK: tl.constexpr):
    at = program_range(0, BLOCK)
    table = tl.zeros_like(at)
    if tables is not None:
        table += tl.load(tables + at, at < count, other=0)
    known = (table >= 0) & (table < table_count)
    first = tl.load(offsets + table, known, other=0).to(tl.int64)
    buckets = tl.load(offsets + table + 1, known, other=0) - first
    share = high_bits(mix(tl.load(ids + at, at < count, other=0)), 32)
    tl.store(out + at, tl.where(buckets > 0, first + (share * buckets >> 32), -1), at < count)


def buckets(ids: Tensor, bucket_offsets: Tensor, tables: Tensor | None) -> Tensor:
    out, count = ids.new_empty(ids.shape), ids.shape[0]
    launch(
        _buckets_kernel, (ceil_div(count, _BLOCK),),
        packed(ids), packed(bucket_offsets), packed(tables), out,
        count, bucket_offsets.shape[0] - 1, BLOCK=_BLOCK,
    )
    return out


@triton.jit
def _next_match(tags, tag, after, wanted, SIZE: tl.constexpr, LANES: tl.constexpr):
    """For each row of tags, the first place past `after` that holds its `tag`, or else SIZE."""
    best = tl.full((tag.shape[0], LANES), SIZE, tl.int32)
    for n in tl.static_range((SIZE - 1) // LANES, -1, -1):
        lane = n * LANES + tl.arange(0, LANES)[None, :]
        matches = tl.load(tags[:, None] + lane, wanted[:, None] & (lane < SIZE), other=0)
        matches = matches == tag[:, None]
        if after is not None:
            matches &= lane > after[:, None]
        best = tl.where(matches, lane, best)
    return tl.min(best, 1)


@triton.jit
def slot_of(keys, tags, key, bucket, exists, SIZE: tl.constexpr, LANES: tl.constexpr):
    """Of each `key` in its `bucket`, where that `exists`. Otherwise -1."""
    start, tag = bucket.to(tl.int64) * SIZE, tag_of(key)
    lane = _next_match(tags + start, tag, None, exists, SIZE, LANES)
    other = (lane < SIZE) & (tl.load(keys + start + lane, lane < SIZE, other=0) != key)
    while tl.max(other.to(tl.int32)) > 0:  # One id in hundreds meets another with its tag.
        lane = tl.where(other, _next_match(tags + start, tag, lane, other, SIZE, LANES), lane)
        other &= lane < SIZE
        other &= tl.load(keys + start + lane, other, other=0) != key
    return tl.where(lane < SIZE, start + lane, -1)


@triton.jit(do_not_specialize=["count", "bucket_count"])
def _find_kernel(
    keys, tags, rows, ids, buckets, out, count, bucket_count,
    SIZE: tl.constexpr, IDS: tl.constexpr, LANES: tl.constexpr,
):
    at = program_range(0, IDS)
    key = tl.load(ids + at, at < count, other=0)
    bucket = tl.load(buckets + at, at < count, other=-1)
    found = slot_of(keys, tags, key, bucket, (bucket >= 0) & (bucket < bucket_count), SIZE, LANES)
    if rows is not None:
        found = tl.load(rows + found, found >= 0, other=-1).to(tl.int64)
    tl.store(out + at, found, at < count)


def find(
    keys: Tensor, tags: Tensor, ids: Tensor, buckets: Tensor, rows: Tensor | None = None
) -> Tensor:
    return find_among(keys.shape[0], keys, tags, ids, buckets, rows)


def find_among(
    bucket_count: int, keys: Tensor, tags: Tensor, ids: Tensor, buckets: Tensor, rows: Tensor | None
) -> Tensor:
    """The table is contiguous."""
    out, count, size = ids.new_empty(ids.shape), ids.shape[0], int(keys.shape[1])
    launch(
        _find_kernel, (ceil_div(count, IDS),),
        keys, tags, packed(rows), packed(ids), packed(buckets), out, count, bucket_count,
        SIZE=size, IDS=IDS, LANES=LANES,
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _clear_kernel(keys, tags, slots, count, BLOCK: tl.constexpr):
    at = program_range(0, BLOCK)
    slot = tl.load(slots + at, at < count, other=-1)
    tl.store(keys + slot, 0, slot >= 0)
    tl.store(tags + slot, 0, slot >= 0)


def erase(keys: Tensor, tags: Tensor, ids: Tensor, buckets: Tensor) -> Tensor:
    slots, count = find(keys, tags, ids, buckets), ids.shape[0]
    launch(_clear_kernel, (ceil_div(count, _BLOCK),), keys, tags, slots, count, BLOCK=_BLOCK)
    return slots
