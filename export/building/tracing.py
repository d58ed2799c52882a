"""Exports a model for inference."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from opsreg import _torch
from opsreg._torch import patches
from opsreg.errors import ArgumentError, OpsregError, PackageError
from opsreg.export.building import gradients, parts, sources
from opsreg.export.runtime import structures
from opsreg.nn.embedding.tables import Tables
from opsreg.ops.jagged import fbgemm

# Without a bound Inductor assumes that indices fit 32 bits, and on 2.11 cannot lower `x[1:]`.
LARGEST_SIZE = 2**31 - 1


@contextmanager
def for_inference(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, no gradients, and dynamic sizes that include 0 and 1."""
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model is of type {type(model).__name__}, but must be an nn.Module")
    for tables in (module for module in model.modules() if isinstance(module, Tables)):
        tables.settled()
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad(), patches.sizes_from_zero():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def examples(args: Any) -> tuple[Any, ...]:
    """A package takes contiguous tensors, and one tensor given twice would become one input."""
    if not isinstance(args, tuple | list):
        raise ArgumentError(f"args is of type {type(args).__name__}, but must be a tuple")
    return _torch.pytree.tree_map_only(
        torch.Tensor,
        lambda x: x.detach().clone(memory_format=torch.contiguous_format),
        structures.plain(tuple(args)),
    )


class _WithoutFBGEMM(TorchFunctionMode):
    """Puts our jagged ops in place of FBGEMM's, so that a package needs no such library."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        (library, _, name), kwargs = _torch.operator_name(func).partition("::"), kwargs or {}
        if library == "fbgemm":
            lists = (x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple))
            has_one_jagged_dimension = all(len(x) == 1 for x in lists)
            func = getattr(fbgemm, name, func) if has_one_jagged_dimension else func
        return func(*args, **kwargs)


def trace(model: nn.Module, args: Any, dynamic_shapes: Any) -> torch.export.ExportedProgram:
    """Call it under `for_inference`."""
    given = examples(args)
    try:
        if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # It knows no copy.
            dynamic_shapes = dynamic_shapes.dynamic_shapes(model, structures.plain(tuple(args)))
        with gradients.as_nodes(model), parts.nesting(model, args), _WithoutFBGEMM():
            return torch.export.export(model, given, dynamic_shapes=dynamic_shapes)
    except OpsregError:
        raise
    except Exception as error:
        place = sources.of_error(error)
        at = f" at {place.source}" if place.function else ""
        raise PackageError(f"the model cannot be exported{at}: {sources.summary(error)}") from error
