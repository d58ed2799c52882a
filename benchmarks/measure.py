"""What a workload is, and how a contender is checked and timed on it."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

OURS = "opsreg"
LARGEST_ERROR = 0.02
"""Relative, against float32. It guards the timings; the conformance suite is far stricter."""
_LOAD_MS = 150

Run = Callable[[], Any]
"""A forward pass, which gives a tensor or a tuple of them."""


@dataclass(frozen=True)
class Workload:
    contenders: dict[str, Callable[[], Run | None]]
    """Each prepares its forward pass, or gives None if its library cannot be imported."""
    error: Callable[[Run], float]
    passes: tuple[str, ...]
    leaves: Callable[[Run], list[Tensor]] = lambda run: []
    """What the pass `"both"` differentiates by."""
    flops: dict[str, float] | None = None
    bytes_moved: dict[str, float] | None = None


def outputs(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def ceilings() -> dict[str, float]:
    """The rates of a large matrix product, and of a large copy's reads plus writes."""
    a, out = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    source, copy = torch.randn(2, 2**28, device="cuda")
    return {
        "tflops": 2 * 8192**3 / gpu_ms(lambda: torch.mm(a, a.T, out=out)) / 1e9,
        "tb_per_s": 2 * source.nbytes / gpu_ms(lambda: copy.copy_(source)) / 1e9,
    }


def measure(workload: Workload, run: Run, which: str, card: dict[str, float]) -> dict[str, float]:
    with torch.set_grad_enabled(which == "both"):
        work: Callable[[], Any] = run
        if which == "both":
            grad, leaves = [torch.randn_like(x) for x in outputs(run())], workload.leaves(run)
            work = lambda: torch.autograd.grad(run(), leaves, grad)  # noqa: E731
        wall, gpu = times_ms(work)
        result = {"wall_ms": wall, "gpu_ms": gpu, "memory_mib": peak_mib(work)}
    floors = (workload.flops, card["tflops"]), (workload.bytes_moved, card["tb_per_s"])
    at_ceiling = max(amount[which] / rate for amount, rate in floors if amount)
    return result | {"share_of_ceiling": at_ceiling / 1e9 / gpu}


def wall_ms(work: Callable[[], Any]) -> float:
    from triton.testing import do_bench

    return do_bench(work, rep=_LOAD_MS, return_mode="median")


def times_ms(work: Callable[[], Any]) -> tuple[float, float]:
    """Wall time, and straight after it the summed kernel times.

    Both are under lasting load. At its power limit the card slows some kernels more than others.
    """
    return wall_ms(work), sum(kernel_ms(work).values())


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


def relative_error(got: list[Tensor], exact: list[Tensor]) -> float:
    """The worst of several tensors, or NaN."""
    errors = [(a.float() - b).norm() / b.norm() for a, b in zip(got, exact, strict=True)]
    return torch.stack(errors).max().item()
