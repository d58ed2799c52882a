"""Small Triton helpers that the kernels share."""

from opsreg._triton import tl, triton


@triton.jit
def block_range(start, BLOCK: tl.constexpr):
    """`start, start + 1, ...` in 64 bits, so that a product with a stride cannot overflow."""
    return tl.cast(start, tl.int64) + tl.arange(0, BLOCK)


@triton.jit
def program_range(AXIS: tl.constexpr, BLOCK: tl.constexpr):
    return block_range(tl.program_id(AXIS).to(tl.int64) * BLOCK, BLOCK)


@triton.jit
def clamp(x, low, high):
    """`low` wins where the bounds cross."""
    return tl.maximum(tl.minimum(x, high), low)


@triton.jit
def nans(SHAPE: tl.constexpr):
    return tl.full(SHAPE, 0x7FC00000, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def multiple(stride, UNIT: tl.constexpr):
    """A stride that UNIT divides, in 64 bits. Triton itself would notice only multiples of 16."""
    return tl.cast(stride, tl.int64) // UNIT * UNIT


@triton.jit
def sigmoid(x, FAST: tl.constexpr = False):
    """FAST is as exact, but gives 0 for results that would be subnormal."""
    if FAST:
        return tl.inline_asm_elementwise(
            "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;", "=f,f",
            [x * -1.4426950408889634], dtype=tl.float32, is_pure=True, pack=1,
        )
    else:
        return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def _fast_tanh(x):
    return tl.inline_asm_elementwise(
        "tanh.approx.f32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1
    )


@triton.jit
def silu_of_half(h, FAST: tl.constexpr):
    """silu(2h) and its derivative with respect to 2h. FAST costs one special-function call."""
    if FAST:
        t = _fast_tanh(h)
        gate = 0.5 * t + 0.5
        y = h * t + h
    else:
        gate = sigmoid(2.0 * h)
        y = 2.0 * h * gate
    return y, y * (1.0 - gate) + gate


@triton.jit
def half_silu_gradient(h, grad, FAST: tl.constexpr):
    """The gradient of h, given that of silu(2h). Beside `silu_of_half`, FAST costs three FMAs."""
    if FAST:
        t = _fast_tanh(h)
        grad_h = grad * (h * (1.0 - t * t) + t) + grad
    else:
        grad_h = 2.0 * grad * silu_of_half(h, False)[1]
    return grad_h


@triton.jit
def _round_to_tf32(x):
    return tl.inline_asm_elementwise(
        "cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], dtype=tl.float32, is_pure=True, pack=1
    )


@triton.jit
def dot(a, b, acc, TF32: tl.constexpr):
    """`acc + a @ b` in float32, with full-precision products unless TF32."""
    if TF32:
        # The matrix unit would truncate, which is biased and twice as far off as cuBLAS.
        acc = tl.dot(_round_to_tf32(a), _round_to_tf32(b), acc, input_precision="tf32")
    else:
        acc = tl.dot(a, b, acc, input_precision="ieee")
    return acc
