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
from opsreg._torch import watching
from opsreg.errors import ArgumentError, OpsregError, PackageError
from opsreg.export import manifest, sources
from opsreg.export.tracing import LARGEST_SIZE, for_inference, trace
from opsreg.lowering import rewriting

_ONLY_IN_PYTHON = {"prims", "inductor", "inductor_prims"}


def package(
    model: nn.Module,
    args: tuple[Any, ...],
    path: str | os.PathLike[str],
    *,
    dynamic_shapes: Any = None,
    rewrite: bool = False,
) -> Path:
    """Compiles `model` for inference on the device of `args`, and writes it to `path`.

    `dynamic_shapes` is `torch.export`'s. Without it the package takes only the example's sizes.
    `rewrite` puts ops in place of their formulas, as `opsreg.rewriting` does. The model is traced
    in evaluation mode. On failure `path` stays as it was.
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
        _torch.cap_sizes(program, LARGEST_SIZE)
        if rewrite:
            rewriting.rewrite(program.graph, "export")
            program.graph_module.recompile()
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
                if _torch.is_operator(target) and watching.is_opaque(target):
                    blockers.append(f"{target.name()}, called at {sources.of_node(node).source}")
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
        raise PackageError(f"the model cannot be compiled: {sources.summary(error)}") from error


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
