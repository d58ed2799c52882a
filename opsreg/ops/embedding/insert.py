"""Insertion into the hash table, with eviction."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opsreg.declare import op
from opsreg.errors import ArgumentError
from opsreg.kernels.embedding import insert
from opsreg.kernels.embedding.hashing import tags_of
from opsreg.kernels.embedding.runs import are_admitted, id_runs
from opsreg.ops.embedding.table import (
    INT64,
    SEARCHABLE,
    bucket_bounds,
    expect_table,
    rows_at,
    sample_table,
    search,
)
from opsreg.ops.expect import INTEGERS, at_least
from opsreg.ops.paged.rows import put
from opsreg.registry.entry import Bound
from opsreg.registry.requirements import contiguous

_EMPTY, _EVICTABLE, _KEPT = range(3)


@op(
    "opsreg::hash_insert",
    mutates=("keys", "tags", "scores", "losses", "rows", "sizes", "displaced"),
)
def hash_insert(
    keys: Tensor,
    tags: Tensor,
    scores: Tensor,
    losses: Tensor,
    ids: Tensor,
    buckets: Tensor,
    new_scores: Tensor | None = None,
    evicting: Tensor | None = None,
    rows: Tensor | None = None,
    sizes: Tensor | None = None,
    capacities: Tensor | None = None,
    bucket_tables: Tensor | None = None,
    displaced: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`hash_find`, after adding the ids that are missing. Gives the slots, and which are new.

    In each bucket the least id goes first. It takes the first empty slot, or else that with the
    least of `scores` [buckets, size], and of those the least key. It never evicts an id of the same
    call, nor from a bucket where `evicting` [buckets] is false, and gets -1 if no slot is left.
    `losses` [buckets, 2] counts the evicted and the unplaced. `displaced` [N] gets the key that
    each id evicted, or else the id itself.

    An id's score becomes its `new_scores` [N], or without them grows by 1 each time that it occurs.
    Of equal ids the last gives the score, and only the last is marked as new.

    `rows`, `sizes` and `capacities` come together, where there are more slots than rows. `sizes`
    [tables] counts each table's ids, and `bucket_tables` [buckets] gives each bucket's table, by
    default 0. A table's least missing ids take empty slots until it has `capacities` [tables], and
    its others evict. An empty slot gets the next row, counted from the sum of `sizes`, and an id
    that evicts takes over the row.
    """
    count, size = keys.shape
    order, ids, buckets, is_last, _ = runs = id_runs(ids, buckets, count)
    found, bucket = search(keys, tags, ids, buckets), buckets.long().clamp(max=count - 1)
    is_missing = (found < 0) & (buckets < count)
    admitted = is_missing & is_last
    if sizes is not None and capacities is not None:
        admitted = are_admitted(runs, is_missing, capacities - sizes, bucket_tables)
    begin, end = (torch.searchsorted(buckets, buckets, right=right) for right in (False, True))
    rank, admissions = (
        _count_before(x)[at] - _count_before(x)[begin]
        for x, at in ((is_missing & is_last, slice(-1)), (admitted, end))
    )

    place, kind = _victims(keys, tags, scores, evicting, buckets, found, rank, admissions)
    is_new = is_missing & (kind != _KEPT)
    slots = torch.where(is_new, bucket * size + place, found)
    if new_scores is None:
        run = _count_before(is_last)[:-1]
        uses = torch.searchsorted(run, run, right=True) - torch.searchsorted(run, run)
        score = uses + torch.where(is_new, 0, scores[bucket, found % size])
    else:
        score = new_scores[order]
    if displaced is not None:
        old = torch.where(is_missing & (kind == _EVICTABLE), keys[bucket, place], ids)
        displaced.copy_(old.scatter(0, order, old))
    for column, values in (keys, ids), (tags, tags_of(ids)), (scores, score):
        put(column, torch.where(is_last, slots, -1), values)
    lost = torch.stack([kind == _EVICTABLE, kind == _KEPT], 1) & (is_missing & is_last)[:, None]
    losses.index_add_(0, bucket, lost.long())
    if rows is not None and sizes is not None:
        fills = is_new & is_last & (kind == _EMPTY)
        put(rows, torch.where(fills, slots, -1), (sizes.sum() + _count_before(fills)[:-1]).int())
        table = torch.zeros_like(bucket) if bucket_tables is None else bucket_tables[bucket]
        sizes.index_add_(0, table.long().clamp(0, sizes.shape[0] - 1), fills.long())
    slots = rows_at(slots, rows)
    return slots.scatter(0, order, slots), is_new.scatter(0, order, is_new & is_last)


def _count_before(x: Tensor) -> Tensor:
    """At each entry, and then at the end."""
    return torch.cat([x.new_zeros(1), x]).cumsum(0)


def _victims(
    keys: Tensor,
    tags: Tensor,
    scores: Tensor,
    evicting: Tensor | None,
    buckets: Tensor,
    found: Tensor,
    rank: Tensor,
    admissions: Tensor,
) -> tuple[Tensor, Tensor]:
    """For each of the sorted ids, the `rank`-th place that its bucket gives up, and its kind.

    The bucket gives up no more empty places than `admissions`.
    """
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
    passed_over = ((~is_held).sum(1)[group] - admissions).clamp(min=0)
    rank = rank + passed_over * (rank >= admissions)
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
    rows: Tensor | None,
    sizes: Tensor | None,
    capacities: Tensor | None,
    bucket_tables: Tensor | None,
    displaced: Tensor | None,
) -> tuple[Tensor, Tensor]:
    shapes = expect_table(keys, tags, ids, buckets, rows)
    shapes.define("kinds", 2, "the op")
    shapes.expect("scores", scores, "buckets size", INT64)
    shapes.expect("losses", losses, "buckets kinds", INT64)
    shapes.expect("new_scores", new_scores, "ids", INT64)
    shapes.expect("displaced", displaced, "ids", INT64)
    shapes.expect("evicting", evicting, "buckets", (torch.bool,))
    shapes.expect("sizes", sizes, "tables", INT64)
    shapes.expect("capacities", capacities, "tables", INT64)
    shapes.expect("bucket_tables", bucket_tables, "buckets", INTEGERS)
    if not (rows is None) == (sizes is None) == (capacities is None):
        raise ArgumentError("rows, sizes and capacities must be given together")
    if sizes is not None:
        at_least("the size of sizes", sizes.shape[0], 1)
    return ids.new_empty(ids.shape), ids.new_empty(ids.shape, dtype=torch.bool)


@hash_insert.bounds
def _(sizes: Tensor | None, bucket_tables: Tensor | None, **rest: Any) -> Iterator[Bound]:
    yield from bucket_bounds(**rest)
    if sizes is not None:
        yield Bound("bucket_tables", bucket_tables, sizes.shape[0] - 1, "the last table")


_WRITABLE = [*SEARCHABLE, contiguous("scores", "losses", "rows", "sizes", "displaced")]
hash_insert.kernel("triton", requires=_WRITABLE, replay=True)(insert.forward)


@hash_insert.samples
def _(make: Any) -> Iterator[Any]:
    def sample(buckets: int, size: int, count: int) -> dict[str, Tensor]:
        scores, losses = make.randint(-2, 3, (buckets, size)), make.randint(0, 9, (buckets, 2))
        return sample_table(make, buckets, size, count) | {"scores": scores, "losses": losses}

    given = {"new_scores": make.randint(-5, 2**40, (50,)), "evicting": make.integers(1, 0, 1) > 0}
    yield sample(3, 6, 50) | given
    yield sample(4, 8, 90) | {"displaced": make.randint(0, 9, (90,))}
    for tables in (None, make.integers(1, 0, 2, 1, 0)):
        index = {"rows": make.randint(0, 99, (5, 8)).int(), "bucket_tables": tables}
        room = {"sizes": make.integers(7, 3, 20), "capacities": make.integers(10, 99, 20)}
        yield sample(5, 8, 70) | index | room
    yield sample(3, 128, 30)
    yield sample(1, 16, 0)
