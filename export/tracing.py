"""Exports a model for inference, and says where in the user's code a node comes from."""

import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from opsreg import _torch, errors
from opsreg.errors import ArgumentError, OpsregError, PackageError

_PACKAGE = Path(errors.__file__).parent
_NOT_THE_MODEL = [
    Path(torch.__file__).parent,
    *(_PACKAGE / name for name in ("_torch.py", "declare.py", "ops", "registry")),
    # These are reached through links, or in a checkout without links beside the package.
    *(
        top / name
        for top in (_PACKAGE, _PACKAGE.parent)
        for name in ("export", "kernels", "lowering")
    ),
]


@contextmanager
def for_inference(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, no gradients, and dynamic sizes that include 0 and 1."""
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model is of type {type(model).__name__}, but must be an nn.Module")
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad(), _torch.sizes_from_zero():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def trace(model: nn.Module, args: Any, dynamic_shapes: Any) -> torch.export.ExportedProgram:
    """Call it under `for_inference`."""
    if not isinstance(args, tuple | list):
        raise ArgumentError(f"args is of type {type(args).__name__}, but must be a tuple")
    # A package takes contiguous tensors, and one tensor given twice would become one input.
    examples = _torch.pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().clone(memory_format=torch.contiguous_format), tuple(args)
    )
    try:
        return torch.export.export(model, examples, dynamic_shapes=dynamic_shapes)
    except OpsregError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        where = _innermost((frame.filename, frame.lineno) for frame in frames)
        at = f" at {where}" if where else ""
        raise PackageError(f"the model cannot be exported{at}: {summary(error)}") from error


def source_line(node: torch.fx.Node) -> str:
    """`file.py:12`: the innermost line of the model, be it the user's or one of our layers."""
    frames = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    return _innermost(frames) or "an unknown line"


def summary(error: Exception, lines: int = 12) -> str:
    return "\n".join(f"{type(error).__name__}: {error}".strip().splitlines()[:lines])


def _innermost(frames: Iterable[tuple[str, Any]]) -> str | None:
    for file, line in reversed(list(frames)):
        path = Path(file)
        if not any(map(path.is_relative_to, _NOT_THE_MODEL)) and not file.startswith("<"):
            return f"{path.name}:{line}"
    return None
