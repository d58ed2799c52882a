"""`DynamicEmbedding`, and a collection of such tables in one lookup."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from opsreg import _torch
from opsreg.errors import ArgumentError
from opsreg.nn.embedding.averaging import follow_averaged_models
from opsreg.nn.embedding.batches import Lookup
from opsreg.nn.embedding.layout import buckets_for, capacity_of
from opsreg.nn.embedding.optimizers import follow_optimizers
from opsreg.nn.embedding.settings import Settings
from opsreg.nn.embedding.store import UNKNOWN, Store
from opsreg.nn.embedding.training import Trainer
from opsreg.nn.inputs import check_lengths
from opsreg.ops import embedding_gather, jagged_offsets
from opsreg.ops.expect import FLOATS, INTEGERS, Shapes, at_least, fails, one_of


class Counts(NamedTuple):
    size: int
    capacity: int
    evicted: int
    unplaced: int
    """How often a full table had no row for an id, counted once in each lookup."""


class Tables(nn.Module):
    """What one table and a collection share."""

    def __init__(
        self,
        dim: int,
        max_capacities: Mapping[str, int],
        *,
        initial_capacity: int | None = None,
        eviction: str = "recency",
        optimizer: str = "rowwise_adagrad",
        lr: float = 0.01,
        eps: float = 1e-8,
        betas: tuple[float, float] = (0.9, 0.999),
        init_bound: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        settings = Settings(
            dim=dim, max_capacities=dict(max_capacities), initial_capacity=initial_capacity,
            eviction=eviction, optimizer=optimizer, eps=eps, betas=betas, init_bound=init_bound,
        )  # fmt: skip
        like = torch.empty(0, device=device, dtype=dtype)
        one_of("dtype", like.dtype, FLOATS)
        at_least("lr", lr, 0)
        self.dim = dim
        self.store = Store(settings, lr, like)
        self.trainer = Trainer(self.store)
        _follow_training_loops()

    @property
    def lr(self) -> float:
        return self.store.lr

    @lr.setter
    def lr(self, lr: float) -> None:
        self.store.lr = lr

    def step(self) -> None:
        """Applies and clears the gradients, unless an optimizer's step has done so."""
        self.trainer.step_alone()

    def train(self, mode: bool = True) -> Self:
        if not mode:
            self.trainer.settle()  # A compiled lookup could not.
        return super().train(mode)

    def settled(self) -> Store:
        """The store, with the ids of every lookup so far."""
        self.trainer.settle()
        return self.store

    def extra_repr(self) -> str:
        s = self.store.settings
        return f"{s.dim}, {s.max_capacities}, eviction={s.eviction!r}, optimizer={s.optimizer!r}"

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        _follow_training_loops()

    def _save_to_state_dict(self, *args: Any) -> None:
        self.trainer.settle()
        super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if f"{prefix}store.format" in state_dict:
            self.trainer.forget()
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _read(
        self, ids: Tensor, tables: Tensor | None, scores: Tensor | None, offsets: Tensor | None
    ) -> Tensor:
        eviction = self.store.settings.eviction
        learns = self.training and torch.is_grad_enabled() and self.trainer.stand_in.requires_grad
        if (scores is None) == (eviction == "score") and (learns or scores is not None):
            raise ArgumentError(
                f"eviction is {eviction!r}, but scores go with 'score', which trains only with them"
            )
        if not self.training:
            return self._peek(ids, tables, offsets)
        scores = None if scores is None else scores.long()
        return self.trainer.read(Lookup(ids.long(), tables, scores), offsets)

    def _peek(
        self, ids: Tensor, tables: Tensor | None = None, offsets: Tensor | None = None
    ) -> Tensor:
        """As in evaluation, whatever the mode."""
        if not torch.compiler.is_compiling() and type(ids) in _torch.PLAIN_TENSORS:
            self.trainer.settle()
        weight, rows, _ = self.store.locate(ids.long(), tables, with_first_rows=False)
        return embedding_gather(weight, rows, offsets)

    def _counts(self, table: int) -> Counts:
        size, evicted, unplaced = self.settled().counts()[table]
        return Counts(size, capacity_of(self.store.buckets[table]), evicted, unplaced)

    def _items(self, table: int) -> tuple[Tensor, Tensor]:
        rows = self.settled().held()
        own = (rows.tables == table).nonzero()[:, 0]
        ids, order = rows.ids[own].sort()
        return ids, rows.weight[own[order]]

    def _erase(self, table: int, ids: Tensor) -> None:
        _expect_ids(Shapes(), "ids", ids, "...")
        ids = ids.flatten().long()
        self.trainer.insert()
        self.store.erase(ids, torch.full_like(ids, table))

    def _reserve(self, table: int, capacity: int) -> None:
        at_least("capacity", capacity, 0)
        buckets, most = list(self.store.buckets), self.store.settings.most_buckets[table]
        buckets[table] = max(buckets[table], min(buckets_for(capacity), most))
        self.store.grow(buckets)


def _follow_training_loops() -> None:
    follow_optimizers()
    follow_averaged_models()


class DynamicEmbedding(Tables):
    """An embedding of any int64 ids. Training inserts them, and evaluation gives zeros for others.

    The table has its own optimizer, which steps with any that holds `parameters()`, or by `step()`.
    Clipping, `GradScaler`, `zero_grad` and freezing reach the rows through that one parameter.

    Args:
        max_capacity: the most rows, rounded up to a multiple of 128. Below it no id is lost.
        initial_capacity: if given, the table starts there and grows as ids come.
        eviction: what a full table drops first: the least `"recency"`, `"step"` (the number of the
            lookup), `"frequency"`, or `"score"`, which each training lookup then gives.
        optimizer: `"rowwise_adagrad"`, `"sgd"` or `"adam"`, with `lr`, `eps` and `betas`. The
            attribute `lr` may be changed between steps.
        init_bound: a new row is uniform in ± this, by default 1 / sqrt(max_capacity).
        device, dtype: of the rows.
    """

    def __init__(self, dim: int, max_capacity: int, **options: Any) -> None:
        super().__init__(dim, {"table": max_capacity}, **options)

    def forward(self, ids: Tensor, scores: Tensor | None = None) -> Tensor:
        """[...] to [..., dim]. `scores` holds an integer for each id."""
        shapes = Shapes()
        _expect_ids(shapes, "ids", ids, "...")
        shapes.expect("scores", scores, "...", INTEGERS)
        flat = None if scores is None else scores.reshape(-1)
        rows = self._read(ids.reshape(-1), None, flat, None)
        return rows if ids.ndim == 1 else rows.view(*ids.shape, self.dim)

    def counts(self) -> Counts:
        """`size`, `capacity`, `evicted` and `unplaced`. It waits for the device."""
        return self._counts(0)

    def items(self) -> tuple[Tensor, Tensor]:
        """The ids in order, and copies of their rows. Of a sharded table, those of this process."""
        return self._items(0)

    def erase(self, ids: Tensor) -> None:
        self._erase(0, ids)

    def reserve(self, capacity: int) -> None:
        """Grows to this capacity now, or to the maximum."""
        self._reserve(0, capacity)


class DynamicEmbeddingCollection(Tables):
    """Tables of one width in one lookup. The other options are those of `DynamicEmbedding`.

    Args:
        max_capacities: each table's, by name.
        features: each feature's table, in the input's order. By default each table has one feature.
        pooling: `"sum"` or `"mean"` over each user's ids of a feature, or None.
    """

    feature_tables: Tensor

    def __init__(
        self,
        dim: int,
        max_capacities: Mapping[str, int],
        *,
        features: Mapping[str, str] | None = None,
        pooling: str | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(max_capacities, Mapping):
            raise ArgumentError(
                f"max_capacities is {max_capacities!r}, but must be like {{'items': 1000}}"
            )
        one_of("pooling", pooling, (None, "sum", "mean"))
        super().__init__(dim, max_capacities, **options)
        self.features = {n: n for n in max_capacities} if features is None else dict(features)
        self.pooling = pooling
        at_least("the number of features", len(self.features), 1)
        self._list_features()

    def forward(self, values: Tensor, lengths: Tensor, scores: Tensor | None = None) -> Tensor:
        """[N, dim] in the order of `values`, or pooled [B, features · dim].

        As in TorchRec's `KeyedJaggedTensor`, `lengths` [features · B] divides `values` [N] by
        feature and then by user.
        """
        shapes, features = Shapes(), len(self.features)
        _expect_ids(shapes, "values", values, "ids")
        _expect_ids(shapes, "lengths", lengths, "bags")
        shapes.expect("scores", scores, "ids", INTEGERS)
        if fails(shapes["bags"] % features == 0):
            raise ArgumentError(
                f"lengths has {shapes['bags']} entries, but needs one for each user in each of "
                f"{features} features"
            )
        check_lengths("lengths", lengths, "values", values)
        users = shapes["bags"] // features
        offsets = jagged_offsets(lengths.long(), total=values.shape[0])
        ends = offsets[torch.arange(1, features + 1, device=offsets.device) * users]
        at = torch.arange(values.shape[0], device=values.device)
        tables = self.feature_tables[torch.searchsorted(ends, at, right=True)]
        tables = tables.masked_fill(offsets[0] < 0, UNKNOWN)
        # The sum of a mean may be past float16's range.
        is_narrow = self.pooling == "mean" and self.trainer.stand_in.dtype == torch.float16
        bags = offsets if self.pooling and not is_narrow else None
        rows = self._read(values, tables, scores, bags)
        if self.pooling is None:
            return rows
        if self.pooling == "mean":
            sums = embedding_gather(rows.float(), at, offsets) if is_narrow else rows
            rows = (sums / lengths.clamp(min=1)[:, None]).to(rows.dtype)
        return torch.cat(rows.view(features, users, self.dim).unbind(), 1)

    def counts(self, table: str) -> Counts:
        return self._counts(self._number(table))

    def items(self, table: str) -> tuple[Tensor, Tensor]:
        return self._items(self._number(table))

    def erase(self, table: str, ids: Tensor) -> None:
        self._erase(self._number(table), ids)

    def reserve(self, table: str, capacity: int) -> None:
        self._reserve(self._number(table), capacity)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)._list_features()  # `to_empty` leaves a buffer undefined.
        return self

    def _list_features(self) -> None:
        numbers = [*map(self._number, self.features.values()), -1]
        self.register_buffer("feature_tables", self.store.ids.new_tensor(numbers), persistent=False)

    def _number(self, table: str) -> int:
        names = list(self.store.settings.max_capacities)
        one_of("the table", table, names)
        return names.index(table)


def _expect_ids(shapes: Shapes, name: str, x: Tensor, layout: str) -> None:
    if not isinstance(x, Tensor):
        raise ArgumentError(f"{name} is of type {type(x).__name__}, but must be a Tensor")
    shapes.expect(name, x, layout, INTEGERS)
