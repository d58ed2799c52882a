"""Where the buckets of several tables lie in one store. Stored tables depend on it."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opsreg.kernels.embedding.hashing import mixed
from opsreg.ops import hash_buckets

BUCKET = 128
"""The slots in a bucket. Capacities are multiples of it."""
_TABLE_SEED = 0x1E3779B97F4A7C15


def buckets_for(rows: int) -> int:
    """Two slots for each row, so that fewer than one bucket in 10^12 overflows. One never does."""
    return 1 if rows <= BUCKET else 2 * -(-rows // BUCKET)


def capacity_of(buckets: int) -> int:
    return max(buckets // 2, 1) * BUCKET


def seeds_of(ids: Tensor, tables: Tensor | None, seed: Tensor) -> Tensor:
    """What an id's first row and its bucket follow from. Nobody can choose ids to fill a bucket."""
    return ids + (seed if tables is None else seed + tables * _TABLE_SEED)


def places(counts: Sequence[int], device: torch.device) -> Tensor | None:
    """Where each table's buckets go, and then -1. One table's stay in order.

    The tables are shuffled together, so that any range of the store has a fair share of each.
    """
    if len(counts) == 1:
        return None
    total = sum(counts)
    step = next(n for n in itertools.count(total * 618 // 1000) if math.gcd(n, total) == 1)
    order = torch.arange(total + 1, device=device)
    return torch.where(order < total, order * step % total, -1)


def offsets(counts: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(counts)], device=device)


def tables_of_buckets(counts: Sequence[int], device: torch.device) -> Tensor:
    in_order = torch.repeat_interleave(torch.tensor(counts, device="cpu")).to(device)
    moved = places(counts, device)
    return in_order if moved is None else in_order.scatter(0, moved[:-1], in_order)


def buckets_of(
    seeds: Tensor, tables: Tensor | None, offsets: Tensor, places: Tensor | None
) -> Tensor:
    buckets = hash_buckets(seeds, offsets, tables)
    return buckets if places is None else places[buckets]


def ranks_among_equals(buckets: Tensor) -> Tensor:
    """How many earlier entries have each one's bucket."""
    in_order, order = buckets.sort(stable=True)
    ranks = torch.arange(len(order), device=order.device) - torch.searchsorted(in_order, in_order)
    return ranks.scatter(0, order, ranks)


def prints_of(ids: Tensor, tables: Tensor, rows: Tensor) -> Tensor:
    """A hash of each id with its row. Their sum is a table's digest, which deltas carry."""
    words = rows.contiguous().view(torch.int16 if rows.itemsize == 2 else torch.int32)
    factors = mixed(torch.arange(words.shape[1], device=words.device) + 1) | 1
    return mixed(mixed(ids + tables * _TABLE_SEED) + (words * factors).sum(1))
