"""Offsets from lengths, in one launch."""

from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range
from opsreg.kernels.launch import launch


@triton.jit(do_not_specialize=["batch"])
def _offsets_kernel(lengths, offsets, stride, batch, BLOCK: tl.constexpr):
    total = tl.zeros((), offsets.dtype.element_ty)
    for first in range(0, batch + 1, BLOCK):
        index = block_range(first, BLOCK)
        previous = tl.load(lengths + (index - 1) * stride, (index > 0) & (index <= batch), other=0)
        tl.store(offsets + index, total + tl.cumsum(previous, 0), index <= batch)
        total += tl.sum(previous, 0)


def forward(lengths: Tensor) -> Tensor:
    batch = lengths.shape[0]
    offsets = lengths.new_empty(batch + 1)
    launch(_offsets_kernel, (1,), lengths, offsets, lengths.stride(0), batch, BLOCK=1024)
    return offsets
