import torch
import triton
import triton.language as tl

from opsreg.testing import races, simulation


@triton.jit
def summing_kernel(a, b, out, sums, steps, AT_ONCE: tl.constexpr):
    """Its left operand goes into a product, and into a sum too."""
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    acc, total = tl.zeros([64, 64], tl.float32), tl.zeros([64, 64], tl.float32)
    for step in range(steps):
        left, right = tl.load(a + step * 4096 + tile), tl.load(b + step * 4096 + tile)
        total += left.to(tl.float32)
        acc = tl.fma(tl.dot(left, right), 1.0, acc) if AT_ONCE else tl.dot(left, right, acc)
    tl.store(out + tile, acc)
    tl.store(sums + tile, total)


def test_the_race_is_found_in_a_build_and_its_remedy_is_not():
    a, out = torch.zeros(4096, dtype=torch.float16), torch.zeros(4096)
    with simulation.built_for("sm90") as binaries:
        for at_once in (False, True):
            summing_kernel[(1,)](a, a, out, out, 8, at_once, num_stages=3)
    assert [races.has_race(binary.asm["ttgir"]) for binary in binaries] == [True, False]
