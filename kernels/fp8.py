"""To and from FP8, which here is always e4m3."""

import torch

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import clamp

LARGEST = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)


@triton.jit
def to_fp8(x, scale):
    """x / scale, with a division that rounds as torch's does. The conversion saturates."""
    x, scale = tl.broadcast(x.to(tl.float32), tl.cast(scale, tl.float32))
    return tl.div_rn(x, scale).to(tl.float8e4nv)


@triton.jit
def unpack(pairs):
    """The first and the second FP8 of each int16, in float16."""
    return tl.inline_asm_elementwise(
        "{ .reg .b16 a, b; .reg .b32 c; prmt.b32 c, $2, 0, 0x3120; mov.b32 {a, b}, c;"
        "cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }",
        "=r,=r,r", [pairs], dtype=(tl.float16, tl.float16), is_pure=True, pack=2,
    )


@triton.jit
def in_half_range(pieces):
    """Rows of bfloat16 in float16, each over a power of two, and those powers. No digit is lost.

    FP8 becomes float16 several times as fast as it becomes bfloat16.
    """
    largest = tl.max(tl.abs(pieces[0].to(tl.float32)), 1)
    for n in tl.static_range(1, len(pieces)):
        largest = tl.maximum(largest, tl.max(tl.abs(pieces[n].to(tl.float32)), 1))
    exponent = clamp((largest.to(tl.int32, bitcast=True) >> 23) - 14, 1, 253)
    inverse = (254 - exponent << 23).to(tl.float32, bitcast=True)[:, None]
    halves = [(x.to(tl.float32) * inverse).to(tl.float16) for x in pieces]
    return halves, (exponent << 23).to(tl.float32, bitcast=True)
