"""Notices when a ranker's weights change, however they are written."""

import functools
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from opsreg import _torch
from opsreg.kernels.embedding.hashing import mixed
from opsreg.nn.features import frozen_rows
from opsreg.nn.histories import Ids
from opsreg.nn.ranker import HSTURanker

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Watcher:
    """Torch counts most writes, but not a fused optimizer's, nor those through `.data`.

    So the weights that make keys and values are compared with a copy. The id tables are too large
    for that, and of those each request hashes the rows that it uses.
    """

    def __init__(self, ranker: HSTURanker) -> None:
        self._ranker, self._changes = ranker, 0
        self._writes: list[tuple[int, int]] = []
        self._dense: list[list[Tensor]] = []
        self._copies: list[Tensor] = []

    def writes(self) -> Any:
        """What torch has counted."""
        held = (*self._ranker.parameters(), *self._ranker.buffers())
        return [(x.data_ptr(), _torch.writes_to(x)) for x in held]

    def look(self, item_ids: Ids, context_ids: Ids) -> tuple[Any, Ids, Ids]:
        """A value that changes with the other weights, and a hash of each id's row."""
        ranker = self._ranker
        if (writes := self.writes()) != self._writes:
            self._list(writes)
        tables = [(ranker.items, item_ids), (ranker.contexts, context_ids)]
        found = [self._hashes(table, ids) for table, ids in tables if table is not None]
        now = [torch.cat(group) if len(group) > 1 else group[0] for group in self._dense]
        found += [(x != old).any()[None] for x, old in zip(now, self._copies, strict=True)]
        ends = numpy.cumsum([len(item_ids), len(context_ids)])
        items, contexts, differences = numpy.split(torch.cat(found).cpu().numpy(), ends)
        if differences.any():
            self._changes, self._copies = self._changes + 1, [x.clone() for x in now]
        return (writes, self._changes), items, contexts

    def _list(self, writes: Any) -> None:
        """As bits, since NaN is not itself. On a GPU those of one size are compared at once."""
        ranker, groups = self._ranker, dict[Any, list[Tensor]]()
        tables = (x for table in (ranker.items, ranker.contexts) if table for x in _held(table))
        apart = {id(x) for x in tables}
        for x in (x for x in _held(ranker) if id(x) not in apart):
            dense = x.detach().as_strided([_extent(x)], [1]).view(_INTEGERS[x.itemsize])
            groups.setdefault(x.itemsize if x.is_cuda else id(x), []).append(dense)
        self._writes, self._dense = writes, list(groups.values())
        self._copies = [torch.cat(group) for group in self._dense]

    def _hashes(self, table: nn.Module, ids: Ids) -> Tensor:
        device = next(self._ranker.head.parameters()).device
        rows = frozen_rows(table, torch.from_numpy(ids).to(device, non_blocking=True))
        bits = rows.view(_INTEGERS[min(rows.itemsize, 4)])
        return (bits * _factors(bits.shape[1], device)).sum(1)


@functools.cache
def _factors(count: int, device: torch.device) -> Tensor:
    """Odd, so that a change to any one element changes the sum."""
    return mixed(torch.arange(count, device=device) + 1) | 1


def _held(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _extent(x: Tensor) -> int:
    return x.numel() and 1 + sum((n - 1) * s for n, s in zip(x.shape, x.stride(), strict=True))
