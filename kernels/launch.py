"""What every launcher needs. Under tracing a row count is symbolic, and nothing branches on it."""

from typing import Any

import torch
from torch import Tensor

from opsreg import _torch, targets


def is_describable(x: Tensor) -> bool:
    """Whether TMA may load `x`."""
    if targets.of(x.device).arch < 90 or x.stride(-1) != 1:
        return False
    steps, unit = [x.stride(n) for n in range(x.ndim - 1)], 16 // x.element_size()
    aligned = all(is_multiple(n, unit) for n in (*steps, x.storage_offset()))
    return aligned and all(0 < hint(n) < 2**34 for n in (*steps, x.shape[-1]))


def describable(x: Tensor) -> Tensor:
    """`x`, whose last axis has a multiple of 16 bytes, or a copy if TMA cannot load it."""
    return x if is_describable(x) else x.new_empty(x.shape).copy_(x)


def multiprocessors(device: torch.device) -> int:
    """Of a device that is only simulated, few."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count


def varying(x: Any) -> Any:
    """A float whose value is not compiled in, as it would be by `float`."""
    return x if isinstance(x, float | torch.SymFloat) else float(x)


def ceil_div(size: Any, block: int) -> Any:
    return (size + block - 1) // block


def power_of_two(size: int, least: int = 1) -> int:
    return max(least, 1 << max(int(size) - 1, 0).bit_length())


def row_tile(width: int, elements: int = 2048) -> tuple[int, int]:
    """The rows and columns of a tile for a memory-bound pass over a matrix this wide."""
    columns = min(power_of_two(width), 512)
    return min(elements // columns, 128), columns


def unit_stride(x: Tensor) -> Tensor:
    """`x`, or a copy if the elements along its last axis are not adjacent."""
    return x if x.stride(-1) == 1 else x.contiguous()


def is_by_column(matrices: Tensor) -> bool:
    """Whether the elements down a column are adjacent, and those along a row are not."""
    return bool(matrices.stride(-2) == 1 and matrices.stride(-1) != 1)


def packed(x: Tensor | None) -> Any:
    return None if x is None else x.contiguous()


def as_matrix(x: Tensor, leading: int = 1) -> Tensor:
    """`x` as rows of adjacent elements, with its `leading` axes as the rows."""
    if x.ndim == 2 and leading == 1:
        return unit_stride(x)
    rows, width = 1, 1
    for size in x.shape[:leading]:
        rows *= size
    for size in x.shape[leading:]:
        width *= int(size)
    return unit_stride(x.reshape(rows, width))


def uses_tf32(x: Tensor) -> bool:
    return x.dtype == torch.float32 and _torch.tf32_enabled() and targets.of(x.device).arch > 0


def precision(x: Tensor) -> str:
    """The kind of product that a kernel makes of `x`, as tuning tables name it."""
    return "16-bit" if x.element_size() == 2 else "tf32" if uses_tf32(x) else "float32"


hint = _torch.example_size
"""For choices that are right at every size."""


def uses_fast_tanh(x: Tensor) -> bool:
    """The instruction is good to about 5e-4, which only 16-bit types can bear."""
    return x.element_size() == 2 and targets.of(x.device).arch > 0


def is_multiple(size: Any, factor: int) -> bool:
    """Whether it is known to be one, with no guard."""
    return _torch.is_known(size % factor == 0)


def is_at_most(size: Any, most: int) -> bool:
    """Whether it is known to be, with no guard."""
    return _torch.is_known(size <= most)
