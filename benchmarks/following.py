"""Times deltas, and the requests of a server that takes them. Without a GPU all is smaller."""

import argparse
import itertools
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.export import Dim

import opsreg
from benchmarks import ways
from benchmarks.embedding import scattered
from benchmarks.serving import DEVICE, DTYPE, ON_GPU, SHRINK, THREADS, check
from opsreg.export import DeltaWriter, Package, load
from opsreg.nn import DynamicEmbedding, HSTUConfig, HSTURanker

ROWS, CHANGED, DELTAS, WIDTH = 10**6 // SHRINK, 10**4 // SHRINK, 100, 128
USERS, EVENTS, CANDIDATES = 8, 256 // SHRINK, 32


def ranker(rows: int) -> HSTURanker:
    torch.manual_seed(0)
    longest = 2 * EVENTS + CANDIDATES
    config = HSTUConfig.nvidia(width=WIDTH, heads=2, qk_width=64, v_width=64, divisor=longest)
    items = DynamicEmbedding(WIDTH, 2 * rows, initial_capacity=2 * rows, init_bound=0.5, lr=0.1)
    model = HSTURanker(config, layers=2, items=items, actions=8, max_len=longest).to(DEVICE, DTYPE)
    for part in torch.arange(rows, device=DEVICE).split(2**20 // SHRINK):
        items(scattered(part))
        items.step()
    return model


def request() -> tuple[Tensor, ...]:
    items, offered = (scattered(torch.randint(ROWS, (USERS * n,))) for n in (EVENTS, CANDIDATES))
    lengths, counts = (torch.full((USERS,), n) for n in (EVENTS, CANDIDATES))
    return tuple(x.to(DEVICE) for x in (items, items % 8, lengths, offered, counts))


def train(model: Any, rows: int, changed: int) -> None:
    """A tenth of the ids are new, and the dense weights move too."""
    ids = torch.randperm(rows, device=DEVICE)[:changed]
    ids[::10] = torch.randint(2**40, 2**41, ids[::10].shape)
    model.items.train()(scattered(ids)).sin().sum().backward()
    model.items.step()
    model.actions.weight.data.add_(torch.randn_like(model.actions.weight), alpha=0.01)


def milliseconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - start)


def costs(package: Path, rows: int) -> Iterator[str]:
    model, served = ranker(rows), load(package, spare_rows=ROWS)
    served.load_state_dict(model.state_dict())
    writer, path = DeltaWriter(model), package.with_name("delta")
    for changed in (CHANGED // 10, CHANGED, 10 * CHANGED):
        writes, applies = [], []
        for _ in range(7):
            train(model, rows, changed)
            model.items.counts()  # Waits for the step.
            writes.append(milliseconds(partial(writer.write, path, dense=False)))
            applies.append(milliseconds(partial(served.apply, path)))
        yield (
            f"{changed:,} of {rows:,} rows: {path.stat().st_size / 1e6:.2f} MB, written in "
            f"{statistics.median(writes):.1f} ms, applied in {statistics.median(applies):.1f} ms"
        )


def latencies(
    served: Package, args: Any, versions: Sequence[Tensor], meanwhile: Callable[[], Any]
) -> str:
    """Each thread sends its next request as soon as it has a reply."""
    done = threading.Event()

    def ask() -> list[tuple[float, int, int, Tensor]]:
        replies = []
        while not done.is_set():
            first, start = served.weights_version, time.perf_counter()
            reply = served(*args).cpu()
            replies.append((time.perf_counter() - start, first, served.weights_version, reply))
        return replies

    with ThreadPoolExecutor(THREADS) as pool:
        asking = [pool.submit(ask) for _ in range(THREADS)]
        try:
            seconds = milliseconds(meanwhile) / 1e3
        finally:
            done.set()
    replies = [reply for future in asking for reply in future.result()]
    for _, first, last, reply in replies:
        if not any(torch.equal(reply, whole) for whole in versions[first : last + 2]):
            sys.exit("a reply is that of no whole version")
    p50, p99 = numpy.percentile([1e3 * reply[0] for reply in replies], [50, 99])
    return f"{len(replies):,} requests in {seconds:.1f} s, p50 {p50:.2f} ms, p99 {p99:.2f} ms"


def serving(package: Path, **options: Any) -> Iterator[str]:
    model, args, served = ranker(ROWS), request(), load(package, **options)
    writer, paths, versions = DeltaWriter(model), [], [served(*args).cpu()]
    for number in range(DELTAS):
        train(model, ROWS, CHANGED)
        served.apply(path := writer.write(package.with_name(f"{number}.delta")))
        paths.append(path)
        versions.append(served(*args).cpu())
    with torch.no_grad():
        check("the last version", versions[-1], model.eval()(*args).cpu())
    (served := load(package, **options))(*args)
    yield f"{options}, no deltas: {latencies(served, args, versions, partial(time.sleep, 3))}"
    applying = latencies(served, args, versions, lambda: [*map(served.apply, paths)])
    yield f"{options}, {DELTAS} deltas on end: {applying}"


def main() -> None:
    argparse.ArgumentParser("python -m benchmarks.following", description=__doc__).parse_args()
    events, users = {0: Dim("events")}, {0: Dim("users", min=1, max=512)}
    shapes = events, events, users, {0: Dim("candidates")}, users
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder, "ranker.pt2")
        with ways.on(None if ON_GPU else "reference"):
            opsreg.export.package(
                ranker(ROWS), request(), package, dynamic_shapes=shapes, embed_tables=False
            )
        parts = costs(package, ROWS), costs(package, 10 * ROWS), serving(package, buckets={})
        tiered = serving(package, buckets={}, gpu_budget=ROWS * WIDTH * DTYPE.itemsize / 10)
        for line in itertools.chain(*parts, tiered):
            print(line, flush=True)


if __name__ == "__main__":
    main()
