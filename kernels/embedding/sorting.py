"""The runs of `runs.py` in fewer launches, since an eager step waits on the host."""

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import program_range
from opsreg.kernels.embedding.find import IDS, LANES, slot_of
from opsreg.kernels.embedding.runs import IdRuns, SlotRuns
from opsreg.kernels.launch import ceil_div, packed
from opsreg.launching import launch

_BLOCK = 1024


@triton.jit(do_not_specialize=["count", "bucket_count"])
def _bucket_keys_kernel(buckets, order, out, count, bucket_count, BLOCK: tl.constexpr):
    at = program_range(0, BLOCK)
    bucket = tl.load(buckets + tl.load(order + at, at < count), at < count, other=-1)
    exists = (bucket >= 0) & (bucket < bucket_count)
    tl.store(out + at, tl.where(exists, bucket, bucket_count), at < count)


@triton.jit(do_not_specialize=["count", "bucket_count"])
def _runs_kernel(
    keys, tags, ids_by_id, by_id, buckets, by_bucket, order, ids, is_last, missing,
    count, bucket_count, SIZE: tl.constexpr, IDS: tl.constexpr, LANES: tl.constexpr,
):
    at = program_range(0, IDS)
    inside, has_next = at < count, at + 1 < count
    place, bucket = tl.load(by_bucket + at, inside), tl.load(buckets + at, inside, other=0)
    key = tl.load(ids_by_id + place, inside, other=0)
    next_key = tl.load(ids_by_id + tl.load(by_bucket + at + 1, has_next), has_next, other=0)
    last = (tl.load(buckets + at + 1, has_next, other=-1) != bucket) | (next_key != key)
    tl.store(order + at, tl.load(by_id + place, inside), inside)
    tl.store(ids + at, key, inside)
    tl.store(is_last + at, last, inside)
    if missing is not None:
        asks = inside & last & (bucket < bucket_count)
        is_absent = slot_of(keys, tags, key, bucket, asks, SIZE, LANES) < 0
        tl.store(missing + place, (asks & is_absent).to(tl.int32), inside)


def by_bucket(
    keys: Tensor, tags: Tensor, ids: Tensor, buckets: Tensor, missing: Tensor | None
) -> IdRuns:
    """`missing` [N] gets 1 for the last entry of each id that the table lacks, in order of ids."""
    count, sizes = ids.shape[0], (ids.shape[0], keys.shape[0])
    ids_by_id, by_id = map(packed, ids.sort(stable=True))
    clamped = ids.new_empty(count, dtype=torch.int32)
    launch(
        _bucket_keys_kernel, (ceil_div(count, _BLOCK),), packed(buckets), by_id, clamped, *sizes,
        BLOCK=_BLOCK, writes=["out"],
    )
    buckets, places = map(packed, clamped.sort(stable=True))
    order, ids = ids.new_empty(count), ids.new_empty(count)
    is_last = ids.new_empty(count, dtype=torch.bool)
    launch(
        _runs_kernel, (ceil_div(count, IDS),),
        keys, tags, ids_by_id, by_id, buckets, places, order, ids, is_last, missing, *sizes,
        SIZE=int(keys.shape[1]), IDS=IDS, LANES=LANES,
        writes=["order", "ids", "is_last", *([] if missing is None else ["missing"])],
    )
    return IdRuns(order, ids, buckets, is_last, places)


@triton.jit(do_not_specialize=["count", "capacity", "rows"])
def _slot_keys_kernel(slots, sources, out, count, capacity, rows, BLOCK: tl.constexpr):
    at = program_range(0, BLOCK)
    slot = tl.load(slots + at, at < count, other=-1)
    wanted = (slot >= 0) & (slot < capacity)
    if sources is not None:
        source = tl.load(sources + at, at < count, other=-1)
        wanted &= (source >= 0) & (source < rows)
    tl.store(out + at, tl.where(wanted, slot, -1), at < count)


def by_slot(slots: Tensor, capacity: int, sources: Tensor | None, rows: int) -> SlotRuns:
    count = slots.shape[0]
    keys = slots.new_empty(count, dtype=torch.int32)
    launch(
        _slot_keys_kernel, (ceil_div(count, _BLOCK),), packed(slots), packed(sources), keys,
        count, capacity, rows, BLOCK=_BLOCK,
    )
    slots, order = map(packed, keys.sort(stable=True))
    ends = torch.searchsorted(slots, slots, right=True)
    return SlotRuns(slots, order if sources is None else sources[order].long(), ends)
