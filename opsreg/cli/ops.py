"""`opsreg ops`."""

from typing import Annotated

import typer

from opsreg.cli.console import out, table
from opsreg.cli.models import import_code
from opsreg.registry.entry import ENTRIES, REFERENCE


def ops(
    modules: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODULE]...", help="Files or modules that declare more ops."),
    ] = None,
) -> None:
    """List the ops, and their routes in the order in which they are tried."""
    for module in modules or ():
        import_code(module)
    listing = table("op", "routes")
    for name, entry in sorted(ENTRIES.items()):
        kernels = [k.name if k.backward else f"{k.name} (no backward)" for k in entry.kernels]
        listing.add_row(name, ", ".join([*kernels, REFERENCE]))
    out.print(listing)
