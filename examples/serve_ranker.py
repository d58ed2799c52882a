"""Trains a ranker on MovieLens, packages it, and replays the log through a cache of users.

    python examples/serve_ranker.py RATINGS [--epochs N] [--seed S]

RATINGS is u.data, ratings.dat or ratings.csv from https://grouplens.org/datasets/movielens/.
The label is whether a rating is at least 4. The last fifth of each user's ratings is held out.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import torch
from command import main, parser_for
from stars import ACTIONS, HELD_OUT, LONGEST, auc, read_stars, request
from torch import Tensor

import opsreg
from opsreg.logs import Log, visits
from opsreg.nn import HSTUConfig, HSTURanker, HSTUUserCache

USERS_PER_BATCH, PAGE_SIZE = 32, 32
CONFIG = HSTUConfig.nvidia(width=32, heads=2, qk_width=16, v_width=16, divisor=64, dropout=0.2)


def train(model: HSTURanker, log: Log, epochs: int, device: str) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, weight_decay=0.05)
    start = time.monotonic()
    for epoch in range(epochs):
        optimizer.param_groups[0]["lr"] = 5e-3 * (1 - epoch / epochs)
        losses = []
        for rows in visits.batches(visits.for_training(log, HELD_OUT), USERS_PER_BATCH):
            inputs, labels = request(log, rows)
            loss = model.loss(model(*(x.to(device) for x in inputs)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        mean, seconds = torch.stack(losses).mean(), time.monotonic() - start
        print(f"epoch {epoch + 1:2}  loss {mean:.4f}  {seconds:.0f} s", flush=True)


def item_means(log: Log, items: int) -> Tensor:
    """Each item's mean known rating. One that has none gets the mean of all."""
    known = visits.rows_of(visits.for_training(log, HELD_OUT)).candidates
    rated, stars = log.items[known], log.numbers["rating"][known]
    means = rated.bincount(stars, items) / rated.bincount(minlength=items)
    return means.nan_to_num(float(stars.mean()))


def replay(cache: HSTUUserCache, model: HSTURanker, log: Log, device: str) -> Tensor:
    """The cache's score for each replayed rating. One request in 100 is also scored in full."""
    scores, seconds, differences = [], [], []
    for n, one in enumerate(visits.for_testing(log, HELD_OUT)):
        inputs, _ = request(log, visits.rows_of([one]))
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
    log = read_stars(options)
    distinct, numbers = log.items.unique(return_inverse=True)
    log, items = replace(log, items=numbers), len(distinct)
    if not (tests := visits.for_testing(log, HELD_OUT)):
        raise opsreg.LogError(f"{options.ratings}: it needs a user with at least 5 ratings")
    (*_, held_items, _), labels = request(log, visits.rows_of(tests))
    print(f"{log}, on {device}")

    torch.manual_seed(options.seed)
    model = HSTURanker(
        CONFIG, layers=2, items=items, actions=ACTIONS, max_len=LONGEST, head=(32, 1),
        input_dropout=0.2,
    ).to(device)  # fmt: skip
    train(model, log, options.epochs, device)

    print("Packaging ...", flush=True)
    scorer, args, shapes = HSTUUserCache(model.eval(), pages=1, page_size=PAGE_SIZE).example()
    opsreg.export.package(scorer, args, package, dynamic_shapes=shapes)
    cache = HSTUUserCache(opsreg.export.load(package), pages=options.pages)
    scores = replay(cache, model, log, device)
    baseline = item_means(log, items)[held_items]
    print(f"AUC {auc(scores, labels):.4f}, item-mean baseline {auc(baseline, labels):.4f}")


if __name__ == "__main__":
    parser = parser_for(__doc__, epochs=5)
    parser.add_argument("--pages", type=int, default=512, help=f"each of {PAGE_SIZE} tokens")
    main(parser, run)
