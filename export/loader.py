"""Loads a package and checks each call. The compiled code itself trusts whatever it is given."""

import os
import platform
from pathlib import Path
from typing import Any

import torch

from opsreg import _torch
from opsreg.errors import ArgumentError, PackageError
from opsreg.export import manifest
from opsreg.export.manifest import Input, Manifest
from opsreg.registry.call import dtype_name

_X86_LEVELS = ("DEFAULT", "AVX2", "AVX512")


def load(path: str | os.PathLike[str]) -> "Package":
    """The package at `path`, on the current GPU if it was built for one.

    A package holds native code, so load only those that you trust.
    """
    return Package(Path(path))


class Package:
    """Call it with the arguments that the model took, in order."""

    def __init__(self, path: Path) -> None:
        self._manifest = described = manifest.read(path)
        _check_machine(path, described)
        self._gpu = torch.cuda.current_device() if described.gpu else -1
        try:
            self._loader = _torch.package_loader(path, self._gpu)
        except RuntimeError as error:
            raise PackageError(f"{path} cannot be loaded: {error}") from error
        specs = self._loader.get_call_spec()
        self._takes, self._gives = (_torch.pytree.treespec_loads(spec) for spec in specs)

    def __call__(self, *args: Any) -> Any:
        inputs = self._manifest.inputs
        try:
            given = self._takes.flatten_up_to((args, {}))
        except ValueError as error:
            names = ", ".join(item.name for item in inputs)
            raise ArgumentError(
                f"the package takes {names}, but the arguments differ: {error}"
            ) from None
        for item, value in zip(inputs, given, strict=True):
            self._check_kind(item, value)
        _check_sizes(self._manifest, given)
        tensors = [x for x in given if isinstance(x, torch.Tensor)]
        usable = [_as_compiled_for(x) for x in tensors]
        outputs = self._loader.run(usable)
        for item, x, copy in zip((i for i in inputs if i.dtype), tensors, usable, strict=True):
            if item.written and copy is not x:
                x.copy_(copy)
        return _torch.pytree.tree_unflatten(outputs, self._gives)

    def _check_kind(self, item: Input, value: Any) -> None:
        name = item.name
        if item.dtype is None:
            if isinstance(value, torch.Tensor) or value != item.value:
                raise ArgumentError(f"{name} is {value!r}, but was compiled in as {item.value!r}")
            return
        if not isinstance(value, torch.Tensor):
            raise ArgumentError(f"{name} is of type {type(value).__name__}, but must be a Tensor")
        device = f"cuda:{self._gpu}" if item.device == "cuda" else item.device
        if str(value.device) != device:
            raise ArgumentError(f"{name} is on {value.device}, but must be on {device}")
        if dtype_name(value.dtype) != item.dtype:
            raise ArgumentError(f"{name} is {dtype_name(value.dtype)}, but must be {item.dtype}")
        if value.ndim != len(item.shape):
            raise ArgumentError(
                f"{name} has shape {list(value.shape)}, but must have {len(item.shape)} axes"
            )


def _as_compiled_for(x: torch.Tensor) -> torch.Tensor:
    aligned = x.is_contiguous() and x.data_ptr() % 16 == 0
    return x if aligned else x.clone(memory_format=torch.contiguous_format)


def _check_sizes(described: Manifest, given: list[Any]) -> None:
    sizes = [
        (f"{item.name}.shape[{axis}]", size, value.shape[axis])
        for item, value in zip(described.inputs, given, strict=True)
        for axis, size in enumerate(item.shape)
        if size is not None
    ]
    values: dict[str, int] = {}
    sources: dict[str, str] = {}
    for name, size, actual in sorted(sizes, key=lambda entry: len(entry[1].factors)):
        unknown = [symbol for symbol in size.factors if symbol not in values]
        known = size.constant + sum(f * values.get(s, 0) for s, f in size.factors.items())
        if not unknown and actual != known:
            by = " and ".join(sources[symbol] for symbol in size.factors)
            why = f"to agree with {by}" if by else "as in the example; declare it in dynamic_shapes"
            raise ArgumentError(f"{name} is {actual}, but must be {known} {why}")
        if len(unknown) == 1:
            symbol = unknown[0]
            factor, (low, high) = size.factors[symbol], described.ranges.get(symbol, (0, None))
            value, rest = divmod(actual - known, factor)
            if rest or value < low or (high is not None and value > high):
                end = "up" if high is None else f"to {known + factor * high}"
                step = f" in steps of {factor}" if factor != 1 else ""
                raise ArgumentError(
                    f"{name} is {actual}, but must be from {known + factor * low} {end}{step}"
                )
            values[symbol], sources[symbol] = value, name


def _check_machine(path: Path, built: Manifest) -> None:
    def refuse(need: str, have: str) -> PackageError:
        return PackageError(f"{path} was built for {need}, but this is {have}; package it here")

    if built.torch_version.split(".")[:2] != torch.__version__.split(".")[:2]:
        raise refuse(f"torch {built.torch_version}", f"torch {torch.__version__}")
    if built.processor != platform.machine():
        raise refuse(built.processor, platform.machine())
    if built.gpu is not None:
        if not torch.cuda.is_available():
            raise refuse(f"an {built.gpu} GPU", "a machine without one")
        if built.gpu != (here := manifest.gpu_name(torch.cuda.current_device())):
            raise refuse(f"an {built.gpu} GPU", f"an {here}")
    elif built.cpu_capability != (here := torch.backends.cpu.get_cpu_capability()):
        lesser = _X86_LEVELS[: _X86_LEVELS.index(here)] if here in _X86_LEVELS else ("DEFAULT",)
        if built.cpu_capability not in lesser:
            raise refuse(f"a CPU with {built.cpu_capability}", f"one with {here}")
