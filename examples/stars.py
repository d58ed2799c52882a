"""MovieLens as the rankers' examples see it. The label is whether a rating is at least 4."""

import argparse

from sklearn.metrics import roc_auc_score
from torch import Tensor

from opsreg import LogError
from opsreg.logs import Log, read_log
from opsreg.logs.visits import CANDIDATES, HISTORY, Rows

LIKED, ACTIONS = 4, 21  # An action is the rating in half stars.
HELD_OUT, LONGEST = 0.2, 2 * HISTORY + CANDIDATES


def read_stars(options: argparse.Namespace) -> Log:
    log = read_log(options.ratings, numbers=["rating"], date_order=options.date_order)
    stars = log.numbers["rating"]
    if len(odd := stars[~((stars >= 0) & (stars <= 10))]):
        raise LogError(f"{options.ratings}: a rating is {odd[0]:g}, but must be 0 to 10")
    if stars.min() >= LIKED or stars.max() < LIKED:
        raise LogError(f"{options.ratings}: it needs ratings of at least {LIKED}, and some below")
    return log


def request(log: Log, rows: Rows) -> tuple[tuple[Tensor, ...], Tensor]:
    """The ranker's arguments, and the candidates' labels."""
    stars = log.numbers["rating"]
    history = log.items[rows.history], (2 * stars[rows.history]).long(), rows.lengths
    labels = stars[rows.candidates] >= LIKED
    return (*history, log.items[rows.candidates], rows.counts), labels.long()


def auc(scores: Tensor, labels: Tensor) -> float:
    """NaN unless there are both labels."""
    return roc_auc_score(labels, scores) if 0 in labels and 1 in labels else float("nan")
