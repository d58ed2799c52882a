"""Times launches and whole calls on the GPU, and finds the card's ceilings."""

import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opsreg.launching.launches import with_scratch
from opsreg.testing.simulation import Launch

_LOAD_MS = 150


def milliseconds(launches: Sequence[Launch], repeats: int) -> float:
    """The median of replays of a CUDA graph, which leaves the host's cost out."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            for launch in launches:
                with_scratch(launch.kernel[launch.grid], **launch.arguments)
        finally:
            graph.capture_end()
    # At its power limit the card slows whatever comes next, which would favour earlier candidates.
    time.sleep(0.002 * repeats)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def ceilings(dtype: torch.dtype = torch.bfloat16) -> dict[str, float]:
    """The rates of a large matrix product, and of a large copy's reads plus writes."""
    a, out = torch.randn(2, 8192, 8192, device="cuda", dtype=dtype)
    source, copy = torch.randn(2, 2**28, device="cuda")
    return {
        "tflops": 2 * 8192**3 / gpu_ms(lambda: torch.mm(a, a.T, out=out)) / 1e9,
        "tb_per_s": 2 * source.nbytes / gpu_ms(lambda: copy.copy_(source)) / 1e9,
    }


def wall_ms(work: Callable[[], Any]) -> float:
    from triton.testing import do_bench

    return do_bench(work, rep=_LOAD_MS, return_mode="median")


def times_ms(work: Callable[[], Any]) -> tuple[float, float]:
    """Wall time, and straight after it the summed kernel times.

    Both are under lasting load. At its power limit the card slows some kernels more than others.
    """
    wall = wall_ms(work)
    return wall, sum(kernel_ms(work, repeats=10 if wall < 100 else 1).values())


def gpu_ms(work: Callable[[], Any]) -> float:
    return times_ms(work)[1]


def kernel_ms(work: Callable[[], Any], repeats: int = 10) -> dict[str, float]:
    for _ in range(2):
        work()
    torch.cuda.synchronize()
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with (
        warnings.catch_warnings(action="ignore"),
        torch.profiler.profile(activities=activities) as profile,
    ):
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
    return {e.key: e.device_time_total / repeats / 1000 for e in profile.key_averages()}


def peak_mib(work: Callable[[], Any]) -> float:
    """Above what was allocated before."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 2**20
