"""Overwrites an op's results if any offsets are bad, and otherwise only reads the offsets."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, nans
from opsreg.launching import grouped, launch

_BLOCK = 1024
Limited = Sequence[tuple[Tensor, Any]]
"""Offsets, each with where they may end."""


def poison(dtype: torch.dtype) -> Any:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.nan
    return False if dtype == torch.bool else torch.iinfo(dtype).min


@triton.jit
def are_bad(limited, BLOCK: tl.constexpr):
    """Whether any offsets fall or overrun. `limited` is from `limits_of`."""
    is_bad = tl.zeros((BLOCK,), tl.int1)
    for n in tl.static_range(len(limited)):
        offsets, stride, count, most = limited[n]
        for first in range(0, count, BLOCK):
            at = block_range(first, BLOCK)
            offset = tl.load(offsets + at * stride, at < count, other=0)
            before = tl.load(offsets + (at - 1) * stride, (at > 0) & (at < count), other=0)
            is_bad |= (offset < before) | (offset > most)
    return tl.max(is_bad.to(tl.int32)) > 0


@grouped
@triton.jit(do_not_specialize=["outputs", "limited"])
def spoil_kernel(outputs, limited, BLOCK: tl.constexpr):
    if are_bad(limited, BLOCK):
        for n in tl.static_range(len(outputs)):
            for start in range(0, outputs[n][1], BLOCK):
                element = block_range(start, BLOCK)
                tl.store(outputs[n][0] + element, nans((BLOCK,)), element < outputs[n][1])


def limits_of(limited: Limited) -> tuple[Any, ...]:
    return tuple((x, x.stride(0), x.shape[0], most) for x, most in limited)


def spoil(outputs: Sequence[Tensor], limited: Limited, programs: Any = 1) -> None:
    """The outputs are floating and contiguous. With no `programs`, the kernel is only built."""
    if outputs and limited:
        launch(
            spoil_kernel, (programs,), tuple((x, x.numel()) for x in outputs), limits_of(limited),
            BLOCK=_BLOCK, ahead=[{}],
        )
