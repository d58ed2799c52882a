"""The tensors of fused tables: allocating, growing, saving and loading them.

An index of buckets leads from an id to its row. All tables' rows lie in one matrix, in the order of
their arrival and without gaps, so a table is full only when it holds its capacity.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from opsreg import _torch
from opsreg.errors import ArgumentError
from opsreg.kernels.embedding.hashing import tags_of
from opsreg.nn.embedding import layout, saved
from opsreg.nn.embedding.layout import BUCKET
from opsreg.nn.embedding.settings import Settings
from opsreg.ops.embedding.rows import wide
from opsreg.ops.embedding.update import state_width

_DERIVED = ("places", "tables", "sizes", "capacities")


class Rows(NamedTuple):
    """An entry for each id that is held."""

    tables: Tensor
    ids: Tensor
    scores: Tensor
    weight: Tensor
    state: Tensor | None

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Rows":
        return Rows(*(None if x is None else change(x) for x in self))  # type: ignore[arg-type]


class Storage(nn.Module):
    rank, ranks = 0, 1
    format: Tensor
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
    state: Tensor | None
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
            self.refill(buckets, self.held(), [losses for _, *losses in self.counts()])

    def held(self) -> Rows:
        """This process's ids. Their weights and states are views."""
        place = self.tags.nonzero(as_tuple=True)
        order, size = self.rows[place].argsort(), len(place[0])
        index = (x[order] for x in (self.tables[place[0]], self.ids[place], self.scores[place]))
        state = None if self.state is None else self.state[:size]
        return Rows(*index, self.weight[:size], state)  # type: ignore[call-arg]

    def refill(
        self, buckets: Sequence[int], rows: Rows, losses: Sequence[Sequence[int]],
        whose: str = "the table", seed: Tensor | None = None,
    ) -> None:  # fmt: skip
        """Replaces all rows, and the seed if it is given, or raises and changes nothing."""
        device = self.weight.device
        seed = self.seed if seed is None else seed.to(device)
        geometry = layout.offsets(buckets, device), layout.places(buckets, device)

        def homes_of(rows: Rows) -> Tensor:
            seeds = layout.seeds_of(rows.ids, rows.tables, seed)
            return layout.buckets_of(seeds, rows.tables, *geometry)

        rows, span = self.sent(rows, homes_of(rows) // self._share(buckets)), self._span(buckets)
        homes = homes_of(rows) - span.start
        in_order, order = homes.sort(stable=True)
        rank = torch.arange(len(homes), device=device) - torch.searchsorted(in_order, in_order)
        self._require_room(buckets, rows, rank, whose)
        place = homes, rank.scatter(0, order, rank)

        self._allocate(buckets, self.weight)
        self.seed.copy_(seed)
        self.ids[place], self.tags[place] = rows.ids, tags_of(rows.ids)
        self.scores[place] = rows.scores
        self._take_rows(place, rows)
        firsts = geometry[0][:-1] if geometry[1] is None else geometry[1][geometry[0][:-1]]
        is_own = (firsts >= span.start) & (firsts < span.stop)
        self.losses[firsts[is_own] - span.start] = firsts.new_tensor(losses)[is_own]

    def sent(self, rows: Rows, owners: Tensor) -> Rows:
        """What the processes send to this one."""
        return rows

    def check(self, given: dict[str, Any], prefix: str) -> tuple[int, ...]:
        """The buckets of each stored table, if the entries suit this store."""
        return saved.checked_buckets(given, self._entries(), prefix, self.settings)

    def _require_room(self, buckets: Sequence[int], rows: Rows, lanes: Tensor, whose: str) -> None:
        sizes = self.summed_over_ranks(rows.tables.bincount(minlength=len(buckets))).tolist()
        for name, size, count in zip(self.settings.max_capacities, sizes, buckets, strict=True):
            if (excess := size - layout.capacity_of(count)) > 0:
                raise ArgumentError(
                    f"{excess:,} rows of {whose} do not fit in the table {name!r}; "
                    "raise its max_capacity"
                )
        if self.total(int((lanes >= BUCKET).sum()) + (len(lanes) > self._pool(buckets))):
            raise ArgumentError(f"the ids of {whose} crowd one bucket; it may repeat some")

    def _take_rows(self, place: tuple[Tensor, ...], rows: Rows) -> None:
        """Into tables whose index has these ids at `place`, and no others."""
        size = len(rows.ids)
        self.rows[place] = torch.arange(size, dtype=torch.int32, device=self.rows.device)
        for own, given in (self.weight, rows.weight), (self.state, rows.state):
            if own is not None and given is not None:
                own[:size], own[size:] = given, 0
        self.sizes.copy_(rows.tables.bincount(minlength=len(self.buckets)))
        self.most_rows = self.summed_over_ranks(self.sizes).tolist()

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

    def _own_part(self, x: Tensor, span: range) -> Tensor:
        """Of a stored tensor with an entry for each bucket."""
        return x.full_tensor() if hasattr(x, "full_tensor") else x

    def _fetched(self, x: Tensor, rows: Tensor) -> Tensor:
        """Of a stored tensor with an entry for each row. They are in order."""
        x = x.full_tensor() if hasattr(x, "full_tensor") else x
        has_gaps = len(rows) and int(rows[-1]) >= len(rows)
        return x[rows.to(x.device)] if has_gaps else x[: len(rows)]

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
        self._describe(like.device)
        with torch.inference_mode(False):
            for name, value in zip(saved.CLOCKS, (self.first_seed, 0, 0), strict=True):
                self._hold(name, torch.tensor(value, device=like.device))
        self._allocate(self.settings.first_buckets, like)

    def _allocate(self, buckets: Sequence[int], like: Tensor) -> None:
        """Empty tables. If memory runs out, the old ones stay."""
        s, device, pool = self.settings, like.device, self._pool(buckets)
        width, shape = state_width(s.optimizer, s.dim), (max(len(self._span(buckets)), 1), BUCKET)
        with torch.inference_mode(False):
            made = {
                "offsets": layout.offsets(buckets, device),
                "ids": like.new_zeros(shape, dtype=torch.int64),
                "tags": like.new_zeros(shape, dtype=torch.int16),
                "scores": like.new_zeros(shape, dtype=torch.int64),
                "rows": like.new_zeros(shape, dtype=torch.int32),
                "losses": like.new_zeros(shape[0], 2, dtype=torch.int64),
                "weight": like.new_zeros(pool, s.dim),
                "state": like.new_zeros(pool, width, dtype=wide(like.dtype)) if width else None,
                "places": layout.places(buckets, device),
                "tables": self._tables_in(buckets, device),
                "sizes": like.new_zeros(len(buckets), dtype=torch.int64),
                "capacities": torch.tensor([*map(layout.capacity_of, buckets)], device=device),
            }
        for name, x in made.items():
            self._hold(name, x)
        self.buckets = tuple(buckets)
        self.most_rows = [0] * len(buckets)

    def _tables_in(self, buckets: Sequence[int], device: torch.device) -> Tensor:
        """Of each own bucket. A process that owns none has a spare one, since ops need one."""
        span = self._span(buckets)
        tables = layout.tables_of_buckets(buckets, device)
        return tables[span.start : span.stop].clone() if span else tables.new_zeros(1)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast reaches the rows, and widens the optimizer's state. `to_empty` empties tables."""
        like = fn(self.weight.new_empty(0))
        if self.weight.is_meta:
            self._begin(like)
            return self
        for name in (*saved.NAMES, *_DERIVED):
            if (x := getattr(self, name)) is not None:
                dtype = {"weight": like.dtype, "state": wide(like.dtype)}.get(name, x.dtype)
                moved = fn(x)
                self._hold(name, moved if moved.dtype == dtype else x.to(like.device, dtype))
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if float(self.lr) != self._described_lr:
            self._describe(self.weight.device)
        destination.update({prefix + name: self._as_saved(name) for name in self._entries()})

    def _as_saved(self, name: str) -> Tensor:
        return getattr(self, name).detach()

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
