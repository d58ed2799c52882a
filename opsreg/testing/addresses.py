"""Watches the addresses that an interpreted kernel reads and writes."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy
import torch

from opsreg._triton import tl, triton
from opsreg.launching.groups import mapped
from opsreg.testing.accuracy import NotRun, require

GRID_LIMIT = 65_535
_MOST_ACCESSES = 300
_SPACING = 2**48
_MARGIN = 2**24
"""Without its true inputs a kernel may run on past an end. An overflow lands much farther off."""

Extent = tuple[int, int]


def extent(x: torch.Tensor, start: int) -> Extent:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return start, start + (last + 1 if x.numel() else 0) * x.element_size()


@contextmanager
def watching(
    kernel: str, extents: list[Extent], instead: Callable[[str, Any, Any], Any]
) -> Iterator[None]:
    """`instead` is shown each access that is within them, and may give its result."""
    builder = triton.runtime.interpreter.interpreter_builder

    def watched(name: str) -> Any:
        access = getattr(builder, name)
        parameters = list(inspect.signature(access).parameters)
        pointers_at, mask_at = int(parameters[0] == "rmwOp"), parameters.index("mask")

        def checked(*args: Any, **kwargs: Any) -> Any:
            pointers, mask = args[pointers_at], numpy.asarray(args[mask_at].data, bool)
            stray = pointers.data[numpy.broadcast_to(mask, pointers.data.shape)]
            for start, end in extents:
                stray = stray[(stray < start) | (stray >= end)]
            require(not stray.size, f"{kernel} goes outside its tensors")
            result = instead(name, pointers, args)
            return access(*args, **kwargs) if result is None else result

        return patch.object(builder, name, checked)

    with ExitStack() as stack:
        for name in ("create_masked_load", "create_masked_store", "create_atomic_rmw"):
            stack.enter_context(watched(name))
        yield


def run_last_programs(function: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
    """On tensors that have no memory, and read as zeros."""
    interpreter, name = triton.runtime.interpreter, function.__name__
    require(
        max(grid[1:], default=0) <= GRID_LIMIT,
        f"an axis of {name}'s grid other than the first can pass {GRID_LIMIT}",
    )
    extents, accesses = list[Extent](), itertools.count()

    def pointer(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        start, end = extent(x, _SPACING * (len(extents) + 1))
        extents.append((start - _MARGIN, end + _MARGIN))
        kind, address = interpreter._implicit_cvt(x).dtype, numpy.array([start], "uint64")
        return tl.tensor(interpreter.TensorHandle(address, kind), kind)

    def zeros(access: str, pointers: Any, args: Any) -> Any:
        if next(accesses) == _MOST_ACCESSES:
            raise NotRun(f"a program of {name} is too long for the interpreter at that size")
        kind = pointers.get_element_ty()
        data = numpy.zeros(pointers.data.shape, interpreter._get_np_dtype(kind))
        if access == "create_masked_load" and args[2] is not None:
            data = numpy.where(args[1].data, data, args[2].data)
        return interpreter.TensorHandle(data, kind)

    given = {key: mapped(pointer, x) for key, x in arguments.items()}
    builder, whole = interpreter.interpreter_builder, (*grid, 1, 1)[:3]
    set_dim, set_index = builder.set_grid_dim, builder.set_grid_idx

    def place(*index: int) -> None:
        set_index(*(size - 1 - n for size, n in zip(whole, index, strict=True)))

    with (
        watching(name, extents, zeros),
        patch.object(builder, "set_grid_dim", lambda *_: set_dim(*whole)),
        patch.object(builder, "set_grid_idx", place),
    ):
        names = list(inspect.signature(function).parameters)
        interpreter.GridExecutor(function, names, tuple(min(size, 2) for size in whole))(**given)
