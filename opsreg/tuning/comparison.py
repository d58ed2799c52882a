"""Times each route of an op on a workload, beside the compiled reference and the card's ceiling."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from opsreg._torch.graphs import tensors_in
from opsreg.declare import OPS, pin
from opsreg.lowering import observed, validation
from opsreg.registry.call import dtype_name, tensors_among
from opsreg.registry.entry import REFERENCE
from opsreg.tuning import timing
from opsreg.tuning.calls import Workload

COMPILED, CEILING = "compiled reference", "ceiling"
_CPU_SECONDS, _CPU_RUNS = 0.2, 3


@dataclass(frozen=True)
class Row:
    op: str
    workload: str
    passes: str
    """`"forward"` or `"both"`."""
    route: str
    wall_ms: float | None = None
    gpu_ms: float | None = None
    memory_mib: float | None = None
    error: float | None = None
    """The worst relative norm of an output's or a gradient's difference from the reference's."""
    skipped: str = ""
    """Why it has no time."""

    @property
    def ms(self) -> float | None:
        return self.wall_ms if self.gpu_ms is None else self.gpu_ms


def rows(workload: Workload, card: Mapping[str, float] | None) -> Iterator[Row]:
    """`card` has `timing.ceilings`. Without one there is only wall time."""
    trained = workload.on_a_kernel() or workload
    has_gradients = any(x.requires_grad for x in tensors_among(trained.arguments).values())
    for passes, own in [("forward", workload.frozen()), *[("both", trained)] * has_gradients]:
        row = partial(Row, own.entry.name, _described(own), passes)
        expected = _expected(own)
        for route in (*own.entry.routes, COMPILED):
            try:
                yield row(route, **_measured(own, route, expected, card is not None))
            except torch.OutOfMemoryError:
                yield row(route, skipped="it runs out of memory")
            except Exception as error:
                if route != COMPILED:
                    raise
                yield row(route, skipped=f"it does not compile: {type(error).__name__}")
        if card is not None:
            yield row(CEILING, gpu_ms=least_ms(own, card))


def least_ms(workload: Workload, card: Mapping[str, float]) -> float:
    """For its FLOPs, or for reading and writing each tensor once in each pass, if that is more."""
    entry, arguments = workload.entry, workload.arguments
    inputs = tensors_among(arguments).values()
    outputs = tensors_in(validation.fake_outputs(entry, arguments))
    moved = sum(x.nbytes for x in (*inputs, *outputs))
    flops, gradients = (
        observed.flops(entry, arguments),
        sum(x.nbytes for x in inputs if x.requires_grad),
    )
    if gradients:
        moved, flops = 2 * moved + gradients, (1 + observed.BACKWARD_FLOPS) * flops
    return max(flops / card["tflops"], moved / card["tb_per_s"]) / 1e9


def _described(workload: Workload) -> str:
    tensors = sorted(tensors_among(workload.arguments).items(), key=lambda item: -item[1].numel())
    return ", ".join(f"{key} {dtype_name(x.dtype)}{list(x.shape)}" for key, x in tensors[:2])


def _pinned(workload: Workload, route: str) -> AbstractContextManager[Any]:
    return pin(REFERENCE) if route in (REFERENCE, COMPILED) else pin(route, workload.entry.name)


def _expected(workload: Workload) -> list[torch.Tensor] | None:
    entry = workload.entry
    if entry.dropout and workload.arguments[entry.dropout]:
        return None
    try:
        with pin(REFERENCE):
            return workload.run()
    except torch.OutOfMemoryError:
        return None


def _measured(workload: Workload, route: str, expected: Any, on_gpu: bool) -> dict[str, Any]:
    entry, op = workload.entry, OPS[workload.entry.name]
    if route != COMPILED and not workload.takes(route):
        objections = entry.call(op.explain, workload.arguments).objections
        reasons = (one.reason for one in objections if one.kernel == route)
        return {"skipped": next(reasons, "its requirements do not hold")}
    written = {key: x.clone() for key, x in entry.written(workload.arguments).items()}
    args, kwargs = observed.as_passed(entry, {**workload.arguments, **written})
    leaves = [x for x in tensors_in((args, kwargs)) if x.requires_grad]
    call: Callable[..., Any] = op
    if route == COMPILED:
        torch.compiler.reset()
        call = torch.compile(lambda *a, **k: op(*a, **k), fullgraph=True, dynamic=False)
    upstream: list[torch.Tensor] = []

    def work() -> None:
        results = call(*args, **kwargs)
        if leaves and (ends := [x for x in tensors_in(results) if x.requires_grad]):
            upstream.extend(torch.randn_like(x) for x in ends[len(upstream) :])
            torch.autograd.grad(ends, leaves, upstream, allow_unused=True)

    with _pinned(workload, route), validation.checked(False):
        is_judged = expected and route not in (REFERENCE, COMPILED)
        found: dict[str, Any] = {"error": _error(workload.run(), expected)} if is_judged else {}
        work()
        if not on_gpu:
            return found | {"wall_ms": _cpu_ms(work)}
        wall, gpu = timing.times_ms(work)
        return found | {"wall_ms": wall, "gpu_ms": gpu, "memory_mib": timing.peak_mib(work)}


def _error(got: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    pairs = ((x.float(), y.float()) for x, y in zip(got, expected, strict=True))
    errors = [(x - y).norm() / y.norm().clamp(min=1e-30) for x, y in pairs]
    return float(torch.stack(errors).max())


def _cpu_ms(work: Callable[[], None]) -> float:
    times: list[float] = []
    while len(times) < _CPU_RUNS or sum(times) < _CPU_SECONDS:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)
