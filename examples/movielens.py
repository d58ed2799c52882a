"""Trains the HSTU paper's retrieval recipe on MovieLens, packages it, and evaluates the package.

    python examples/movielens.py RATINGS [--epochs N] [--seed S]

RATINGS is u.data, ratings.dat or ratings.csv from https://grouplens.org/datasets/movielens/.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from command import main, parser_for
from torch import Tensor
from torch.export import Dim

import opsreg
from opsreg.logs import Log, read_log
from opsreg.logs.training import retrieval_metrics
from opsreg.nn import HSTUConfig, HSTURecommender, HSTURetriever

WINDOW, USERS_PER_BATCH, NEGATIVES, TEMPERATURE, TOP = 200, 128, 128, 0.05, 10
CONFIG = HSTUConfig.meta_research(
    width=50, heads=1, qk_width=50, v_width=50, divisor=WINDOW + 11, dropout=0.2
)

Inputs = tuple[Tensor, Tensor, Tensor, Tensor]


def histories(log: Log) -> tuple[list[Tensor], int]:
    """Each user's (item, time) rows, oldest first, with items numbered from 1; and their count."""
    distinct, numbers = log.items.unique(return_inverse=True)
    events = torch.stack([numbers + 1, log.times], 1)
    return list(events.split(log.offsets.diff().tolist())), len(distinct)


def batches(users: list[Tensor], device: str) -> Iterator[tuple[Inputs, Tensor]]:
    """The model's inputs for the last window of each history, and the item after each input."""
    for first in range(0, len(users), USERS_PER_BATCH):
        windows = [events[-WINDOW - 1 :] for events in users[first : first + USERS_PER_BATCH]]
        ids, times = (torch.cat([w[:-1, n] for w in windows]).to(device) for n in range(2))
        next_ids, next_times = (torch.cat([w[1:, n] for w in windows]).to(device) for n in range(2))
        lengths = torch.tensor([len(w) - 1 for w in windows], device=device)
        yield (ids, lengths, times, next_times), next_ids


def sampled_softmax(model: HSTURetriever, inputs: Inputs, positives: Tensor) -> Tensor:
    users, items = model(*inputs), model.item_vectors()
    negatives = torch.randint(1, len(items), (len(positives), NEGATIVES), device=positives.device)
    loss = opsreg.ops.sampled_softmax(users, items, positives, negatives, temperature=TEMPERATURE)
    return loss.mean()


def train(model: HSTURetriever, users: list[Tensor], epochs: int, device: str) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.98), weight_decay=0)
    loss_of = torch.compile(sampled_softmax, fullgraph=True, dynamic=True)
    print("Compiling and training ...", flush=True)
    start = time.monotonic()
    for epoch in range(1, epochs + 1):
        losses = []
        for inputs, positives in batches([users[n] for n in torch.randperm(len(users))], device):
            optimizer.zero_grad()
            loss = loss_of(model, inputs, positives)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        if epoch <= 3 or epoch % 10 == 0 or epoch == epochs:
            mean, seconds = torch.stack(losses).mean(), time.monotonic() - start
            print(f"epoch {epoch:3}  loss {mean:.4f}  {seconds:.0f} s", flush=True)


def questions(users: list[Tensor], device: str) -> Iterator[tuple[Inputs, Tensor]]:
    """The recommender's inputs, and each user's last item."""
    for (ids, lengths, times, next_times), next_ids in batches(users, device):
        last = lengths.cumsum(0) - 1
        yield (ids, lengths, times, next_times[last]), next_ids[last]


def evaluate(recommend: Callable[..., Any], users: list[Tensor], device: str) -> dict[str, float]:
    """Of each user's last item, among all the items that are not in their window."""
    asked = questions(users, device)
    hits = [recommend(*inputs)["item_ids"] == last[:, None] for inputs, last in asked]
    return retrieval_metrics(torch.cat(hits).cpu())


def run(options: argparse.Namespace, package: Path) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    log = read_log(options.ratings, date_order=options.date_order)
    users, items = histories(log)
    training = [events[:-1] for events in users if len(events) >= 3]
    testing = [events for events in users if len(events) >= 2]
    if not training:
        raise opsreg.LogError(f"{options.ratings}: training needs a user with at least 3 ratings")
    print(f"{log}, on {device}")

    torch.manual_seed(options.seed)
    torch.backends.cuda.matmul.allow_tf32 = True
    model = HSTURetriever(CONFIG, layers=2, items=items, max_len=CONFIG.divisor, input_dropout=0.2)
    scorer = HSTURecommender(model, TOP, exclude_seen=True).to(device)
    example, _ = next(questions(testing, device))
    tokens, by_user = {0: Dim("tokens")}, {0: Dim("users")}
    shapes = (tokens, by_user, tokens, by_user)
    calls = opsreg.coverage.report(scorer, example, dynamic_shapes=shapes).calls
    routes = {call.op: call.decisions["compile"].route for call in calls}
    print(*(f"{op}: {route}" for op, route in routes.items()), sep="\n")

    train(model, training, options.epochs, device)
    print("Packaging ...", flush=True)
    opsreg.export.package(scorer, example, package, dynamic_shapes=shapes)
    metrics = evaluate(opsreg.export.load(package), testing, device)
    print(*(f"{name} {value:.4f}" for name, value in metrics.items()))


if __name__ == "__main__":
    main(parser_for(__doc__, epochs=101), run)
