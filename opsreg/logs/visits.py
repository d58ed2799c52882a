"""Cuts a log into a model's requests. Each names rows of the log."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opsreg.logs.reading import Log

HISTORY, CANDIDATES = 128, 32
"""The most events of each kind in a visit."""


class Visit(NamedTuple):
    """A user's rows from `start` to `split` are the history, and those up to `end` are scored."""

    user: int
    start: int
    split: int
    end: int


class Rows(NamedTuple):
    """Of some visits, in their order."""

    history: Tensor
    lengths: Tensor
    candidates: Tensor
    counts: Tensor
    firsts: Tensor
    """Each one's first candidate."""


def rows_of(visits: Sequence[Visit]) -> Rows:
    _, starts, splits, ends = torch.tensor(visits, dtype=torch.int64).view(-1, 4).T

    def spans(firsts: Tensor, lasts: Tensor) -> tuple[Tensor, Tensor]:
        shifts = (lasts - (lengths := lasts - firsts).cumsum(0)).repeat_interleave(lengths)
        return torch.arange(len(shifts)) + shifts, lengths

    return Rows(*spans(starts, splits), *spans(splits, ends), splits)


def users_of(log: Log, held_out: float) -> Iterator[tuple[int, int, int, int]]:
    """Each one's number, first row, first held-out row and end."""
    for user, (first, end) in enumerate(itertools.pairwise(log.offsets.tolist())):
        yield user, first, end - int((end - first) * held_out + 1e-9), end


def between(user: int, first: int, cuts: Sequence[int]) -> list[Visit]:
    """A long history loses its oldest events in blocks, since each loss empties its cache."""
    block = HISTORY // 2
    return [
        Visit(user, first + max((split - first) // block - 1, 0) * block, split, end)
        for split, end in itertools.pairwise(cuts)
    ]


def for_training(log: Log, held_out: float) -> list[Visit]:
    """Each known event is a candidate once, at cuts that differ from one call to the next.

    A user of few events is cut short, or most would be learned with no history.
    """
    visits = []
    for user, first, known, _ in users_of(log, held_out):
        step = min(max((known - first) // 2, 1), CANDIDATES)
        cuts = range(first + int(torch.randint(1, step + 1, ())), known, step)
        visits += between(user, first, [first, *cuts, known])
    return shuffled(visits)


def for_testing(log: Log, held_out: float, candidates: int = 4) -> list[Visit]:
    """The held-out events in the log's order. Once scored, they join their user's history."""
    visits = []
    for user, first, known, end in users_of(log, held_out):
        visits += between(user, first, [*range(known, end, candidates), end])
    times = None if log.times is None else log.times.tolist()
    return sorted(visits, key=lambda visit: times[visit.split]) if times else visits


def shuffled(visits: Sequence[Visit]) -> list[Visit]:
    return [visits[n] for n in torch.randperm(len(visits)).tolist()]


def batches(visits: Sequence[Visit], size: int) -> Iterator[Rows]:
    return (rows_of(visits[first : first + size]) for first in range(0, len(visits), size))
