"""`opsreg report`."""

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from opsreg import _files, coverage, targets
from opsreg.cli import terminal
from opsreg.cli.console import errors, out, printing_to_errors, step
from opsreg.cli.models import Imports, ModelOrProgram, build, import_ops, is_program, keep_safe
from opsreg.coverage import locks
from opsreg.coverage.formats import html, markdown, sections
from opsreg.errors import ArgumentError


class Format(StrEnum):
    table = "table"
    json = "json"
    markdown = "markdown"
    html = "html"


_RENDERERS = {
    Format.table: terminal.as_text,
    Format.json: lambda data: json.dumps(data, indent=1) + "\n",
    Format.markdown: markdown.render,
    Format.html: html.render,
}


def report(
    model: ModelOrProgram,
    target: Annotated[
        str | None,
        typer.Option(help="Such as sm90, which needs no GPU. Default: the model's device."),
    ] = None,
    train: Annotated[bool, typer.Option("--train", help="Add the backward.")] = False,
    profile: Annotated[
        bool,
        typer.Option("--profile", help="Also run the model on its device, and time each call."),
    ] = False,
    form: Annotated[Format, typer.Option("--format")] = Format.table,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: standard output.")
    ] = None,
    lock: Annotated[Path | None, typer.Option(help="Record the routes and breaks here.")] = None,
    check: Annotated[
        Path | None, typer.Option(help="Exit 1 if anything is worse than in this lock.")
    ] = None,
    imports: Imports = None,
) -> None:
    """Show what each part of a model will run on, and what to change."""
    if target is not None:
        targets.named(target)
    keep_safe(model, output, lock)
    locked = None if check is None else locks.read(check)
    if locked is not None:
        if target not in (None, locked["target"]) or train > locked["train"]:
            what = f"{locked['target']} {'with' if locked['train'] else 'without'} --train"
            raise ArgumentError(f"the lock {check} is for {what}, so cannot be checked otherwise")
        target, train = locked["target"], locked["train"]

    with printing_to_errors():
        import_ops(imports)
        subject, args, shapes = (Path(model), (), None) if is_program(model) else build(model)
        with step("Tracing"):
            found = coverage.report(
                subject, args, dynamic_shapes=shapes, target=target, train=train, profile=profile
            )

    if output is not None:
        _files.write(output, _RENDERERS[form](found.as_json()), "the report", ArgumentError)
    elif form is not Format.table:
        sys.stdout.write(_RENDERERS[form](found.as_json()))
    elif locked is None:
        terminal.show(found.as_json(), out)
    if locked is not None:
        _compare(locked, found, check, out if form is Format.table or output else errors)
    if lock is not None:
        locks.write(lock, locks.of(found))


def _compare(
    locked: locks.Lock, found: coverage.Report, path: Path | None, console: Console
) -> None:
    if lines := locks.regressions(locked, found):
        console.print(
            "\n".join([f"Worse than {path}:", *map(sections.plain, lines)]), soft_wrap=True
        )
        raise typer.Exit(1)
    changed = (
        "" if locks.of(found) == locked else " Some things changed, which --lock would record."
    )
    console.print(f"Nothing is worse than {path}.{changed}", soft_wrap=True)
