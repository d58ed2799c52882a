"""Cuts a log of ratings into a ranker's requests.

The label is whether a rating is at least 4. The last fifth of each user's ratings is held out.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from ratings import Rating, RatingsError
from torch import Tensor

LIKED, ACTIONS = 4, 21  # An action is the rating in half stars.
HISTORY, CANDIDATES, REPLAYED_CANDIDATES = 128, 32, 4
LONGEST = 2 * HISTORY + CANDIDATES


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


def users_of(ratings: list[Rating], numbers: dict[int, int]) -> list[User]:
    """`numbers` has the id by which the model knows each item."""
    events = defaultdict(list)
    for r in sorted(ratings, key=lambda r: r.time):
        events[r.user].append((numbers[r.item], int(2 * (r.stars or 0)), r.time))
    columns = (zip(*events[user], strict=True) for user in sorted(events))
    return [User(torch.tensor(i), torch.tensor(a), list(t)) for i, a, t in columns]


def request(users: list[User], visits: list[Visit]) -> tuple[tuple[Tensor, ...], Tensor]:
    """The ranker's arguments, and the candidates' labels."""
    _, starts, splits, ends = torch.tensor(visits, dtype=torch.int64).view(-1, 4).T

    def joined(column: str, firsts: Tensor, lasts: Tensor) -> Tensor:
        spans = zip(visits, firsts.tolist(), lasts.tolist(), strict=True)
        return torch.cat([starts[:0], *(getattr(users[v.user], column)[a:b] for v, a, b in spans)])

    history = joined("items", starts, splits), joined("actions", starts, splits), splits - starts
    labels = joined("actions", splits, ends) >= 2 * LIKED
    return (*history, joined("items", splits, ends), ends - splits), labels.long()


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


def auc(scores: Tensor, labels: Tensor) -> float:
    """How often a liked item scores above one that is not. A tie counts half."""
    liked, others = scores[labels == 1], scores[labels == 0].sort().values
    below = torch.searchsorted(others, liked) + torch.searchsorted(others, liked, right=True)
    return float(below.double().mean()) / (2 * len(others))


def require_both_labels(users: list[User], path: Path | None) -> None:
    if (
        len({bool(a >= 2 * LIKED) for user in users for a in user.actions[user.known :].unique()})
        < 2
    ):
        raise RatingsError(
            f"{path}: the last fifth of the users' ratings must have some of at least {LIKED} and "
            "some below"
        )
