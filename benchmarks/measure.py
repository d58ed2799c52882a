"""What a workload is, and how a contender is checked and timed on it."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opsreg.tuning.timing import peak_mib, times_ms

OURS = "opsreg"
LARGEST_ERROR = 0.02
"""Relative, against float32. It guards the timings; the conformance suite is far stricter."""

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
    moving: int = 0
    """How many of the leaves depend on positions, for the pass `"force"`."""


def outputs(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def work_of(workload: Workload, run: Run, which: str) -> Callable[[], Any]:
    if which == "forward":
        return run
    grads, leaves = [torch.randn_like(x) for x in outputs(run())], workload.leaves(run)
    if which == "both":
        return lambda: torch.autograd.grad(run(), leaves, grads)
    moving = leaves[: workload.moving]
    probes, grads = [*map(torch.randn_like, moving)], [x.requires_grad_() for x in grads]

    def force() -> Any:
        ends = outputs(run())
        forces = torch.autograd.grad(ends, moving, grads, create_graph=True)
        return torch.autograd.grad([*ends, *forces], [*leaves, *grads], [*grads, *probes])

    return force


def measure(workload: Workload, run: Run, which: str, card: dict[str, float]) -> dict[str, float]:
    with torch.set_grad_enabled(which != "forward"):
        work = work_of(workload, run, which)
        wall, gpu = times_ms(work)
        result = {"wall_ms": wall, "gpu_ms": gpu, "memory_mib": peak_mib(work)}
    floors = (workload.flops, card["tflops"]), (workload.bytes_moved, card["tb_per_s"])
    at_ceiling = max(amount[which] / rate for amount, rate in floors if amount)
    return result | {"share_of_ceiling": at_ceiling / 1e9 / gpu}


def alone_ms(work: Callable[[], Any], seconds: float = 1, warm_ups: int = 5) -> float:
    """The median time from a call to its results, with the GPU idle before each."""
    times: list[float] = []
    while len(times) < warm_ups + 5 or sum(times[warm_ups:]) < seconds:
        start = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[warm_ups:])


def medians(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """A row for each workload, contender and pass, however many rounds timed it."""
    rounds: dict[Any, list[dict[str, Any]]] = {}
    for row in rows:
        rounds.setdefault((row["workload"], row["contender"], row["pass"]), []).append(row)
    return [
        {key: statistics.median_low(row[key] for row in own) for key in own[0]}
        for own in rounds.values()
    ]


def relative_error(got: list[Tensor], exact: list[Tensor]) -> float:
    """The worst of several tensors, or NaN."""
    errors = [(a.float() - b).norm() / b.norm() for a, b in zip(got, exact, strict=True)]
    return torch.stack(errors).max().item()
