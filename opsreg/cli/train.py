"""`opsreg train`."""

from pathlib import Path
from typing import Annotated

import torch
import typer

from opsreg.cli.console import errors, out, step
from opsreg.errors import ArgumentError
from opsreg.export import manifest

Column = Annotated[str | None, typer.Option(metavar="COLUMN", help="Default: a usual name.")]
_FEATURE = "COLUMN:item|event|user"


def train(
    log: Annotated[Path, typer.Argument(help="A CSV or Parquet file with a row for each event.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The package to write.")] = Path(
        "model.pt2"
    ),
    user: Column = None,
    item: Column = None,
    time: Column = None,
    action: Annotated[str | None, typer.Option(metavar="COLUMN", help="What the user did.")] = None,
    task: Annotated[
        list[str] | None,
        typer.Option(help="'clicked', 'rating>=4' or 'event=cart,buy'. With none, it retrieves."),
    ] = None,
    feature: Annotated[list[str] | None, typer.Option(metavar=_FEATURE, help="Of ids.")] = None,
    dense: Annotated[list[str] | None, typer.Option(metavar=_FEATURE, help="Of numbers.")] = None,
    timed: Annotated[bool, typer.Option(help="If not, the rows are oldest first.")] = True,
    text_ids: Annotated[bool, typer.Option(help="Take ids as they are spelled.")] = False,
    date_order: Annotated[str | None, typer.Option(metavar="dmy|mdy")] = None,
    top: Annotated[int, typer.Option(min=1, help="How many items a retriever gives.")] = 10,
    exclude_seen: Annotated[bool, typer.Option(help="Pass over a history's own items.")] = True,
    epochs: int = 5,
    width: int = 64,
    layers: int = 2,
    held_out: Annotated[float, typer.Option(help="The share of events to measure on.")] = 0.2,
    seed: int = 0,
) -> None:
    """Train a ranker or a retriever on a log of events, and package it."""
    from opsreg import logs  # Its libraries are an extra.

    if output.is_dir() or not output.parent.is_dir():
        raise ArgumentError(f"the output is {output}, but must name a file in an existing folder")
    if output.exists() and log.exists() and output.samefile(log):
        raise ArgumentError(f"that would overwrite {log}; name another file")
    ids, numbers = (dict(map(_feature, given or ())) for given in (feature, dense))
    columns = logs.Columns(action=action, tasks=task or (), ids=ids, numbers=numbers)
    recipe = logs.Recipe(
        epochs=epochs, width=width, layers=layers, held_out=held_out,
        on_epoch=lambda epoch, loss: errors.print(f"epoch {epoch}  loss {loss:.4f}"),
    )  # fmt: skip
    events = logs.read_log(
        log, user=user, item=item, time=time, timed=timed, text_ids=text_ids, date_order=date_order,
        **columns.to_read(),
    )  # fmt: skip
    torch.manual_seed(seed)
    with step(f"Training on {events}"):
        if task:
            trained = logs.train_ranker(events, columns, recipe)
        else:
            trained = logs.train_retriever(
                events, columns, recipe, k=top, exclude_seen=exclude_seen
            )
    for name, value in trained.metrics.items():
        out.print(f"{name}: {value:.4f}", soft_wrap=True)
    with step("Packaging, which takes about a minute"):
        trained.package(output)
    names = ", ".join(x.name for x in manifest.read(output).tensors)
    out.print(f"Wrote {output}, which takes {names}", soft_wrap=True)


def _feature(text: str) -> tuple[str, str]:
    column, _, kind = text.rpartition(":")
    if not column:
        raise ArgumentError(f"the feature is {text!r}, but must be like 'genre:item'")
    return column, kind
