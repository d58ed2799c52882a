"""What has changed in a store since a mark."""

from typing import NamedTuple

import torch
from torch import Tensor

from opsreg.kernels.embedding.runs import id_runs
from opsreg.nn.embedding import layout
from opsreg.nn.embedding.batches import in_parts, parts_of
from opsreg.nn.embedding.storage import Rows
from opsreg.nn.embedding.store import Store

_LEAST_COMPACTED = 2**23


class Listing(NamedTuple):
    """Ids with their tables and rows, on the host. Those after the last row are erased."""

    ids: Tensor
    tables: Tensor
    rows: Tensor


def version_of(store: Store) -> int:
    """It rises with training, and a checkpoint holds it."""
    return int(store.lookups + store.steps)


def listing_of(store: Store, dtype: torch.dtype) -> Listing:
    """All ids, from the last that would be evicted. Of a sharded store, only rank 0 gets them."""
    held = store.held()._replace(state=None, last_steps=None)
    held = store.sent(held, torch.zeros_like(held.ids), torch.device("cpu"))
    order = held.scores.argsort(descending=True, stable=True)
    rows = _on_host(held.weight, order, dtype)
    return Listing(held.ids[order].cpu(), held.tables[order].cpu(), rows)


def prints_of(ids: Tensor, tables: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """`layout.prints_of` on the device of `ids`, with little memory."""
    parts = zip(*(parts_of(x, rows) for x in (ids, tables, rows)), strict=True)
    return torch.cat([layout.prints_of(a, b, x.to(ids.device, dtype)) for a, b, x in parts])


def _on_host(weight: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    like = weight.new_empty(0, weight.shape[1], dtype=dtype)
    return in_parts(weight.__getitem__, rows.to(weight.device), like, "cpu")


class Journal:
    """The store tells it of each id that it writes, for as long as anybody holds it.

    It also keeps a hash of each row as of the last `changes`, so that the store's digest follows
    from the changed rows alone.
    """

    def __init__(self, store: Store, dtype: torch.dtype | None) -> None:
        self.store, self._dtype = store, dtype
        self._prints: Tensor | None = None
        self._digest = store.ids.new_zeros(())
        self._hash_all()
        self.mark()
        store.journals.add(self)

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype or self.store.weight.dtype

    def mark(self) -> None:
        self.version, self.is_lost = version_of(self.store), False
        """Whether only the whole table can say what has changed."""
        self._entries: list[tuple[Tensor, Tensor | None, Tensor | None]] = []
        self._room = _LEAST_COMPACTED

    def note(self, ids: Tensor, tables: Tensor | None, which: Tensor | None) -> None:
        """These ids, or `which` of them, may have come, changed or gone."""
        if self.is_lost:
            return
        self._entries.append((ids, tables, which))
        self._room -= max(len(ids), _LEAST_COMPACTED >> 12)
        if self._room < 0:
            ids, tables = self._distinct(*self._noted())
            self._entries, self._room = [(ids, tables, None)], max(len(ids), _LEAST_COMPACTED)
            if len(ids) > 2 * len(self.store.weight):
                self.note_replacement()

    def note_erased(self, rows: Tensor) -> Tensor | None:
        """Gives what the store must move with its rows."""
        if self._prints is not None and self._prints.device == rows.device:
            self._digest = self._digest - self._prints[rows].sum()
        else:
            self.note_moves()
        return self._prints

    def note_moves(self) -> None:
        self._prints = None

    def note_replacement(self) -> None:
        self.is_lost, self._entries, self._prints = True, [], None

    def changes(self) -> tuple[Listing, int]:
        """Since the mark, for rank 0. And the digest of all other rows."""
        store = self.store
        ids, tables = self._distinct(*store.at_home(*self._distinct(*self._noted())))
        rows = store.find(ids, tables)
        held, gone = ((ids[x], tables[x]) for x in (rows >= 0, rows < 0))
        like = store.weight.new_empty(0, store.settings.dim, dtype=self.dtype)
        weight = in_parts(store.read, rows := rows[rows >= 0], like, store.roomy_device)
        prints = prints_of(*held, weight, self.dtype)
        if self._prints is None or self._prints.device != rows.device:
            self._hash_all()
        else:
            self._digest = self._digest + (prints - self._prints[rows]).sum()
            self._prints[rows] = prints
        first = self._on_first_rank(*held, weight)
        last = self._on_first_rank(*gone, weight.new_zeros(len(gone[0]), 1))
        ids, tables = torch.cat([first.ids, last.ids]), torch.cat([first.tables, last.tables])
        untouched = store.summed_over_ranks(self._digest - prints.sum())
        return Listing(ids, tables, first.rows), int(untouched)

    def whole(self) -> Listing:
        self._hash_all()
        return listing_of(self.store, self.dtype)

    def digest(self) -> int:
        """As of the last `changes` or `whole`."""
        return int(self.store.summed_over_ranks(self._digest))

    def _on_first_rank(self, ids: Tensor, tables: Tensor, weight: Tensor) -> Listing:
        owners, host = torch.zeros_like(ids), torch.device("cpu")
        rows = self.store.sent(Rows(tables, ids, owners, weight, None), owners, host)
        return Listing(rows.ids.cpu(), rows.tables.cpu(), rows.weight.cpu())

    def _hash_all(self) -> None:
        held = self.store.held()
        with torch.inference_mode(False):
            self._prints = prints = held.ids.new_zeros(len(self.store.weight))
        prints[: len(held.ids)] = prints_of(held.ids, held.tables, held.weight, self.dtype)
        self._digest = prints.sum()

    def _noted(self) -> tuple[Tensor, Tensor]:
        none = self.store.ids.new_empty(0)
        parts = [(none, none)]
        for ids, tables, which in self._entries:
            pair = ids, torch.zeros_like(ids) if tables is None else tables.long()
            ids, tables = (x.to(none.device) for x in pair)
            parts.append(
                (ids, tables if which is None else tables.where(which.to(none.device), -1))
            )
        ids, tables = map(torch.cat, zip(*parts, strict=True))
        return ids[tables >= 0], tables[tables >= 0]

    def _distinct(self, ids: Tensor, tables: Tensor) -> tuple[Tensor, Tensor]:
        runs = id_runs(ids, tables, len(self.store.buckets))
        return runs.ids[runs.is_last], runs.buckets[runs.is_last].long()
