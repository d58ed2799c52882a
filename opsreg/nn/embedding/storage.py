"""The tensors of fused tables: allocating and growing them.

An index of buckets leads from an id to its row. All tables' rows lie in one matrix, in the order of
their arrival and without gaps, so a table is full only when it holds its capacity.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opsreg import _torch
from opsreg.errors import ArgumentError
from opsreg.kernels.embedding.hashing import tags_of
from opsreg.nn.embedding import layout, saved
from opsreg.nn.embedding.layout import BUCKET
from opsreg.nn.embedding.settings import Settings
from opsreg.nn.embedding.tiers import Tiers
from opsreg.ops.embedding.update import state_width
from opsreg.ops.ranges import wide


class Rows(NamedTuple):
    """An entry for each id that is held."""

    tables: Tensor
    ids: Tensor
    scores: Tensor
    weight: Tensor
    state: Tensor | None
    last_steps: Tensor | None = None

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Rows":
        return Rows(*(None if x is None else change(x) for x in self))  # type: ignore[arg-type]


class Storage(nn.Module):
    rank, ranks = 0, 1
    format: Tensor
    names: Tensor
    rates: Tensor
    offsets: Tensor
    seed: Tensor
    lookups: Tensor
    steps: Tensor
    ids: Tensor
    tags: Tensor
    scores: Tensor
    rows: Tensor
    losses: Tensor
    weight: Tensor
    """With `tiers`, this and `state` are the device's view of host memory."""
    state: Tensor | None
    last_steps: Tensor | None
    """With `max_age`, the steps before each row's last lookup, or -1 if that is unknown."""
    waiting_ids: Tensor
    waiting_tags: Tensor
    waiting_scores: Tensor
    places: Tensor | None
    tables: Tensor
    """Of each bucket."""
    sizes: Tensor
    """Of each table, in this process."""
    capacities: Tensor
    buckets: tuple[int, ...]
    """Of each table, over all processes."""
    most_rows: list[int]
    """A bound on each table's size, which spares reading it."""

    def __init__(self, settings: Settings, lr: float, like: Tensor) -> None:
        super().__init__()
        self.settings, self.lr, self._resizable = settings, lr, _torch.ResizableBuffers(self)
        self.tiers: Tiers | None = None
        self.journals: weakref.WeakSet[Any] = weakref.WeakSet()
        self.first_seed = int(torch.randint(2**62, (), device="cpu"))
        self._begin(like)

    def total(self, count: int) -> int:
        """Over all processes that share the tables."""
        return count

    def summed_over_ranks(self, x: Tensor) -> Tensor:
        return x

    def counts(self) -> list[list[int]]:
        """For each table its rows, its evictions and the ids that it could not place."""
        losses = self.losses.new_zeros(len(self.buckets), 2).index_add_(0, self.tables, self.losses)
        return self.summed_over_ranks(torch.cat([self.sizes[:, None], losses], 1)).tolist()

    def grow(self, buckets: Sequence[int]) -> None:
        if tuple(buckets) != self.buckets:
            losses = [losses for _, *losses in self.counts()]
            self.refill(buckets, self.held(), losses, are_own=True)

    def held(self) -> Rows:
        """This process's ids. Their weights and states are views."""
        self.write_back()
        place = self.tags.nonzero(as_tuple=True)
        order, size = self.rows[place].argsort(), len(place[0])
        index = (x[order] for x in (self.tables[place[0]], self.ids[place], self.scores[place]))
        return Rows(*index, *(x if x is None else x[:size] for x in self._by_row()))  # type: ignore[arg-type]

    def write_back(self) -> None:
        """Brings `weight` and `state` up to date."""
        if self.tiers:
            self.tiers.write_back()

    @property
    def roomy_device(self) -> torch.device:
        """Where a copy of all rows fits."""
        return self.weight.device if self.settings.gpu_budget is None else torch.device("cpu")

    def refill(
        self, buckets: Sequence[int], rows: Rows, losses: Sequence[Sequence[int]],
        whose: str = "the table", seed: Tensor | None = None, *, are_own: bool = False,
    ) -> None:  # fmt: skip
        """Replaces all rows, and the seed if it is given, or raises and changes nothing."""
        device = self.weight.device
        seed = self.seed if seed is None else seed.to(device)
        geometry = layout.offsets(buckets, device), layout.places(buckets, device)

        def homes_of(rows: Rows) -> Tensor:
            seeds = layout.seeds_of(rows.ids, rows.tables, seed)
            return layout.buckets_of(seeds, rows.tables, *geometry)

        rows = self.sent(rows, homes_of(rows) // self._share(buckets), self.roomy_device)
        span = self._span(buckets)
        homes = homes_of(rows) - span.start
        place = homes, layout.ranks_among_equals(homes)
        self._require_room(buckets, rows, place[1], whose)

        self._allocate(buckets, self.weight)
        self.seed.copy_(seed)
        self.ids[place], self.tags[place] = rows.ids, tags_of(rows.ids)
        self.scores[place] = rows.scores
        self._take_rows(place, rows)
        firsts = geometry[0][:-1] if geometry[1] is None else geometry[1][geometry[0][:-1]]
        is_own = (firsts >= span.start) & (firsts < span.stop)
        self.losses[firsts[is_own] - span.start] = firsts.new_tensor(losses)[is_own]
        if not are_own:
            self._note_replacement()

    def sent(self, rows: Rows, owners: Tensor, device: torch.device) -> Rows:
        """What the processes send to this one. Weights and states that travel end on `device`."""
        return rows

    def buckets_to_hold(self, sizes: Sequence[int], whose: str) -> list[int]:
        """For tables of these sizes, and no fewer than now."""
        self._require_capacity(most := self.settings.most_buckets, sizes, whose)
        return list(map(min, map(max, self.buckets, map(layout.buckets_for, sizes)), most))

    def _require_capacity(self, buckets: Sequence[int], sizes: Sequence[int], whose: str) -> None:
        for name, size, count in zip(self.settings.max_capacities, sizes, buckets, strict=True):
            if (excess := size - layout.capacity_of(count)) > 0:
                raise ArgumentError(
                    f"{excess:,} rows of {whose} do not fit in the table {name!r}; "
                    "raise its max_capacity"
                )

    def _require_room(self, buckets: Sequence[int], rows: Rows, lanes: Tensor, whose: str) -> None:
        sizes = self.summed_over_ranks(rows.tables.bincount(minlength=len(buckets))).tolist()
        self._require_capacity(buckets, sizes, whose)
        if self.total(int((lanes >= BUCKET).sum()) + (len(lanes) > self._pool(buckets))):
            raise ArgumentError(f"the ids of {whose} crowd one bucket; it may repeat some")

    def _take_rows(self, place: tuple[Tensor, ...], rows: Rows) -> None:
        """Into tables whose index has these ids at `place`, and no others."""
        size = len(rows.ids)
        self.rows[place] = torch.arange(size, dtype=torch.int32, device=self.rows.device)
        if self.tiers:
            self.tiers.drop_cache()
        for own, given in (self.weight, rows.weight), (self.state, rows.state):
            if own is not None and given is not None:
                own[:size], own[size:] = given, 0
        self._take_last_steps(rows.last_steps)
        for journal in self.journals:
            journal.note_moves()
        self.sizes.copy_(rows.tables.bincount(minlength=len(self.buckets)))
        self.most_rows = self.summed_over_ranks(self.sizes).tolist()

    def _take_last_steps(self, given: Tensor | None) -> None:
        own = None
        if self.settings.max_age or given is not None:
            with torch.inference_mode(False):
                own = self.rows.new_zeros(len(self.weight))
            if given is None:
                own.fill_(-1)
            else:
                own[: len(given)] = given
        self._hold("last_steps", own)
        self._steps_to_expiry = 0

    def _note_replacement(self) -> None:
        for journal in self.journals:
            journal.note_replacement()

    def _by_row(self) -> list[Tensor | None]:
        return [getattr(self, name) for name in saved.BY_ROW]

    def _share(self, buckets: Sequence[int]) -> int:
        """The most buckets that a process holds."""
        return -(-sum(buckets) // self.ranks)

    def _span(self, buckets: Sequence[int]) -> range:
        """The buckets that this process holds."""
        share = self._share(buckets)
        return range(sum(buckets))[self.rank * share : (self.rank + 1) * share]

    def _pool(self, buckets: Sequence[int]) -> int:
        """The rows that each process has. With several, 8 standard deviations are spare."""
        mean = BUCKET // 2 * (self._share(buckets) + len(buckets))
        return min(sum(map(layout.capacity_of, buckets)), mean + int(8 * mean**0.5))

    def _hold(self, name: str, x: Tensor | None) -> None:
        self.register_buffer(name, x, persistent=name in saved.NAMES)

    def _entries(self) -> dict[str, Tensor]:
        return {name: x for name in saved.NAMES if (x := getattr(self, name)) is not None}

    def _describe(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            for name, x in saved.describing(self.settings, float(self.lr), device).items():
                self._hold(name, x)
        self._described_lr = float(self.lr)

    def _begin(self, like: Tensor) -> None:
        for name in saved.OPTIONS:
            self._hold(name, None)
        self._describe(like.device)
        self._allocate_counters(like)
        with torch.inference_mode(False):
            for name, value in zip(saved.CLOCKS, (self.first_seed, 0, 0), strict=True):
                self._hold(name, torch.tensor(value, device=like.device))
        self._allocate(self.settings.first_buckets, like)
        self._take_last_steps(like.new_empty(0) if self.settings.max_age else None)

    def _allocate_counters(self, like: Tensor) -> None:
        shape = max(len(self._span([self.settings.counting_buckets])), 1), BUCKET
        dtypes, is_used = (torch.int64, torch.int16, torch.int64), self.settings.admit_after > 1
        with torch.inference_mode(False):
            for name, dtype in zip(saved.BY_COUNTER, dtypes, strict=True):
                self._hold(name, like.new_zeros(shape, dtype=dtype) if is_used else None)

    def _new_rows(self, count: int, like: Tensor) -> tuple[dict[str, Any], Tiers | None]:
        """Zeros for `weight` and `state`."""
        s, dtype = self.settings, wide(like.dtype)
        width = state_width(s.optimizer, s.dim)
        size = s.dim * like.itemsize + width * dtype.itemsize
        if s.gpu_budget is None or count * size <= s.gpu_budget or like.is_meta:
            state = like.new_zeros(count, width, dtype=dtype) if width else None
            return {"weight": like.new_zeros(count, s.dim), "state": state}, None
        tiers = Tiers(count, s.dim, width, int(s.gpu_budget // size), like)
        state = tiers.state.on_device if tiers.state else None
        return {"weight": tiers.weight.on_device, "state": state}, tiers

    def _allocate(self, buckets: Sequence[int], like: Tensor) -> None:
        """Empty tables. If memory runs out, the old ones stay."""
        device, shape = like.device, (max(len(self._span(buckets)), 1), BUCKET)
        with torch.inference_mode(False):
            made, tiers = self._new_rows(self._pool(buckets), like)
            made |= {
                "offsets": layout.offsets(buckets, device),
                "ids": like.new_zeros(shape, dtype=torch.int64),
                "tags": like.new_zeros(shape, dtype=torch.int16),
                "scores": like.new_zeros(shape, dtype=torch.int64),
                "rows": like.new_zeros(shape, dtype=torch.int32),
                "losses": like.new_zeros(shape[0], 2, dtype=torch.int64),
                "places": layout.places(buckets, device),
                "tables": self._tables_in(buckets, device),
                "sizes": like.new_zeros(len(buckets), dtype=torch.int64),
                "capacities": torch.tensor([*map(layout.capacity_of, buckets)], device=device),
            }
        for name, x in made.items():
            self._hold(name, x)
        self.buckets, self.tiers = tuple(buckets), tiers
        self.most_rows = [0] * len(buckets)

    def _tables_in(self, buckets: Sequence[int], device: torch.device) -> Tensor:
        """Of each own bucket. A process that owns none has a spare one, since ops need one."""
        span = self._span(buckets)
        tables = layout.tables_of_buckets(buckets, device)
        return tables[span.start : span.stop].clone() if span else tables.new_zeros(1)
