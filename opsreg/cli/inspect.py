"""`opsreg inspect`."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from opsreg.cli.console import out, table
from opsreg.coverage.formats.sections import plain
from opsreg.export import manifest
from opsreg.export.manifest import Input, Manifest, Output, archive


def inspect(
    package: Annotated[Path, typer.Argument(help="A file of `opsreg export`.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole manifest.")] = False,
) -> None:
    """Show what a package takes, gives and needs, without loading its code."""
    described = manifest.read(package)
    archive.check(package, described.checksum)
    if as_json:
        print(json.dumps(described.as_json(), indent=2))
        return
    machine = described.gpu or described.cpu_capability
    summary = [f"format {described.format}", f"torch {described.torch_version}"]
    summary += filter(None, [f"{described.processor} with {machine}", described.checksum])
    summary += ["a server may join its requests"] * described.joinable
    out.print(plain(f"{package}: {', '.join(summary)}"), soft_wrap=True)
    _section(["input", "type", "role"], map(_input, described.inputs))
    _section(["output", "type"], ([x.name, _type(x)] for x in described.outputs))
    _section(["size", "range", "verified at", "may be padded"], _sizes(described))
    traced = ([condition.text, "tracing"] for condition in described.conditions)
    _section(["rule", "from"], [*traced, *([str(rule), rule.why] for rule in described.rules)])
    _section(["dynamic table", "rows", "version", "in the code"], map(_table, described.tables))
    _section(["op", "route", "why"], ([r.op, r.route, r.reason] for r in described.routes))


def _section(headers: list[str], rows: Iterable[Sequence[str]]) -> None:
    shown = table(*headers)
    for row in rows:
        shown.add_row(*map(plain, row))
    if shown.rows:
        out.print()
        out.print(shown)


def _type(x: Input | Output) -> str:
    sizes = ", ".join("?" if size is None else str(size) for size in x.shape)
    return f"{x.dtype}[{sizes}]" if x.dtype else "constant"


def _input(x: Input) -> list[str]:
    notes = [x.role, x.written and "written", not x.dtype and f"always {x.value!r}"]
    notes.append(bool(x.dtype and x.keys) and f"by the keys {' '.join(x.keys)}")
    return [x.name, _type(x), ", ".join(str(note) for note in notes if note)]


def _table(x: manifest.Table) -> list[str]:
    rows, embedded = f"{x.dtype}[{x.size}, {x.dim}]", "yes" if x.is_embedded else "no"
    return [x.prefixes[0].removesuffix("."), rows, str(x.version), embedded]


def _sizes(described: Manifest) -> Iterable[list[str]]:
    for name, (low, high) in described.ranges.items():
        tried = sorted({point[name] for point in described.verified})
        paddable = "yes" if name in described.paddable else "no"
        yield [name, f"{low} to {high or 'any'}", ", ".join(map(str, tried)) or "none", paddable]
