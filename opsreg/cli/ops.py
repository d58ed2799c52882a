"""`opsreg ops`."""

import sys
from enum import StrEnum
from typing import Annotated

import typer

from opsreg.cli.console import out, printing_to_errors, table
from opsreg.cli.models import import_ops
from opsreg.coverage import catalogue
from opsreg.registry.entry import ENTRIES, REFERENCE


class Format(StrEnum):
    table = "table"
    markdown = "markdown"


def ops(
    modules: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODULE]...", help="Files or modules that declare more ops."),
    ] = None,
    form: Annotated[Format, typer.Option("--format")] = Format.table,
) -> None:
    """List the ops, their routes in order, and the route by target, dtype and backward."""
    with printing_to_errors():
        import_ops(modules)
    entries = [entry for _, entry in sorted(ENTRIES.items())]
    if form is Format.markdown:
        sys.stdout.write(catalogue.page(entries))
        return
    listing, alike = table("op", "routes"), dict[tuple[tuple[str, ...], ...], list[str]]()
    for entry in entries:
        kernels = [k.name if k.backward else f"{k.name} (no backward)" for k in entry.kernels]
        listing.add_row(entry.name, ", ".join([*kernels, REFERENCE]))
        alike.setdefault(tuple(catalogue.matrix(entry)), []).append(entry.name)
    out.print(listing)
    for rows, names in alike.items():
        matrix = table(*catalogue.HEADERS)
        for row in rows:
            matrix.add_row(*row)
        out.print("", ", ".join(names), sep="\n", style="bold")
        out.print(matrix)
