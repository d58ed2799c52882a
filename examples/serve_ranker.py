"""Trains a ranker on MovieLens, packages it, and replays the log through a cache of users.

    python examples/serve_ranker.py RATINGS [--epochs N] [--seed S]

RATINGS is u.data, ratings.dat or ratings.csv from https://grouplens.org/datasets/movielens/.
The label is whether a rating is at least 4. The last fifth of each user's ratings is held out.
"""

import argparse
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from command import main, parser_for
from ratings import Rating, RatingsError, read_ratings
from torch import Tensor

import opsreg
from opsreg.nn import HSTUConfig, HSTURanker, HSTUUserCache

LIKED, ACTIONS = 4, 21  # An action is the rating in half stars.
HISTORY, CANDIDATES, REPLAYED_CANDIDATES, USERS_PER_BATCH, PAGE_SIZE = 128, 32, 4, 32, 32
CONFIG = HSTUConfig.nvidia(width=32, heads=2, qk_width=16, v_width=16, divisor=64, dropout=0.2)


class User(NamedTuple):
    """Their ratings, oldest first."""

    items: Tensor
    actions: Tensor
    times: list[int]

    @property
    def known(self) -> int:
        return len(self.items) - len(self.items) // 5


class Visit(NamedTuple):
    """The ratings from `start` to `split` are the history, and those up to `end` are scored."""

    user: int
    start: int
    split: int
    end: int


def users_of(ratings: list[Rating]) -> tuple[list[User], int]:
    numbers = {item: n for n, item in enumerate(sorted({r.item for r in ratings}))}
    events = defaultdict(list)
    for r in sorted(ratings, key=lambda r: r.time):
        events[r.user].append((numbers[r.item], int(2 * (r.stars or 0)), r.time))
    columns = (zip(*events[user], strict=True) for user in sorted(events))
    return [User(torch.tensor(i), torch.tensor(a), list(t)) for i, a, t in columns], len(numbers)


def request(users: list[User], visits: list[Visit]) -> tuple[tuple[Tensor, ...], Tensor]:
    """The ranker's arguments, and the candidates' labels."""
    _, starts, splits, ends = torch.tensor(visits).T
    items = torch.cat([users[v.user].items[v.start : v.split] for v in visits])
    actions = torch.cat([users[v.user].actions[v.start : v.split] for v in visits])
    candidates = torch.cat([users[v.user].items[v.split : v.end] for v in visits])
    labels = torch.cat([users[v.user].actions[v.split : v.end] for v in visits]) >= 2 * LIKED
    return (items, actions, splits - starts, candidates, ends - splits), labels.long()


def visit(user: int, split: int, end: int) -> Visit:
    """A long history loses its oldest ratings in blocks, since each loss empties its cache."""
    block = HISTORY // 2
    return Visit(user, max(split // block - 1, 0) * block, split, end)


def training_visits(users: list[User]) -> list[Visit]:
    """Each known rating is a candidate once, at cuts that differ from one epoch to the next."""
    visits = []
    for n, user in enumerate(users):
        first = int(torch.randint(1, CANDIDATES + 1, ()))
        cuts = [0, *range(first, user.known, CANDIDATES), user.known]
        visits += [visit(n, *pair) for pair in itertools.pairwise(cuts)]
    return [visits[n] for n in torch.randperm(len(visits))]


def replayed_visits(users: list[User]) -> list[Visit]:
    """The held-out ratings in the log's order. Once scored, they join their user's history."""
    visits = [
        visit(n, split, min(split + REPLAYED_CANDIDATES, len(user.items)))
        for n, user in enumerate(users)
        for split in range(user.known, len(user.items), REPLAYED_CANDIDATES)
    ]
    return sorted(visits, key=lambda v: users[v.user].times[v.split])


def batches(visits: list[Visit], size: int) -> Iterator[list[Visit]]:
    return (visits[first : first + size] for first in range(0, len(visits), size))


def train(model: HSTURanker, users: list[User], epochs: int, device: str) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, weight_decay=0.05)
    start = time.monotonic()
    for epoch in range(epochs):
        optimizer.param_groups[0]["lr"] = 5e-3 * (1 - epoch / epochs)
        losses = []
        for visits in batches(training_visits(users), USERS_PER_BATCH):
            inputs, labels = request(users, visits)
            loss = model.loss(model(*(x.to(device) for x in inputs)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        mean, seconds = torch.stack(losses).mean(), time.monotonic() - start
        print(f"epoch {epoch + 1:2}  loss {mean:.4f}  {seconds:.0f} s", flush=True)


def item_means(users: list[User], items: int) -> Tensor:
    """Each item's mean known rating. One that has none gets the mean of all."""
    rated = torch.cat([user.items[: user.known] for user in users])
    stars = torch.cat([user.actions[: user.known] for user in users]) / 2
    means = rated.bincount(stars, items) / rated.bincount(minlength=items)
    return means.nan_to_num(float(stars.mean()))


def auc(scores: Tensor, labels: Tensor) -> float:
    """How often a liked item scores above one that is not. A tie counts half."""
    liked, others = scores[labels == 1], scores[labels == 0].sort().values
    below = torch.searchsorted(others, liked) + torch.searchsorted(others, liked, right=True)
    return float(below.double().mean()) / (2 * len(others))


def replay(cache: HSTUUserCache, model: HSTURanker, users: list[User], device: str) -> Tensor:
    """The cache's score for each replayed rating. One request in 100 is also scored in full."""
    scores, seconds, differences = [], [], []
    for n, one in enumerate(replayed_visits(users)):
        inputs, _ = request(users, [one])
        start = time.perf_counter()
        scores.append(cache(torch.tensor([one.user]), *inputs).cpu())
        seconds.append(time.perf_counter() - start)
        if n % 100 == 0:
            with torch.no_grad():
                full = model(*(x.to(device) for x in inputs)).cpu()
            differences.append((scores[-1] - full).abs().max())
    reused = cache.reused_tokens / (cache.reused_tokens + cache.computed_tokens)
    print(
        f"{len(scores):,} requests, median {1e3 * torch.tensor(seconds).median():.2f} ms; "
        f"{reused:.0%} of the histories' tokens came from the cache; "
        f"at most {torch.stack(differences).max():.1e} from the full pass"
    )
    return torch.cat(scores)[:, 0]


def run(options: argparse.Namespace, package: Path) -> None:
    if options.pages < 1:
        raise opsreg.ArgumentError(f"--pages is {options.pages}, but must be at least 1")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ratings = read_ratings(options.ratings, options.date_order, stars=True)
    users, items = users_of(ratings)
    held_items = [users[v.user].items[v.split : v.end] for v in replayed_visits(users)]
    held = [users[v.user].actions[v.split : v.end] >= 2 * LIKED for v in replayed_visits(users)]
    if not held or len((labels := torch.cat(held).long()).unique()) < 2:
        raise RatingsError(
            f"{options.ratings}: the last fifth of the users' ratings must have some of at least "
            f"{LIKED} and some below"
        )
    print(f"{len(ratings):,} ratings by {len(users):,} users of {items:,} items, on {device}")

    torch.manual_seed(options.seed)
    longest = 2 * HISTORY + CANDIDATES
    model = HSTURanker(
        CONFIG, layers=2, items=items, actions=ACTIONS, max_len=longest, head=(32, 1),
        input_dropout=0.2,
    ).to(device)  # fmt: skip
    train(model, users, options.epochs, device)

    print("Packaging ...", flush=True)
    scorer, args, shapes = HSTUUserCache(model.eval(), pages=1, page_size=PAGE_SIZE).example()
    opsreg.export.package(scorer, args, package, dynamic_shapes=shapes)
    cache = HSTUUserCache(opsreg.export.load(package), pages=options.pages)
    scores = replay(cache, model, users, device)
    baseline = item_means(users, items)[torch.cat(held_items)]
    print(f"AUC {auc(scores, labels):.4f}, item-mean baseline {auc(baseline, labels):.4f}")


if __name__ == "__main__":
    parser = parser_for(__doc__, epochs=5)
    parser.add_argument("--pages", type=int, default=512, help=f"each of {PAGE_SIZE} tokens")
    main(parser, run)
