"""Shards dynamic tables by key.

Each process holds a range of the buckets that one process would hold whole, and their rows. So the
same ids meet and are evicted at any world size, and a checkpoint is of tensors cut along their
first axis.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from opsreg.distributed.exchange import Exchange, Group, gathered, rank_and_size
from opsreg.distributed.storage import ShardedStorage
from opsreg.nn.embedding import admission, layout
from opsreg.nn.embedding.batches import Batch, Lookup, distinct, summed_by_id
from opsreg.nn.embedding.store import Counting, Store
from opsreg.nn.embedding.tables import Tables
from opsreg.ops.jagged.rows import take
from opsreg.ops.ranges import wide

M = TypeVar("M", bound=nn.Module)

_MOST_PREFETCHED = 8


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


class _Request(NamedTuple):
    """A lookup whose rows are on their way."""

    ids: Tensor
    tables: Tensor
    owners: Tensor
    places: Tensor
    """Of each id among the answers, or the table of one that has none."""
    exchange: Exchange
    arrived: tuple[Tensor, Tensor]
    """The ids and tables that this process was asked for."""
    given: Tensor
    """The rows that it sent for them."""
    answers: Callable[[], Tensor]


class ShardedStore(ShardedStorage):
    def __init__(self, whole: Store, group: Group) -> None:
        self._group, (self.rank, self.ranks) = group, rank_and_size(group)
        self._prefetched: deque[_Request] = deque(maxlen=_MOST_PREFETCHED)
        with torch.random.fork_rng([]):
            super().__init__(whole.settings, whole.lr, whole.weight)
        if whole.weight.is_meta:
            self.first_seed = int(gathered(torch.tensor(whole.first_seed, device="cpu"), group)[0])
            return
        rows = whole.held()
        own = (rows.ids % self.ranks == self.rank).nonzero()[:, 0]
        losses, seed = [losses for _, *losses in whole.counts()], gathered(whole.seed, group)[0]
        self.refill(whole.buckets, rows.mapped(lambda x: x[own]), losses, seed=seed)
        self._take_counters(whole._entries())
        self.lookups.copy_(whole.lookups)
        self.steps.copy_(whole.steps)

    @property
    def is_read_in_python(self) -> bool:
        return False  # Its `locate` leaves the graph by itself.

    @torch.compiler.disable(reason="the sizes of an all-to-all are read on the host")
    def locate(
        self, ids: Tensor, tables: Tensor | None, *, with_first_rows: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        tables = torch.zeros_like(ids) if tables is None else tables
        if (request := self._take_prefetched(ids, tables)) is not None:
            answers = self._corrected(request, with_first_rows)
        else:
            request = self._request(ids, tables, with_first_rows)
            answers = request.answers()
        return answers, request.places, None

    def prefetch(self, ids: Tensor, tables: Tensor | None) -> None:
        tables = torch.zeros_like(ids) if tables is None else tables
        self._prefetched.append(self._request(ids.clone(), tables, self.training))

    def averaged(self, batch: Batch) -> Batch:
        return batch._replace(grads=batch.grads / self.ranks)

    def summed(self, batch: Batch) -> tuple[Batch, Tensor]:
        """The ranks' parts are padded to one size, and are those of a `DTensor`."""
        batch = self._gradients_home(batch)
        (ids, tables, grads, _), _ = super().summed(batch)
        assert tables is not None
        size = int(gathered(ids.new_tensor(len(ids)), self._group).max())
        grads = F.pad(grads, (0, 0, 0, size - len(ids)))
        ids, tables = (F.pad(x, (0, size - len(x)), value=-1) for x in (ids, tables))
        return Batch(ids, tables, grads, None), self.sharded(grads, size * self.ranks)

    def update(self, batch: Batch, rows: Tensor | None, is_skipped: Tensor | None) -> None:
        """Gradients travel here and not in the backward, so no rank's backward waits on a table."""
        super().update(self._gradients_home(batch), None, is_skipped)

    def at_home(self, ids: Tensor, tables: Tensor) -> tuple[Tensor, Tensor]:
        return self._sent_home(ids, tables)[1]  # type: ignore[return-value]

    def require_one_owner(self) -> None:
        pass

    def _owners(self, ids: Tensor, tables: Tensor) -> Tensor:
        homes = super()._own_buckets(layout.seeds_of(ids, tables, self.seed), tables)
        return torch.where(homes < 0, self.rank, homes // self._share(self.buckets))

    def _sent_home(self, *columns: Tensor) -> tuple[Exchange, tuple[Tensor, ...]]:
        """The first two are ids and their tables."""
        exchange = Exchange(self._owners(*columns[:2]), self._group)
        return exchange, exchange.send(torch.stack(columns, 1)).unbind(1)

    def _request(self, ids: Tensor, tables: Tensor, with_first_rows: bool) -> _Request:
        lasts, places = distinct(ids, tables, len(self.buckets))
        exchange, (own_ids, own_tables) = self._sent_home(ids[lasts], tables[lasts])
        given = self.gather(own_ids, own_tables, None, with_first_rows=with_first_rows)
        places = take(exchange.places(), places, places >= 0).where(places >= 0, places)
        return _Request(
            ids, tables, self._owners(ids, tables), places, exchange, (own_ids, own_tables), given,
            exchange.start_answer(given),
        )  # fmt: skip

    def _take_prefetched(self, ids: Tensor, tables: Tensor) -> _Request | None:
        """The first that is for these ids on every rank. Growth may have changed their owners."""
        if not self._prefetched:
            return None
        wanted = ids, tables, self._owners(ids, tables)
        misses = [not all(map(torch.equal, request[:3], wanted)) for request in self._prefetched]
        for number, count in enumerate(self.summed_over_ranks(ids.new_tensor(misses)).tolist()):
            if not count:
                request = self._prefetched[number]
                del self._prefetched[number]
                return request
        return None

    def _corrected(self, request: _Request, with_first_rows: bool) -> Tensor:
        """The answers, with those rows sent again that have changed since they left."""
        now = self.gather(*request.arrived, None, with_first_rows=with_first_rows)
        is_stale = (now.view(torch.uint8) != request.given.view(torch.uint8)).any(1)
        are_stale = request.exchange.start_answer(is_stale.byte())
        rows = Exchange(request.exchange.senders()[is_stale], self._group).send(now[is_stale])
        return request.answers().index_put_((are_stale().bool(),), rows)

    def _gradients_home(self, batch: Batch) -> Batch:
        ids, tables, grads, _ = summed_by_id(batch, len(self.buckets))
        assert tables is not None
        own = slice(int((tables >= 0).sum()))
        exchange, (ids, tables) = self._sent_home(ids[own], tables[own])
        return Batch(ids, tables, exchange.send(grads[own].to(wide(self.weight.dtype))), None)

    def _arrived(self, lookup: Lookup) -> Lookup:
        """Each id travels once, with its count and its last score, in the order of last uses."""
        ids, tables, scores = lookup
        self._make_room(self.total(len(ids)))
        tables = torch.zeros_like(ids) if tables is None else tables
        lasts, places = distinct(ids, tables, len(self.buckets))
        columns = [x[lasts] for x in (ids, tables, scores) if x is not None]
        *columns, uses = self._sent_home(*columns, places[places >= 0].bincount())[1]
        ids, tables, *rest = torch.stack(columns).repeat_interleave(uses, 1)
        return Lookup(ids, tables, rest[0] if rest else None)

    def _at_counters(self, work: Counting, ids: Tensor, tables: Tensor) -> Tensor:
        lasts, places = distinct(ids, tables, len(self.buckets))
        keys = layout.seeds_of(ids, tables, self.seed)[lasts]
        counters = [self.settings.counting_buckets]
        exchange = Exchange(admission.buckets_of(self, keys) // self._share(counters), self._group)
        keys, uses = exchange.send(torch.stack([keys, places[places >= 0].bincount()], 1)).unbind(1)
        keys = keys.repeat_interleave(uses)
        said = work(self, keys, admission.buckets_of(self, keys) - self._span(counters).start)
        answers, order = exchange.answer(said[uses.cumsum(0) - 1].byte())
        return take(answers[order], places, places >= 0).bool()

    def _own_capacities(self, ids: Tensor, tables: Tensor | None) -> Tensor:
        """As in one process, the least missing ids of all ranks get a table's last rows."""
        assert tables is not None
        room = self.capacities - self.summed_over_ranks(self.sizes)
        is_missing = (self.find(ids, tables) < 0) & (tables >= 0)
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

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_prefetched": deque(maxlen=_MOST_PREFETCHED)}
