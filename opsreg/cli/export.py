"""`opsreg export`."""

from pathlib import Path
from typing import Annotated

import typer

from opsreg.cli.console import out, step
from opsreg.cli.models import ModelName, build
from opsreg.export import package


def export(
    model: ModelName,
    output: Annotated[Path, typer.Option("--output", "-o", help="The package to write.")] = Path(
        "model.pt2"
    ),
    rewrite: Annotated[
        bool, typer.Option("--rewrite", help="Put ops in place of their formulas.")
    ] = False,
) -> None:
    """Package a model as one file that stock PyTorch runs."""
    module, args, dynamic_shapes = build(model)
    with step("Packaging, which takes about a minute"):
        package(module, args, output, dynamic_shapes=dynamic_shapes, rewrite=rewrite)
    out.print(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB)", soft_wrap=True)
