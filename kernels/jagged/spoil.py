"""Overwrites a result if its offsets are bad, and otherwise only reads the offsets."""

from typing import Any

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range
from opsreg.launching import launch

_BLOCK = 1024


def poison(dtype: torch.dtype) -> Any:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.nan
    return False if dtype == torch.bool else torch.iinfo(dtype).min


@triton.jit(do_not_specialize=["count", "most", "size"])
def spoil_kernel(out, offsets, stride, count, most, size, BLOCK: tl.constexpr):
    is_bad = tl.zeros((BLOCK,), tl.int1)
    for first in range(0, count, BLOCK):
        at = block_range(first, BLOCK)
        offset = tl.load(offsets + at * stride, at < count, other=0)
        before = tl.load(offsets + (at - 1) * stride, (at > 0) & (at < count), other=0)
        is_bad |= (offset < before) | (offset > most)
    if tl.max(is_bad.to(tl.int32)) > 0:
        nan = tl.full((BLOCK,), 0x7FC00000, tl.int32).to(tl.float32, bitcast=True)
        for start in range(0, size, BLOCK):
            element = block_range(start, BLOCK)
            tl.store(out + element, nan, element < size)


def spoil(out: Tensor, offsets: Tensor, most: Any) -> None:
    """`out` is floating and contiguous."""
    launch(
        spoil_kernel, (1,), out, offsets, offsets.stride(0), offsets.shape[0], most, out.numel(),
        BLOCK=_BLOCK,
    )
