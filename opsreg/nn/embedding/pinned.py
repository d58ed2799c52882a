"""Host memory that a GPU's kernels address as if it were their own."""

import math
import mmap
import os
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsreg.errors import ArgumentError

_PORTABLE_AND_MAPPED = 3


class Pinned(NamedTuple):
    """Two tensors on the same memory. For a CPU they are one."""

    on_host: Tensor
    on_device: Tensor


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Pinned:
    """Torch's own pinned tensors round up to a power of two, and are never given back."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cuda" or not size:
        x = torch.zeros(shape, dtype=dtype, device=device)
        return Pinned(x.cpu() if x.is_cuda else x, x)
    if size > (whole := os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE):
        raise ArgumentError(
            f"a table needs {size / 1e9:,.1f} GB of host memory, but there is {whole / 1e9:,.1f}"
        )
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory.madvise(mmap.MADV_DONTFORK)  # Or each worker of a DataLoader would get a copy.
    on_host = torch.frombuffer(memory, dtype=torch.uint8).zero_()
    with torch.cuda.device(device):
        on_device = torch.as_tensor(_Registration(on_host))
    return Pinned(*(x.view(dtype).view(*shape) for x in (on_host, on_device)))


class _Registration:
    """It lives as long as any tensor that the GPU sees the memory by."""

    def __init__(self, memory: Tensor) -> None:
        runtime: Any = torch.cuda.cudart()
        start = memory.data_ptr()
        torch.cuda.check_error(runtime.cudaHostRegister(start, len(memory), _PORTABLE_AND_MAPPED))
        weakref.finalize(self, _unregister, memory, torch.cuda.current_device()).atexit = False
        layout = {"shape": (len(memory),), "typestr": "|u1", "data": (start, False)}
        self.__cuda_array_interface__ = layout | {"version": 2}


def _unregister(memory: Tensor, gpu: int) -> None:
    runtime: Any = torch.cuda.cudart()
    torch.cuda.synchronize(gpu)
    runtime.cudaHostUnregister(memory.data_ptr())
