"""Trains a small ranker or retriever on a log, and readies it for packaging."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from sklearn.metrics import ndcg_score, roc_auc_score
from torch import Tensor, nn
from torch.export import Dim

from opsreg import export
from opsreg.errors import ArgumentError, LogError
from opsreg.logs import visits
from opsreg.logs.columns import KINDS, Columns, Task, table_for
from opsreg.logs.reading import Log
from opsreg.logs.visits import CANDIDATES, HISTORY, Rows, Visit
from opsreg.nn import HSTUConfig, HSTURanker, HSTURecommender, HSTURetriever
from opsreg.ops import sampled_softmax
from opsreg.ops.expect import at_least

MAX_LEN = 1024
"""The most tokens that a request has for a user."""
_MOST_USERS, _RATE, _NEGATIVES, _TEMPERATURE = 4096, 3e-3, 128, 0.05
_POOL = 4096
"""The items that a step draws evenly, from which each token draws its negatives."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    epochs: int = 5
    width: int = 64
    layers: int = 2
    batch: int = 32
    """The visits of a step."""
    held_out: float = 0.2
    """The share of each user's events, the last ones, that is not trained on but measured."""
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    on_epoch: Callable[[int, float], None] = lambda epoch, loss: None

    def __post_init__(self) -> None:
        for name, least in ("epochs", 1), ("width", 2), ("layers", 1), ("batch", 1):
            at_least(name, getattr(self, name), least)
        if not 0 <= self.held_out < 1:
            raise ArgumentError(f"held_out is {self.held_out}, but must be from 0 to below 1")


@dataclass(frozen=True)
class Trained:
    model: nn.Module
    example: tuple[Any, ...]
    dynamic_shapes: tuple[Any, ...]
    metrics: dict[str, float]
    """On the held-out events. One that they leave undefined is absent."""

    def package(self, path: str | os.PathLike[str]) -> Path:
        return export.package(self.model, self.example, path, dynamic_shapes=self.dynamic_shapes)


class _Inputs:
    """A log's columns as a model's arguments."""

    def __init__(self, log: Log, columns: Columns, recipe: Recipe) -> None:
        self.log, self.recipe = log, recipe
        self.features = {kind: columns.of(log, kind) for kind in KINDS}

    def options(self) -> dict[str, Any]:
        """That the two models share."""
        width, head = self.recipe.width, self.recipe.width // 2
        config = HSTUConfig.nvidia(
            width=width, heads=2, qk_width=head, v_width=head, divisor=64, dropout=0.2,
            time_buckets=0 if self.log.times is None else 129,
        )  # fmt: skip
        tables = {
            f"{kind}_features": {name: table_for(x, width) for name, x in own.items()}
            for kind, own in self.features.items()
        }
        sizes = {"layers": self.recipe.layers, "max_len": MAX_LEN, "input_dropout": 0.2}
        return {"config": config, "items": table_for(self.log.items, width), **sizes, **tables}

    def at(self, column: Any, rows: Any) -> Any:
        return None if column is None else column[rows].to(self.recipe.device)

    def of(self, kind: str, rows: Tensor, prefix: str = "") -> dict[str, Tensor]:
        return {prefix + name: self.at(x, rows) for name, x in self.features[kind].items()}

    def of_history(self, rows: Rows) -> dict[str, Tensor]:
        of_events = self.of("item", rows.history) | self.of("event", rows.history)
        return of_events | self.of("user", rows.firsts)

    def shapes(self, example: tuple[Any, ...], axes: str) -> tuple[Any, ...]:
        """`axes` has the initial of what each argument before the features counts."""
        dims = {"e": Dim("events"), "u": Dim("users", min=1, max=_MOST_USERS)}
        dims["c"] = Dim("candidates")
        named = dict.fromkeys((*self.features["item"], *self.features["event"]), "e")
        named |= dict.fromkeys(self.features["user"], "u")
        pairs = zip(example, axes, strict=False)
        features = {name: {0: dims[named.get(name, "c")]} for name in example[-1] or ()}
        return *(None if x is None else {0: dims[axis]} for x, axis in pairs), features or None


def train_ranker(log: Log, columns: Columns, recipe: Recipe = Recipe()) -> Trained:
    """An `HSTURanker` with a logit for each task. Its metrics are their AUCs."""
    at_least("the number of tasks", len(columns.tasks), 1)
    labels = torch.stack([Task.of(text).labels(log) for text in columns.tasks], 1)
    for text, own in zip(columns.tasks, labels.T, strict=True):
        if not (0 in own and 1 in own):
            raise LogError(f"the task {text!r} must hold of some events, and not of others")
    inputs, actions = _Inputs(log, columns, recipe), log.ids.get(columns.action or "")
    model = HSTURanker(
        **inputs.options(), actions=0 if actions is None else table_for(actions, recipe.width),
        head=(recipe.width, len(columns.tasks)),
    ).to(recipe.device)  # fmt: skip

    def request(rows: Rows) -> tuple[Any, ...]:
        at, past, shown = inputs.at, rows.history, rows.candidates
        features = inputs.of_history(rows) | inputs.of("item", shown, "candidate_")
        return (
            at(log.items, past), at(actions, past), at(rows.lengths, ...), at(log.items, shown),
            at(rows.counts, ...), None, None, None, at(log.times, past), at(log.times, shown),
            features or None,
        )  # fmt: skip

    def loss(rows: Rows) -> Tensor:
        return model.loss(model(*request(rows)), inputs.at(labels, rows.candidates))

    _fit(model, loss, lambda: visits.for_training(log, recipe.held_out), recipe)
    metrics, tests = {}, visits.for_testing(log, recipe.held_out)
    if tests:
        with torch.no_grad():
            logits = torch.cat([model(*request(rows)).cpu() for rows in visits.batches(tests, 256)])
        truths = labels[visits.rows_of(tests).candidates]
        for text, truth, score in zip(columns.tasks, truths.T, logits.T, strict=True):
            if 0 in truth and 1 in truth:
                known = ~truth.isnan()
                metrics[f"AUC of {text}"] = float(roc_auc_score(truth[known], score[known]))
    example = request(_typical(log))
    return Trained(model, example, inputs.shapes(example, "eeucu---ec"), metrics)


def train_retriever(
    log: Log,
    columns: Columns,
    recipe: Recipe = Recipe(),
    *,
    k: int = 10,
    exclude_seen: bool = True,
) -> Trained:
    """An `HSTURecommender` of the log's items. Its metrics are of each user's last item."""
    at_least("k", k, 1)
    inputs = _Inputs(log, columns, recipe)
    at = inputs.at
    if columns.action is not None:
        inputs.features["event"]["action"] = log.ids[columns.action]
    model = HSTURetriever(**inputs.options()).to(recipe.device)
    windows = list(_windows(log, recipe.held_out))
    if not windows:
        raise LogError("training needs a user with at least 2 events that are not held out")
    known = visits.rows_of([w._replace(split=w.end) for w in windows]).history
    catalogue, numbers = log.items.unique(return_inverse=True)
    latest = torch.zeros_like(catalogue).scatter_reduce(
        0, numbers, torch.arange(len(numbers)), "amax"
    )
    drawable = numbers[known].unique()

    def request(rows: Rows, later: Tensor) -> tuple[Any, ...]:
        history = at(log.items, rows.history), at(rows.lengths, ...), at(log.times, rows.history)
        return *history, at(log.times, later), inputs.of_history(rows) or None

    def loss(rows: Rows) -> Tensor:
        drawn = drawable[torch.randint(len(drawable), (_POOL,))]
        pool, places = torch.cat([drawn, numbers[rows.history + 1]]).unique(return_inverse=True)
        items = model.item_vectors(at(catalogue, pool), inputs.of("item", latest[pool]) or None)
        negatives = at(places, torch.randint(_POOL, (len(rows.history), _NEGATIVES)))
        users, positives = model(*request(rows, rows.history + 1)), at(places, slice(_POOL, None))
        return sampled_softmax(users, items, positives, negatives, temperature=_TEMPERATURE).mean()

    _fit(model, loss, lambda: visits.shuffled(windows), recipe)
    features = inputs.of("item", latest) or None
    search = HSTURecommender(
        model, k, catalogue=catalogue, features=features, exclude_seen=exclude_seen
    )
    metrics, users = {}, visits.users_of(log, recipe.held_out)
    tests = [Visit(n, max(a, end - 1 - HISTORY), end - 1, end) for n, a, b, end in users if b < end]
    if tests:
        with torch.no_grad():
            found = (search(*request(x, x.firsts))["item_ids"] for x in visits.batches(tests, 256))
            hits = torch.cat([*found]).cpu() == log.items[visits.rows_of(tests).candidates, None]
        metrics = retrieval_metrics(hits)
    example = request(rows := _typical(log), rows.firsts)
    return Trained(search.eval(), example, inputs.shapes(example, "eueu"), metrics)


def retrieval_metrics(hits: Tensor) -> dict[str, float]:
    """`hits` [users, k] marks where each user's item came among their best."""
    k, padded = hits.shape[1], nn.functional.pad(hits, (0, 1))  # The library refuses a k of 1.
    ndcg = ndcg_score(padded, -torch.arange(k + 1).expand_as(padded), ignore_ties=True)
    return {f"HR@{k}": hits.any(1).double().mean().item(), f"NDCG@{k}": float(ndcg)}


def _windows(log: Log, held_out: float) -> Iterator[Visit]:
    """Each event of a history is trained to foretell the next."""
    for user, first, known, _ in visits.users_of(log, held_out):
        for split in range(known - 1, first, -HISTORY):
            yield Visit(user, max(split - HISTORY, first), split, split + 1)


def _typical(log: Log) -> Rows:
    """A request of four users, for packaging."""
    firsts, ends = log.offsets[:-1], log.offsets[1:]
    longest = (ends - firsts).argsort(descending=True, stable=True).repeat(4)[:4].tolist()
    spans = ((n, int(firsts[n]), int(ends[n])) for n in longest)
    cuts = ((n, a, a + min((b - a) // 2, HISTORY), b) for n, a, b in spans)
    return visits.rows_of([Visit(n, a, cut, min(b, cut + CANDIDATES)) for n, a, cut, b in cuts])


def _fit(
    model: nn.Module, loss_of: Callable[[Rows], Tensor], epoch_of: Callable[[], Sequence[Visit]],
    recipe: Recipe,
) -> None:  # fmt: skip
    optimizer = torch.optim.AdamW(model.parameters(), lr=_RATE, weight_decay=0.05)
    for epoch in range(recipe.epochs):
        optimizer.param_groups[0]["lr"], losses = _RATE * (1 - epoch / recipe.epochs), []
        for rows in visits.batches(epoch_of(), recipe.batch):
            optimizer.zero_grad()
            (loss := loss_of(rows)).backward()
            optimizer.step()
            losses.append(loss.detach())
        recipe.on_epoch(epoch + 1, torch.stack(losses).mean().item())
    model.eval()
