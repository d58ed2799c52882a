import pytest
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


@pytest.mark.parametrize(
    ("use", "is_unused"),
    [("", True), ("ttng.wait_barrier %0, %c0", False), ("ttg.warp_specialize(%full)", False)],
)
def test_a_barrier_that_is_only_initialised_is_found(use, is_unused):
    ttgir = f"""
        %full = ttg.local_alloc : () -> !ttg.memdesc<2x1xi64>
        %0 = ttg.memdesc_index %full[%c0] : !ttg.memdesc<2x1xi64>
        ttng.init_barrier %0, 1 : !ttg.memdesc<1xi64>
        {use}
        partition0(%arg1: i32) num_warps(1) {{ ttng.wait_barrier %0 }}
    """
    assert races.has_unused_barrier(ttgir) == is_unused
