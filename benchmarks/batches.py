"""Seeded batches of user histories."""

import math

import torch
from torch import Tensor

import opsreg

TARGETS = 20


def histories(
    batch: int, longest: int, *, skewed: bool = False, device: str = "cuda"
) -> tuple[Tensor, Tensor]:
    """Offsets and target counts. Lengths are uniform or log-normal, and the first is `longest`."""
    generator = torch.Generator().manual_seed(0)
    if skewed:
        logs = torch.randn(batch, generator=generator) + math.log(longest / 16)
        lengths = logs.exp().clamp(1, longest).long()
    else:
        lengths = torch.randint(1, longest + 1, (batch,), generator=generator)
    lengths[0] = longest
    return opsreg.ops.jagged_offsets(lengths).to(device), lengths.clamp(max=TARGETS).to(device)


def rows(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)


def timestamps(count: int) -> Tensor:
    """Rising by up to a day at a time."""
    return torch.randint(86_400, (count,), device="cuda").cumsum(0)
