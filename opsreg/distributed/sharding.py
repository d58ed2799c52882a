"""Shards dynamic tables by key.

Each process holds a range of the buckets that one process would hold whole, and their rows. So the
same ids meet and are evicted at any world size, and a checkpoint is of tensors cut along their
first axis.
"""

from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from opsreg.distributed.exchange import Exchange, Group, gathered, rank_and_size, summed
from opsreg.nn.embedding import layout, saved
from opsreg.nn.embedding.batches import Batch, Lookup
from opsreg.nn.embedding.storage import Rows
from opsreg.nn.embedding.store import Store
from opsreg.nn.embedding.tables import Tables
from opsreg.ops import embedding_gather
from opsreg.ops.embedding.rows import wide

M = TypeVar("M", bound=nn.Module)


def shard(model: M, group: Group = None) -> M:
    """Shards every dynamic table in `model` over the group, in place, and gives `model`.

    Each process must hold the same tables, on its device. Their gradients are averaged over the
    ranks, as DDP's are. From then on all ranks must make each call on a table together.
    """
    for module in list(model.modules()) if dist.is_initialized() else ():
        if isinstance(module, Tables) and not isinstance(module.store, ShardedStore):
            module.store = ShardedStore(module.settled(), group)
            module.trainer.attach(module.store)
    return model


class ShardedStore(Store):
    """Its tensors are no registered buffers, which DDP would overwrite with those of rank 0."""

    def __init__(self, whole: Store, group: Group) -> None:
        self._group, (self.rank, self.ranks) = group, rank_and_size(group)
        with torch.random.fork_rng([]):
            super().__init__(whole.settings, whole.lr, whole.weight)
        if whole.weight.is_meta:
            self.first_seed = int(gathered(torch.tensor(whole.first_seed, device="cpu"), group)[0])
            return
        rows = whole.held()
        own = (rows.ids % self.ranks == self.rank).nonzero()[:, 0]
        losses, seed = [losses for _, *losses in whole.counts()], gathered(whole.seed, group)[0]
        self.refill(whole.buckets, rows.mapped(lambda x: x[own]), losses, seed=seed)
        self.lookups.copy_(whole.lookups)
        self.steps.copy_(whole.steps)

    @torch.compiler.disable(reason="the sizes of an all-to-all are read on the host")
    def locate(
        self, ids: Tensor, tables: Tensor | None, *, with_first_rows: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        exchange, (ids, tables, _) = self._sent_home(Lookup(ids, tables, None))
        weight, rows, seeds = super().locate(ids, tables, with_first_rows=with_first_rows)
        found = embedding_gather(weight, rows, seeds=seeds, bound=self.settings.bound)
        return *exchange.answer(found), None

    def averaged(self, batch: Batch) -> Batch:
        return batch._replace(grads=batch.grads / self.ranks)

    def summed(self, batch: Batch) -> tuple[Batch, Tensor]:
        """The ranks' parts are padded to one size, and are those of a `DTensor`."""
        batch = self._gradients_home(batch, wide(self.weight.dtype))
        (ids, tables, grads, _), _ = super().summed(batch)
        assert tables is not None
        size = int(gathered(ids.new_tensor(len(ids)), self._group).max())
        grads = F.pad(grads, (0, 0, 0, size - len(ids)))
        ids, tables = (F.pad(x, (0, size - len(x)), value=-1) for x in (ids, tables))
        return Batch(ids, tables, grads, None), self.sharded(grads, size * self.ranks)

    def update(self, batch: Batch, rows: Tensor | None, is_skipped: Tensor | None) -> None:
        """Gradients travel here and not in the backward, so no rank's backward waits on a table."""
        super().update(self._gradients_home(batch, self.weight.dtype), None, is_skipped)

    def erase(self, ids: Tensor, tables: Tensor) -> None:
        super().erase(*self._sent_home(Lookup(ids, tables, None))[1][:2])  # type: ignore[arg-type]

    def require_one_owner(self) -> None:
        pass

    def total(self, count: int) -> int:
        return int(self.summed_over_ranks(self.ids.new_tensor(int(count))))

    def summed_over_ranks(self, x: Tensor) -> Tensor:
        return summed(x, self._group)

    def sent(self, rows: Rows, owners: Tensor) -> Rows:
        exchange = Exchange(owners, self._group)
        return rows.mapped(lambda x: exchange.send(x.to(self.weight.device)))

    def named_buffers(self, prefix: str = "", *_: Any, **__: Any) -> Iterator[tuple[str, Tensor]]:
        """`torch.distributed.checkpoint` asks each module, while DDP reads what is registered."""
        return ((f"{prefix}.{name}".lstrip("."), x) for name, x in self._entries().items())

    def sharded(self, part: Tensor, size: int) -> DTensor:
        """This process's part of a tensor whose first axis has this size."""
        mesh = DeviceMesh.from_group(self._group or dist.group.WORLD, part.device.type)  # type: ignore[arg-type]
        whole = torch.empty(size, *part.shape[1:], device="meta")
        return DTensor.from_local(part, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())

    def own_range(self, size: int) -> range:
        """Of the first axis of a `DTensor`."""
        return self._span([size])

    def _sent_home(self, lookup: Lookup) -> tuple[Exchange, Lookup]:
        """Without tables it sends zeros, as another rank may have had some."""
        ids, tables, scores = lookup
        homes = super()._own_buckets(layout.seeds_of(ids, tables, self.seed), tables)
        owners = torch.where(homes < 0, self.rank, homes // self._share(self.buckets))
        exchange = Exchange(owners, self._group)
        columns = [ids, torch.zeros_like(ids) if tables is None else tables]
        columns += [] if scores is None else [scores]
        ids, tables, *rest = exchange.send(torch.stack(columns, 1)).unbind(1)
        return exchange, Lookup(ids, tables, rest[0] if rest else None)

    def _gradients_home(self, batch: Batch, dtype: torch.dtype) -> Batch:
        ids, tables, grads, sources = batch
        grads = grads if sources is None else embedding_gather(grads, sources)
        exchange, (ids, tables, _) = self._sent_home(Lookup(ids, tables, None))
        return Batch(ids, tables, exchange.send(grads.to(dtype)), None)

    def _arrived(self, lookup: Lookup) -> Lookup:
        self._make_room(self.total(len(lookup.ids)))
        return self._sent_home(lookup)[1]

    def _own_capacities(self, ids: Tensor, tables: Tensor | None) -> Tensor:
        """As in one process, the least missing ids of all ranks get a table's last rows."""
        assert tables is not None
        room = self.capacities - self.summed_over_ranks(self.sizes)
        is_missing = (self._find(ids, tables) < 0) & (tables >= 0)
        wanted = tables[is_missing].bincount(minlength=len(room)) * (room > 0)
        for table in (self.summed_over_ranks(wanted) > room).nonzero()[:, 0].tolist():
            missing = ids[is_missing & (tables == table)].unique()
            owners = torch.arange(self.ranks, device=ids.device).repeat_interleave(len(missing))
            everyone = Exchange(owners, self._group).send(missing.repeat(self.ranks)).sort().values
            wanted[table] = (missing <= everyone[: int(room[table])][-1]).sum()
        spare = len(self.weight) - self.sizes.sum()
        if wanted.sum() > spare:  # Repeated ids were counted too.
            missing = torch.stack([tables, ids], 1)[is_missing].unique(dim=0)
            wanted = wanted.minimum(missing[:, 0].bincount(minlength=len(room)))
        return self.sizes + wanted.cumsum(0).clamp(max=spare).diff(prepend=room.new_zeros(1))

    def _own_buckets(self, seeds: Tensor, tables: Tensor | None) -> Tensor:
        return (super()._own_buckets(seeds, tables) - self._span(self.buckets).start).clamp(min=-1)

    def _own_part(self, x: Tensor, span: range) -> Tensor:
        return x.to_local() if isinstance(x, DTensor) else x[span.start : span.stop]

    def _fetched(self, x: Tensor, rows: Tensor) -> Tensor:
        if not isinstance(x, DTensor):
            return super()._fetched(x, rows)
        share = self._share([len(x)])
        exchange = Exchange(rows // share, self._group)
        answers, places = exchange.answer(x.to_local()[exchange.send(rows % share)])
        return answers[places]

    def _hold(self, name: str, x: Tensor | None) -> None:
        setattr(self, name, x)

    def _as_saved(self, name: str) -> Tensor:
        x, pool = super()._as_saved(name), len(self.weight)
        if name in saved.BY_ROW:
            return self.sharded(x, pool * self.ranks)
        if name not in saved.BY_BUCKET:
            return x
        x = x.int() if name == "tags" else x  # No backend sends int16.
        x = x + self.rank * pool * (self.tags != 0).int() if name == "rows" else x
        return self.sharded(x[: len(self._span(self.buckets))], sum(self.buckets))
