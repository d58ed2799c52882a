"""`opsreg repository` and `opsreg serve`."""

import re
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from opsreg.cli.console import errors, out
from opsreg.errors import ArgumentError
from opsreg.export.server import process
from opsreg.export.server import repository as repositories
from opsreg.export.server.settings import Settings

_DEFAULT = Settings()
_MIB = _DEFAULT.max_request_bytes / 2**20

Name = Annotated[str | None, typer.Option(help="The model's. Default: the package's file name.")]
MaxBatch = Annotated[int, typer.Option(min=1, help="The most requests that run as one.")]
MaxRequest = Annotated[float, typer.Option(min=0, max=2047, help="The most MiB of a request.")]
Deltas = Annotated[
    Path | None,
    typer.Option(exists=True, file_okay=False, help="A folder whose *.delta files it follows."),
]
Buckets = Annotated[
    list[str] | None,
    typer.Option(metavar="SIZE=N,N...", help="Pads that size, and replays CUDA graphs."),
]
Budget = Annotated[float | None, typer.Option(min=0, help="The most bytes of rows on the GPU.")]
Port = Annotated[int, typer.Option(min=1, max=65535)]


def repository(
    package: Annotated[Path, typer.Argument(help="A .pt2 file.")],
    folder: Annotated[Path, typer.Argument(help="The repository, which may hold other models.")],
    name: Name = None,
    max_batch: MaxBatch = _DEFAULT.max_batch,
    max_request_mib: MaxRequest = _MIB,
    deltas: Deltas = None,
    bucket: Buckets = None,
    gpu_budget: Budget = None,
) -> None:
    """Put a package into a model repository of NVIDIA's Triton Inference Server."""
    settings = _settings(max_batch, max_request_mib, deltas, bucket, gpu_budget)
    out.print(f"Wrote {repositories.write(package, folder, name, settings)}", soft_wrap=True)


def serve(
    source: Annotated[Path, typer.Argument(help="A package, or a model repository.")],
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    http_port: Port = 8000,
    grpc_port: Port = 8001,
    metrics_port: Port = 8002,
    name: Name = None,
    max_batch: MaxBatch = _DEFAULT.max_batch,
    max_request_mib: MaxRequest = _MIB,
    deltas: Deltas = None,
    bucket: Buckets = None,
    gpu_budget: Budget = None,
) -> None:
    """Run NVIDIA's Triton Inference Server until it is stopped."""
    process.home()
    settings = _settings(max_batch, max_request_mib, deltas, bucket, gpu_budget)
    if source.is_dir() and (name, settings) != (None, _DEFAULT):
        raise ArgumentError(f"{source} has its own settings; give them to opsreg repository")
    with tempfile.TemporaryDirectory() as scratch:
        if not source.is_dir():
            source = repositories.write(source, Path(scratch), name, settings).parent
        errors.print(f"Starting on {host}, with HTTP on port {http_port} ...", soft_wrap=True)
        status = process.run(source, process.Address(host, http_port, grpc_port, metrics_port))
    raise typer.Exit(int(status != 0))


def _settings(
    max_batch: int, mib: float, deltas: Path | None, buckets: list[str] | None, budget: float | None
) -> Settings:
    return Settings(
        max_batch=max_batch,
        max_request_bytes=int(mib * 2**20),
        deltas=str(deltas.resolve()) if deltas else None,
        buckets=dict(map(_bucket, buckets)) if buckets else None,
        gpu_budget=budget,
    )


def _bucket(text: str) -> tuple[str, list[int]]:
    if not (said := re.fullmatch(r"(.+)=(\d+(?:,\d+)*)", text)):
        raise ArgumentError(f"--bucket is {text!r}, but must be like 'events=512,2048'")
    return said[1], [*map(int, said[2].split(","))]
