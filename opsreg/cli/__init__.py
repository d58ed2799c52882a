"""The `opsreg` command."""

import sys

import typer

from opsreg.cli import (
    bench,
    check,
    demo,
    doctor,
    export,
    inspect,
    ops,
    report,
    runner,
    serve,
    train,
    tune,
)
from opsreg.cli.console import errors
from opsreg.errors import OpsregError

_COMMANDS = (
    demo.demo, ops.ops, report.report, check.check, export.export, inspect.inspect,
    runner.runner, train.train, serve.repository, serve.serve, tune.tune, bench.bench,
    doctor.doctor,
)  # fmt: skip

app = typer.Typer(
    help="A compiler-integrated op registry for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in _COMMANDS:
    app.command()(_command)


def main() -> None:
    try:
        app(prog_name="opsreg")
    except OpsregError as error:
        errors.print(f"error: {error}", soft_wrap=True)
        sys.exit(2)
