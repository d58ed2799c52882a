"""What tables keep of a training step: its lookups, and the gradients of their rows."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from opsreg import ops
from opsreg.kernels.embedding.runs import id_runs
from opsreg.ops.ranges import wide


class Lookup(NamedTuple):
    ids: Tensor
    tables: Tensor | None
    scores: Tensor | None


class Batch(NamedTuple):
    ids: Tensor
    tables: Tensor | None
    """An entry of -1 stands for no id."""
    grads: Tensor
    sources: Tensor | None
    """Each id's row of `grads`, if they are pooled."""


Kept = TypeVar("Kept", Lookup, Batch)
_PART_BYTES = 1 << 26


def whole_of(x: Any) -> Tensor:
    """A `DTensor` is gathered, which all its ranks must ask for."""
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def rows_in_a_part(like: Tensor) -> int:
    return max(_PART_BYTES // max(like.shape[1:].numel() * like.itemsize, 1), 1)


def parts_of(x: Tensor, like: Tensor) -> Sequence[Tensor]:
    """Short enough that as many rows of `like` take little memory."""
    return x.split(rows_in_a_part(like))


def in_parts(
    read: Callable[[Tensor], Tensor], rows: Tensor, like: Tensor, device: torch.device | str
) -> Tensor:
    """`read(rows)` on `device`, as rows like those of `like`, with no other whole copy."""
    whole = like.new_empty(len(rows), *like.shape[1:], device=device)
    for room, part in zip(parts_of(whole, like), parts_of(rows, like), strict=True):
        room.copy_(read(part))
    return whole


def distinct(ids: Tensor, tables: Tensor, table_count: int) -> tuple[Tensor, Tensor]:
    """The last entry of each id, in order, and each entry's place among those. It reads sizes.

    Entries of no table have none, and get their table as their place.
    """
    runs = id_runs(ids, tables, table_count)
    lasts, by_entry = runs.order[runs.is_last & (runs.buckets < table_count)].sort()
    places = torch.cat([by_entry.argsort(), by_entry.new_zeros(1)])
    places = places[(runs.is_last.cumsum(0) - runs.is_last.long()).clamp(max=len(lasts))]
    return lasts, torch.where(tables < 0, tables, places.scatter(0, runs.order, places))


def moved(kept: Kept, device: torch.device) -> Kept:
    return type(kept)(*(None if x is None else x.to(device) for x in kept))  # type: ignore[arg-type]


def joined(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    starts = itertools.accumulate((len(batch.grads) for batch in batches), initial=0)
    parts = []
    for (ids, tables, grads, sources), start in zip(batches, starts, strict=False):
        sources = torch.arange(len(ids), device=ids.device) if sources is None else sources
        tables = torch.zeros_like(ids) if tables is None else tables
        parts.append((ids, tables, grads, sources + start * (sources >= 0)))
    return Batch(*map(torch.cat, zip(*parts, strict=True)))


def summed_by_id(batch: Batch, table_count: int) -> Batch:
    """Each id once, and then entries for no id, so that no size is read from the device."""
    ids, tables, grads, sources = batch
    count = len(ids)
    runs = id_runs(ids, torch.zeros_like(ids) if tables is None else tables, table_count)
    run = runs.is_last.cumsum(0) - runs.is_last.long()
    sums = grads.new_zeros(1, count + 1, grads.shape[1], dtype=wide(grads.dtype))
    is_known = runs.buckets < table_count
    ops.embedding_update(
        sums, run.scatter(0, runs.order, run.where(is_known, -1)), grads, lr=1.0, sources=sources
    )
    last = run.where(runs.is_last & is_known, count)
    ids = ids.new_zeros(count + 1).scatter_(0, last, runs.ids)
    tables = torch.full_like(ids, -1).scatter_(0, last, runs.buckets.long())
    tables[count:] = -1
    return Batch(ids, tables, sums[0].neg_(), None)
