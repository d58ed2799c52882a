"""The ops on fused tables. `opsreg.distributed` has a subclass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from opsreg import _torch, ops
from opsreg.errors import ArgumentError
from opsreg.nn.embedding import admission, layout
from opsreg.nn.embedding.batches import Batch, Lookup, parts_of, summed_by_id
from opsreg.nn.embedding.layout import BUCKET
from opsreg.nn.embedding.persistence import PersistentStorage
from opsreg.nn.embedding.storage import Storage
from opsreg.ops.paged.rows import put

UNKNOWN = -2
"""The table of ids whose lengths are bad. They read as NaN."""
_EXPIRIES_IN_AN_AGE = 8

Counting = Callable[[Storage, Tensor, Tensor], Tensor]


class Store(PersistentStorage):
    @property
    def is_read_in_python(self) -> bool:
        """Whether compiled code must call `gather` as it is, and cannot trace `locate`."""
        return self.tiers is not None

    def gather(
        self, ids: Tensor, tables: Tensor | None, offsets: Tensor | None, *, with_first_rows: bool
    ) -> Tensor:
        """The ids' rows, or their sums by bag. It changes no row."""
        _, rows, seeds = Store.locate(self, ids, tables, with_first_rows=with_first_rows)
        if self.tiers:
            return self.tiers.gather(rows, offsets, seeds, self.settings.bound)
        return ops.embedding_gather(
            self.weight, rows, offsets, seeds=seeds, bound=self.settings.bound
        )

    def read(self, rows: Tensor) -> Tensor:
        """By their numbers, wherever they lie."""
        return self.tiers.read(rows) if self.tiers else self.weight[rows]

    def prefetch(self, ids: Tensor, tables: Tensor | None) -> None:
        if self.tiers:
            self.tiers.prefetch(self.find(ids, tables))

    def locate(
        self, ids: Tensor, tables: Tensor | None, *, with_first_rows: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """What `embedding_gather` takes as `weight`, `slots` and `seeds`. It changes nothing."""
        weight = self._own.weight  # Dynamo must meet the buffers this way first.
        seeds = layout.seeds_of(ids, tables, self.seed)
        rows = self.find(ids, tables, seeds)
        rows = rows if tables is None else rows.masked_fill(tables == UNKNOWN, UNKNOWN)
        return weight, rows, seeds if with_first_rows else None

    def insert(self, lookup: Lookup) -> Tensor:
        """Adds the new ids, scores all, and gives their rows."""
        ids, tables, scores = self._arrived(lookup)
        self.lookups.add_(1)
        if self.settings.eviction == "recency":
            scores = torch.arange(len(ids), device=ids.device).add(self.lookups, alpha=2**32)
        elif self.settings.eviction == "step":
            scores = self.lookups.expand(ids.shape)
        if self.settings.admit_after > 1:
            is_held = self.find(ids, tables) >= 0
            tables = torch.zeros_like(ids) if tables is None else tables
            has_earned = self._at_counters(admission.count, ids, tables.masked_fill(is_held, -1))
            tables = tables.where(is_held | has_earned, -1)
        return self._insert(Lookup(ids, tables, scores), self.losses, None)

    def preview(self, lookup: Lookup) -> None:
        """Adds the new ids that there is room for, and leaves all else to their `insert`."""
        if self.settings.admit_after > 1:
            return
        ids, tables, _ = self._arrived(lookup)
        is_new = self.find(ids, tables) < 0
        ids, tables = ids[is_new], None if tables is None else tables[is_new]
        never = torch.zeros_like(self.tables, dtype=torch.bool)
        self._insert(Lookup(ids, tables, torch.zeros_like(ids)), self.losses.clone(), never)

    def averaged(self, batch: Batch) -> Batch:
        """This process's share of the gradient, from that of its own loss."""
        return batch

    def summed(self, batch: Batch) -> tuple[Batch, Tensor]:
        """With one entry for each id. And its gradients as reductions must see them."""
        batch = summed_by_id(batch, len(self.buckets))
        return batch, batch.grads

    def update(self, batch: Batch, rows: Tensor | None, is_skipped: Tensor | None) -> None:
        """The optimizer's step. `rows` are those of the batch's ids, if they are known."""
        s, (beta1, beta2) = self.settings, self.settings.betas
        if rows is None:
            rows = self.find(batch.ids, batch.tables)
            for journal in self.journals:
                journal.note(batch.ids, batch.tables, rows >= 0)
        self.steps.add_(1 if is_skipped is None else ~is_skipped)
        rows = rows if is_skipped is None else rows.masked_fill(is_skipped, -1)
        with self._writing() as where:
            ops.embedding_update(
                slots=rows, grads=batch.grads, sources=batch.sources, rounding_seed=self.steps,
                step=self.steps.clamp(min=1) if s.optimizer == "adam" else None, **where,
                optimizer=s.optimizer, lr=float(self.lr), eps=s.eps, beta1=beta1, beta2=beta2,
            )  # fmt: skip
        if s.max_age:
            self._expire(s.max_age)

    def erase(self, ids: Tensor, tables: Tensor) -> None:
        if self.settings.admit_after > 1:
            self._at_counters(admission.forget, ids, tables)
        self._erase_own(*self.at_home(ids, tables))

    def at_home(self, ids: Tensor, tables: Tensor) -> tuple[Tensor, Tensor]:
        """Of all processes' ids, those that belong to this one."""
        return ids, tables

    def take_ids_of(self, other: "Store") -> None:
        """Becomes like `other`, but with its own rows, or first rows, for the same ids."""
        held = other.held()
        ids, tables = held.ids.to(self.ids.device), held.tables.to(self.ids.device)
        if self.is_read_in_python:
            parts = zip(parts_of(ids, self.weight), parts_of(tables, self.weight), strict=True)
            own = torch.cat([self.gather(*x, None, with_first_rows=True).cpu() for x in parts])
        else:  # Another process may have had these ids.
            weight, rows, seeds = self.locate(ids, tables, with_first_rows=True)
            own = ops.embedding_gather(weight, rows, seeds=seeds, bound=self.settings.bound)
        self.load_state_dict(other.state_dict())
        self.weight[: len(ids)] = own

    def require_one_owner(self) -> None:
        if dist.is_initialized() and (ranks := dist.get_world_size()) > 1:
            raise ArgumentError(
                f"an unsharded dynamic table would learn from only one of {ranks} processes; call "
                "opsreg.distributed.shard(model), with a group of one rank if that is meant"
            )

    def latest_recency(self) -> Tensor:
        """Above every id's score for recency, and below those of the next lookup."""
        return ((self.lookups + 1) << 32) - 1

    def find(self, ids: Tensor, tables: Tensor | None, seeds: Tensor | None = None) -> Tensor:
        """The rows of ids that belong to this process."""
        own, seeds = self._own, layout.seeds_of(ids, tables, self.seed) if seeds is None else seeds
        return ops.hash_find(own.ids, own.tags, ids, self._own_buckets(seeds, tables), own.rows)

    def _erase_own(self, ids: Tensor, tables: Tensor) -> None:
        """The last rows move into the gaps. Nothing stays behind for a checkpoint to hold."""
        buckets = self._own_buckets(layout.seeds_of(ids, tables, self.seed), tables)
        slots = ops.hash_erase(self.ids, self.tags, ids, buckets)
        for journal in self.journals:
            journal.note(ids, tables, slots >= 0)
        slots, rows, before = slots[slots >= 0].unique(), self.rows.view(-1), int(self.sizes.sum())
        gaps, size = rows[slots].sort().values, before - len(slots)
        rows[slots] = self.scores.view(-1)[slots] = 0
        moving = ((rows >= size) & (self.tags.view(-1) != 0)).nonzero()[:, 0]
        columns = [*self._by_row(), *(journal.note_erased(gaps) for journal in self.journals)]
        sources, targets = rows[moving], gaps[: len(moving)]
        with self.tiers.editing(torch.cat([gaps, sources])) if self.tiers else nullcontext():
            for x in (x for x in columns if x is not None):
                for to, moved in zip(parts_of(targets, x), parts_of(sources, x), strict=True):
                    x[to] = x[moved]
                x[size:before] = 0
        rows[moving] = targets
        self.sizes -= self.tables[slots // BUCKET].bincount(minlength=len(self.buckets))

    def _expire(self, max_age: int) -> None:
        """Only some steps look at all rows, and wait for the device."""
        self._steps_to_expiry -= 1
        if self._steps_to_expiry > 0 or (last := self.last_steps) is None:
            return
        steps, period = int(self.steps), max(max_age // _EXPIRIES_IN_AN_AGE, 1)
        self._steps_to_expiry = period - steps % period
        if steps % period == 0:
            last.masked_fill_(last < 0, steps)
            place = ((last < steps - max_age)[self.rows] & (self.tags != 0)).nonzero(as_tuple=True)
            self._erase_own(self.ids[place], self.tables[place[0]])

    def _at_counters(self, work: Counting, ids: Tensor, tables: Tensor) -> Tensor:
        """What `work` says of each id, in the process that counts it."""
        keys = layout.seeds_of(ids, tables, self.seed)
        return work(self, keys, admission.buckets_of(self, keys).where(tables >= 0, -1))

    @contextmanager
    def _writing(self) -> Iterator[dict[str, Any]]:
        """The arguments by which an op finds the rows."""
        state = None if self.state is None else self.state[None]
        turn: Any = self.tiers.turn() if self.tiers else nullcontext({})
        with turn as cached:
            yield {"weight": self.weight[None], "state": state, **cached}

    def _arrived(self, lookup: Lookup) -> Lookup:
        """The ids that belong to this process, once the tables have grown to take them all."""
        self._make_room(len(lookup.ids))
        return lookup

    def _make_room(self, incoming: int) -> None:
        """It reads the device only when the host's bound on the sizes cannot rule growth out."""

        def wanted() -> tuple[int, ...]:
            needs = (layout.buckets_for(size + incoming) for size in self.most_rows)
            each = zip(self.buckets, needs, self.settings.most_buckets, strict=True)
            return tuple(n if need <= n else min(max(2 * n, need), most) for n, need, most in each)

        if wanted() != self.buckets:
            self.most_rows = self.summed_over_ranks(self.sizes).tolist()
            self.grow(wanted())
        self.most_rows = [size + incoming for size in self.most_rows]

    def _insert(self, lookup: Lookup, losses: Tensor, evicting: Tensor | None) -> Tensor:
        ids, tables, scores = lookup
        seeds = layout.seeds_of(ids, tables, self.seed)
        displaced = torch.empty_like(ids) if self.journals else None
        rows, is_new = ops.hash_insert(
            self.ids, self.tags, self.scores, losses, ids, self._own_buckets(seeds, tables), scores,
            evicting, self.rows, self.sizes, self._own_capacities(ids, tables),
            self.tables if len(self.buckets) > 1 else None, displaced,
        )  # fmt: skip
        for journal in self.journals:
            journal.note(ids, tables, None)
            journal.note(displaced, tables, displaced != ids)
        with self._writing() as where:
            new = torch.where(is_new, rows, -1)
            ops.embedding_reset(slots=new, seeds=seeds, bound=self.settings.bound, **where)
        if self.last_steps is not None:
            put(self.last_steps[None], rows, self.steps.int().expand(ids.shape))
        return rows

    @property
    def _own(self) -> Any:
        """The tensors, read so that compiled code need not compile again at every growth."""
        is_compiling = torch.compiler.is_dynamo_compiling() and not _torch.is_strict_export()
        return self._resizable if is_compiling else self

    def _own_buckets(self, seeds: Tensor, tables: Tensor | None) -> Tensor:
        return layout.buckets_of(seeds, tables, self.offsets, self._own.places)

    def _own_capacities(self, ids: Tensor, tables: Tensor | None) -> Tensor:
        """What this process may hold of each table, once these ids have come."""
        return self.capacities
