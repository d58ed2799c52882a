"""`opsreg tune`."""

import os
from collections import Counter
from pathlib import Path
from typing import Annotated

import torch
import typer

from opsreg import targets
from opsreg.cli.console import out, step
from opsreg.cli.models import build
from opsreg.errors import TuningError
from opsreg.kernels import tables
from opsreg.registry.entry import ENTRIES, find
from opsreg.tuning import calls, search, timing
from opsreg.tuning.building import Builder


def tune(
    what: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[OP or MODEL]...",
            help="Op names, or models as file.py:function. Default: every op.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="The table to add to. Default: the one that opsreg reads."
        ),
    ] = None,
) -> None:
    """Search the kernels' configurations on this GPU, and add the best to a tuning table."""
    names = what or list(ENTRIES)
    models = [name for name in names if ":" in name.replace("::", "")]
    entries = [find(name) for name in names if name not in models]
    target = _gpu()
    path = output or tables.users_path()
    table = tables.read(path) if path.exists() else {}
    tables.write(path, table)

    workloads = [w for name in models for w in calls.of_model(*build(name)[:2])]
    workloads += [w for entry in entries for w in calls.of_op(entry, "cuda")]
    with Builder(target, len(os.sched_getaffinity(0))) as builder:
        with step("Listing the candidates"):
            searches = search.prepare(workloads, target, builder)
        if not searches:
            raise TuningError(
                f"{', '.join(names)} launches no kernel that can be tuned on {target.name}"
            )
        for number, one in enumerate(searches, start=1):
            with step(f"{number} of {len(searches)}: {one}"):
                best = search.conclude(one, timing.milliseconds)
            kernel = table.setdefault(target.name, {}).setdefault(one.tunable.name, {})
            kernel[tables.key_text(one.key)] = best.config
            tables.write(path, table)
            _show(one, best)
    hint = (
        ""
        if path.resolve() == tables.users_path().resolve()
        else f"; set OPSREG_TUNING={path} to use it"
    )
    out.print(f"Wrote {path}{hint}", soft_wrap=True)


def _gpu() -> targets.Target:
    target = targets.of(torch.device("cuda")) if torch.cuda.is_available() else targets.CPU
    if target.arch < 80:
        raise TuningError(
            f"tuning times kernels, so needs an NVIDIA GPU from sm80 on, but this is {target.name}"
        )
    return target


def _show(one: search.Search, best: search.Candidate) -> None:
    rejections = Counter(c.rejection for c in one.candidates if c.rejection)
    counts = "".join(f", {count} {reason}" for reason, count in rejections.items())
    out.print(
        f"{one}: {tables.key_text(best.config)}\n"
        f"  {best.time:.3f} ms, from {one.candidates[0].time:.3f}; "
        f"{len(one.candidates)} tried{counts}",
        soft_wrap=True,
    )
