"""Serves MovieLens in time order from one package, which follows its trainer by deltas.

    python examples/follow_ranker.py RATINGS [--epochs N] [--periods N] [--seed S]

RATINGS is u.data, ratings.dat or ratings.csv from https://grouplens.org/datasets/movielens/.
The package is built on the first period. Each later one is served, learned and then published.
"""

import argparse
import itertools
import tempfile
from bisect import bisect_left
from pathlib import Path

import torch
from command import main, parser_for
from stars import ACTIONS, LONGEST, auc, read_stars, request
from torch import Tensor
from torch.export import Dim

import opsreg
from opsreg.logs import Log, visits
from opsreg.nn import DynamicEmbedding, HSTUConfig, HSTURanker

USERS_PER_BATCH = 16
CONFIG = HSTUConfig.nvidia(width=32, heads=2, qk_width=16, v_width=16, divisor=64, dropout=0.2)

Batch = tuple[list[Tensor], Tensor]


def requests(log: Log, start: float, end: float, device: str) -> list[Batch]:
    """Each rating of that time is a candidate once."""
    times, every = log.times.tolist(), []
    for user, own, _, stop in visits.users_of(log, 0):
        first, last = (bisect_left(times, time, own, stop) for time in (start, end))
        every += visits.between(user, own, [*range(first, last, visits.CANDIDATES), last])
    pairs = (request(log, rows) for rows in visits.batches(visits.shuffled(every), USERS_PER_BATCH))
    return [([x.to(device) for x in inputs], labels.to(device)) for inputs, labels in pairs]


def learn(model: HSTURanker, optimizer: torch.optim.Optimizer, period: list[Batch]) -> None:
    for inputs, labels in period:
        optimizer.zero_grad()
        model.loss(model(*inputs), labels).backward()
        optimizer.step()


def scores(server: opsreg.export.Package, period: list[Batch]) -> Tensor:
    return torch.cat([server(*inputs)[:, 0] for inputs, _ in period])


def run(options: argparse.Namespace, package: Path) -> None:
    if options.periods < 2:
        raise opsreg.ArgumentError(f"--periods is {options.periods}, but must be at least 2")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    log = read_stars(options)
    times = sorted(log.times.tolist())
    starts = sorted({times[len(times) * n // options.periods] for n in range(options.periods)})
    if len(starts) < 2:
        raise opsreg.LogError(f"{options.ratings}: its ratings need more than one time")
    torch.manual_seed(options.seed)
    spans = itertools.pairwise([*starts, float("inf")])
    first, *periods = (requests(log, *span, device) for span in spans)

    items = DynamicEmbedding(32, 2**20, initial_capacity=256, lr=0.05, init_bound=0.02)
    model = HSTURanker(
        CONFIG, layers=2, items=items, actions=ACTIONS, max_len=LONGEST, head=(32, 1)
    )
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=3e-3)
    learn(model, optimizer, first * options.epochs)

    print(f"Packaging {items.counts().size:,} items, on {device} ...", flush=True)
    events, by_user = {0: Dim("events")}, {0: Dim("users", min=1, max=512)}
    shapes = events, events, by_user, {0: Dim("candidates")}, by_user
    writer = opsreg.export.DeltaWriter(model)
    example, _ = max(itertools.chain(first, *periods), key=lambda batch: len(batch[0][0]))
    opsreg.export.package(model, tuple(example), package, dynamic_shapes=shapes)
    server, stale = opsreg.export.load(package), opsreg.export.load(package)

    replies = []
    with tempfile.TemporaryDirectory() as folder:
        for number, period in enumerate(periods, start=1):
            labels, known = torch.cat([labels for _, labels in period]), items.counts().size
            replies.append((scores(server, period), scores(stale, period), labels))
            learn(model, optimizer, period * options.epochs)
            server.apply(delta := writer.write(Path(folder, f"{number}.delta")))
            with torch.no_grad():
                gap = (server(*period[0][0]) - model.eval()(*period[0][0])).abs().max()
            model.train()
            print(
                f"period {number:2}: {items.counts().size - known:4} new items in a delta of "
                f"{delta.stat().st_size / 1e3:,.0f} kB; the server is {gap:.0e} from the trainer"
            )
    fresh, old, labels = (torch.cat(x).cpu() for x in zip(*replies, strict=True))
    if 0 < labels.sum() < len(labels):
        print(f"AUC {auc(fresh, labels):.4f} with the deltas, {auc(old, labels):.4f} without")


if __name__ == "__main__":
    parser = parser_for(__doc__, epochs=2)
    parser.add_argument("--periods", type=int, default=10, help="of equally many ratings")
    main(parser, run)
