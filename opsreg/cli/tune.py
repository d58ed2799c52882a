"""`opsreg tune`."""

import os
from collections import Counter
from pathlib import Path
from typing import Annotated

import torch
import typer

from opsreg import targets
from opsreg.cli.console import out, step
from opsreg.cli.models import build, import_ops, is_code, named_ops
from opsreg.errors import TuningError
from opsreg.kernels import tables
from opsreg.registry.entry import ENTRIES
from opsreg.tuning import calls, search, timing
from opsreg.tuning.building import Builder


def tune(
    what: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[OP, FILE or MODEL]...",
            help="Ops, files or modules that declare ops, or models as file.py:function. "
            "Default: every op.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="The table to add to. Default: for a file's kernels the one that ships with them, "
            "and else the one that opsreg reads.",
        ),
    ] = None,
) -> None:
    """Search the kernels' configurations on this GPU, and add the best to a tuning table."""
    import_ops(None)
    names = what or list(ENTRIES)
    models = [name for name in names if ":" in name.replace("::", "")]
    ops = named_ops(name for name in names if name not in models)
    is_author = all(name not in models and is_code(name) for name in names)
    target = _gpu()

    workloads = [w for name in models for w in calls.of_model(*build(name)[:2])]
    workloads += [w for op in ops for w in calls.of_op(op._entry, "cuda")]
    with Builder(target, len(os.sched_getaffinity(0))) as builder:
        with step("Listing the candidates"):
            searches = search.prepare(workloads, target, builder)
        if not searches:
            raise TuningError(
                f"{', '.join(names)} launches no kernel that can be tuned on {target.name}; "
                "an op of your own needs @op.workloads and opsreg.tunable"
            )
        paths = [output or _table_of(one.tunable, is_author) for one in searches]
        for path in dict.fromkeys(paths):  # Any fault in them shows before the search.
            tables.write(path, _read(path))
        for number, (one, path) in enumerate(zip(searches, paths, strict=True), start=1):
            with step(f"{number} of {len(searches)}: {one}"):
                best = search.conclude(one, timing.milliseconds)
            table = _read(path)
            kernel = table.setdefault(target.name, {}).setdefault(one.tunable.name, {})
            kernel[tables.key_text(one.key)] = best.config
            tables.write(path, table)
            _show(one, best)
    is_read = output is None or output.resolve() == tables.users_path().resolve()
    for path in dict.fromkeys(paths):
        hint = "" if is_read else f"; set OPSREG_TUNING={path} to use it"
        out.print(f"Wrote {path}{hint}", soft_wrap=True)


def _table_of(tunable: tables.Tunable, is_author: bool) -> Path:
    own = tunable.table if is_author and tunable.table != tables.SHIPPED else None
    return own or tables.users_path()


def _read(path: Path) -> tables.Table:
    return tables.read(path) if path.exists() else {}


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
