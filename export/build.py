"""Builds a package."""

import json
import os
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from opsreg import _torch
from opsreg.errors import ArgumentError, OpsregError, PackageError
from opsreg.export import manifest
from opsreg.export.tracing import for_inference, source_line, summary, trace

# Inductor turns these into code, or libtorch has them.
_STOCK = {"aten", "prims", "inductor", "inductor_prims", "mkl", "mkldnn", "onednn", "quantized"}
_ONLY_IN_PYTHON = {"prims", "inductor", "inductor_prims"}

# Without a bound Inductor assumes that indices fit 32 bits, and on 2.11 cannot lower `x[1:]`.
_LARGEST_SIZE = 2**31 - 1


def package(
    model: nn.Module,
    args: tuple[Any, ...],
    path: str | os.PathLike[str],
    *,
    dynamic_shapes: Any = None,
) -> Path:
    """Compiles `model` for inference on the device of `args`, and writes it to `path`.

    `dynamic_shapes` is `torch.export`'s. Without it the package takes only the example's sizes.
    The model is traced in evaluation mode. On failure `path` stays as it was.
    """
    path = Path(path)
    if path.is_dir() or not path.parent.is_dir():
        problem = "is a folder" if path.is_dir() else "is in a folder that does not exist"
        raise ArgumentError(f"path {path} {problem}, but must name a file to write")
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".opsreg-", dir=path.parent)
    except OSError as error:
        raise PackageError(f"{path} cannot be written: {error.strerror}") from error
    with scratch, for_inference(model):
        program = trace(model, args, dynamic_shapes)
        _torch.cap_sizes(program, _LARGEST_SIZE)
        described = manifest.describe(program)
        built = Path(scratch.name, "model.pt2")
        _compile(program, built)
        _refuse_python_fallbacks(built)
        manifest.write(described, built)
        built.replace(path)
    return path


def _compile(program: torch.export.ExportedProgram, path: Path) -> None:
    """Looks at the graph after decomposition, so an opaque op is found inside a reference too."""
    blockers: list[str] = []

    def inspect(graph: torch.fx.Graph) -> None:
        for node in graph.nodes:
            for target in (node.target, *node.args):  # An in-place op is an argument of a wrapper.
                if _torch.is_operator(target) and target.namespace not in _STOCK:
                    blockers.append(f"{target.name()}, called at {source_line(node)}")
        if blockers:
            raise _refusal(blockers)

    try:
        with _torch.inspecting_lowered_graphs(inspect):
            _torch.compile_package(program, path)
    except OpsregError:
        raise
    except Exception as error:
        if blockers:
            raise _refusal(blockers) from None
        raise PackageError(f"the model cannot be compiled: {summary(error)}") from error


def _refuse_python_fallbacks(path: Path) -> None:
    """Inductor may yet have left one of its own ops to be looked up by name at run time."""
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if name.endswith("wrapper.json"):
                called = [
                    item["node"]["target"] for item in json.loads(archive.read(name))["nodes"]
                ]
                if blockers := [op for op in called if op.split("::")[0] in _ONLY_IN_PYTHON]:
                    raise _refusal(blockers)


def _refusal(blockers: list[str]) -> PackageError:
    listed = "".join(f"\n  {blocker}" for blocker in dict.fromkeys(blockers))
    return PackageError(
        f"the package would need Python or another library to run:{listed}\n"
        "Declare each with @opsreg.op, whose reference or Triton kernel is compiled in."
    )
