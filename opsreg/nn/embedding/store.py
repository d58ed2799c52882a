"""The ops on fused tables. `opsreg.distributed` has a subclass."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from opsreg import _torch, ops
from opsreg.errors import ArgumentError
from opsreg.nn.embedding import layout
from opsreg.nn.embedding.batches import Batch, Lookup, summed_by_id
from opsreg.nn.embedding.layout import BUCKET
from opsreg.nn.embedding.storage import Storage

UNKNOWN = -2
"""The table of ids whose lengths are bad. They read as NaN."""


class Store(Storage):
    def locate(
        self, ids: Tensor, tables: Tensor | None, *, with_first_rows: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """What `embedding_gather` takes as `weight`, `slots` and `seeds`. It changes nothing."""
        weight = self._own.weight  # Dynamo must meet the buffers this way first.
        seeds = layout.seeds_of(ids, tables, self.seed)
        rows = self._find(ids, tables, seeds)
        rows = rows if tables is None else rows.masked_fill(tables == UNKNOWN, UNKNOWN)
        return weight, rows, seeds if with_first_rows else None

    def insert(self, lookup: Lookup) -> Tensor:
        """Adds the new ids, scores all, and gives their rows."""
        ids, tables, scores = self._arrived(lookup)
        self.lookups.add_(1)
        if self.settings.eviction == "recency":
            scores = (self.lookups << 32) + torch.arange(len(ids), device=ids.device)
        elif self.settings.eviction == "step":
            scores = self.lookups.expand(ids.shape)
        return self._insert(Lookup(ids, tables, scores), self.losses, None)

    def preview(self, lookup: Lookup) -> None:
        """Adds the new ids that there is room for, and leaves all else to their `insert`."""
        ids, tables, _ = self._arrived(lookup)
        is_new = self._find(ids, tables) < 0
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
        s, rows = self.settings, self._find(batch.ids, batch.tables) if rows is None else rows
        self.steps.add_(1 if is_skipped is None else ~is_skipped)
        ops.embedding_update(
            self.weight[None], rows if is_skipped is None else rows.masked_fill(is_skipped, -1),
            batch.grads, lr=float(self.lr), sources=batch.sources, optimizer=s.optimizer,
            state=None if self.state is None else self.state[None],
            step=self.steps.clamp(min=1) if s.optimizer == "adam" else None,
            eps=s.eps, beta1=s.betas[0], beta2=s.betas[1], rounding_seed=self.steps,
        )  # fmt: skip

    def erase(self, ids: Tensor, tables: Tensor) -> None:
        """The last rows move into the gaps. Nothing stays behind for a checkpoint to hold."""
        buckets = self._own_buckets(layout.seeds_of(ids, tables, self.seed), tables)
        slots = ops.hash_erase(self.ids, self.tags, ids, buckets)
        slots, rows, before = slots[slots >= 0].unique(), self.rows.view(-1), int(self.sizes.sum())
        gaps, size = rows[slots].sort().values, before - len(slots)
        rows[slots] = self.scores.view(-1)[slots] = 0
        moving = ((rows >= size) & (self.tags.view(-1) != 0)).nonzero()[:, 0]
        gaps = gaps[: len(moving)]
        for x in (x for x in (self.weight, self.state) if x is not None):
            x[gaps] = x[rows[moving]]
            x[size:before] = 0
        rows[moving] = gaps
        self.sizes -= self.tables[slots // BUCKET].bincount(minlength=len(self.buckets))

    def take_ids_of(self, other: "Store") -> None:
        """Becomes like `other`, but with its own rows, or first rows, for the same ids."""
        held = other.held()
        ids, tables = held.ids.to(self.ids.device), held.tables.to(self.ids.device)
        weight, rows, seeds = self.locate(ids, tables, with_first_rows=True)
        own = ops.embedding_gather(weight, rows, seeds=seeds, bound=self.settings.bound)
        self.load_state_dict(other.state_dict())
        self.weight[: len(own)] = own

    def require_one_owner(self) -> None:
        if dist.is_initialized() and (ranks := dist.get_world_size()) > 1:
            raise ArgumentError(
                f"an unsharded dynamic table would learn from only one of {ranks} processes; call "
                "opsreg.distributed.shard(model), with a group of one rank if that is meant"
            )

    def latest_recency(self) -> Tensor:
        """Above every id's score for recency, and below those of the next lookup."""
        return ((self.lookups + 1) << 32) - 1

    def _find(self, ids: Tensor, tables: Tensor | None, seeds: Tensor | None = None) -> Tensor:
        """The rows of ids that belong to this process."""
        own, seeds = self._own, layout.seeds_of(ids, tables, self.seed) if seeds is None else seeds
        return ops.hash_find(own.ids, own.tags, ids, self._own_buckets(seeds, tables), own.rows)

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
        rows, is_new = ops.hash_insert(
            self.ids, self.tags, self.scores, losses, ids, self._own_buckets(seeds, tables), scores,
            evicting, self.rows, self.sizes, self._own_capacities(ids, tables),
            self.tables if len(self.buckets) > 1 else None,
        )  # fmt: skip
        ops.embedding_reset(
            self.weight[None], torch.where(is_new, rows, -1), seeds, bound=self.settings.bound,
            state=None if self.state is None else self.state[None],
        )  # fmt: skip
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
