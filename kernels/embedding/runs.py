"""Sorts a batch so that equal entries form runs, which references and kernels then take whole."""

from typing import NamedTuple

import torch
from torch import Tensor


class IdRuns(NamedTuple):
    """By bucket, then by id, then by place in the batch."""

    order: Tensor
    ids: Tensor
    buckets: Tensor
    """Int32. An id without one has the number of buckets, so comes last."""
    is_last: Tensor
    by_id: Tensor
    """Where each entry would be if they went by id alone."""


def id_runs(ids: Tensor, buckets: Tensor, bucket_count: int) -> IdRuns:
    buckets = torch.where((buckets >= 0) & (buckets < bucket_count), buckets, bucket_count).int()
    ids, by_id = ids.sort(stable=True)
    buckets, by_bucket = buckets[by_id].sort(stable=True)
    ids, after = ids[by_bucket], torch.cat([buckets, buckets.new_full((1,), -1)])[1:]
    is_last = (buckets != after) | (ids != torch.cat([ids, ids.new_zeros(1)])[1:])
    return IdRuns(by_id[by_bucket], ids, buckets, is_last, by_bucket)


def are_admitted(
    runs: IdRuns, is_missing: Tensor, room: Tensor, bucket_tables: Tensor | None
) -> Tensor:
    """Whether a run is among the `room[t]` least that table t misses, at its last entry."""
    place, wanted = runs.by_id, is_missing & runs.is_last
    if bucket_tables is not None:
        tables = bucket_tables[runs.buckets.clamp(max=bucket_tables.shape[0] - 1)].int()
        tables = tables.clamp(0, room.shape[0] - 1)
        in_order, order = tables.scatter(0, place, tables).sort(stable=True)
        place = order.scatter(0, order, torch.arange(order.shape[0], device=order.device))[place]
    counts = wanted.scatter(0, place, wanted).cumsum(0, dtype=torch.int32)
    if bucket_tables is None:
        return wanted & (counts[place] <= room[0])
    before = torch.cat([counts.new_zeros(1), counts])[torch.searchsorted(in_order, tables)]
    return wanted & (counts[place] - before <= room[tables])


class SlotRuns(NamedTuple):
    """By slot, then by place in the batch."""

    slots: Tensor
    """Int32, with -1 for an entry that is skipped."""
    sources: Tensor
    ends: Tensor
    """Where each entry's run ends."""


def slot_runs(slots: Tensor, capacity: int, sources: Tensor | None, rows: int) -> SlotRuns:
    wanted = (slots >= 0) & (slots < capacity)
    if sources is not None:
        wanted &= (sources >= 0) & (sources < rows)
    slots, order = torch.where(wanted, slots, -1).int().sort(stable=True)
    slots, order = slots.contiguous(), order.contiguous()
    ends = torch.searchsorted(slots, slots, right=True)
    return SlotRuns(slots, order if sources is None else sources[order].long(), ends)
