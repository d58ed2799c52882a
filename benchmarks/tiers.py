"""E2: a table with a tenth of its rows on the GPU, beside the same table held whole there."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.embedding import LR, scattered, sizes_given
from opsreg.nn import DynamicEmbedding
from opsreg.tuning.timing import wall_ms

TIMED, ROUNDS = 50, 5


def batches(keys: int, count: int, exponent: float = 1.05) -> Callable[[int], list[Tensor]]:
    """Gives ever new ones by Zipf, since a few that came round again would all fit the cache."""
    cumulative = torch.arange(1, keys + 1, device="cuda").double().pow(-exponent).cumsum(0)
    ids = scattered(torch.randperm(keys, device="cuda"))

    def batch() -> Tensor:
        draws = torch.rand(count, device="cuda", dtype=torch.float64) * cumulative[-1]
        return ids[torch.searchsorted(cumulative, draws).clamp(max=keys - 1)]

    return lambda number: [batch() for _ in range(number)]


def filled(keys: int, dim: int, budget: float | None) -> DynamicEmbedding:
    torch.manual_seed(0)
    table = DynamicEmbedding(dim, keys, lr=LR, gpu_budget=budget, device="cuda")
    for part in torch.arange(keys, device="cuda").split(2**20):
        table(scattered(part))
        table.step()
    return table


def step_ms(table: DynamicEmbedding, given: list[Tensor], grad: Tensor, prefetch: bool) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for ids, coming in zip(given, [*given[1:], given[-1]], strict=True):
        rows = table(ids)
        if prefetch:
            table.prefetch(coming)
        rows.backward(grad)
        table.step()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / len(given)


def steps(keys: int, count: int, dim: int) -> Iterator[str]:
    whole, tiered = filled(keys, dim, None), filled(keys, dim, keys * dim * 4 / 10)
    draw, grad = batches(keys, count), torch.randn(count, dim, device="cuda")
    ways = {"whole": (whole, False), "prefetched": (tiered, True)}
    times: dict[str, list[float]] = {}
    warming = -(-4 * keys // (count * TIMED))  # Each key has its chance to take a line.
    for number in range(warming + 2 * ROUNDS):
        if number == warming + ROUNDS:
            ways = {"whole": (whole, False), "not prefetched": (tiered, False)}
        given = draw(TIMED)
        for name, (table, prefetch) in ways.items():
            ms = step_ms(table, given, grad, prefetch)
            times.setdefault(name, []).extend([ms] * (number >= warming))
    if not torch.equal(whole.eval()(given[0]), tiered.eval()(given[0])):
        sys.exit("the tiered table differs from the whole one")
    base = statistics.median(times["whole"])
    for name, ms in ((name, statistics.median(own)) for name, own in times.items()):
        yield f"a step, {name}: {ms:.2f} ms of wall time ({ms / base:.2f}×)"


def lookups(keys: int, count: int, dim: int) -> Iterator[str]:
    table, [popular] = filled(keys, dim, 0).eval(), batches(keys, count)(1)
    even = scattered(torch.randint(keys, (count,), device="cuda"))
    for name, ids in ("by Zipf", popular), ("evenly", even):
        source = torch.empty(len(ids.unique()), dim, pin_memory=True)
        copy = wall_ms(partial(torch.empty_like(source, device="cuda").copy_, source, True))
        own = wall_ms(partial(table, ids))
        yield (
            f"a budget of 0, ids drawn {name}: {len(source):,} distinct rows in {own:.2f} ms, "
            f"{source.nbytes / own / 1e6:.1f} GB/s, {copy / own:.0%} of a pinned copy's rate"
        )


def main() -> None:
    sizes = sizes_given("tiers", __doc__, 8 * 10**7)
    for part in (steps, lookups):
        for line in part(*sizes):
            print(line, flush=True)


if __name__ == "__main__":
    main()
