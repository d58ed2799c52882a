"""Saves a store's tensors to a `state_dict`, loads them at any size, copies and moves them."""

import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from opsreg import _torch
from opsreg.errors import ArgumentError
from opsreg.nn.embedding import layout, saved
from opsreg.nn.embedding.batches import rows_in_a_part, whole_of
from opsreg.nn.embedding.layout import BUCKET
from opsreg.nn.embedding.storage import Rows, Storage
from opsreg.ops.ranges import wide

_DERIVED = ("places", "tables", "sizes", "capacities")


class PersistentStorage(Storage):
    def check(self, given: dict[str, Any], prefix: str) -> tuple[int, ...]:
        """The buckets of each stored table, if the entries suit this store."""
        return saved.checked_buckets(given, self._entries(), prefix, self.settings)

    def _own_part(self, x: Tensor, span: range) -> Tensor:
        """Of a stored tensor with an entry for each bucket."""
        return whole_of(x)

    def _fetched(self, x: Tensor, rows: Tensor) -> Tensor:
        """Of a stored tensor with an entry for each row. They are in order."""
        x = whole_of(x)
        has_gaps = len(rows) and int(rows[-1]) >= len(rows)
        return x[rows.to(x.device)] if has_gaps else x[: len(rows)]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if float(self.lr) != self._described_lr:
            self._describe(self.weight.device)
        destination.update({prefix + name: x for name, x in self._as_saved().items()})

    def _as_saved(self) -> dict[str, Tensor]:
        readable = self._readable()
        return {name: readable.get(name, x).detach() for name, x in self._entries().items()}

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, strict: bool,
        missing_keys: list[str], unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:  # fmt: skip
        given = {k.removeprefix(prefix): x for k, x in state_dict.items() if k.startswith(prefix)}
        unexpected_keys += [prefix + name for name in given if name not in saved.NAMES]
        if not given:
            missing_keys += [prefix + name for name in self._entries()]
        elif self.weight.is_meta:
            raise ArgumentError(f"{prefix}weight is on meta; call to_empty(device=...) first")
        else:
            with torch.no_grad():
                self._load(given, prefix)

    def _load(self, given: dict[str, Any], prefix: str) -> None:
        """Takes on the stored tables' size, or where that is past the maximum moves their rows."""
        buckets, options = (
            self.check(given, prefix),
            saved.options_in(given, self.settings, self.lr),
        )
        span, device = self._span(buckets), self.weight.device
        index = {
            n: self._own_part(given[n], span).to(device) for n in saved.BY_BUCKET if n in given
        }
        tables, place = self._tables_in(buckets, device), index["tags"].nonzero(as_tuple=True)
        stored = [given.get(name) for name in saved.BY_ROW]
        if is_current := int(given["format"]) == saved.FORMAT:
            numbers, order = index["rows"][place].long().sort()
            ends = numbers.new_tensor([[-1], [len(given["weight"])]])
            if self.total(int((numbers.diff(prepend=ends[0], append=ends[1]) < 1).sum())):
                raise ArgumentError(f"{prefix}rows is damaged: it repeats a row or names none")
            place, wanted = tuple(x[order] for x in place), buckets
            values = [x if x is None else self._fetched(x, numbers) for x in stored]
        else:
            wanted = tuple(layout.buckets_for(n * BUCKET) for n in buckets)
            parts = (x if x is None else self._own_part(x, span) for x in stored)
            values = [x if x is None else x[(index["tags"] != 0).to(x.device)] for x in parts]
        rows = Rows(tables[place[0]], index["ids"][place], index["scores"][place], *values)  # type: ignore[arg-type]

        fitting = tuple(map(min, wanted, self.settings.most_buckets))
        if is_current and fitting == buckets:
            self._require_room(buckets, rows, place[1], "state_dict")
            if buckets != self.buckets:
                self._allocate(buckets, self.weight)
            for name, x in index.items():
                getattr(self, name)[: len(span)] = x
            self._take_rows(place, rows)
        else:
            losses = tables.new_zeros(len(buckets), 2)
            losses = self.summed_over_ranks(
                losses.index_add_(0, tables[: len(span)], index["losses"])
            )
            self.refill(fitting, rows, losses.tolist(), "state_dict", given["seed"])
        for name in saved.CLOCKS:
            getattr(self, name).copy_(given[name])
        self.settings, self.lr = options
        self._describe(device)
        self._take_counters(given)
        self._note_replacement()

    def _take_counters(self, given: dict[str, Any]) -> None:
        self._allocate_counters(self.weight)
        span = self._span([self.settings.counting_buckets])
        for name in (name for name in saved.BY_COUNTER if name in given):
            getattr(self, name)[: len(span)] = self._own_part(given[name], span)

    def _readable(self) -> dict[str, Any]:
        """`weight` and `state`, up to date, as tensors that say truly where they are."""
        self.write_back()
        if not (tiers := self.tiers):
            return {"weight": self.weight, "state": self.state}
        return {"weight": tiers.weight.on_host, "state": tiers.state and tiers.state.on_host}

    def _move_rows(self, like: Tensor) -> None:
        old = self._readable()
        with torch.inference_mode(False):
            new, tiers = self._new_rows(len(self.weight), like)
        for name, x in new.items():
            for start in range(0, len(x), step := rows_in_a_part(x)) if x is not None else ():
                x[start : start + step] = old[name][start : start + step]
            self._hold(name, x)
        self.tiers = tiers

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast reaches the rows, and widens the optimizer's state. `to_empty` empties tables."""
        like = fn(self.weight.new_empty(0))
        if self.weight.is_meta:
            self._begin(like)
            return self
        names = [*saved.NAMES, *_DERIVED]
        if like.dtype != self.weight.dtype:
            self._note_replacement()
        if self.settings.gpu_budget is not None:
            names = [name for name in names if name not in ("weight", "state")]
            if (like.device, like.dtype) != (self.weight.device, self.weight.dtype):
                self._move_rows(like)
        for name in names:
            if (x := getattr(self, name)) is not None:
                dtype = {"weight": like.dtype, "state": wide(like.dtype)}.get(name, x.dtype)
                moved = fn(x)
                self._hold(name, moved if moved.dtype == dtype else x.to(like.device, dtype))
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no journals, and gets its rows in host memory as such."""
        state = super().__getstate__() | {"journals": None, "tiers": None, "_resizable": None}
        state["_buffers"] = dict(self._buffers)
        holder = state["_buffers"] if "weight" in self._buffers else state
        holder.update(self._readable() if self.tiers else {})
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.journals, self._resizable = weakref.WeakSet(), _torch.ResizableBuffers(self)
        if self.settings.gpu_budget is not None and not self.weight.is_meta:
            self._move_rows(self.ids.new_empty(0, dtype=self.weight.dtype))
