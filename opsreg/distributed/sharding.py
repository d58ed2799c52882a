"""Shards dynamic tables by key.

Each process holds a range of the buckets that one process would hold whole. So the same ids meet
and are evicted at any world size, and a checkpoint is of tensors cut along their first axis.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from opsreg.distributed.exchange import Exchange, Group, gathered, rank_and_size, summed
from opsreg.nn.embedding import saved
from opsreg.nn.embedding.store import Rows, Store
from opsreg.nn.embedding.tables import Tables
from opsreg.ops import embedding_gather

M = TypeVar("M", bound=nn.Module)


def shard(model: M, group: Group = None) -> M:
    """Shards every dynamic table in `model` over the group, in place, and gives `model`.

    Each process must hold the same tables, on its device. Their gradients are averaged over the
    ranks, as DDP's are. From then on all ranks must make each call on a table together.
    """
    for module in list(model.modules()) if dist.is_initialized() else ():
        if isinstance(module, Tables) and not isinstance(module.store, ShardedStore):
            module.store = ShardedStore(module.store, group)
    return model


class ShardedStore(Store):
    """Its tensors are no registered buffers, which DDP would overwrite with those of rank 0."""

    def __init__(self, whole: Store, group: Group) -> None:
        self._group, (self.rank, self.ranks) = group, rank_and_size(group)
        with torch.random.fork_rng([]):
            super().__init__(whole.settings, whole.weight)
        if whole.weight.is_meta:
            self.first_seed = int(gathered(torch.tensor(whole.first_seed, device="cpu"), group)[0])
        else:
            self.load_state_dict(whole.state_dict() | {"seed": gathered(whole.seed, group)[0]})

    @torch.compiler.disable(reason="the sizes of an all-to-all are read on the host")
    def locate(
        self, ids: Tensor, tables: Tensor | None, scores: Tensor | None, *, insert: bool
    ) -> tuple[Tensor, Tensor]:
        if insert and self.buckets != self.settings.most_buckets:
            self.before_insert(self.total(len(ids)))
        exchange, ids, tables, scores = self._sent(ids, tables, scores)
        slots = self._slots(ids, tables, scores, insert)
        return exchange.answer(embedding_gather(self.weight, slots))

    def update(
        self, ids: Tensor, tables: Tensor | None, grads: Tensor, sources: Tensor | None, lr: float
    ) -> None:
        """Gradients travel here and not in the backward, so no rank's backward waits on a table."""
        grads = grads if sources is None else embedding_gather(grads, sources)
        exchange, ids, tables, _ = self._sent(ids, tables)
        grads = exchange.send(grads.to(self.weight.dtype)).div_(self.ranks)
        super().update(ids, tables, grads, None, lr)

    def erase(self, ids: Tensor, tables: Tensor | None) -> None:
        super().erase(*self._sent(ids, tables)[1:3])

    def total(self, count: int) -> int:
        return int(self._summed(self.ids.new_tensor(count)))

    def named_buffers(self, prefix: str = "", *_: Any, **__: Any) -> Iterator[tuple[str, Tensor]]:
        """`torch.distributed.checkpoint` asks each module, while DDP reads what is registered."""
        return ((f"{prefix}.{name}".lstrip("."), x) for name, x in self._entries().items())

    def sharded(self, part: Tensor, buckets: int) -> DTensor:
        """This process's part of a tensor with an entry for each of so many buckets."""
        mesh = DeviceMesh.from_group(self._group or dist.group.WORLD, part.device.type)  # type: ignore[arg-type]
        whole = torch.empty(buckets, *part.shape[1:], device="meta")
        return DTensor.from_local(part, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())

    def _sent(
        self, ids: Tensor, tables: Tensor | None, scores: Tensor | None = None
    ) -> tuple[Exchange, Tensor, Tensor | None, Tensor | None]:
        """Without tables it sends zeros, as another rank may have had some."""
        exchange = self._exchange(super()._own_buckets(ids, tables), self.buckets)
        columns = [ids, torch.zeros_like(ids) if tables is None else tables]
        columns += [] if scores is None else [scores]
        ids, tables, *rest = exchange.send(torch.stack(columns, 1)).unbind(1)
        return exchange, ids, tables, rest[0] if rest else None

    def _exchange(self, homes: Tensor, buckets: Sequence[int]) -> Exchange:
        return Exchange(homes.clamp(min=0) // self._share(buckets), self._group)

    def _share(self, buckets: Sequence[int]) -> int:
        return -(-sum(buckets) // self.ranks)

    def _span(self, buckets: Sequence[int]) -> range:
        share = self._share(buckets)
        return range(sum(buckets))[self.rank * share : (self.rank + 1) * share]

    def _own_buckets(self, ids: Tensor, tables: Tensor | None) -> Tensor:
        return (super()._own_buckets(ids, tables) - self._span(self.buckets).start).clamp(min=-1)

    def _summed(self, x: Tensor) -> Tensor:
        return summed(x, self._group)

    def _sent_home(self, rows: Rows, homes: Tensor, buckets: Sequence[int]) -> Rows:
        return rows.mapped(self._exchange(homes, buckets).send)

    def _own_part(self, x: Tensor, span: range) -> Tensor:
        return x.to_local() if isinstance(x, DTensor) else x[span.start : span.stop]

    def _hold(self, name: str, x: Tensor | None) -> None:
        setattr(self, name, x)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        own, total = len(self._span(self.buckets)), sum(self.buckets)
        for name, x in self._entries().items():
            x = x.int() if name == "tags" else x  # No backend sends int16.
            is_cut = name in saved.BY_BUCKET
            destination[prefix + name] = self.sharded(x[:own], total) if is_cut else x
