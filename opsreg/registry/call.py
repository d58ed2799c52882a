"""The facts of one call that decide its route. They hold no data and need no device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from opsreg import _torch
from opsreg._torch import subclasses
from opsreg.registry import lists
from opsreg.targets import Target

Mode = Literal["eager", "compile", "export"]
Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class TensorFacts:
    """A size or stride is an `int`, or under tracing a `torch.SymInt`."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Call:
    """`call["x"]` is the argument `x`: its `TensorFacts` if a tensor, and otherwise its value."""

    arguments: Arguments
    target: Target
    mode: Mode
    needs_grad: frozenset[str]
    """A list is there by its name, and by the keys of those of its members that need one."""
    deterministic: bool
    tf32: bool
    transformed: bool
    """Whether a tensor subclass or a transform such as `vmap` has to see every operation."""

    def __getitem__(self, name: str) -> Any:
        return lists.value(self.arguments, name)

    @property
    def tensors(self) -> dict[str, TensorFacts]:
        return {name: x for name, x in self.arguments.items() if isinstance(x, TensorFacts)}


def describe(arguments: Arguments, target: Target, mode: Mode) -> Call:
    """The facts of a call on these arguments under torch's present settings."""
    tensors = tensors_among(arguments)
    facts = {name: TensorFacts(tuple(x.shape), x.stride(), x.dtype) for name, x in tensors.items()}
    wanted = [key for key, x in tensors.items() if x.requires_grad and torch.is_grad_enabled()]
    return Call(
        arguments={**arguments, **facts},
        target=target,
        mode=mode,
        needs_grad=frozenset([*wanted, *map(lists.owner, wanted)]),
        deterministic=torch.are_deterministic_algorithms_enabled(),
        tf32=_torch.tf32_enabled(),
        transformed=is_transformed(arguments),
    )


def is_transformed(arguments: Arguments) -> bool:
    return _torch.transform_active() or not all(map(_is_plain, tensors_among(arguments).values()))


def _is_plain(x: torch.Tensor) -> bool:
    is_known = type(x) in _torch.PLAIN_TENSORS + _torch.TRACING_TENSORS
    return is_known or subclasses.overrides_nothing(x)


def tensors_among(arguments: Arguments) -> dict[str, torch.Tensor]:
    return {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_float8(dtype: torch.dtype) -> bool:
    """Torch has little arithmetic for these, and their scales are other tensors."""
    return dtype.is_floating_point and dtype.itemsize == 1
