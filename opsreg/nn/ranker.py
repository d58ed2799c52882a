"""NVIDIA's HSTU ranking model: from a user's items and actions to logits for their candidates."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opsreg.errors import ArgumentError
from opsreg.nn.config import HSTUConfig
from opsreg.nn.features import (
    Features,
    Table,
    Tables,
    check_input,
    expect_features,
    frozen_rows,
    require_distinct,
    rows_of,
    table_of,
)
from opsreg.nn.inputs import check_lengths, check_times
from opsreg.nn.stack import HSTUStack
from opsreg.ops import jagged_concat, jagged_offsets, jagged_split
from opsreg.ops.expect import FLOATS, INTEGERS, Shapes, at_least, one_of, rate
from opsreg.ops.jagged.rows import locate, take

_SHOWN = "candidate_"
_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU}


class _Batch(NamedTuple):
    x: Tensor
    offsets: Tensor
    num_targets: Tensor
    parts: tuple[Tensor, Tensor, int]
    """What `jagged_split` takes to part the past from the targets."""
    per_candidate: int
    timestamps: Tensor | None


class HSTURanker(nn.Module):
    """A user's sequence is their context tokens, (item, action) pairs, then the candidates.

    Args:
        items, actions, contexts: the rows of each id table, or a module such as a
            `DynamicEmbedding`. Without actions an event is one token.
        item_features, event_features, user_features: further tables by name, which are added to
            items, to actions, and to all of a user's tokens. An `nn.Linear` takes dense features.
        max_len: a bound on a sequence's tokens. It does not change the result.
        head: the widths of the prediction head, ending in the number of tasks.
        positions: the rows of the position table, or 0 for none.
        embedding_width: if given, the tables' width, which two-layer MLPs bring to the model's.
        context_width: the context table's, where that differs. With 0 it has no MLP.
        disable_contextual_mask: makes context tokens causal like the history, as NVIDIA's does.
    """

    def __init__(
        self,
        config: HSTUConfig,
        *,
        layers: int,
        items: Table,
        max_len: int,
        actions: Table = 0,
        contexts: Table = 0,
        item_features: Tables = None,
        event_features: Tables = None,
        user_features: Tables = None,
        head: Sequence[int] = (1,),
        head_activation: str = "relu",
        positions: int = 0,
        embedding_width: int | None = None,
        context_width: int | None = None,
        disable_contextual_mask: bool = False,
        input_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        at_least("max_len", max_len, 1)
        at_least("the size of head", len(head), 1)
        at_least("each width in head", min(head), 1)
        at_least("embedding_width", embedding_width, 1)
        at_least("context_width", context_width, 0)
        context_width = embedding_width if context_width is None else context_width
        at_least("positions", positions, 0)
        one_of("head_activation", head_activation, _ACTIVATIONS)
        rate("input_dropout", input_dropout)

        width, inner = config.width, embedding_width or config.width
        self.max_len, self.input_dropout = max_len, input_dropout
        self.disable_contextual_mask = disable_contextual_mask
        self.items = table_of("items", items, inner)
        self.actions = table_of("actions", actions, inner) if actions else None
        self.contexts = table_of("contexts", contexts, context_width or width) if contexts else None
        self.positions = table_of("positions", positions, width) if positions else None
        self.item_mlp, self.context_mlp = (
            _mlp([dim, width, width] if dim else [], "relu")
            for dim in (embedding_width, context_width if contexts else None)
        )
        self.stack = HSTUStack(config, layers=layers)
        self.head = _mlp([width, *head], head_activation)
        self.item_features = Features(item_features, inner)
        self.event_features = Features(event_features, inner)
        self.user_features = Features(user_features, width)
        require_distinct(self._feature_axes)

    def forward(
        self,
        item_ids: Tensor,
        action_ids: Tensor | None,
        lengths: Tensor,
        candidate_ids: Tensor,
        num_candidates: Tensor,
        context_ids: Tensor | None = None,
        context_lengths: Tensor | None = None,
        candidate_actions: Tensor | None = None,
        timestamps: Tensor | None = None,
        candidate_timestamps: Tensor | None = None,
        features: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """Float32 logits [C, tasks].

        `lengths`, `num_candidates` and `context_lengths`, each [B], divide the ids before them by
        user. `candidate_actions` [C] interleaves the candidates too, as NVIDIA's training does.
        A time bias needs the `timestamps` of the events, and `candidate_timestamps` [C], which say
        when each candidate is shown. Context tokens have the time 0.

        `features` has a row for each event, or for each user. An item's feature `name` also has
        one for each candidate, as `candidate_name`. Several ids in a row are summed.
        """
        times = timestamps, candidate_timestamps
        self._check(
            item_ids, action_ids, lengths, candidate_ids, num_candidates,
            context_ids, context_lengths, candidate_actions, *times, features,
        )  # fmt: skip
        batch = self._embed(
            item_ids, action_ids, lengths, candidate_ids, num_candidates,
            context_ids, context_lengths, candidate_actions, *times, features,
        )  # fmt: skip
        x = self.stack(
            F.dropout(batch.x, self.input_dropout, self.training), batch.offsets,
            max_len=self.max_len, num_targets=batch.num_targets, timestamps=batch.timestamps,
            context_lengths=None if self.disable_contextual_mask else context_lengths,
        )  # fmt: skip
        return self._predict(x, batch)

    @staticmethod
    def loss(
        logits: Tensor,
        labels: Tensor,
        *,
        multiclass: bool = False,
        regression: Collection[int] = (),
    ) -> Tensor:
        """The mean binary cross-entropy, where task t is bit t of `labels` [C].

        `labels` may also be floats [C, tasks], where NaN is no label. The tasks in `regression`
        then have the squared error. With `multiclass` it is the softmax cross-entropy of one task.
        """
        shapes = Shapes()
        shapes.expect("logits", logits, "candidates tasks")
        if regression or (labels.ndim == 2 and not multiclass):
            shapes.expect("labels", labels, "candidates tasks", FLOATS)
            return _mean_of_known(logits, labels.to(logits.dtype), regression)
        shapes.expect("labels", labels, "candidates", INTEGERS)
        if multiclass:
            return F.cross_entropy(logits, labels.long())
        bits = (labels[:, None] >> torch.arange(logits.shape[1], device=labels.device)) & 1
        return F.binary_cross_entropy_with_logits(logits, bits.to(logits.dtype))

    @property
    def _feature_axes(self) -> list[tuple[str, str]]:
        of_items = self.item_features.axes("events") + self.item_features.axes("candidates", _SHOWN)
        return of_items + self.event_features.axes("events") + self.user_features.axes("batch")

    @property
    def _is_timed(self) -> bool:
        return next(self.stack._each()).config.time_buckets > 0

    def _embed(
        self,
        item_ids: Tensor,
        action_ids: Tensor | None,
        lengths: Tensor,
        candidate_ids: Tensor,
        num_candidates: Tensor,
        context_ids: Tensor | None,
        context_lengths: Tensor | None,
        candidate_actions: Tensor | None = None,
        timestamps: Tensor | None = None,
        candidate_timestamps: Tensor | None = None,
        features: Mapping[str, Tensor] | None = None,
        starts: Tensor | None = None,
        frozen: bool = False,
    ) -> _Batch:
        """`starts` [B] counts the tokens that come before each user's given ones."""
        tokens = self._parts(item_ids, action_ids, features, "", frozen)
        tokens[-1], per_event = self.event_features(tokens[-1], features), len(tokens)
        past = self._interleaved(tokens)
        past_offsets = jagged_offsets(per_event * lengths, total=past.shape[0])
        times = None if timestamps is None else timestamps.long().repeat_interleave(per_event)
        if self.contexts is not None and context_ids is not None and context_lengths is not None:
            context_offsets = jagged_offsets(context_lengths, total=context_ids.shape[0])
            context = self.context_mlp(_read(self.contexts, context_ids, frozen))
            past = jagged_concat(context, past, context_offsets, past_offsets)
            if times is not None:
                untimed = times.new_zeros(context_ids.shape)
                times = jagged_concat(untimed, times, context_offsets, past_offsets)
            past_offsets = past_offsets + context_offsets

        tokens = self._parts(candidate_ids, candidate_actions, features, _SHOWN, frozen)
        targets, per_candidate = self._interleaved(tokens), len(tokens)
        num_targets = per_candidate * num_candidates
        target_offsets = jagged_offsets(num_targets, total=targets.shape[0])
        x = jagged_concat(past, targets, past_offsets, target_offsets)
        if times is not None and candidate_timestamps is not None:
            shown = candidate_timestamps.long().repeat_interleave(per_candidate)
            times = jagged_concat(times, shown, past_offsets, target_offsets)
        offsets = past_offsets + target_offsets
        x = self.user_features.of_users(x, features, offsets)
        if self.positions is not None:
            sequence, i, owned = locate(offsets, x.shape[0])
            row = i.minimum(take(past_offsets.diff(), sequence, owned))
            if starts is not None:
                row = row + take(starts, sequence, owned)
            row = row.clamp(0, rows_of(self.positions) - 1)
            x = x * x.shape[1] ** 0.5 + self.positions(row)
        parts = past_offsets, target_offsets, past.shape[0]
        return _Batch(x, offsets, num_targets, parts, per_candidate, times)

    def _predict(self, x: Tensor, batch: _Batch) -> Tensor:
        _, targets = jagged_split(x, *batch.parts)
        return self.head(F.normalize(targets[:: batch.per_candidate], dim=1, eps=1e-6)).float()

    def _parts(
        self, items: Tensor, actions: Tensor | None, features: Any, prefix: str, frozen: bool
    ) -> list[Tensor]:
        parts = [self.item_features(_read(self.items, items, frozen), features, prefix)]
        return parts if actions is None or self.actions is None else [*parts, self.actions(actions)]

    def _interleaved(self, parts: list[Tensor]) -> Tensor:
        return self.item_mlp(torch.stack(parts, dim=1).flatten(0, 1) if parts[1:] else parts[0])

    def _check(
        self,
        item_ids: Tensor,
        action_ids: Tensor | None,
        lengths: Tensor,
        candidate_ids: Tensor,
        num_candidates: Tensor,
        context_ids: Tensor | None,
        context_lengths: Tensor | None,
        candidate_actions: Tensor | None,
        timestamps: Tensor | None,
        candidate_timestamps: Tensor | None,
        features: Mapping[str, Tensor] | None,
    ) -> None:
        if self.actions is not None and action_ids is None:
            raise ArgumentError("the ranker has actions, but action_ids is None")
        if self.actions is None and not (action_ids is None and candidate_actions is None):
            raise ArgumentError("actions are given, but the ranker was built with actions=0")
        check_times(self._is_timed, timestamps, candidate_timestamps)
        if (context_ids is None) != (context_lengths is None):
            raise ArgumentError("context_ids and context_lengths must be given together")
        if context_ids is not None and self.contexts is None:
            raise ArgumentError("context_ids is given, but the model was built with contexts=0")
        shapes = Shapes()
        for name, ids, axis, table in (
            ("item_ids", item_ids, "events", self.items),
            ("action_ids", action_ids, "events", self.actions),
            ("candidate_ids", candidate_ids, "candidates", self.items),
            ("candidate_actions", candidate_actions, "candidates", self.actions),
            ("context_ids", context_ids, "contexts", self.contexts),
        ):
            shapes.expect(name, ids, axis, INTEGERS)
            check_input(name, ids, table)
        shapes.expect("timestamps", timestamps, "events", INTEGERS)
        shapes.expect("candidate_timestamps", candidate_timestamps, "candidates", INTEGERS)
        for name, counts, ids_name, ids in (
            ("lengths", lengths, "item_ids", item_ids),
            ("num_candidates", num_candidates, "candidate_ids", candidate_ids),
            ("context_lengths", context_lengths, "context_ids", context_ids),
        ):
            shapes.expect(name, counts, "batch", INTEGERS)
            if counts is not None and ids is not None:
                check_lengths(name, counts, ids_name, ids)
        expect_features(shapes, features, self._feature_axes)


def _mean_of_known(logits: Tensor, labels: Tensor, regression: Collection[int]) -> Tensor:
    for task in regression:
        one_of("a task in regression", task, range(logits.shape[1]))
    known, labels = ~labels.isnan(), labels.masked_fill(labels.isnan(), 0)
    each = [
        (F.mse_loss if task in regression else F.binary_cross_entropy_with_logits)(
            logits[:, task], labels[:, task], reduction="none"
        )
        for task in range(logits.shape[1])
    ]
    return torch.stack(each, 1).where(known, 0).sum() / known.sum().clamp(min=1)


def _read(table: nn.Module, ids: Tensor, frozen: bool) -> Tensor:
    return frozen_rows(table, ids) if frozen else table(ids)


def _mlp(widths: Sequence[int], activation: str) -> nn.Sequential:
    pairs = itertools.pairwise(widths)
    modules = [m for a, b in pairs for m in (nn.Linear(a, b), _ACTIVATIONS[activation]())]
    return nn.Sequential(*modules[:-1])
