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


def id_runs(ids: Tensor, buckets: Tensor, bucket_count: int) -> IdRuns:
    buckets = torch.where((buckets >= 0) & (buckets < bucket_count), buckets, bucket_count).int()
    ids, by_id = ids.sort(stable=True)
    buckets, by_bucket = buckets[by_id].sort(stable=True)
    ids, after = ids[by_bucket], torch.cat([buckets, buckets.new_full((1,), -1)])[1:]
    is_last = (buckets != after) | (ids != torch.cat([ids, ids.new_zeros(1)])[1:])
    return IdRuns(by_id[by_bucket], ids, buckets, is_last)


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
