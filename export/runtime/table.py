"""A dynamic table as a package reads it. Serving needs no Triton, so this is plain PyTorch."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from opsreg.errors import PackageError
from opsreg.kernels.embedding.hashing import tags_of
from opsreg.nn.embedding import layout, pinned
from opsreg.nn.embedding.batches import in_parts
from opsreg.nn.embedding.journal import Listing, prints_of
from opsreg.nn.embedding.layout import BUCKET
from opsreg.ops.embedding.table import buckets_of, search

TENSORS = ("seed", "offsets", "ids", "tags", "rows", "weight", "rest", "split")
"""What compiled code reads. All but the first two are `embedding_serve`'s."""

_SEARCHED = 2**16
"""At once, as each id is compared with a whole bucket."""

_Writes = list[tuple[Tensor, Tensor, Tensor]]
"""Each is a tensor, places along its first axis, and their values."""


class Room(NamedTuple):
    device: torch.device
    spare_rows: int | None = None
    """For each table. By default a quarter of those that it holds, and 1,024 more."""
    gpu_budget: float | None = None


class ServedTable:
    """The first `split` rows are on the device, and the others in pinned host memory."""

    def __init__(self, listing: Listing, table_count: int, seed: int, room: Room) -> None:
        """The first rows of `listing` are the likeliest to be read."""
        self.room, device, spare = room, room.device, room.spare_rows
        ids, tables = listing.ids.to(device), listing.tables.to(device)
        sizes = tables.bincount(minlength=table_count).tolist()
        capacities = [n + (n // 4 + 1024 if spare is None else spare) for n in sizes]
        counts = [layout.buckets_for(n) for n in capacities]
        (size, dim), dtype = listing.rows.shape, listing.rows.dtype
        self._split = self._capacity = sum(capacities)
        if self._capacity >= 2**31:
            raise PackageError(f"a table would have {self._capacity:,} rows, but may have 2^31 - 1")
        if room.gpu_budget is not None:
            self._split = min(self._split, int(room.gpu_budget // (dim * dtype.itemsize)))
        # The compiler would take a size of 1 for one that never changes.
        shape, others = (max(sum(counts), 2), BUCKET), self._capacity - self._split
        self.seed, self.offsets = ids.new_tensor(seed), layout.offsets(counts, device)
        self.ids, self.tags = ids.new_zeros(shape), ids.new_zeros(shape, dtype=torch.int16)
        self.rows, self.split = (
            ids.new_zeros(shape, dtype=torch.int32),
            ids.new_tensor([self._split]),
        )
        self.weight = ids.new_zeros(max(self._split, 2), dim, dtype=dtype)
        self.rest = self.weight.new_zeros(2, dim)
        if others:
            self.rest = pinned.zeros((max(others, 2), dim), dtype, device).on_device

        buckets = self._buckets(ids, tables)
        if ((lanes := layout.ranks_among_equals(buckets)) >= BUCKET).any():
            raise PackageError("the ids of a table crowd one bucket; it may repeat some")
        slots, first = buckets * BUCKET + lanes, min(size, self._split)
        self.ids.view(-1)[slots], self.tags.view(-1)[slots] = ids, tags_of(ids)
        self.rows.view(-1)[slots] = torch.arange(size, dtype=torch.int32, device=device)
        self.weight[:first], self.rest[: size - first] = listing.rows[:first], listing.rows[first:]
        self._used, self._freed = size, ids.new_empty(0)
        self._slots = ids.new_full((self._split if others else 0,), -1)
        """With two tiers, the slot of each row on the device."""
        self._slots[:first] = slots[: first if others else 0]
        self._hand = 0
        """The rows before it, going round, are the next to leave the device."""

    def tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in TENSORS}

    def found(self, listing: Listing) -> tuple[Listing, Tensor]:
        """It with its ids and tables on the device, and their slots or -1."""
        ids, tables = listing.ids.to(self.room.device), listing.tables.to(self.room.device)
        parts = zip(ids.split(_SEARCHED), self._buckets(ids, tables).split(_SEARCHED), strict=True)
        slots = torch.cat([search(self.ids, self.tags, *part) for part in parts])
        return Listing(ids, tables, listing.rows), slots

    def digest_of(self, listing: Listing, slots: Tensor) -> int:
        """Of those among its ids that this table has, with the rows that they have here."""
        held, read = (slots >= 0).nonzero()[:, 0], partial(_rows_at, self.tensors())
        rows = in_parts(read, self._places(slots[held]), self.weight, self.room.device)
        return int(prints_of(listing.ids[held], listing.tables[held], rows, rows.dtype).sum())

    def planned(self, listing: Listing, slots: Tensor) -> Callable[[], None] | None:
        """What makes these changes, with no wait for the device. None if they do not fit."""
        count = len(listing.rows)
        erased, slots = slots[count:][slots[count:] >= 0], slots[:count].clone()
        new, gone = (slots < 0).nonzero()[:, 0], self._places(erased)
        ids, free = listing.ids[new], torch.cat([gone, self._freed])
        used = self._used + max(len(new) - len(free), 0)
        empties = self._empty_slots(self._buckets(ids, listing.tables[new]))
        if used > self._capacity or (empties < 0).any():
            return None
        free = torch.cat([free, torch.arange(self._used, used, device=free.device)])
        places = self._places(slots)
        slots[new], places[new] = empties, free[: len(new)]
        writes = [(self.tags.view(-1), erased, self.tags.new_zeros(()))]
        writes += (self.ids.view(-1), empties, ids), (self.tags.view(-1), empties, tags_of(ids))
        hand = self._promote(writes, slots, places, gone) if len(self._slots) else 0
        rows, is_first = listing.rows.to(self.room.device), places < self._split
        writes.append((self.rows.view(-1), slots, places.int()))
        writes.append((self.weight, places[is_first], rows[is_first]))
        writes.append((self.rest, places[~is_first] - self._split, rows[~is_first]))

        def commit() -> None:
            for x, at, values in (write for write in writes if len(write[1])):
                x[at] = values
            self._used, self._freed, self._hand = used, free[len(new) :], hand

        return commit

    def grown(self, listing: Listing, slots: Tensor) -> "ServedTable":
        """Another table, with these changes and the default room to spare."""
        is_kept = self.tags != 0
        is_kept.view(-1)[slots[slots >= 0]] = False
        pairs = zip(listing, contents(self.tensors(), is_kept), strict=True)
        both = Listing(*(torch.cat([new[: len(listing.rows)].cpu(), old]) for new, old in pairs))
        room = self.room._replace(spare_rows=None)
        return ServedTable(both, len(self.offsets) - 1, int(self.seed), room)

    def _promote(self, writes: _Writes, slots: Tensor, places: Tensor, gone: Tensor) -> int:
        """Rows that training changed are those in use, so they trade `places` with older ones."""
        count = min(len(places), self._split)
        window = (self._hand - 1 - torch.arange(count, device=places.device)) % self._split
        is_spoken_for = torch.isin(window, torch.cat([places, gone])) | (self._slots[window] < 0)
        coming = (places >= self._split).nonzero()[:, 0]
        leaving = window[~is_spoken_for][: len(coming)]
        vacated = places[coming := coming[: len(leaving)]]
        places[coming] = leaving
        is_first = places < self._split
        writes.append((self.rows.view(-1), self._slots[leaving], vacated.int()))
        writes.append((self.rest, vacated - self._split, self.weight[leaving]))
        writes.append((self._slots, gone[gone < self._split], gone.new_full((), -1)))
        writes.append((self._slots, places[is_first], slots[is_first]))
        return int(leaving[-1]) if len(leaving) else (self._hand - count) % self._split

    def _buckets(self, ids: Tensor, tables: Tensor) -> Tensor:
        return buckets_of(layout.seeds_of(ids, tables, self.seed), self.offsets, tables)

    def _empty_slots(self, buckets: Tensor) -> Tensor:
        """Another for each entry, or -1."""
        slots, ranks = [], layout.ranks_among_equals(buckets)
        for bucket, rank in zip(buckets.split(_SEARCHED), ranks.split(_SEARCHED), strict=True):
            empties = (self.tags[bucket] == 0).cumsum(1, dtype=torch.int32)
            lane = (empties <= rank[:, None]).sum(1)
            slots.append(torch.where(lane < BUCKET, bucket * BUCKET + lane, -1))
        return torch.cat(slots)

    def _places(self, slots: Tensor) -> Tensor:
        return self.rows.view(-1)[slots].long()


def contents(tensors: Mapping[str, Tensor], is_wanted: Tensor) -> Listing:
    """Of those slots, in the order of their rows."""
    buckets, lanes = is_wanted.nonzero(as_tuple=True)
    places, order = tensors["rows"][buckets, lanes].long().sort()
    tables = torch.searchsorted(tensors["offsets"], buckets[order], right=True) - 1
    rows = in_parts(partial(_rows_at, tensors), places, tensors["weight"], "cpu")
    return Listing(tensors["ids"][buckets, lanes][order].cpu(), tables.cpu(), rows)


def _rows_at(tensors: Mapping[str, Tensor], places: Tensor) -> Tensor:
    beyond = places - tensors["split"]
    first, rest = tensors["weight"][places * (beyond < 0)], tensors["rest"][beyond.clamp(min=0)]
    return torch.where(beyond[:, None] < 0, first, rest)
