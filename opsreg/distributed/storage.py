"""A process's part of sharded tables: moving rows among the parts, and saving them."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from opsreg.distributed.exchange import Exchange, Group, gathered, summed
from opsreg.nn.embedding import saved
from opsreg.nn.embedding.batches import rows_in_a_part
from opsreg.nn.embedding.storage import Rows
from opsreg.nn.embedding.store import Store


class ShardedStorage(Store):
    """Its tensors are no registered buffers, which DDP would overwrite with those of rank 0."""

    _group: Group

    def total(self, count: int) -> int:
        return int(self.summed_over_ranks(self.ids.new_tensor(int(count))))

    def summed_over_ranks(self, x: Tensor) -> Tensor:
        return summed(x, self._group)

    def sent(self, rows: Rows, owners: Tensor, device: torch.device) -> Rows:
        """In parts, as all of them might not fit on the GPU."""
        parts = []
        for part in self._parts(len(owners), rows.weight):
            exchange = Exchange(owners[part], self._group)
            own = rows.mapped(lambda x: exchange.send(x[part].to(self.ids.device)))  # noqa: B023
            state = None if own.state is None else own.state.to(device)
            parts.append(own._replace(weight=own.weight.to(device), state=state))
        return Rows(*(None if x[0] is None else torch.cat(x) for x in zip(*parts, strict=True)))  # type: ignore[arg-type]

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

    def _parts(self, count: int, like: Tensor) -> list[slice]:
        """As many on each rank."""
        most = int(gathered(self.ids.new_tensor(count), self._group).max())
        step = rows_in_a_part(like)
        return [slice(start, start + step) for start in range(0, max(most, 1), step)]

    def _own_part(self, x: Tensor, span: range) -> Tensor:
        return x.to_local() if isinstance(x, DTensor) else x[span.start : span.stop]

    def _fetched(self, x: Tensor, rows: Tensor) -> Tensor:
        if not isinstance(x, DTensor):
            return super()._fetched(x, rows)
        share = self._share([len(x)])
        own, parts = x.to_local(), []
        for part in self._parts(len(rows), own):
            exchange = Exchange(rows[part] // share, self._group)
            answers, places = exchange.answer(own[exchange.send(rows[part] % share)])
            parts.append(answers[places].to(self.roomy_device if own.ndim > 1 else own.device))
        return torch.cat(parts)

    def _hold(self, name: str, x: Tensor | None) -> None:
        setattr(self, name, x)

    def _as_saved(self) -> dict[str, Tensor]:
        self.write_back()
        return {name: self._saved_part(name, x.detach()) for name, x in self._entries().items()}

    def _saved_part(self, name: str, x: Tensor) -> Tensor:
        pool = len(self.weight)
        if name in saved.BY_ROW:
            return self.sharded(x, pool * self.ranks)
        if name not in saved.SHARDED:
            return x
        x = x.int() if x.dtype == torch.int16 else x  # No backend sends that.
        x = x + self.rank * pool * (self.tags != 0).int() if name == "rows" else x
        count = self.settings.counting_buckets if name in saved.BY_COUNTER else sum(self.buckets)
        return self.sharded(x[: len(self.own_range(count))], count)
