"""Mends how Triton's interpreter computes."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy

from opsreg._triton import tl


@contextmanager
def mended() -> Iterator[None]:
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    options = replace(
        builder.options,
        # Outside its debug mode Triton computes each check for overflow, and then drops it.
        sanitize_overflow=builder.options.debug,
        allowed_dot_input_precisions=(*builder.options.allowed_dot_input_precisions, "bf16x6"),
    )
    with (
        patch.object(builder, "options", options),
        patch.object(builder, "create_dot", _rounding_once(builder.create_dot)),
        patch.object(builder, "create_atomic_rmw", _packing(builder.create_atomic_rmw)),
        patch.object(interpreter, "_patch_lang_tensor", _indexing(interpreter._patch_lang_tensor)),
    ):
        yield


def _rounding_once(dot: Any) -> Any:
    """NumPy's float32 sums follow the host's BLAS and the operands' layouts, and no GPU."""

    def rounded(a: Any, b: Any, acc: Any, *options: Any) -> Any:
        if acc.data.dtype != numpy.float32:
            return dot(a, b, acc, *options)
        handle = type(acc)
        wide = dot(a, b, handle(acc.data.astype(numpy.float64), tl.float64), *options)
        return handle(wide.data.astype(numpy.float32), tl.float32)

    return rounded


def _packing(atomic: Any) -> Any:
    """It reads its values as if they were contiguous, which a broadcast's are not."""

    @functools.wraps(atomic)
    def packed(operation: Any, pointers: Any, values: Any, *options: Any) -> Any:
        return atomic(operation, pointers, type(values)(values.data.copy(), values.dtype), *options)

    return packed


def _indexing(patch_tensor: Any) -> Any:
    """Triton 3.6 takes `int` of an array with an axis, which NumPy refuses from 2.4 on."""

    def patched(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda x: int(x.handle.data.item()))

    return patched
