"""Offsets from lengths, in one launch."""

from typing import Any

from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range
from opsreg.launching import launch


@triton.jit(do_not_specialize=["batch", "least", "most"])
def _offsets_kernel(
    lengths, offsets, stride, batch, least, most, LIMITED: tl.constexpr, BLOCK: tl.constexpr
):
    total, is_bad = tl.zeros((), tl.int64), tl.zeros((BLOCK,), tl.int1)
    for first in range(0, batch + 1, BLOCK):
        index = block_range(first, BLOCK)
        previous = tl.load(lengths + (index - 1) * stride, (index > 0) & (index <= batch), other=0)
        tl.store(offsets + index, total + tl.cumsum(previous, 0), index <= batch)
        total += tl.sum(previous.to(tl.int64), 0)
        is_bad |= (previous < 0) | (previous > most)
    if LIMITED:
        if (tl.max(is_bad.to(tl.int32)) > 0) | (total < least) | (total > most):
            tl.debug_barrier()
            for first in range(0, batch + 1, BLOCK):
                index = block_range(first, BLOCK)
                tl.store(offsets + index, -1, index <= batch)


def forward(lengths: Tensor, limits: tuple[Any, Any] | None) -> Tensor:
    """`limits` are those of the sum."""
    batch = lengths.shape[0]
    offsets = lengths.new_empty(batch + 1)
    launch(
        _offsets_kernel, (1,), lengths, offsets, lengths.stride(0), batch, *(limits or (0, 0)),
        LIMITED=limits is not None, BLOCK=1024,
    )
    return offsets
