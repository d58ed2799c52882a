"""Checks a request before any launch. The compiled code itself trusts whatever it is given."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from opsreg.errors import ArgumentError
from opsreg.export.manifest import Input, Manifest, conditions
from opsreg.export.manifest.sizes import solve
from opsreg.registry.call import dtype_name

_LONG = 4096
"""Of a longer input whose range is all that counts, only the ends go to the host."""


class Checks:
    def __init__(self, manifest: Manifest, gpu: int) -> None:
        self._manifest, self._tensors = manifest, manifest.tensors
        devices = {"cuda": f"cuda:{gpu}"}
        self._kinds = [
            (getattr(torch, x.dtype), torch.device(devices.get(x.device, x.device)))
            if x.dtype and x.device
            else None
            for x in manifest.inputs
        ]
        self._ruled = [
            (item.name, index, all(rule.is_range for rule in rules))
            for index, item in enumerate(self._tensors)
            if (rules := [rule for rule in manifest.rules if item.name in rule.inputs])
        ]
        self._writes = any(item.written for item in self._tensors)
        self._solved = functools.lru_cache(256)(functools.partial(_sizes, manifest))

    def by_name(self, inputs: Mapping[str, Tensor]) -> list[Any]:
        """All the arguments, with the constants."""
        names = [item.name for item in self._tensors]
        if not isinstance(inputs, Mapping) or inputs.keys() != set(names):
            came = list(inputs) if isinstance(inputs, Mapping) else f"a {type(inputs).__name__}"
            raise ArgumentError(f"the inputs are {came}, but must be a dict of {names}")
        return [inputs[x.name] if x.dtype else x.value for x in self._manifest.inputs]

    def tensors(self, given: Sequence[Any]) -> list[Tensor]:
        """The tensors among the arguments, if all are of the right kind."""
        for item, kind, x in zip(self._manifest.inputs, self._kinds, given, strict=True):
            if kind is None:
                _check_constant(item, x)
            elif not (isinstance(x, Tensor) and (x.dtype, x.device) == kind and _is_dense(x)):
                raise ArgumentError(_wrong_kind(item.name, x, *kind))
        return [x for x, kind in zip(given, self._kinds, strict=True) if kind]

    def sizes(self, tensors: Sequence[Tensor]) -> Mapping[str, int]:
        """Each dynamic size, if all shapes are right."""
        return self._solved(tuple([x.shape for x in tensors]))

    def apart(self, tensors: Sequence[Tensor]) -> None:
        """Of contiguous tensors: the compiler took it that what is written overlaps nothing."""
        if not self._writes:
            return
        spans = sorted((x.data_ptr(), x.nbytes, n) for n, x in enumerate(tensors) if x.numel())
        for at, (start, size, n) in enumerate(spans):
            for later_start, _, later in spans[at + 1 :]:
                if later_start >= start + size:
                    break
                a, b = self._tensors[n], self._tensors[later]
                if a.written or b.written:
                    raise ArgumentError(
                        f"{a.name} and {b.name} share memory, but the package writes to one"
                    )

    def values(self, tensors: Sequence[Tensor], sizes: Mapping[str, int]) -> None:
        """On a GPU it waits for one copy to the host."""
        if self._breach(tensors, sizes, brief=True):
            raise ArgumentError(self._breach(tensors, sizes, brief=False) or "an input is changing")

    def _breach(
        self, tensors: Sequence[Tensor], sizes: Mapping[str, int], brief: bool
    ) -> str | None:
        wanted = {}
        for name, index, is_range in self._ruled:
            x = tensors[index]
            is_cut = brief and is_range and x.numel() > _LONG
            wanted[name] = torch.stack(torch.aminmax(x)) if is_cut else x
        values = on_host(wanted)
        breaches = (rule.breach(values, sizes) for rule in self._manifest.rules)
        return next(filter(None, breaches), None)


def on_host(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Float64 arrays of integer tensors."""
    remote = {name: x for name, x in tensors.items() if not x.is_cpu}
    arrays = {n: x.numpy().astype(numpy.float64) for n, x in tensors.items() if x.is_cpu}
    if remote:
        flat = [x if x.ndim == 1 else x.reshape(-1) for x in remote.values()]
        joined, start = torch.cat(flat).cpu().numpy().astype(numpy.float64), 0
        for name, x in remote.items():
            arrays[name] = joined[start : (start := start + x.numel())].reshape(x.shape)
    return arrays


def _is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested


def _check_constant(item: Input, x: Any) -> None:
    is_plain = isinstance(x, bool | int | float | str | None | numpy.number)
    if not is_plain or (x != item.value and repr(x) != repr(item.value)):
        shown = repr(x) if is_plain else f"of type {type(x).__name__}"
        raise ArgumentError(f"{item.name} is {shown}, but was compiled in as {item.value!r}")


def _wrong_kind(name: str, x: Any, dtype: torch.dtype, device: torch.device) -> str:
    if not isinstance(x, Tensor):
        return f"{name} is of type {type(x).__name__}, but must be a Tensor"
    if x.device != device:
        return f"{name} is on {x.device}, but must be on {device}"
    if x.dtype != dtype:
        return f"{name} is {dtype_name(x.dtype)}, but must be {dtype_name(dtype)}"
    return f"{name} is sparse or nested, but must be dense"


def _sizes(manifest: Manifest, shapes: tuple[torch.Size, ...]) -> dict[str, int]:
    axes = []
    for item, shape in zip(manifest.tensors, shapes, strict=True):
        if len(shape) != len(item.shape):
            raise ArgumentError(
                f"{item.name} has shape {list(shape)}, but must have {len(item.shape)} axes"
            )
        declared = ((axis, size) for axis, size in enumerate(item.shape) if size is not None)
        axes += [(f"{item.name}.shape[{axis}]", size, shape[axis]) for axis, size in declared]
    sizes = solve(axes, manifest.ranges)
    if problem := conditions.breach(manifest.conditions, sizes):
        raise ArgumentError(problem)
    return sizes
