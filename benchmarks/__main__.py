"""Checks and times each workload on opsreg, on the compiled reference and on importable peers."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import (
    attention,
    equivariant,
    llm,
    pair,
    pairformer,
    retrieval,
    rewriting,
    single_ops,
    stack,
)
from benchmarks.measure import LARGEST_ERROR, OURS, Workload, measure, medians
from opsreg.tuning.timing import ceilings

FORMAT = 1
WORKLOADS: dict[str, Any] = (
    attention.WORKLOADS
    | stack.WORKLOADS
    | single_ops.WORKLOADS
    | rewriting.WORKLOADS
    | retrieval.WORKLOADS
    | pair.WORKLOADS
    | pairformer.WORKLOADS
    | llm.WORKLOADS
    | equivariant.WORKLOADS
)
CONTENDERS = [
    OURS,
    f"{OURS} compiled",
    f"{OURS} packaged",
    f"{OURS} rewritten",
    "compiled reference",
    "compiled formula",
    *retrieval.PEERS,
    "Meta Triton",
    "Meta CUTLASS",
    pair.PEER,
    *llm.PEERS,
]
_ROW = "{:14} {:18} {:7} {:>8} {:>8} {:>6} {:>7} {:>7}"


def contend(
    name: str, workload: Workload, who: str, card: dict[str, float]
) -> Iterator[dict[str, Any]]:
    passes = [p for p in workload.passes if p == "forward" or "packaged" not in who]
    if not passes or who not in workload.contenders:
        return
    if (run := workload.contenders[who]()) is None:
        print(f"{name:14} {who:18} cannot be imported", flush=True)
        return
    error = workload.error(run)
    if not error <= LARGEST_ERROR:
        problem = f"{who} is off by {error:.3g} on {name}, so it is not timed"
        if who.startswith(OURS):
            sys.exit(problem)
        print(problem, file=sys.stderr)
        return
    for which in passes:
        row = {"workload": name, "contender": who, "pass": which, "error": error}
        yield row | measure(workload, run, which, card)


def show(row: dict[str, Any]) -> None:
    times = (f"{row[key]:.3f}" for key in ("wall_ms", "gpu_ms"))
    rest = f"{row['memory_mib']:.0f}", f"{row['share_of_ceiling']:.0%}", f"{row['error']:.4f}"
    print(_ROW.format(row["workload"], row["contender"], row["pass"], *times, *rest), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--only", action="append", choices=CONTENDERS, help="may be repeated")
    parser.add_argument("--json", type=Path, default=Path("benchmarks.json"), metavar="FILE")
    parser.add_argument(
        "--rounds", type=int, default=1, help="turns for each; FILE gets the median"
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}, but must be at least 1")
    if unknown := [name for name in options.workloads if name not in WORKLOADS]:
        parser.error(f"{unknown[0]} is no workload; choose from {', '.join(WORKLOADS)}")
    if options.json.is_dir() or not options.json.parent.is_dir():
        parser.error(f"--json is {options.json}, but must name a file in an existing folder")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need an NVIDIA GPU")

    import triton

    card, rows = ceilings(), []
    machine = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "triton": triton.__version__,
    }
    print(f"{machine['gpu']}: ceilings {card['tflops']:.0f} TFLOP/s, {card['tb_per_s']:.2f} TB/s")
    print(
        _ROW.format("workload", "contender", "pass", "wall ms", "GPU ms", "MiB", "ceiling", "error")
    )
    for name in options.workloads or WORKLOADS:
        torch.manual_seed(0)
        workload = WORKLOADS[name]()
        for who in (options.only or CONTENDERS) * options.rounds:
            try:
                for row in contend(name, workload, who, card):
                    rows.append(row)
                    show(row)
            except torch.OutOfMemoryError:
                print(f"{name:14} {who:18} does not fit in memory", flush=True)
            results = {"format": FORMAT, **machine, "ceilings": card, "results": medians(rows)}
            options.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
