"""Readies a loaded package's new tables and weights, and then puts them in place all at once."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsreg._torch import packages
from opsreg.errors import ArgumentError, DeltaError, PackageError
from opsreg.export.manifest import Manifest, Table, archive
from opsreg.export.runtime import deltas, weights
from opsreg.export.runtime.table import TENSORS, Room, ServedTable
from opsreg.nn.embedding import saved
from opsreg.nn.embedding.batches import in_parts
from opsreg.nn.embedding.journal import Listing, prints_of
from opsreg.registry.call import dtype_name

_MOST_EMBEDDED_UNDER_A_BUDGET = 64 << 20


@dataclass(frozen=True)
class _Held:
    described: Table
    """With the seed, version and digest that it has now."""
    table: ServedTable


class Update(NamedTuple):
    dense: Mapping[str, Tensor]
    held: Sequence[_Held]
    commits: Sequence[Callable[[], None]]
    written: int


class Updates:
    """For one thread at a time. Only `commit` must keep requests out."""

    def __init__(self, manifest: Manifest, loader: Any, path: Path, room: Room) -> None:
        self._manifest, self._loader, self._device = manifest, loader, room.device
        self._compiled, self._written = set(loader.get_constant_fqns()), 0
        self._held = _loaded(manifest.tables, path, room)
        # Torch never lets go of a tensor that it is lent. So these stay, and their memory changes.
        self._aliases: dict[str, Any] = {}
        for held in self._held:
            self._aliases |= {name: x.detach() for name, x in self._constants(held).items()}
        packages.lend_constants(loader, self._aliases)
        weakref.finalize(self, packages.take_back, [*self._aliases.values()]).atexit = False

    def of_state_dict(self, state: Mapping[str, Tensor]) -> Update:
        weights.require_mapping(state)
        prefixes = tuple(prefix for table in self._manifest.tables for prefix in table.prefixes)
        dense = {k: x for k, x in state.items() if not str(k).startswith(prefixes)}
        staged = self._staged(dense) if dense or not state else {}
        return Update(staged, [self._restored(x, state) for x in self._held], [], self._written)

    def of_delta(self, path: Path) -> Update:
        delta = deltas.read(path)
        outer = _outer_prefix(self._manifest.tables, delta.changes)
        keys = [_key_of(held.described, delta, outer, path) for held in self._held]
        if extra := [key for key in delta.changes if key not in keys]:
            problem = "lacks" if self._manifest.format > 2 else "cannot change; build it again"
            raise DeltaError(
                f"{path} has the table {_named(extra[0])}, which the package {problem}"
            )
        given = [
            (x, delta.changes[k], delta.listings[k]) for x, k in zip(self._held, keys, strict=True)
        ]
        for held, change, listing in given:
            _require_same_table(held.described, change, listing, path)
        if delta.written == self._written:
            raise DeltaError(f"{path} is repeated: the package has just taken it")
        if delta.written < self._written:
            raise DeltaError(f"{path} is repeated or out of order: the package has a later one")
        dense = {outer + name: x for name, x in delta.dense.items()}
        try:
            staged = self._staged(dense) if dense else {}
        except ArgumentError as error:
            raise DeltaError(f"{path} is from another model: its {error}") from None
        plans = [self._planned(*one, path) for one in given]
        commits = [commit for _, commit in plans if commit]
        return Update(staged, [held for held, _ in plans], commits, delta.written)

    def commit(self, update: Update) -> bool:
        """Gives whether any tensor has moved. The device must be idle."""
        if update.dense:
            packages.replace_constants(self._loader, update.dense)
        for commit in update.commits:
            commit()
        pairs = zip(update.held, self._held, strict=True)
        moved = [new for new, old in pairs if new.table is not old.table]
        for name, x in (item for held in moved for item in self._constants(held).items()):
            self._aliases[name].set_(x)
        if moved:  # It has noted their addresses.
            packages.lend_constants(self._loader, self._aliases)
        self._held, self._written = list(update.held), update.written
        return bool(moved)

    def _staged(self, dense: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return weights.staged(dense, self._manifest.weights, self._compiled, self._device)

    def _constants(self, held: _Held) -> dict[str, Tensor]:
        names = ((prefix + name, name) for prefix in held.described.prefixes for name in TENSORS)
        return {key: getattr(held.table, name) for key, name in names if key in self._compiled}

    def _restored(self, held: _Held, state: Mapping[str, Tensor]) -> _Held:
        old, like = held.described, held.table.weight
        prefix = next((p for p in old.prefixes if any(str(k).startswith(p) for k in state)), None)
        if prefix is None:
            return held
        given = {k.removeprefix(prefix): x for k, x in state.items() if k.startswith(prefix)}
        tables, ids, scores, rows = saved.contents(given, prefix, old.names, old.dim)
        order, weight = scores.argsort(descending=True, stable=True), given["weight"].flatten(0, -2)
        values = in_parts(weight.__getitem__, rows[order].to(weight.device), like, "cpu")
        listing = Listing(ids[order].to(self._device), tables[order].to(self._device), values)
        new = replace(
            old, seed=int(given["seed"]), version=int(given["lookups"] + given["steps"]),
            digest=int(prints_of(*listing, like.dtype).sum()),
        )  # fmt: skip
        return _Held(new, ServedTable(listing, len(new.names), new.seed, held.table.room))

    def _planned(
        self, held: _Held, change: deltas.Change, listing: Listing, path: Path
    ) -> tuple[_Held, Callable[[], None] | None]:
        old, table = held.described, held.table
        at = f"its table {_named(old.prefixes[0])}"
        # A trainer that has gone back to a checkpoint writes a whole table of a lower version.
        if change.until < old.version and not (change.since is None and self._written):
            raise DeltaError(
                f"{path} is out of order: {at} is at version {change.until}, "
                f"but the package's is already at {old.version}"
            )
        new = replace(old, version=change.until, digest=change.digest)
        if change.since is None:
            return _Held(new, ServedTable(listing, len(old.names), old.seed, table.room)), None
        if change.since > old.version:
            raise DeltaError(
                f"{path} is out of order: {at} starts from version {change.since}, but the "
                f"package's is at {old.version}; apply the deltas before it, or a whole one"
            )
        found = table.found(listing)
        if (old.digest - table.digest_of(*found) - change.untouched) % 2**64:
            raise DeltaError(
                f"{path} does not follow from the package's rows: {at} is from another run, or a "
                "delta before it is missing; apply a whole one"
            )
        commit = table.planned(*found)
        return _Held(new, table if commit else table.grown(*found)), commit


def _loaded(tables: Sequence[Table], path: Path, room: Room) -> list[_Held]:
    """They share a budget in proportion to their sizes."""
    sizes = [(t.size + 1) * t.dim * getattr(torch, t.dtype).itemsize for t in tables]
    embedded = sum(size for size, table in zip(sizes, tables, strict=True) if table.is_embedded)
    if room.gpu_budget is not None and embedded > _MOST_EMBEDDED_UNDER_A_BUDGET:
        raise PackageError(
            f"{path} cannot keep to gpu_budget, as its code holds {embedded >> 20} MiB of rows; "
            "package it with embed_tables=False"
        )
    held = []
    for table, size in zip(tables, sizes, strict=True):
        ids = torch.empty(2, table.size, dtype=torch.int64, device="cpu")
        rows = ids.new_empty(table.size, table.dim, dtype=getattr(torch, table.dtype))
        for x, place in (ids, table.ids), (rows, table.rows):
            archive.read_into(deltas.bytes_of(x), path, place)
        own = room._replace(gpu_budget=room.gpu_budget and room.gpu_budget * (size / sum(sizes)))
        served = ServedTable(Listing(ids[0], ids[1], rows), len(table.names), table.seed, own)
        held.append(_Held(table, served))
    return held


def _outer_prefix(tables: Sequence[Table], keys: Iterable[str]) -> str:
    """What the package's names have before the delta's, as a scorer's have before its ranker's."""
    own, keys = {prefix for table in tables for prefix in table.prefixes}, list(keys)
    outers = {p.removesuffix(k) for p in own for k in keys[:1] if f".{p}".endswith(f".{k}")}
    return min((x for x in outers if all(x + key in own for key in keys)), key=len, default="")


def _key_of(table: Table, delta: deltas.Delta, outer: str, path: Path) -> str:
    if (key := next((key for key in delta.changes if outer + key in table.prefixes), None)) is None:
        name = _named(table.prefixes[0])
        raise DeltaError(f"{path} is from another model: it lacks the table {name}")
    return key


def _require_same_table(table: Table, change: deltas.Change, listing: Listing, path: Path) -> None:
    name, rows = _named(table.prefixes[0]), listing.rows
    if (change.seed, *change.names, *rows.shape[1:]) != (table.seed, *table.names, table.dim):
        raise DeltaError(f"{path} is from another table than the package's {name}")
    if dtype_name(rows.dtype) != table.dtype:
        raise DeltaError(
            f"{path} has rows in {dtype_name(rows.dtype)}, but the package's {name} is in "
            f"{table.dtype}; give the DeltaWriter that dtype"
        )


def _named(prefix: str) -> str:
    return f"'{prefix.removesuffix('.')}'"
