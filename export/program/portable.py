"""Export here, build there: saves a model as a program, and readies a saved one for packaging."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from opsreg import _torch
from opsreg._torch import graphs, saved
from opsreg.errors import PackageError
from opsreg.export.building import freezing, gradients, requests, sources
from opsreg.export.building.describe import describe, symbols_of
from opsreg.export.building.tracing import LARGEST_SIZE, for_inference, trace
from opsreg.export.manifest import archive
from opsreg.export.manifest.sizes import Size
from opsreg.export.program import interpreting, program_files
from opsreg.export.program.rebuilding import Rebuilt
from opsreg.export.runtime.checks import Checks
from opsreg.registry.entry import ENTRIES

_SIZES, _FORMAT = "opsreg_sizes.json", 1
"""The extra file with what torch's format loses: a `Dim`'s name, and a lower bound of 2."""


def save(model: nn.Module, args: tuple[Any, ...], path: Path, dynamic_shapes: Any = None) -> None:
    """No route is chosen yet, so the machine that packages it uses its own kernels."""
    with archive.replacing(path) as scratch, for_inference(model):
        with freezing.frozen(model, freezing.snapshots(model, embed=True)):
            program = trace(model, args, dynamic_shapes)
        ranges = describe(program, {}).ranges
        sizes = {
            symbol: {"name": name, "min": ranges[name][0], "max": ranges[name][1]}
            for symbol, name in symbols_of(program).items()
        }
        extra = {_SIZES: json.dumps({"format": _FORMAT, "sizes": sizes})}
        try:
            torch.export.save(program, scratch, extra_files=extra)
        except Exception as error:
            raise PackageError(f"the program cannot be saved: {sources.summary(error)}") from error


def restored(
    path: Path, device: torch.device, roles: Mapping[str, str]
) -> tuple[nn.Module, tuple[Any, ...], Any]:
    """A model on `device`, arguments for it, and their dynamic shapes.

    The file's own example is a pickle, so the arguments are made up within the ops' bounds.
    """
    with program_files.opened(path) as file:

        def place(saved_type: str) -> torch.device:
            return device if saved_type == file.device_type else torch.device(saved_type)

        extra = file.extra(_SIZES) or {"format": _FORMAT, "sizes": {}}
        if (version := extra["format"]) > _FORMAT:
            raise PackageError(
                f"{path} has format {version}, but this opsreg reads up to {_FORMAT}; upgrade"
            )
        graph = saved.graph(
            file.program, {*ENTRIES, *gradients.NAMES}.__contains__, place, extra["sizes"]
        )
        if found := list(dict.fromkeys(interpreting.obstacles(graph))):
            raise PackageError(
                f"{path} cannot be packaged, as it holds {', '.join(found)}. Name the module that "
                "declares an op with --import, or package the model itself"
            )
        rebuilt = Rebuilt(file.program, graph)
        model = rebuilt.module(file.tensors(place), place)
        given = zip(rebuilt.inputs, file.input_devices(), strict=True)
        leaves = [_made_up(x, place(saved_type)) for x, saved_type in given]
        sizes = {
            new: extra["sizes"].get(old) for new, old in graph.output_node().meta["symbols"].items()
        }
        dims = {
            symbol: Dim(size["name"], min=size["min"], max=size["max"])
            for symbol, size in sizes.items()
            if size and size["name"].isidentifier()
        }
        shapes = rebuilt.arguments([_axes(x, dims) for x in rebuilt.inputs])
    valid = iter(_within_bounds(model, rebuilt.arguments(leaves), shapes, roles))
    return (
        model,
        rebuilt.arguments([next(valid) if torch.is_tensor(x) else x for x in leaves]),
        shapes,
    )


def _made_up(x: Any, device: torch.device) -> Any:
    if not isinstance(x, Tensor):
        if isinstance(x, torch.SymInt):
            raise PackageError("the program takes a dynamic int, which a package cannot")
        return x
    shape = [n if type(n) is int else _torch.example_value(n) for n in x.shape]
    if not (x.is_floating_point() or x.is_complex()):
        return torch.full(shape, x.dtype == torch.bool, dtype=x.dtype, device=device)
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, x.dtype)


def _axes(x: Any, dims: Mapping[str, Any]) -> dict[int, Any] | None:
    if not isinstance(x, Tensor):
        return None
    axes = {}
    for axis, size in enumerate(x.shape):
        linear = Size.of(size, {symbol: symbol for symbol in dims})
        if linear is None:
            axes[axis] = Dim.DYNAMIC
        for symbol, factor in linear.factors.items() if linear else ():
            scaled = dims[symbol] if factor == 1 else factor * dims[symbol]
            axes[axis] = scaled + linear.constant if linear and linear.constant else scaled
    return axes


def _within_bounds(
    model: nn.Module, args: tuple[Any, ...], shapes: Any, roles: Mapping[str, str]
) -> list[Tensor]:
    with for_inference(model):
        program = trace(model, args, shapes)
        _torch.cap_sizes(program, LARGEST_SIZE)
        manifest = describe(program, roles)
    tensors = graphs.tensors_in(args)
    example = {item.name: x for item, x in zip(manifest.tensors, tensors, strict=True)}
    request = requests.made(manifest, example, Checks(manifest, 0).sizes(tensors))
    return list((request or example).values())
