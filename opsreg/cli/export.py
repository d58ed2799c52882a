"""`opsreg export`."""

from pathlib import Path
from typing import Annotated

import torch
import typer

from opsreg.cli.console import out, step
from opsreg.cli.models import Imports, ModelOrProgram, build, import_ops, is_program, keep_safe
from opsreg.errors import ArgumentError
from opsreg.export import package
from opsreg.export.program import portable


def export(
    model: ModelOrProgram,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path(
        "model.pt2"
    ),
    rewrite: Annotated[
        bool, typer.Option("--rewrite", help="Put ops in place of their formulas.")
    ] = False,
    role: Annotated[
        list[str] | None,
        typer.Option(
            metavar="INPUT=ROLE",
            help="'offsets of X', 'lengths of X', 'ids below N' or 'unchecked'. Default: inferred.",
        ),
    ] = None,
    verify: Annotated[
        bool, typer.Option(help="Compare the package with the model at the ends of its ranges.")
    ] = True,
    embed_tables: Annotated[
        bool | None,
        typer.Option(
            help="Put dynamic tables in the code, for stock PyTorch. Default: if not tiered."
        ),
    ] = None,
    is_portable: Annotated[
        bool, typer.Option("--portable", help="Save a program, for another machine to package.")
    ] = False,
    device: Annotated[
        str | None, typer.Option(help="For a saved program: cpu or cuda. Default: the GPU, if any.")
    ] = None,
    imports: Imports = None,
) -> None:
    """Package a model as one file that stock PyTorch runs."""
    keep_safe(model, output)
    roles = dict(map(_role, role or ()))
    if is_portable and (is_program(model) or roles or rewrite):
        raise ArgumentError("--portable takes a model's function, and no --role or --rewrite")
    import_ops(imports)
    if is_program(model):
        with step("Reading the program"):
            module, args, shapes = portable.restored(Path(model), _device(device), roles)
    elif device is not None:
        raise ArgumentError("--device is for a saved program; a function places its own model")
    else:
        module, args, shapes = build(model)

    if is_portable:
        with step("Tracing"):
            portable.save(module, args, output, shapes)
    else:
        with step("Packaging, which takes about a minute"):
            package(
                module, args, output, dynamic_shapes=shapes, rewrite=rewrite, roles=roles,
                verify=verify, embed_tables=embed_tables,
            )  # fmt: skip
    out.print(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB)", soft_wrap=True)


def _role(text: str) -> tuple[str, str]:
    name, equals, role = text.partition("=")
    if not equals:
        raise ArgumentError(f"--role is {text!r}, but must be like 'offsets=offsets of x'")
    return name.strip(), role.strip()


def _device(name: str | None) -> torch.device:
    if name not in (None, "cpu", "cuda"):
        raise ArgumentError(f"--device is {name!r}, but must be cpu or cuda")
    if name == "cuda" and not torch.cuda.is_available():
        raise ArgumentError("--device is cuda, but torch finds no GPU")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())
