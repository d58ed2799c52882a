"""`opsreg check`."""

from typing import Annotated

import typer

from opsreg.cli.console import out, printing_to_errors, step, table
from opsreg.cli.models import declared_by
from opsreg.errors import DeclarationError
from opsreg.testing import suite


def check(
    modules: Annotated[
        list[str], typer.Argument(metavar="MODULE...", help="Files or modules that declare ops.")
    ],
    full: Annotated[
        bool,
        typer.Option("--full", help="Every sample in every check, and a package of each route."),
    ] = False,
) -> None:
    """Run the conformance suite on your own ops. Exit 1 on a fault."""
    outcomes: list[suite.Outcome] = []
    with printing_to_errors():
        for op in declared_by(modules):
            with step(f"Checking {op.name}"):
                try:
                    outcomes += (case.outcome() for case in suite.cases(op, full=full))
                except DeclarationError as error:
                    outcomes.append(suite.Outcome(op.name, "any", "samples", op.name, str(error)))
    for name, (headers, *rows) in suite.tabulated(outcomes).items():
        listing = table(name, *headers[1:])
        for row in rows:
            listing.add_row(*row)
        out.print(listing, "")
    faults = [outcome for outcome in outcomes if outcome.fault]
    left = [outcome for outcome in outcomes if outcome.not_run]
    for outcome in left:
        out.print(f"{outcome.case}\n  not run: {outcome.not_run}", soft_wrap=True)
    for outcome in faults:
        out.print(f"{outcome.case}\n  {outcome.fault}", soft_wrap=True)
    held = len(outcomes) - len(faults) - len(left)
    out.print(f"{held} of {len(outcomes)} cases hold{f', {len(left)} not run' if left else ''}.")
    for line in suite.unjudged(outcomes):
        out.print(f"{line}.", soft_wrap=True)
    if faults:
        raise typer.Exit(1)
