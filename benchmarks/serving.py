"""Times requests to packages and to a cache of users. Without a GPU it runs small stand-ins."""

import argparse
import itertools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

import opsreg
from benchmarks import batches, stack, ways
from benchmarks.measure import LARGEST_ERROR, alone_ms, relative_error
from opsreg.compat import meta
from opsreg.export import load
from opsreg.nn import HSTUConfig, HSTURanker, HSTUUserCache
from opsreg.tuning.timing import gpu_ms, wall_ms

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE, SHRINK = ("cuda", torch.bfloat16, 1) if ON_GPU else ("cpu", torch.float32, 16)
USERS, CACHED, NEW, CANDIDATES, ITEMS = 8, 4096 // SHRINK, 16, 128 // SHRINK, 100_000
PAGES = USERS * ((CACHED + NEW) // 64 + 1)
THREADS, REQUESTS = 16, 10_000
STEPS = [*(2**n for n in range(3, 9)), *range(512, 2**15 + 1, 512)]

Row = tuple[str, str]


def times(work: Callable[[], Any]) -> str:
    clocks = {"alone": alone_ms} | ({"wall": wall_ms, "GPU": gpu_ms} if ON_GPU else {})
    return "  ".join(f"{name} {clock(work):.3f} ms" for name, clock in clocks.items())


def check(name: str, got: Tensor, expected: Tensor) -> None:
    if not (error := relative_error([got], [expected.float()])) <= LARGEST_ERROR:
        sys.exit(f"{name} is off by {error:.3g}")


def timed(name: str, work: Callable[[], Tensor], expected: Tensor) -> Row:
    measured = times(work)
    check(name, work(), expected)
    return name, measured


def packaged(path: Path, model: nn.Module, args: tuple[Any, ...], shapes: Any) -> Path:
    if not path.exists():
        with ways.on(None if ON_GPU else "reference"):
            opsreg.export.package(model, args, path, dynamic_shapes=shapes)
    return path


def latency(folder: Path, name: str, batch: int, longest: int) -> Iterator[Row]:
    model = stack.Model(meta, longest // SHRINK).to(DEVICE, DTYPE).eval()

    def request(users: int) -> tuple[Tensor, ...]:
        offsets, targets = batches.histories(users, longest // SHRINK, device=DEVICE)
        x = torch.randn(int(offsets[-1]), stack.WIDTH, device=DEVICE, dtype=DTYPE)
        return x, offsets.diff(), offsets, targets

    users = Dim("users", min=1, max=512)
    shapes = {0: Dim("tokens", min=1)}, {0: users}, {0: users + 1}, {0: users}
    path, args = packaged(folder / f"{name}.pt2", model, request(3), shapes), request(batch)
    for buckets, checks in itertools.product((None, {"tokens": STEPS}), (True, False)):
        how = f"{'buckets' if buckets else 'no buckets'}, {'' if checks else 'no '}value checks"
        loaded = load(path, buckets=buckets, check_values=checks)
        yield timed(f"{name}, {how}", partial(loaded, *args), model(*args))


def ranker(folder: Path) -> tuple[HSTURanker, Path]:
    """On the stack of M1 and M2."""
    head, longest = stack.WIDTH // stack.HEADS // SHRINK, CACHED + NEW + CANDIDATES
    config = HSTUConfig.meta_production(
        width=head * stack.HEADS, heads=stack.HEADS, qk_width=head, v_width=head, divisor=longest
    )
    layers = max(stack.LAYERS // SHRINK, 1)
    model = HSTURanker(config, layers=layers, items=ITEMS, actions=8, max_len=longest)
    model.to(DEVICE, DTYPE).eval()
    events, users = {0: Dim("events")}, {0: Dim("users", min=1, max=512)}
    shapes = events, events, users, {0: Dim("candidates")}, users
    return model, packaged(folder / "ranker.pt2", model, _moved(_ranking([40, 90, 20], 4)), shapes)


def _ranking(lengths: list[int], candidates: int) -> tuple[Tensor, ...]:
    items, counts = torch.randint(ITEMS, (sum(lengths),)), torch.full((len(lengths),), candidates)
    offered = torch.randint(ITEMS, (len(lengths) * candidates,))
    return items, items % 8, torch.tensor(lengths), offered, counts


def _moved(request: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(x.to(DEVICE) for x in request)


def cache(folder: Path) -> Iterator[Row]:
    """Requests take turns between two endings, so each finds all but its last tokens cached."""
    model, path = ranker(folder)
    request, users = _ranking([(CACHED + NEW) // 2] * USERS, CANDIDATES), torch.arange(USERS)
    other = request[0].clone()
    other.view(USERS, -1)[:, -NEW // 2 :] = torch.randint(ITEMS, (USERS, NEW // 2))
    endings = [(x, model(*_moved((x, *request[1:])))) for x in (request[0], other)]
    scorer = packaged(folder / "scorer.pt2", *HSTUUserCache(model, pages=1).example())

    def measured(how: str, buckets: Any) -> Iterator[Row]:
        full = partial(load(path, buckets=buckets), *_moved(request))
        yield timed(f"full pass, {how}", full, endings[0][1])
        held = HSTUUserCache(load(scorer, buckets=buckets, check_values=False), pages=PAGES)

        def missed() -> Tensor:
            held.forget()
            return held(users, *request)

        yield timed(f"not cached, {how}", missed, endings[0][1])
        for items, expected in endings[::-1]:
            before = held.computed_tokens
            check("the cache", held(users, items, *request[1:]), expected)
            if (computed := held.computed_tokens - before) != USERS * NEW:
                sys.exit(f"the cache computed {computed} tokens, and not {USERS * NEW}")
        turns = itertools.cycle([other, request[0]])
        yield f"cached, {how}", times(lambda: held(users, next(turns), *request[1:]))

    yield from measured("no buckets", None)
    yield from measured("buckets", {"events": STEPS})


def threads(folder: Path) -> Iterator[Row]:
    _, path = ranker(folder)
    requests = [_ranking(torch.randint(40, (n % 8 + 1,)).tolist(), n % 3 + 1) for n in range(100)]
    for n, (items, actions, lengths, *rest) in enumerate(requests[:10]):
        faults = [(items.int(), actions, lengths), (items, actions, lengths + 1)]
        faults += [
            (items + ITEMS, actions, lengths + (not len(items))),
            (items[None], actions, lengths),
        ]
        requests[n] = *faults[n % 4], *rest
    requests = list(map(_moved, requests))
    bucketings: dict[str, Any] = {
        "no buckets": None,
        "buckets": {"events": STEPS, "users": [8], "candidates": [32]},
    }
    for how, buckets in bucketings.items():
        yield f"{THREADS} threads, {how}", _shared(load(path, buckets=buckets), requests)


def _shared(loaded: Callable[..., Tensor], requests: list[tuple[Tensor, ...]]) -> str:
    def answer(n: int) -> Any:
        try:
            return loaded(*requests[n % len(requests)]).tolist()
        except opsreg.ArgumentError as error:
            return str(error)

    expected = list(map(answer, range(len(requests))))
    sizes, wrong = [], 0
    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(3):  # The first round fills each thread's allocator.
            order = torch.randperm(REQUESTS).tolist()
            wrong += sum(pool.map(lambda n: answer(n) != expected[n % len(requests)], order))
            sizes.append(_mib())
    refused = sum(isinstance(x, str) for x in expected) / len(expected)
    memory = "; ".join(", ".join(f"{mib:.1f}" for mib in kind) for kind in zip(*sizes, strict=True))
    return f"{wrong} wrong, {refused:.0%} refused; MiB after each {REQUESTS:,}: {memory}"


def _mib() -> list[float]:
    """Resident on the host, and then reserved on the GPU."""
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return [n / 2**20 for n in (resident, *([torch.cuda.memory_reserved()] if ON_GPU else []))]


PARTS: dict[str, Callable[[Path], Iterator[Row]]] = {
    "M1": partial(latency, name="M1", batch=1, longest=512),
    "M2": partial(latency, name="M2", batch=8, longest=2048),
    "cache": cache,
    "threads": threads,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep and reuse packages here")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"{unknown[0]} is no part; choose from {', '.join(PARTS)}")
    if options.keep and not options.keep.is_dir():
        parser.error(f"--keep is {options.keep}, but must be an existing folder")
    print(torch.cuda.get_device_name() if ON_GPU else f"CPU, with sizes cut {SHRINK} times")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for part in options.parts or PARTS:
            torch.manual_seed(0)
            for name, result in PARTS[part](options.keep or Path(folder)):
                print(f"{name:36} {result}", flush=True)


if __name__ == "__main__":
    main()
