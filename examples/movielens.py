"""Trains the HSTU paper's retrieval recipe on MovieLens, packages it, and evaluates the package.

    python examples/movielens.py RATINGS [--epochs N] [--seed S]

RATINGS is u.data, ratings.dat or ratings.csv from https://grouplens.org/datasets/movielens/.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from command import main, parser_for
from ratings import Rating, RatingsError, read_ratings
from torch import Tensor, nn
from torch.export import Dim

import opsreg
from opsreg.nn import HSTUConfig, HSTURetriever

WINDOW, USERS_PER_BATCH, NEGATIVES, TEMPERATURE, TOP = 200, 128, 128, 0.05, 10
CONFIG = HSTUConfig.meta_research(
    width=50, heads=1, qk_width=50, v_width=50, divisor=WINDOW + 11, dropout=0.2
)

Inputs = tuple[Tensor, Tensor, Tensor, Tensor]


def histories(ratings: list[Rating]) -> tuple[list[Tensor], int]:
    """Each user's (item, time) rows, oldest first, with items numbered from 1; and their count."""
    numbers = {item: n for n, item in enumerate(sorted({r.item for r in ratings}), start=1)}
    events = defaultdict(list)
    for rating in sorted(ratings, key=lambda r: r.time):  # Equal times stay in the file's order.
        events[rating.user].append((numbers[rating.item], rating.time))
    return [torch.tensor(events[user]) for user in sorted(events)], len(numbers)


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
    positive = (users * items[positives]).sum(1, keepdim=True) / TEMPERATURE
    negative = (users @ items.T).gather(1, negatives) / TEMPERATURE
    logits = torch.cat([positive, negative.masked_fill(negatives == positives[:, None], -5e4)], 1)
    return -F.log_softmax(logits, dim=1)[:, 0].mean()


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


class Scorer(nn.Module):
    """Each user's score for every item."""

    def __init__(self, model: HSTURetriever) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, lengths: Tensor, times: Tensor, next_times: Tensor) -> Tensor:
        return self.model.encode(ids, lengths, times, next_times) @ self.model.item_vectors().T


def evaluate(score: Callable[..., Tensor], users: list[Tensor], device: str) -> tuple[float, float]:
    """HR and NDCG of each user's last item, among all the items that are not in their window."""
    ranks = []
    for inputs, next_ids in batches(users, device):
        ids, lengths, *_ = inputs
        scores = score(*inputs)
        scores[torch.repeat_interleave(lengths), ids] = scores[:, 0] = -torch.inf
        target = scores.gather(1, next_ids[lengths.cumsum(0) - 1, None])
        rank = (~(scores < target)).sum(1)  # Ties and NaN count against the target.
        ranks.append(torch.where(target[:, 0].isfinite(), rank, TOP + 1))
    rank = torch.cat(ranks)
    hit = rank <= TOP
    return hit.float().mean().item(), (hit / torch.log2(rank + 1)).mean().item()


def run(options: argparse.Namespace, package: Path) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ratings = read_ratings(options.ratings, options.date_order)
    users, items = histories(ratings)
    training = [events[:-1] for events in users if len(events) >= 3]
    testing = [events for events in users if len(events) >= 2]
    if not training:
        raise RatingsError(f"{options.ratings}: training needs a user with at least 3 ratings")
    print(f"{len(ratings):,} ratings by {len(users):,} users of {items:,} items, on {device}")

    torch.manual_seed(options.seed)
    torch.backends.cuda.matmul.allow_tf32 = True
    model = HSTURetriever(CONFIG, layers=2, items=items, max_len=CONFIG.divisor, input_dropout=0.2)
    scorer = Scorer(model).to(device)
    example, _ = next(batches(testing, device))
    tokens = {0: Dim("tokens")}
    shapes = (tokens, {0: Dim("users")}, tokens, tokens)
    calls = opsreg.coverage.report(scorer, example, dynamic_shapes=shapes).calls
    routes = {call.op: call.decisions["compile"].route for call in calls}
    print(*(f"{op}: {route}" for op, route in routes.items()), sep="\n")

    train(model, training, options.epochs, device)
    print("Packaging ...", flush=True)
    opsreg.export.package(scorer, example, package, dynamic_shapes=shapes)
    hit_rate, ndcg = evaluate(opsreg.export.load(package), testing, device)
    print(f"HR@{TOP} {hit_rate:.4f} NDCG@{TOP} {ndcg:.4f}")


if __name__ == "__main__":
    main(parser_for(__doc__, epochs=101), run)
