import torch
import triton
import triton.language as tl

from opsreg.testing import interpreted


@triton.jit
def add_first(x, out):
    tl.atomic_add(out + tl.arange(0, 4), tl.load(x + tl.arange(0, 1)))


def test_an_atomic_adds_a_value_that_is_broadcast():
    x, out = torch.tensor([3.0]), torch.zeros(4)
    with interpreted():
        add_first[(1,)](x, out)
    assert out.tolist() == [3, 3, 3, 3]
