import pytest
import torch
from torch import Tensor

import opsreg

BF16, F32 = torch.bfloat16, torch.float32


@pytest.mark.parametrize("route", ["reference", "kernel"])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("rule", "given", "expected"),
    [
        ("lower", (F32, F32), BF16),
        ("float32", (BF16, BF16), F32),
        ("promote", (BF16, F32), F32),
        ("promote", (BF16, BF16), BF16),
        ("lower", (torch.float64,) * 2, torch.float64),
    ],
)
def test_every_route_gets_the_rules_dtype(name, traced, route, compiled, rule, given, expected):
    @opsreg.op(name, autocast=rule, keep_dtype="kept")
    def product(a: Tensor, b: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        return a @ b, kept + 1

    @product.kernel("kernel", backward=lambda grad, _, a, b: (grad @ b.T, a.T @ grad))
    def _(a, b, kept):
        return a @ b, kept + 1

    a, b = (torch.eye(2, dtype=dtype, requires_grad=True) for dtype in given)
    with torch.autocast("cpu", BF16), opsreg.pin(route, product):
        out, kept = (traced(product) if compiled else product)(a, b, torch.ones(1))
    out.sum().backward()
    assert (out.dtype, kept.dtype, a.grad.dtype, b.grad.dtype) == (expected, F32, *given)
