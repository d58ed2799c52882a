"""Writes what training has changed, for the packages that serve a model."""

import os
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from opsreg.errors import ArgumentError, DeltaError
from opsreg.export.runtime import deltas
from opsreg.nn.embedding.batches import whole_of
from opsreg.nn.embedding.journal import Journal, Listing, version_of
from opsreg.nn.embedding.tables import Tables
from opsreg.ops.expect import FLOATS, one_of

_MARKER = "number_among_the_stores"


class DeltaWriter:
    """Marks the model as it is now. Each `write` has what changed since the mark, and moves it.

    A package that was built at the mark, or at any time before that `write`, can `apply` the file.
    With sharded tables or weights every rank makes each call, and the first writes the file.

    Args:
        dtype: of the package's rows, if that is not the tables' own.
    """

    def __init__(self, model: nn.Module, *, dtype: torch.dtype | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise ArgumentError(
                f"model is of type {type(model).__name__}, but must be an nn.Module"
            )
        one_of("dtype", dtype, (None, *FLOATS))
        self._model, self._dtype, self._written = model, dtype, 0
        tables = [module for module in model.modules() if isinstance(module, Tables)]
        self._journals = {module: Journal(module.settled(), dtype) for module in tables}

    @torch.no_grad()
    def write(
        self, path: str | os.PathLike[str], *, dense: bool = True, whole: bool = False
    ) -> Path:
        """The file appears whole or not at all. If it fails, the mark stays.

        Args:
            dense: whether it has the model's other weights too.
            whole: whether it has all rows, so that it follows any earlier state of the tables. It
                does by itself for a table that was loaded, cast or sharded since the mark.
        """
        path, changes, listings = Path(path), {}, {}
        prefixes, weights = self._state()
        for tables, prefix in prefixes.items():
            changes[prefix], listings[prefix] = self._changes(tables, whole)
        copies = {name: _on_host(name, x) for name, x in weights.items() if dense}
        written, failure = max(time.time_ns(), self._written + 1), None
        stores = [journal.store for journal in self._journals.values()]
        if not any(store.rank for store in stores):
            try:
                deltas.write(path, deltas.Delta(written, changes, listings, copies))
            except DeltaError as error:
                failure = error
        if sum(store.total(failure is not None) for store in stores) or failure:
            raise failure or DeltaError(f"{path} cannot be written by the first rank")
        self._written = written
        for journal in self._journals.values():
            journal.mark()
        return path

    def _changes(self, tables: Tables, whole: bool) -> tuple[deltas.Change, Listing]:
        store = tables.store
        if (journal := self._journals[tables]).store is not store:
            self._journals[tables] = journal = Journal(store, self._dtype)
            journal.note_replacement()
        whole = whole or bool(store.total(journal.is_lost))
        listing, untouched = (journal.whole(), 0) if whole else journal.changes()
        versions = None if whole else journal.version, version_of(store)
        identity = store.names.tolist(), int(store.seed)
        return deltas.Change(*identity, *versions, journal.digest(), untouched), listing

    def _state(self) -> tuple[dict[Tables, str], dict[str, Any]]:
        """The stores' prefixes and the other weights, named as without DDP or `torch.compile`."""
        from torch.distributed.checkpoint.state_dict import get_model_state_dict  # Slow to import.

        stores = [(tables, tables.settled()) for tables in self._journals]
        try:
            for number, (tables, _) in enumerate(stores):
                # A store's own `state_dict` may take time in proportion to its size.
                tables.store = nn.Module()  # type: ignore[assignment]
                tables.store.register_buffer(_MARKER, torch.tensor(number, device="cpu"))
            state: dict[str, Any] = get_model_state_dict(self._model)
        finally:
            for tables, store in stores:
                tables.store = store
        prefixes: dict[Tables, str] = {}
        for key in [key for key in state if key.endswith(_MARKER)]:
            prefixes.setdefault(stores[int(state.pop(key))][0], key.removesuffix(_MARKER))
        return prefixes, state


def _on_host(name: str, x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        raise ArgumentError(f"{name} is no tensor, and a delta holds no pickles")
    return whole_of(x).to("cpu", copy=True, memory_format=torch.contiguous_format)
