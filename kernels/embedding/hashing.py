"""The hash of an id, in PyTorch and in Triton. Stored tables depend on every bit of it.

It is MurmurHash3's 64-bit finaliser. The top half chooses the bucket and the bottom half the tag.
"""

import torch
from torch import Tensor

from opsreg._triton import tl, triton

_FIRST, _SECOND = 0xFF51AFD7ED558CCD - 2**64, 0xC4CEB9FE1A85EC53 - 2**64
_FIRST_FACTOR, _SECOND_FACTOR = tl.constexpr(_FIRST), tl.constexpr(_SECOND)


def top_bits(x: Tensor, bits: int) -> Tensor:
    return (x >> (64 - bits)) & (2**bits - 1)


def mixed(x: Tensor) -> Tensor:
    for factor in (_FIRST, _SECOND):
        x = (x ^ top_bits(x, 31)) * factor
    return x ^ top_bits(x, 31)


def tags_of(ids: Tensor) -> Tensor:
    """Never 0, which marks an empty slot. So no id is reserved."""
    return (mixed(ids) & 0x7FFF).clamp(min=1).to(torch.int16)


def first_rows(seeds: Tensor, dim: int, bound: float, dtype: torch.dtype) -> Tensor:
    """[N, dim], uniform in ±`bound`."""
    bits = random_bits(seeds, dim).to(torch.promote_types(dtype, torch.float32))
    return ((bits * 2**-23 - 1) * bound).to(dtype)


def random_bits(seeds: Tensor, columns: int) -> Tensor:
    """[N, columns], of 24 bits each."""
    column = torch.arange(columns, device=seeds.device)
    return top_bits(mixed(mixed(seeds)[:, None] + 1 + column), 24)


@triton.jit
def high_bits(x, BITS: tl.constexpr):
    return (x.to(tl.uint64) >> (64 - BITS)).to(tl.int64)


@triton.jit
def mix(x):
    x = (x ^ high_bits(x, 31)) * _FIRST_FACTOR
    x = (x ^ high_bits(x, 31)) * _SECOND_FACTOR
    return x ^ high_bits(x, 31)


@triton.jit
def tag_of(key):
    return tl.maximum(mix(key).to(tl.int32) & 0x7FFF, 1).to(tl.int16)


@triton.jit
def bits_of(seed, column):
    return high_bits(mix(mix(seed) + 1 + column), 24).to(tl.int32).to(tl.float32)


@triton.jit
def first_row(seed, column, bound):
    return (bits_of(seed, column) * 2.0**-23 - 1.0) * tl.cast(bound, tl.float32)
