"""Argument checks for fakes and models, whose errors name the argument, what came and the need."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from opsreg import _torch
from opsreg.errors import ArgumentError
from opsreg.lowering.validation import wants_values_checked
from opsreg.registry.call import dtype_name

KERNEL_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
FLOATS = (*KERNEL_FLOATS, torch.float64)
INTEGERS = (torch.int32, torch.int64)
_LARGEST_INT32 = 2**31 - 1


def fails(condition: Any) -> bool:
    """Whether a condition is false. One that depends on data becomes a run-time assertion."""
    symbolic = isinstance(condition, torch.SymBool) and not torch.compiler.is_dynamo_compiling()
    if symbolic and _torch.example_value(condition) is None:
        _torch.assume(condition)
        return False
    return not condition


def at_least(name: str, value: Any, least: int) -> None:
    if value is not None and fails(value >= least):
        raise ArgumentError(f"{name} is {value}, but must be at least {least}")


def fits_int32(name: str, count: Any) -> None:
    """For what is sorted as int32. A dynamic size is left alone, as a guard would narrow it."""
    if isinstance(count, int) and count > _LARGEST_INT32:
        raise ArgumentError(f"{name} is {count:,}, but may be at most {_LARGEST_INT32:,}")


def one_of(name: str, value: Any, allowed: Collection[Any]) -> None:
    if value not in allowed:
        raise ArgumentError(f"{name} is {value!r}, but must be one of {list(allowed)}")


def rate(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ArgumentError(f"{name} is {value}, but must be from 0 to 1")


def values_are_checked(x: Tensor) -> bool:
    """Whether a model should read `x` to check it, as `opsreg.checked` has the ops do."""
    return (
        not torch.compiler.is_compiling()
        and type(x) in _torch.PLAIN_TENSORS
        and not x.is_meta
        and not _torch.transform_active()
        and wants_values_checked(x.is_cpu)
    )


class Shapes:
    """Checks tensors against layouts such as `"tokens heads width"`, whose sizes must agree.

    `...` stands for any further axes, which must agree too. None passes, as an absent tensor.
    """

    def __init__(self) -> None:
        self._sizes: dict[str, tuple[Any, str]] = {}
        self._dtypes: dict[str, torch.dtype] = {}

    def __getitem__(self, axis: str) -> Any:
        return self._sizes[axis][0]

    def define(self, axis: str, size: Any, source: str) -> None:
        self._sizes[axis] = size, source

    def expect(
        self,
        name: str,
        x: Tensor | None,
        layout: str,
        dtypes: Collection[torch.dtype] | str | None = None,
    ) -> None:
        """`dtypes` lists those allowed, or names an earlier tensor whose dtype is needed."""
        if x is None:
            return
        axes = layout.removesuffix("...").split()
        if x.ndim < len(axes) or (x.ndim > len(axes) and not layout.endswith("...")):
            need = ", ".join(layout.split())
            raise ArgumentError(f"{name} has shape {list(x.shape)}, but must be [{need}]")
        self._expect_dtype(name, x.dtype, dtypes)
        sizes = dict(zip(axes, x.shape, strict=False))
        if layout.endswith("..."):
            rest = x.shape[len(axes) :]
            sizes["further axes"] = len(rest)
            sizes |= {f"further axis {n}": size for n, size in enumerate(rest)}
        for axis, size in sizes.items():
            self._agree(name, x, axis, size)

    def expect_rows(self, name: str, x: Tensor, axis: str) -> None:
        """Of the first axis alone."""
        self._agree(name, x, axis, x.shape[0])

    def expect_offsets(self, name: str, offsets: Tensor) -> None:
        """Offsets set or match the axis `batch`, which is one less than their size."""
        self.expect(name, offsets, f"{name}_entries", INTEGERS)
        at_least(f"the size of {name}", offsets.shape[0], 1)
        self._agree(name, offsets, "batch", offsets.shape[0] - 1)

    def _agree(self, name: str, x: Tensor, axis: str, size: Any) -> None:
        known, source = self._sizes.setdefault(axis, (size, name))
        if source != name and fails(size == known):
            raise ArgumentError(
                f"{name} has shape {list(x.shape)}, which makes {axis} {size}, "
                f"but by {source} it must be {known}"
            )

    def _expect_dtype(
        self, name: str, dtype: torch.dtype, dtypes: Collection[torch.dtype] | str | None
    ) -> None:
        self._dtypes[name] = dtype
        allowed = [self._dtypes[dtypes]] if isinstance(dtypes, str) else dtypes
        if allowed is not None and dtype not in allowed:
            need = " or ".join(map(dtype_name, allowed))
            like = f" like {dtypes}" if isinstance(dtypes, str) else ""
            raise ArgumentError(f"{name} is {dtype_name(dtype)}, but must be {need}{like}")
