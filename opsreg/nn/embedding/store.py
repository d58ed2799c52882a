"""The tensors of fused tables, and the ops on them. `opsreg.distributed` has a subclass."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from opsreg import _torch, ops
from opsreg.errors import ArgumentError
from opsreg.kernels.embedding.hashing import tags_of
from opsreg.nn.embedding import layout, saved
from opsreg.nn.embedding.layout import BUCKET
from opsreg.nn.embedding.settings import Settings
from opsreg.ops.embedding.rows import wide
from opsreg.ops.embedding.update import state_width

_FULLEST, _FULLEST_AFTER_STEP = 0.625, 0.5
"""The shares in use past which a table grows. At the first, 3 buckets in 10 million overflow."""
_TABLE_SEED = 0x1E3779B97F4A7C15


class Rows(NamedTuple):
    """An entry for each id that is held."""

    tables: Tensor
    ids: Tensor
    scores: Tensor
    weight: Tensor
    state: Tensor | None

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Rows":
        return Rows(*(None if x is None else change(x) for x in self))  # type: ignore[arg-type]


class Store(nn.Module):
    rank, ranks = 0, 1
    format: Tensor
    names: Tensor
    offsets: Tensor
    seed: Tensor
    lookups: Tensor
    steps: Tensor
    ids: Tensor
    tags: Tensor
    scores: Tensor
    losses: Tensor
    weight: Tensor
    state: Tensor | None
    places: Tensor | None
    tables: Tensor
    evicting: Tensor
    buckets: tuple[int, ...]
    """Of each table, over all processes."""
    most_rows: list[int]
    """A bound on each table's size, which spares reading it."""

    def __init__(self, settings: Settings, like: Tensor) -> None:
        super().__init__()
        self.settings, self._resizable = settings, _torch.ResizableBuffers(self)
        self.first_seed = int(torch.randint(2**62, (), device="cpu"))
        self._begin(like)

    def locate(
        self, ids: Tensor, tables: Tensor | None, scores: Tensor | None, *, insert: bool
    ) -> tuple[Tensor, Tensor]:
        """A tensor of rows, and each id's slot in it."""
        if insert and not torch.compiler.is_compiling() and type(ids) in _torch.PLAIN_TENSORS:
            self.before_insert(len(ids))
        return self._own.weight, self._slots(ids, tables, scores, insert)

    def _slots(
        self, ids: Tensor, tables: Tensor | None, scores: Tensor | None, insert: bool
    ) -> Tensor:
        own, buckets = self._own, self._own_buckets(ids, tables)
        if not insert:
            return ops.hash_find(own.ids, own.tags, ids, buckets)
        self.lookups.add_(1)
        if self.settings.eviction == "recency":
            scores = (self.lookups << 32) + torch.arange(ids.shape[0], device=ids.device)
        elif self.settings.eviction == "step":
            scores = self.lookups.expand(ids.shape)
        slots, is_new = ops.hash_insert(
            own.ids, own.tags, own.scores, own.losses, ids, buckets, scores, own.evicting
        )
        seeds = ids + (self.seed if tables is None else self.seed + tables * _TABLE_SEED)
        ops.embedding_reset(
            own.weight, torch.where(is_new, slots, -1), seeds,
            bound=self.settings.bound, state=own.state,
        )  # fmt: skip
        return slots

    def update(
        self, ids: Tensor, tables: Tensor | None, grads: Tensor, sources: Tensor | None, lr: float
    ) -> None:
        """Finds the ids again, since a row may have moved or gone since it was read."""
        s = self.settings
        self.steps.add_(1)
        ops.embedding_update(
            self.weight, ops.hash_find(self.ids, self.tags, ids, self._own_buckets(ids, tables)),
            grads, lr=lr, sources=sources, optimizer=s.optimizer, state=self.state,
            step=self.steps if s.optimizer == "adam" else None,
            eps=s.eps, beta1=s.betas[0], beta2=s.betas[1],
        )  # fmt: skip

    def erase(self, ids: Tensor, tables: Tensor | None) -> None:
        """Leaves nothing of the rows behind for a checkpoint to hold."""
        slots = ops.hash_erase(self.ids, self.tags, ids, self._own_buckets(ids, tables))
        ops.embedding_reset(self.weight, slots, ids, bound=0.0, state=self.state)

    def latest_recency(self) -> Tensor:
        """Above every id's score for recency, and below those of the next lookup."""
        return ((self.lookups + 1) << 32) - 1

    def total(self, count: int) -> int:
        """Over all processes that share the tables."""
        return count

    def counts(self) -> list[list[int]]:
        """For each table its rows, its evictions and the ids that it could not place."""
        each = torch.cat([self.tags.count_nonzero(1)[:, None], self.losses], 1)
        sums = each.new_zeros(len(self.buckets), 3).index_add_(0, self.tables, each)
        return self._summed(sums).tolist()

    def before_insert(self, count: int) -> None:
        """Traced code cannot grow, and relies on the room that the last step made."""
        self._make_room(count, _FULLEST)
        self.most_rows = [size + count for size in self.most_rows]

    def after_step(self, count: int) -> None:
        """Makes room for as many ids again. Compiled lookups have not added to the bound."""
        if self.buckets != self.settings.most_buckets:
            self.most_rows = [size for size, _, _ in self.counts()]
            self._make_room(count, _FULLEST_AFTER_STEP)

    def _make_room(self, incoming: int, load: float) -> None:
        """Grows each table that this many new ids would fill past `load`.

        It reads the device only when the host's bound on the sizes cannot rule that out.
        """

        def wanted() -> tuple[int, ...]:
            needs = (layout.buckets_for(int((size + incoming) / load)) for size in self.most_rows)
            each = zip(self.buckets, needs, self.settings.most_buckets, strict=True)
            return tuple(n if need <= n else min(max(2 * n, need), most) for n, need, most in each)

        if wanted() != self.buckets:
            self.most_rows = [size for size, _, _ in self.counts()]
            self.grow(wanted())

    def grow(self, buckets: Sequence[int]) -> None:
        if tuple(buckets) != self.buckets:
            self.refill(buckets, self.rows(), [losses for _, *losses in self.counts()])

    def rows(self) -> Rows:
        """Copies of those in this process."""
        return _rows_of({name: getattr(self, name) for name in saved.BY_BUCKET}, self.tables)

    def refill(
        self, buckets: Sequence[int], rows: Rows, losses: Sequence[Sequence[int]], whose: str = ""
    ) -> None:
        """Replaces all rows. Any that do not fit count as evicted, or with `whose` are refused."""
        device = self.weight.device
        geometry = layout.offsets(buckets, device), layout.places(buckets, device)
        rows = self._sent_home(rows, layout.buckets_of(rows.ids, rows.tables, *geometry), buckets)
        homes = layout.buckets_of(rows.ids, rows.tables, *geometry) - self._span(buckets).start
        by_score = rows.scores.argsort(descending=True, stable=True)
        in_order, order = homes[by_score].sort(stable=True)
        rank = torch.arange(len(homes), device=device) - torch.searchsorted(in_order, in_order)
        lanes = torch.empty_like(rank).scatter_(0, by_score[order], rank)
        lost = self._summed(rows.tables[lanes >= BUCKET].bincount(minlength=len(buckets)))
        for name, count in zip(self.settings.max_capacities, lost.tolist(), strict=True):
            if count and whose:
                raise ArgumentError(
                    f"{count:,} rows of {whose} do not fit in the table {name!r}; "
                    "raise its max_capacity"
                )
        if lost.any():
            fits = lanes < BUCKET
            rows, homes, lanes = rows.mapped(lambda x: x[fits]), homes[fits], lanes[fits]

        self._allocate(buckets, self.weight)
        for name, values in (rows._asdict() | {"tags": tags_of(rows.ids)}).items():
            if name != "tables" and values is not None:
                getattr(self, name)[homes, lanes] = values.to(getattr(self, name).dtype)
        counted = torch.tensor(losses, device=device) + torch.stack([lost, 0 * lost], 1)
        firsts = geometry[0][:-1] if geometry[1] is None else geometry[1][geometry[0][:-1]]
        span = self._span(buckets)
        is_own = (firsts >= span.start) & (firsts < span.stop)
        self.losses[firsts[is_own] - span.start] = counted[is_own]
        self.most_rows = [size for size, _, _ in self.counts()]

    @property
    def _own(self) -> Any:
        """The tensors, read so that compiled code need not compile again at every growth."""
        is_compiling = torch.compiler.is_dynamo_compiling() and not _torch.is_strict_export()
        return self._resizable if is_compiling else self

    def _own_buckets(self, ids: Tensor, tables: Tensor | None) -> Tensor:
        return layout.buckets_of(ids, tables, self.offsets, self._own.places)

    def _span(self, buckets: Sequence[int]) -> range:
        """The buckets that this process holds."""
        return range(sum(buckets))

    def _summed(self, x: Tensor) -> Tensor:
        return x

    def _sent_home(self, rows: Rows, homes: Tensor, buckets: Sequence[int]) -> Rows:
        return rows

    def _own_part(self, x: Tensor, span: range) -> Tensor:
        """Of a stored tensor with an entry for each bucket."""
        return x.full_tensor() if hasattr(x, "full_tensor") else x

    def _hold(self, name: str, x: Tensor | None) -> None:
        self.register_buffer(name, x, persistent=name in saved.NAMES)

    def _entries(self) -> dict[str, Tensor]:
        return {name: x for name in saved.NAMES if (x := getattr(self, name)) is not None}

    def _begin(self, like: Tensor) -> None:
        names = [zlib.crc32(str(name).encode()) for name in self.settings.max_capacities]
        fixed = {"format": saved.FORMAT, "names": names, "seed": self.first_seed}
        with torch.inference_mode(False):
            for name, value in (fixed | {"lookups": 0, "steps": 0}).items():
                self._hold(name, torch.tensor(value, device=like.device))
        self._allocate(self.settings.first_buckets, like)

    def _allocate(self, buckets: Sequence[int], like: Tensor) -> None:
        """Empty tables. If memory runs out, the old ones stay."""
        s, span, device = self.settings, self._span(buckets), like.device
        width, shape = state_width(s.optimizer, s.dim), (max(len(span), 1), BUCKET)
        with torch.inference_mode(False):
            tables = self._tables_in(buckets, device)
            at_most = [n == most for n, most in zip(buckets, s.most_buckets, strict=True)]
            made = {
                "offsets": layout.offsets(buckets, device),
                "ids": like.new_zeros(shape, dtype=torch.int64),
                "tags": like.new_zeros(shape, dtype=torch.int16),
                "scores": like.new_zeros(shape, dtype=torch.int64),
                "losses": like.new_zeros(shape[0], 2, dtype=torch.int64),
                "weight": like.new_zeros(*shape, s.dim),
                "state": like.new_zeros(*shape, width, dtype=wide(like.dtype)) if width else None,
                "places": layout.places(buckets, device),
                "tables": tables,
                "evicting": torch.tensor(at_most, device=device)[tables],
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
        """The optimizer's state stays at least float32, and `to_empty` gives empty tables."""
        if self.weight.is_meta:
            self._begin(fn(self.weight.new_empty(0)))
            return self
        for name in (*saved.NAMES, "places", "tables", "evicting"):
            if (x := getattr(self, name)) is not None:
                moved = fn(x)
                keeps = name == "state" and moved.dtype != wide(moved.dtype)
                self._hold(name, x.to(moved.device, torch.float32) if keeps else moved)
        return self

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, strict: bool,
        missing_keys: list[str], unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:  # fmt: skip
        """Takes on the stored tables' size, or where that is past the maximum moves their rows."""
        given = {k.removeprefix(prefix): x for k, x in state_dict.items() if k.startswith(prefix)}
        own = self._entries()
        unexpected_keys += [prefix + name for name in given if name not in saved.NAMES]
        if not given:
            missing_keys += [prefix + name for name in own]
            return
        if self.weight.is_meta:
            raise ArgumentError(f"{prefix}weight is on meta; call to_empty(device=...) first")
        buckets = saved.checked_buckets(given, own, prefix, self.settings)
        span, device = self._span(buckets), self.weight.device
        parts = {n: self._own_part(given[n], span) for n in saved.BY_BUCKET if n in own}
        fitting = tuple(map(min, buckets, self.settings.most_buckets))
        if fitting == buckets:
            if buckets != self.buckets:
                self._allocate(buckets, self.weight)
            for name, x in parts.items():
                getattr(self, name)[: len(span)].copy_(x)
            self.most_rows = [n * BUCKET for n in buckets]
        else:
            parts = {name: x.to(device) for name, x in parts.items()}
            tables = self._tables_in(buckets, device)[: len(span)]
            losses = tables.new_zeros(len(buckets), 2).index_add_(0, tables, parts["losses"])
            self.refill(
                fitting, _rows_of(parts, tables), self._summed(losses).tolist(), "state_dict"
            )
        for name in ("seed", "lookups", "steps"):
            own[name].copy_(given[name])


def _rows_of(tensors: dict[str, Any], tables: Tensor) -> Rows:
    place = tensors["tags"].nonzero(as_tuple=True)
    held = (tensors.get(name) for name in Rows._fields[1:])
    return Rows(tables[place[0]], *(None if x is None else x[place] for x in held))  # type: ignore[arg-type]
