"""`opsreg report`."""

from collections import Counter
from typing import Annotated

import typer

from opsreg import coverage
from opsreg.cli.console import out, step, table
from opsreg.cli.models import ModelName, build


def report(
    model: ModelName,
    target: Annotated[
        str | None,
        typer.Option(help="Such as sm90, which needs no GPU. Default: the model's device."),
    ] = None,
) -> None:
    """Show each op call's route for inference, and the reasons."""
    module, args, dynamic_shapes = build(model)
    with step("Tracing"):
        found = coverage.report(module, args, dynamic_shapes=dynamic_shapes, target=target)
    show(found)


def show(found: coverage.Report) -> None:
    if not found.calls:
        out.print("The model calls no registry op.")
        return
    rows = Counter((call.op, call.source, tuple(call.decisions.items())) for call in found.calls)
    listing = table("op", "source", "calls", "eager", "compile", "export")
    reasons: dict[str, dict[str, None]] = {}
    for (op, source, decisions), count in rows.items():
        name = op.removeprefix("opsreg::")
        listing.add_row(name, source, str(count), *(d.route for _, d in decisions))
        for _, decision in decisions:
            for reason in decision.objections or [f"{decision.route}: {decision.reason}"]:
                reasons.setdefault(str(reason), {})[name] = None
    out.print(f"Routes on {found.calls[0].decisions['eager'].target}\n", listing, "")
    for reason, names in reasons.items():
        out.print(f"{reason}\n  {', '.join(names)}", soft_wrap=True)
