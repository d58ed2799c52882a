"""A hash table of int64 ids, in buckets: finding and erasing."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opsreg.declare import op
from opsreg.kernels.embedding import find
from opsreg.kernels.embedding.hashing import mixed, tags_of, top_bits
from opsreg.ops.expect import INTEGERS, Shapes, at_least, fits_int32
from opsreg.ops.jagged.rows import take
from opsreg.ops.paged.rows import put
from opsreg.registry.entry import Bound
from opsreg.registry.requirements import at_most, contiguous, gpu

INT64 = (torch.int64,)
SEARCHABLE = [gpu(), at_most("keys", 1, find.LARGEST_BUCKET), contiguous("keys", "tags")]


@op("opsreg::hash_buckets")
def hash_buckets(ids: Tensor, bucket_offsets: Tensor, tables: Tensor | None = None) -> Tensor:
    """The bucket of each of `ids` [N], where table t has `bucket_offsets[t]` up to `[t + 1]`.

    `tables` [N] gives each id's table, by default 0. One that does not exist gives -1. A bucket
    holds a range of hashes, so doubling a table splits each in two.
    """
    return buckets_of(ids, bucket_offsets, tables)


def buckets_of(ids: Tensor, bucket_offsets: Tensor, tables: Tensor | None) -> Tensor:
    tables = torch.zeros_like(ids) if tables is None else tables.long()
    known = (tables >= 0) & (tables < bucket_offsets.shape[0] - 1)
    first, end = (take(bucket_offsets.long(), tables + n, known) for n in (0, 1))
    bucket = first + (top_bits(mixed(ids), 32) * (end - first) >> 32)
    return torch.where(end > first, bucket, -1)


@hash_buckets.fake
def _(ids: Tensor, bucket_offsets: Tensor, tables: Tensor | None) -> Tensor:
    shapes = Shapes()
    shapes.expect("ids", ids, "ids", INT64)
    shapes.expect_offsets("bucket_offsets", bucket_offsets)
    shapes.expect("tables", tables, "ids", INTEGERS)
    return ids.new_empty(ids.shape)


hash_buckets.kernel("triton", requires=[gpu()], replay=True)(find.buckets)


@hash_buckets.samples
def _(make: Any) -> Iterator[Any]:
    yield awkward_ids(make, 600), make.offsets(3, 0, 2**23 + 5), make.randint(-1, 4, (600,))
    yield awkward_ids(make, 9), make.offsets(7).int()
    yield make.integers(), make.offsets(1)


@op("opsreg::hash_find")
def hash_find(
    keys: Tensor, tags: Tensor, ids: Tensor, buckets: Tensor, rows: Tensor | None = None
) -> Tensor:
    """The slot of each of `ids` [N] in its bucket `buckets` [N], or -1.

    `keys` [buckets, size] holds the table's ids, and `tags` in int16 some bits of their hashes, or
    0 where a slot is empty. So zeros are an empty table, and every int64 is an id. Slot s is place
    s % size of bucket s // size. A bucket of -1 holds nothing. With `rows` [buckets, size] in
    int32, it gives each slot's row in place of the slot.
    """
    return rows_at(search(keys, tags, ids, buckets), rows)


def rows_at(slots: Tensor, rows: Tensor | None) -> Tensor:
    if rows is None:
        return slots
    size = rows.shape[1]
    return torch.where(slots >= 0, rows[slots.clamp(min=0) // size, slots % size].long(), -1)


def search(keys: Tensor, tags: Tensor, ids: Tensor, buckets: Tensor) -> Tensor:
    count, size = keys.shape
    bucket = buckets.long().clamp(0, count - 1)
    matches = (keys[bucket] == ids[:, None]) & (tags[bucket] == tags_of(ids)[:, None])
    found, place = matches.to(torch.uint8).max(1)
    return torch.where((found > 0) & (bucket == buckets), bucket * size + place, -1)


@op("opsreg::hash_erase", mutates=("keys", "tags"))
def hash_erase(keys: Tensor, tags: Tensor, ids: Tensor, buckets: Tensor) -> Tensor:
    """Empties the slots that `hash_find` gives, and gives them too."""
    slots = search(keys, tags, ids, buckets)
    for column in (keys, tags):
        put(column, slots, column.new_zeros(slots.shape))
    return slots


def expect_table(
    keys: Tensor, tags: Tensor, ids: Tensor, buckets: Tensor, rows: Tensor | None
) -> Shapes:
    shapes = Shapes()
    shapes.expect("keys", keys, "buckets size", INT64)
    shapes.expect("tags", tags, "buckets size", (torch.int16,))
    shapes.expect("rows", rows, "buckets size", (torch.int32,))
    shapes.expect("ids", ids, "ids", INT64)
    shapes.expect("buckets", buckets, "ids", INTEGERS)
    at_least("the slots of keys", keys.numel(), 1)
    fits_int32("the number of buckets", keys.shape[0])
    return shapes


def bucket_bounds(keys: Tensor, buckets: Tensor, **_: Any) -> Iterator[Bound]:
    yield Bound("buckets", buckets, keys.shape[0] - 1, "the last bucket", least=-1)


def awkward_ids(make: Any, count: int) -> Tensor:
    ends = make.integers(0, -1, 2**63 - 1, -(2**63))
    return torch.cat([ends, make.randint(-(2**62), 2**62, (count,))])[:count]


def sample_table(make: Any, buckets: int, size: int, count: int) -> dict[str, Tensor]:
    """Two thirds full. The ids hold repeats, strangers, and keys that follow one with their tag."""
    keys = awkward_ids(make, buckets * size).view(buckets, size)
    tags = tags_of(keys) * (make.randint(0, 3, (buckets, size)) > 0)
    tags[:, 1:3] = tags[:, -1:]
    slots = make.randint(0, buckets * size, (count,))
    slots = torch.where(make.randint(0, 4, (count,)) > 0, slots, slots // size * size + size - 1)
    kind, owners = make.randint(0, 8, (count,)), slots // size
    ids = torch.where(kind < 3, make.randint(-9, 9, (count,)), keys.flatten()[slots])
    return {"keys": keys, "tags": tags, "ids": ids, "buckets": owners.masked_fill(kind == 7, -1)}


def _slots_like_ids(
    keys: Tensor, tags: Tensor, ids: Tensor, buckets: Tensor, rows: Tensor | None = None
) -> Tensor:
    expect_table(keys, tags, ids, buckets, rows)
    return ids.new_empty(ids.shape)


def _samples(make: Any) -> Iterator[Any]:
    yield sample_table(make, 3, 128, 70)
    yield sample_table(make, 5, 6, 41)
    yield sample_table(make, 1, 16, 0)


for _op, _kernel in (hash_find, find.find), (hash_erase, find.erase):
    _op.fake(_slots_like_ids)
    _op.bounds(bucket_bounds)
    _op.kernel("triton", requires=SEARCHABLE, replay=True)(_kernel)

hash_erase.samples(_samples)


@hash_find.samples
def _(make: Any) -> Iterator[Any]:
    yield from _samples(make)
    yield sample_table(make, 4, 8, 50) | {"rows": make.randint(0, 99, (4, 8)).int()}
