"""`DynamicEmbedding`, and what it shares with a collection of such tables."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from opsreg import _torch
from opsreg.errors import ArgumentError
from opsreg.nn.embedding.averaging import follow_averaged_models
from opsreg.nn.embedding.batches import Lookup, in_parts
from opsreg.nn.embedding.layout import buckets_for, capacity_of
from opsreg.nn.embedding.optimizers import follow_optimizers
from opsreg.nn.embedding.settings import Settings
from opsreg.nn.embedding.store import Store
from opsreg.nn.embedding.training import Trainer
from opsreg.ops.expect import FLOATS, INTEGERS, Shapes, at_least, one_of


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
        gpu_budget: float | None = None,
        admit_after: int = 1,
        admission_capacity: int | None = None,
        max_age: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        settings = Settings(
            dim=dim, max_capacities=dict(max_capacities), initial_capacity=initial_capacity,
            eviction=eviction, optimizer=optimizer, eps=eps, betas=betas, init_bound=init_bound,
            gpu_budget=gpu_budget, admit_after=admit_after, admission_capacity=admission_capacity,
            max_age=max_age,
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
        for part in self.parts():
            part.store.lr = lr

    def parts(self) -> list["Tables"]:
        """Each has a store, whose rows have one width."""
        return [self]

    def step(self) -> None:
        """Applies and clears the gradients, unless an optimizer's step has done so."""
        for part in self.parts():
            part.trainer.step_alone()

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
        if isinstance(self.store, Store):
            return self.trainer.rows(ids.long(), tables, offsets, with_first_rows=False)
        return self.store(ids.long(), tables, offsets)  # Packaging has put its own in place.

    def _counts(self, table: int) -> Counts:
        size, evicted, unplaced = self.settled().counts()[table]
        return Counts(size, capacity_of(self.store.buckets[table]), evicted, unplaced)

    def _items(self, table: int) -> tuple[Tensor, Tensor]:
        rows = self.settled().held()
        own = (rows.tables == table).nonzero()[:, 0]
        ids, order = rows.ids[own].sort()
        device = self.store.roomy_device
        return ids.to(device), in_parts(rows.weight.__getitem__, own[order], rows.weight, device)

    def _erase(self, table: int, ids: Tensor) -> None:
        expect_ids(Shapes(), "ids", ids, "...")
        ids = ids.flatten().to(torch.int64, copy=True)  # A journal may keep them.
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
        gpu_budget: the most bytes of rows and optimizer's state on the GPU. A larger table lives in
            pinned host memory, and the GPU holds the recently used rows.
        admit_after: how often training must see an id before it gets a row.
        admission_capacity: how many ids can wait for that without losing their counts.
        max_age: a row is erased once this many steps have passed without a training lookup of it.
        device, dtype: of the rows.
    """

    def __init__(self, dim: int, max_capacity: int, **options: Any) -> None:
        super().__init__(dim, {"table": max_capacity}, **options)

    def forward(self, ids: Tensor, scores: Tensor | None = None) -> Tensor:
        """[...] to [..., dim]. `scores` holds an integer for each id."""
        shapes = Shapes()
        expect_ids(shapes, "ids", ids, "...")
        shapes.expect("scores", scores, "...", INTEGERS)
        flat = None if scores is None else scores.reshape(-1)
        rows = self._read(ids.reshape(-1), None, flat, None)
        return rows if ids.ndim == 1 else rows.view(*ids.shape, self.dim)

    @torch.compiler.disable(reason="it starts work on another stream")
    def prefetch(self, ids: Tensor) -> None:
        """Starts to fetch the rows of a coming lookup, from host memory or from other processes."""
        expect_ids(Shapes(), "ids", ids, "...")
        ids = ids.to(self.store.ids.device, non_blocking=ids.is_cpu)
        self.store.prefetch(ids.reshape(-1).long(), None)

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


def expect_ids(shapes: Shapes, name: str, x: Tensor, layout: str) -> None:
    if not isinstance(x, Tensor):
        raise ArgumentError(f"{name} is of type {type(x).__name__}, but must be a Tensor")
    shapes.expect(name, x, layout, INTEGERS)
