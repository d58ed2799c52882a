"""Puts compact copies in the place of a model's dynamic tables, whose sizes no code depends on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from opsreg import ops
from opsreg.errors import PackageError
from opsreg.export.manifest import Table, archive
from opsreg.export.runtime import deltas
from opsreg.export.runtime.table import Room, ServedTable, contents
from opsreg.nn.embedding import journal, layout
from opsreg.nn.embedding.journal import Listing
from opsreg.nn.embedding.store import UNKNOWN, Store
from opsreg.registry.call import dtype_name


@dataclass(frozen=True)
class Snapshot:
    """Of a store, or of the copy of one that a saved program holds."""

    module: Any
    prefixes: tuple[str, ...]
    listing: Listing
    version: int
    gpu_budget: float | None
    """Of a store that is over it."""
    is_embedded: bool


class Frozen(nn.Module):
    """Without its rows it gives NaN, until a loader has lent it them."""

    seed: Tensor
    offsets: Tensor
    ids: Tensor
    tags: Tensor
    rows: Tensor
    weight: Tensor
    rest: Tensor
    split: Tensor

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        names, seed, listing = snapshot.module.names.clone(), snapshot.module.seed, snapshot.listing
        self.settings = getattr(snapshot.module, "settings", None)
        listing = listing if snapshot.is_embedded else Listing(*(x[:0] for x in listing))
        table = ServedTable(listing, len(names), int(seed), Room(seed.device, spare_rows=0))
        others = {"names": names, "frozen_at": seed.new_tensor(snapshot.version)}
        for name, x in (table.tensors() | others).items():
            self.register_buffer(name, x)
        if not snapshot.is_embedded:
            self.split.fill_(-1)

    def forward(self, ids: Tensor, tables: Tensor | None, offsets: Tensor | None) -> Tensor:
        buckets = ops.hash_buckets(layout.seeds_of(ids, tables, self.seed), self.offsets, tables)
        buckets = buckets if tables is None else buckets.masked_fill(tables == UNKNOWN, UNKNOWN)
        held = self.ids, self.tags, self.rows, self.weight, self.rest, self.split
        return ops.embedding_serve(*held, ids, buckets, offsets)


def snapshots(model: nn.Module, embed: bool | None) -> list[Snapshot]:
    """By default they are embedded unless any is over its budget."""
    prefixes: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Store) or "frozen_at" in dict(module.named_buffers(recurse=False)):
            prefixes.setdefault(module, []).append(f"{name}.")
    if embed is None:
        embed = not any(getattr(module, "tiers", None) for module in prefixes)
    return [_snapshot(module, tuple(own), embed) for module, own in prefixes.items()]


def _snapshot(module: Any, prefixes: tuple[str, ...], embed: bool) -> Snapshot:
    if not isinstance(module, Store):
        listing = contents(dict(module.named_buffers()), module.tags != 0)
        return Snapshot(module, prefixes, listing, int(module.frozen_at), None, embed)
    if module.ranks > 1:
        raise PackageError(
            f"{prefixes[0][:-1]} is sharded; load a checkpoint into an unsharded model, "
            "and package that"
        )
    listing, version = journal.listing_of(module, module.weight.dtype), journal.version_of(module)
    budget = module.settings.gpu_budget if module.tiers and not embed else None
    return Snapshot(module, prefixes, listing, version, budget, embed)


@contextmanager
def frozen(model: nn.Module, tables: Sequence[Snapshot]) -> Iterator[list[Tensor]]:
    """Gives the copies' tensors."""

    def put(modules: Sequence[nn.Module]) -> None:
        for table, module in zip(tables, modules, strict=True):
            for prefix in table.prefixes:
                model.set_submodule(prefix[:-1], module)

    try:
        put(copies := [*map(Frozen, tables)])
        yield [x for copy in copies for x in copy.buffers()]
    finally:
        put([table.module for table in tables])


def stored(path: Path, number: int, snapshot: Snapshot) -> Table:
    """Adds to the package what its code does not hold."""
    (ids, tables, rows), module = snapshot.listing, snapshot.module
    device, content = module.seed.device, deltas.bytes_of(rows)
    place = archive.find(path, content) if snapshot.is_embedded else None
    return Table(
        prefixes=snapshot.prefixes,
        names=tuple(module.names.tolist()),
        seed=int(module.seed),
        version=snapshot.version,
        digest=int(journal.prints_of(ids.to(device), tables.to(device), rows, rows.dtype).sum()),
        dtype=dtype_name(rows.dtype),
        dim=rows.shape[1],
        size=len(ids),
        ids=archive.add(path, f"tables/{number}.ids", deltas.bytes_of(torch.stack([ids, tables]))),
        rows=place or archive.add(path, f"tables/{number}.rows", content),
        is_embedded=snapshot.is_embedded,
    )
