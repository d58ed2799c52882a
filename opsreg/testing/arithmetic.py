"""Mends how Triton's interpreter computes."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy
import torch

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
        patch.object(builder, "create_fma", _fused),
        patch.object(builder, "create_atomic_rmw", _packing(builder.create_atomic_rmw)),
        patch.object(interpreter, "_convert_float", _converting_fp8(interpreter._convert_float)),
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


def _fused(a: Any, b: Any, c: Any) -> Any:
    """It would round the product, and then the sum."""
    wide = a.data.astype(numpy.float64) * b.data + c.data
    return type(c)(wide.astype(c.data.dtype), c.dtype.scalar)


def _converting_fp8(convert: Any) -> Any:
    """It rounds to FP8 wrongly, does not saturate as a GPU does, and knows no NaN there."""

    def converted(x: Any, source: Any, wanted: Any, rounding: Any) -> Any:
        if source == tl.float8e4nv and (wanted.is_fp16() or wanted.is_fp32()):
            wide = torch.tensor(x.view(numpy.uint8)).view(torch.float8_e4m3fn).float().numpy()
            return wide.astype(f"float{wanted.primitive_bitwidth}")
        if wanted == tl.float8e4nv and source.is_fp32():
            narrow = torch.tensor(x).clamp(-448, 448).to(torch.float8_e4m3fn)
            return narrow.view(torch.uint8).numpy()
        return convert(x, source, wanted, rounding)

    return converted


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
