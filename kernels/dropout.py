"""Dropout's random factors, which a kernel can make again whatever its tiles are."""

from opsreg._triton import tl, triton


@triton.jit
def dropout_factors(seed, rate, first, like):
    """Three for each element of a tile `like`, whose rows begin at the elements `first`.

    Random bits cost more than the memory traffic. So Philox runs the 7 rounds that it needs to pass
    BigCrush, and gives each of four neighbours a word, for which the compiler runs it once. A draw
    has 16 bits, with the rate rounded to match. An element's three share their low byte, which
    matters to two of them once in 65,536 times.
    """
    # Zero. Without it Triton draws in another layout than that of `like`, and moves the factors.
    first += (like.to(tl.uint32, bitcast=True) & 1) >> 1
    column = tl.arange(0, like.shape[1])[None, :]
    a, b, c, d = tl.randint4x(tl.load(seed), first + (column & -4), 7)
    is_even = column & 1 == 0
    word = tl.where(column & 2 == 0, tl.where(is_even, a, b), tl.where(is_even, c, d))
    dropped = tl.cast(rate * 65536.0 + 0.5, tl.int32)
    kept, factors = 65536.0 / tl.maximum(65536 - dropped, 1), ()
    for n in tl.static_range(3):
        draw = (word >> 8 * n & 0xFF00 | word & 0xFF).to(tl.int32)
        factors += (tl.where(draw < dropped, 0.0, kept),)
    return factors
