"""`opsreg demo`."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from opsreg import coverage
from opsreg.cli import terminal
from opsreg.cli.console import out, step, table
from opsreg.cli.models import Example
from opsreg.errors import PackageError
from opsreg.export import package
from opsreg.export.building.sources import summary
from opsreg.nn import HSTUConfig, HSTURanker

_ITEMS, _ACTIONS, _EVENTS, _CANDIDATES = 10_000, 5, 60, 8
_BATCHES = (1, 7, 32)
_TOLERANCE = 1e-4

_SERVER = """
import statistics, sys, time
sys.modules["opsreg"] = sys.modules["triton"] = None  # Importing either now fails.
import torch, torch._inductor.codecache
model = torch._inductor.aoti_load_package("ranker.pt2")

def serve(request):
    start = time.perf_counter()
    return model(*request).cpu(), 1e3 * (time.perf_counter() - start)

requests = torch.load("requests", weights_only=True)
runs = [[serve(request) for _ in range(20)] for request in requests]
torch.save([(run[0][0], statistics.median(ms for _, ms in run)) for run in runs], "replies")
"""


def demo() -> None:
    """Build a small HSTU ranker, then report, compile, package and serve it."""
    model, args, dynamic_shapes = ranker()
    requests = [_request(batch, args[0].device) for batch in _BATCHES]
    with step("Tracing a two-layer HSTU ranker"):
        found = coverage.report(model, args, dynamic_shapes=dynamic_shapes)
    terminal.show(found.as_json(), out)

    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        compiled = torch.compile(model, fullgraph=True, dynamic=True)
        with step("Compiling, with no graph break"):
            _first_call(compiled, args)
        with step("Packaging"):
            path = package(model, args, Path(folder, "ranker.pt2"), dynamic_shapes=dynamic_shapes)
        with step("Serving the package in a process without opsreg or Triton"):
            replies = _serve(Path(folder), requests)

        out.print(
            f"\nOne {path.stat().st_size / 1e6:.1f} MB file, traced at batch {len(args[2])}\n"
        )
        results = table("batch", "eager ms", "compiled ms", "package ms", "largest difference")
        worst = 0.0
        for batch, request, (logits, package_ms) in zip(_BATCHES, requests, replies, strict=True):
            expected, eager_ms = _timed(model, request)
            # Torch would compile once more for a batch of 1.
            others, compiled_ms = _timed(compiled, request) if batch > 1 else (logits, None)
            difference = float(
                (torch.stack([logits, others]) - expected).abs().max().nan_to_num(1e9)
            )
            times = (
                "-" if ms is None else f"{ms:.2f}" for ms in (eager_ms, compiled_ms, package_ms)
            )
            results.add_row(str(batch), *times, f"{difference:.1e}")
            worst = max(worst, difference)
    out.print(results, "")
    if worst > _TOLERANCE:
        raise PackageError(f"the logits differ from eager by {worst:.1e}, more than {_TOLERANCE}")
    out.print(f"The compiled model and the package agree with eager to {worst:.1e}.")


def ranker() -> Example:
    """The demo's model, on the GPU if there is one."""
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokens = 2 * _EVENTS + _CANDIDATES
    config = HSTUConfig.nvidia(width=64, heads=2, qk_width=32, v_width=32, divisor=tokens)
    model = HSTURanker(
        config, layers=2, items=_ITEMS, actions=_ACTIONS, max_len=tokens, positions=tokens,
        head=(32, 2),
    )  # fmt: skip
    events, users, candidates = Dim("events"), Dim("users"), Dim("candidates")
    shapes = ({0: events}, {0: events}, {0: users}, {0: candidates}, {0: users})
    return Example(model.to(device).eval(), _request(5, device), shapes)


def _request(batch: int, device: torch.device) -> tuple[Tensor, ...]:
    lengths = torch.randint(10, _EVENTS + 1, (batch,))
    candidates = torch.randint(2, _CANDIDATES + 1, (batch,))
    events = (int(lengths.sum()),)
    history = torch.randint(_ITEMS, events), torch.randint(_ACTIONS, events), lengths
    ids = torch.randint(_ITEMS, (int(candidates.sum()),))
    return tuple(x.to(device) for x in (*history, ids, candidates))


def _first_call(compiled: Callable[..., Tensor], args: tuple[Tensor, ...]) -> None:
    try:
        compiled(*args)
    except RuntimeError as error:
        raise PackageError(f"compiling failed; see `opsreg doctor`. {summary(error, 3)}") from error


def _timed(model: Callable[..., Tensor], request: tuple[Tensor, ...]) -> tuple[Tensor, float]:
    times = []
    for _ in range(20):
        start = time.perf_counter()
        logits = model(*request).cpu()
        times.append(1e3 * (time.perf_counter() - start))
    return logits, statistics.median(times)


def _serve(folder: Path, requests: list[tuple[Tensor, ...]]) -> Any:
    torch.save(requests, folder / "requests")
    server = subprocess.run(
        [sys.executable, "-c", _SERVER], cwd=folder, capture_output=True, text=True, check=False
    )
    if server.returncode != 0:
        raise PackageError(f"the package failed in its own process:\n{server.stderr[-2000:]}")
    return torch.load(folder / "replies", weights_only=True)
