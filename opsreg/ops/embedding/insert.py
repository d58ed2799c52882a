"""Insertion into the hash table, with eviction."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opsreg.declare import op
from opsreg.kernels.embedding import insert
from opsreg.kernels.embedding.hashing import tags_of
from opsreg.kernels.embedding.runs import id_runs
from opsreg.ops.embedding.table import (
    INT64,
    SEARCHABLE,
    bucket_bounds,
    expect_table,
    sample_table,
    search,
)
from opsreg.ops.paged.rows import put
from opsreg.registry.requirements import contiguous

_EMPTY, _EVICTABLE, _KEPT = range(3)


@op("opsreg::hash_insert", mutates=("keys", "tags", "scores", "losses"))
def hash_insert(
    keys: Tensor,
    tags: Tensor,
    scores: Tensor,
    losses: Tensor,
    ids: Tensor,
    buckets: Tensor,
    new_scores: Tensor | None = None,
    evicting: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`hash_find`, after adding the ids that are missing. Gives the slots, and which are new.

    In each bucket the least id goes first. It takes the first empty slot, or else that with the
    least of `scores` [buckets, size], and of those the least key. It never evicts an id of the same
    call, nor from a bucket where `evicting` [buckets] is false, and gets -1 if no slot is left.
    `losses` [buckets, 2] counts the evicted and the unplaced.

    An id's score becomes its `new_scores` [N], or without them grows by 1 each time that it occurs.
    Of equal ids the last gives the score, and only the last is marked as new.
    """
    count, size = keys.shape
    order, ids, buckets, is_last = id_runs(ids, buckets, count)
    found, bucket = search(keys, tags, ids, buckets), buckets.long().clamp(max=count - 1)
    is_missing = (found < 0) & (buckets < count)
    earlier = _count_before(is_missing & is_last)
    rank = earlier - earlier[torch.searchsorted(buckets, buckets)]

    place, kind = _victims(keys, tags, scores, evicting, buckets, found, rank)
    is_new = is_missing & (kind != _KEPT)
    slots = torch.where(is_new, bucket * size + place, found)
    if new_scores is None:
        run = _count_before(is_last)
        uses = torch.searchsorted(run, run, right=True) - torch.searchsorted(run, run)
        score = uses + torch.where(is_new, 0, scores[bucket, found % size])
    else:
        score = new_scores[order]
    for column, values in (keys, ids), (tags, tags_of(ids)), (scores, score):
        put(column, torch.where(is_last, slots, -1), values)
    lost = torch.stack([kind == _EVICTABLE, kind == _KEPT], 1) & (is_missing & is_last)[:, None]
    losses.index_add_(0, bucket, lost.long())
    return slots.scatter(0, order, slots), is_new.scatter(0, order, is_new & is_last)


def _count_before(x: Tensor) -> Tensor:
    return x.cumsum(0) - x.long()


def _victims(
    keys: Tensor,
    tags: Tensor,
    scores: Tensor,
    evicting: Tensor | None,
    buckets: Tensor,
    found: Tensor,
    rank: Tensor,
) -> tuple[Tensor, Tensor]:
    """For each of the sorted ids, the `rank`-th place that its bucket gives up, and its kind."""
    count, size = keys.shape
    at = torch.arange(buckets.shape[0], device=keys.device)
    group = (torch.searchsorted(buckets, buckets) == at).cumsum(0) - 1
    groups = torch.sym_min(buckets.shape[0], count) + 1
    touched = at.new_zeros(groups).scatter(0, group, buckets.long()).clamp(max=count - 1)

    is_held = tags[touched] != 0
    kinds = torch.where(is_held, _EVICTABLE, _EMPTY)
    if evicting is not None:
        kinds = kinds.masked_fill(is_held & ~evicting[touched, None], _KEPT)
    uses = torch.zeros_like(kinds).index_put((group, found % size), (found >= 0).long(), True)
    kinds = kinds.masked_fill(uses > 0, _KEPT)
    places = torch.arange(size, device=keys.device).expand_as(kinds)
    for by in (keys[touched] * is_held, scores[touched] * is_held, kinds):
        places = places.gather(1, by.gather(1, places).argsort(dim=1, stable=True))
    place = places[group, rank.clamp(max=size - 1)]
    return place, kinds[group, place].masked_fill(rank >= size, _KEPT)


@hash_insert.fake
def _(
    keys: Tensor,
    tags: Tensor,
    scores: Tensor,
    losses: Tensor,
    ids: Tensor,
    buckets: Tensor,
    new_scores: Tensor | None,
    evicting: Tensor | None,
) -> tuple[Tensor, Tensor]:
    shapes = expect_table(keys, tags, ids, buckets)
    shapes.define("kinds", 2, "the op")
    shapes.expect("scores", scores, "buckets size", INT64)
    shapes.expect("losses", losses, "buckets kinds", INT64)
    shapes.expect("new_scores", new_scores, "ids", INT64)
    shapes.expect("evicting", evicting, "buckets", (torch.bool,))
    return ids.new_empty(ids.shape), ids.new_empty(ids.shape, dtype=torch.bool)


hash_insert.bounds(bucket_bounds)
hash_insert.kernel("triton", requires=[*SEARCHABLE, contiguous("scores", "losses")])(insert.forward)


@hash_insert.samples
def _(make: Any) -> Iterator[Any]:
    def sample(buckets: int, size: int, count: int) -> dict[str, Tensor]:
        scores, losses = make.randint(-2, 3, (buckets, size)), make.randint(0, 9, (buckets, 2))
        return sample_table(make, buckets, size, count) | {"scores": scores, "losses": losses}

    given = {"new_scores": make.randint(-5, 2**40, (50,)), "evicting": make.integers(1, 0, 1) > 0}
    yield sample(3, 6, 50) | given
    yield sample(4, 8, 90)
    yield sample(3, 128, 30)
    yield sample(1, 16, 0)
