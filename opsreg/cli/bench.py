"""`opsreg bench`."""

import dataclasses
import importlib.util
import io
import itertools
import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.bar import Bar
from rich.text import Text

from opsreg import _files
from opsreg.cli.console import out, printing_to_errors, step, table
from opsreg.cli.models import import_ops, named_ops
from opsreg.coverage.formats.sections import plain
from opsreg.errors import ArgumentError, DeclarationError
from opsreg.registry.entry import REFERENCE
from opsreg.tuning import calls, comparison, timing
from opsreg.tuning.comparison import CEILING, COMPILED, Row

_COLOURS = {REFERENCE: "#d98e00", COMPILED: "#d98e00", CEILING: "#888888"}
_KERNELS = "#2f7fd0"


class Dtype(StrEnum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


def bench(
    what: Annotated[
        list[str],
        typer.Argument(metavar="FILE or OP...", help="Files or modules that declare ops, or ops."),
    ],
    dtype: Annotated[
        Dtype | None, typer.Option(help="Default: the first of these that a kernel takes.")
    ] = None,
    chart: Annotated[
        Path | None, typer.Option(metavar="FILE.svg", help="Also draw the times there.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and not tables.")] = False,
) -> None:
    """Time each route of an op beside the compiled reference and the card's ceiling."""
    if chart is not None and (chart.suffix != ".svg" or not chart.parent.is_dir()):
        raise ArgumentError(f"--chart is {chart}, but must be an .svg file in a folder that exists")
    if chart is not None and importlib.util.find_spec("matplotlib") is None:
        raise ArgumentError("--chart needs matplotlib: pip install 'opsreg[benchmarks]'")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    name = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    rows, cards = list[Row](), dict[torch.dtype, Any]()
    with printing_to_errors():
        import_ops(None)
        entries = [op._entry for op in named_ops(what)]
        if not any(entry.workloads for entry in entries):
            raise DeclarationError(
                f"{entries[0].name} has no workloads; add some with @op.workloads"
            )
        for entry in (entry for entry in entries if entry.workloads):
            own = getattr(torch, dtype) if dtype else calls.first_dtype(entry, device)
            if device == "cuda" and own not in cards:
                cards[own] = timing.ceilings(own)
            for number, workload in enumerate(calls.declared(entry, device, own), start=1):
                with step(f"Timing {entry.name}, workload {number}"):
                    found = comparison.rows(workload, cards.get(own))
                    rows += (
                        dataclasses.replace(r, workload=f"{number}: {r.workload}") for r in found
                    )
    if as_json:
        print(json.dumps({"device": name, "rows": [*map(dataclasses.asdict, rows)]}, indent=1))
    else:
        _show(rows, name)
    if chart is not None:
        _files.write(chart, _drawn(rows, name), "the chart", ArgumentError)


def _groups(rows: list[Row]) -> list[tuple[str, list[Row]]]:
    """Each with its title."""
    passes = {"forward": "forward", "both": "forward and backward"}
    groups = itertools.groupby(rows, lambda r: f"{r.op}, {passes[r.passes]}\nworkload {r.workload}")
    return [(title, list(own)) for title, own in groups]


def _show(rows: list[Row], device: str) -> None:
    def number(x: float | None, form: str) -> str:
        return "" if x is None else format(x, form)

    out.print(f"On {device}. The speed is against the {COMPILED}.")
    for title, own in _groups(rows):
        times = {row.route: row.ms for row in own if row.ms}
        headers = ("GPU ms", "of ceiling", "MiB") if CEILING in times else ()
        listing = table("route", "wall ms", *headers, "speed", "error", "")
        for row in (row for row in own if row.ms):
            ms: Any = row.ms
            speed = f"{times[COMPILED] / ms:.2f}x" if COMPILED in times else ""
            share = f"{times.get(CEILING, 0) / ms:.0%}"
            of_gpu = number(row.gpu_ms, ".3f"), share, number(row.memory_mib, ".0f")
            bar = Bar(max(times.values()), 0, ms, width=12, color=_COLOURS.get(row.route, _KERNELS))
            cells = number(row.wall_ms, ".3f"), *of_gpu[: len(headers)], speed
            listing.add_row(row.route, *cells, number(row.error, ".0e"), bar)
        out.print("", Text(title, "bold"), listing, sep="\n")
        for row in (row for row in own if row.skipped):
            out.print(f"{row.route} is not timed: {plain(row.skipped)}", soft_wrap=True)


def _drawn(rows: list[Row], device: str) -> str:
    from matplotlib.figure import Figure

    groups = [(title, [row for row in own if row.ms]) for title, own in _groups(rows)]
    heights = [0.9 + 0.3 * len(own) for _, own in groups]
    figure = Figure(figsize=(8, sum(heights)), layout="constrained")
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (title, own) in zip(panels, groups, strict=True):
        colours = [_COLOURS.get(row.route, _KERNELS) for row in own]
        bars = panel.barh([row.route for row in own], [row.ms for row in own], color=colours)
        panel.bar_label(bars, fmt="%.3g", padding=3)
        panel.set_title(title, loc="left", fontsize=9)
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    kind = "wall" if all(row.gpu_ms is None for row in rows) else "GPU"
    panels[-1].set_xlabel(f"{kind} time in ms, on {device}")
    figure.savefig(text := io.StringIO(), format="svg")
    return text.getvalue()
