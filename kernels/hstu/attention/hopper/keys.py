"""The sums over a key's queries: dk and dv.

Two accumulators leave no registers for the keys and values, so the products read those from shared
memory. The walk is then one loop, for a reason that `hopper.products` gives.
"""

from opsreg._triton import gl, gluon, hopper
from opsreg.kernels.arithmetic import half_silu_gradient, silu_of_half
from opsreg.kernels.hopper import products, rings
from opsreg.kernels.hopper.products import ROWS
from opsreg.kernels.hstu.attention.mask import HIDDEN, WHOLE, seen_among, step_count, tile_of_step


@gluon.jit
def _bits_below(first, bound):
    """Bit n says whether `first + n < bound`."""
    return gl.inline_asm_elementwise(
        "bmsk.clamp.b32 $0, 0, $1;", "=r,r", [gl.maximum(bound - first, 0)], gl.int32, True, 1
    )


@gluon.jit
def _masked(h, j, start, sequence, GROUP: gl.constexpr):
    """The mask is made 32 queries at a time, and a thread's place in those is shifted out once."""
    i = gl.arange(0, h.shape[1], gl.SliceLayout(0, h.type.layout))[None, :]
    bits = seen_among(j, start + (i & -32), sequence, GROUP, _bits_below) >> (i & 6)
    return gl.where(bits & (1 << (i & 25)) != 0, h, HIDDEN)


@gluon.jit
def sum_over_queries(work, slots, first, sequence, walk, ring, turn):
    STEP: gl.constexpr = work.STEP
    SCORES: gl.constexpr = products.sums_layout(STEP)
    dtype: gl.constexpr = slots[0].dtype
    k, v, length = slots[0], slots[1], sequence[0]
    half_alpha = 0.5 * gl.cast(work.alpha, gl.float32)
    d_k, d_v = products.zeros(work.WIDTH), products.zeros(work.WIDTH)
    j = first + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))[:, None]
    for step in range(step_count(walk, WHOLE)):
        start, masked = tile_of_step(walk, step, WHOLE, True)
        start *= STEP
        q, grad = rings.wait_until_full(ring, turn), rings.wait_until_full(ring, turn + 1)
        # The walk is that of both consumers' keys. Of earlier queries only the context sees these.
        if (first < length) & ((start + STEP > first) | (start < sequence[2])):
            scores = products.start(k, q.permute((1, 0)))
            d_weight = products.start(v, grad.permute((1, 0)))
            scores, d_weight = hopper.warpgroup_mma_wait(0, (scores, d_weight))
            h = scores * half_alpha
            if masked:
                h = _masked(h, j, start, sequence, work.GROUP)
            weight = products.as_operand(silu_of_half(h, True)[0], dtype, work.WIDTH)
            d_h = products.as_operand(half_silu_gradient(h, d_weight, True), dtype, work.WIDTH)
            v_sums = products.start(weight, grad, d_v)
            k_sums = products.start(d_h, q, d_k)
            d_k, d_v = hopper.warpgroup_mma_wait(0, (k_sums, v_sums, weight, d_h))[:2]
        rings.release(ring, turn)
        rings.release(ring, turn + 1)
        turn += 2
    factor = 1.0 / gl.cast(work.divisor, gl.float32)
    return d_k * (half_alpha * factor), d_v * factor
