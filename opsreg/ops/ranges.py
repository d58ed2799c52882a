"""Keeps sums that are yet to be scaled or normalised from overflowing."""

import torch
from torch import Tensor


def roomy(x: Tensor) -> Tensor:
    """In float32 if it is float16, whose range ends at 65,504."""
    return x.float() if x.dtype == torch.float16 else x


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def widened(x: Tensor) -> Tensor:
    """In at least float32."""
    return x.to(wide(x.dtype))
