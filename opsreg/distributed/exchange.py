"""Sends rows to the processes that own them, and answers back."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Group = dist.ProcessGroup | None


def rank_and_size(group: Group) -> tuple[int, int]:
    return (dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else (0, 1)


def sendable(x: Tensor, group: Group) -> Tensor:
    """NCCL sends only what is on the GPU."""
    return x.cuda() if dist.get_backend(group) == "nccl" and x.is_cpu else x


def summed(x: Tensor, group: Group) -> Tensor:
    total = sendable(x, group).clone()
    dist.all_reduce(total, group=group)
    return total.to(x.device)


def gathered(x: Tensor, group: Group) -> Tensor:
    """[ranks, ...]."""
    x = sendable(x, group)
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, x, group)
    return torch.stack(parts)


class Exchange:
    """Rows arrive by their sender's rank, then in their own order. Every rank must take part."""

    def __init__(self, owners: Tensor, group: Group) -> None:
        self._group, (rank, ranks) = group, rank_and_size(group)
        owners, self._order = sendable(owners, group).sort(stable=True)
        ends = torch.searchsorted(owners, torch.arange(ranks + 1, device=owners.device))
        counts = gathered(ends.diff(), group).cpu()
        self._sent, self._received = counts[rank].tolist(), counts[:, rank].tolist()

    def send(self, x: Tensor) -> Tensor:
        return self._swap(sendable(x, self._group)[self._order], self._sent, self._received)()

    def answer(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The rows that come back, and where among them the answer to each row that was sent is."""
        return self.start_answer(x)(), self.places()

    def start_answer(self, x: Tensor) -> Callable[[], Tensor]:
        """Gives the function that waits for the rows that come back."""
        return self._swap(x, self._received, self._sent)

    def places(self) -> Tensor:
        places = torch.arange(len(self._order), device=self._order.device)
        return places.scatter(0, self._order, places)

    def senders(self) -> Tensor:
        """Of each row that arrived."""
        return torch.repeat_interleave(torch.tensor(self._received)).to(self._order.device)

    def _swap(self, x: Tensor, sent: list[int], received: list[int]) -> Callable[[], Tensor]:
        out, x = x.new_empty(sum(received), *x.shape[1:]), x.contiguous()
        work: Any = dist.all_to_all_single(out, x, received, sent, self._group, async_op=True)

        def result() -> Tensor:
            work.wait()
            return out

        return result
