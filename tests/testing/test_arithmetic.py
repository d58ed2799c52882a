import torch
import triton
import triton.language as tl

from opsreg.testing import interpreted


@triton.jit
def add_column(x, out):
    row, column = tl.arange(0, 4)[:, None], tl.arange(0, 2)[None, :]
    tl.atomic_add(out + 2 * row + column, tl.load(x + row))


def test_an_atomic_adds_a_value_that_is_broadcast():
    x, out = torch.arange(1.0, 5), torch.zeros(4, 2)
    with interpreted():
        add_column[(1,)](x, out)
    assert out.tolist() == [[1, 1], [2, 2], [3, 3], [4, 4]]
