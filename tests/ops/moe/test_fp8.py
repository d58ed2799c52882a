import pytest
import torch

from opsreg import ops

routes = pytest.mark.parametrize("route", ["reference", "triton"])


@routes
def test_each_block_is_scaled_to_448_and_rounded_to_even(route, routed, device):
    x = torch.zeros(2, 130, device=device)
    x[0, :4], x[0, 129] = x.new_tensor([-896, 34, 38, 2**-8]), 7
    with routed(route):
        rounded, scales = ops.quantize_fp8(x)
    assert rounded.float()[0, [0, 1, 2, 3, 129]].tolist() == [-448, 16, 20, 2**-9, 448]
    assert not rounded.float()[1].any()
    torch.testing.assert_close(scales, x.new_tensor([[2, 2**-6], [2**-100] * 2]), atol=0, rtol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.half])
def test_the_kernel_rounds_to_the_bits_of_a_division(on_kernels, device, dtype):
    """Odd multiples of a scale, from 17 to 31, are ties."""
    x = torch.randint(-32, 32, (300, 128)).index_fill(1, torch.tensor(1), 448)
    powers = torch.randint(*(-105, 108) if dtype == torch.float32 else (-20, 0), (300, 1))
    x = x * torch.randint(1, 128, (300, 1)) * 2.0**powers
    x[:3, 0] = torch.tensor([torch.inf, torch.nan, -0.0])
    with on_kernels():
        got = ops.quantize_fp8(x.to(device, dtype))[0].float().cpu()
    expected = ops.quantize_fp8(x.to(dtype))[0].float()
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.nan_to_num().signbit(), expected.nan_to_num().signbit())


@routes
def test_a_product_takes_each_blocks_own_scales(route, routed, device):
    a, b = (torch.randint(-2, 3, shape, device=device) for shape in ((9, 256), (2, 256, 256)))
    a_scales, b_scales = (2.0 ** torch.randint(-1, 2, s, device=device) for s in ((9, 2), [2] * 3))
    left, right = (x.to(torch.float8_e4m3fn) for x in (a, b))
    ends = torch.tensor([4, 8], device=device)
    with routed(route):
        got = ops.grouped_mm_fp8(left, a_scales, right.mT, b_scales.mT, ends, out_dtype=torch.half)
    a = a * a_scales.repeat_interleave(128, 1)
    b = b * b_scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
    assert torch.equal(got, torch.cat([a[:4] @ b[0].T, a[4:8] @ b[1].T, 0 * a[8:]]).half())
