"""Small 16-bit products run on our kernel and large ones on cuBLAS, to the same result."""

import pytest
import torch

from opsreg.kernels import linear
from opsreg.testing import simulation


@pytest.mark.parametrize("added", [(), ("bias",), ("residual",), ("bias", "residual")])
@pytest.mark.parametrize(("rows", "launched"), [(70, 1), (71, 0)])
def test_either_side_of_the_limit_is_right(device, monkeypatch, rows, launched, added):
    def draw(*shape):
        return torch.randn(shape, device=device).half()

    monkeypatch.setattr(linear, "_MOST_MULTIPLICATIONS", 70 * 100 * 72)
    x, weight = draw(rows, 101)[:, 1:], draw(72, 100).T
    terms = {"bias": draw(72), "residual": draw(rows, 75)[:, 3:]}
    with simulation.recorded() if device == "cuda" else simulation.interpreted() as launches:
        out = linear.linear(x, weight, *(y if n in added else None for n, y in terms.items()))
    assert len(launches) == launched
    exact = x.double() @ weight.double() + sum(terms[name].double() for name in added)
    torch.testing.assert_close(out.double(), exact, rtol=0, atol=2**-10 * exact.abs().max().item())


def test_a_large_first_call_builds_what_a_small_one_needs(monkeypatch):
    kernel, built = linear._linear_kernel, []
    run = kernel.run

    def build(*args, **options):
        built.append(run(*args, **options | {"warmup": True}))

    monkeypatch.setattr(kernel, "run", build)
    weight = torch.empty(512, 512, dtype=torch.bfloat16)
    with simulation.simulated("sm90"):
        for rows in (5000, 3):
            linear.linear(weight.new_empty(rows, 512), weight, None)
    assert built[0] is built[1] is not None
