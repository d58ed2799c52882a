import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opsreg
from opsreg import _torch, targets
from opsreg._torch import backends
from opsreg.kernels.products import product_in_float32
from opsreg.lowering import rewriting
from opsreg.nn import TriangleMultiplication
from opsreg.testing import simulation


@pytest.mark.parametrize("route", ["reference", "triton"])
def test_padding_under_a_boolean_mask_changes_no_valid_pixel(route, routed, device):
    model, x = TriangleMultiplication(8, 12, bias=True).to(device), torch.randn(5, 5, 8).to(device)
    padded = F.pad(x, (0, 0, 0, 3, 0, 3), value=torch.nan)
    with routed(route), torch.no_grad():
        torch.testing.assert_close(model(padded, ~padded[..., 0].isnan())[:5, :5], model(x))


def test_wide_inference_equals_the_forward_that_keeps_the_product(on_kernels, device):
    model, x = (
        TriangleMultiplication(24, 40, bias=True).to(device),
        torch.randn(5, 5, 24).to(device),
    )
    with on_kernels():
        keeping = model(x)
        with torch.no_grad():
            assert torch.equal(model(x), keeping)


def test_a_packages_own_product_holds_what_float16_cannot(device, monkeypatch):
    monkeypatch.setattr(_torch, "exporting", lambda: True)
    a, b = (torch.randint(-300, 300, (2, 144, 80), device=device).half() for _ in "ab")
    with simulation.recorded() if device == "cuda" else simulation.simulated("sm90") as launches:
        got = product_in_float32(a, b.mT)
    assert launches
    assert torch.equal(got.double(), a.double() @ b.double().mT)


class ByEinsum(nn.Module):
    """In Boltz's manner: no linear biases, and the product in float32."""

    def __init__(self, outgoing):
        super().__init__()
        self.outgoing, self.first, self.second = outgoing, nn.LayerNorm(16), nn.LayerNorm(8)
        self.value, self.gate, self.last_gate = (nn.Linear(16, 16, bias=False) for _ in range(3))
        self.last = nn.Linear(8, 16, bias=False)

    def forward(self, x, mask):
        y = self.first(x)
        sides = self.value(y) * self.gate(y).sigmoid() * mask.unsqueeze(-1)
        formula = "bikd,bjkd->bijd" if self.outgoing else "bkid,bkjd->bijd"
        t = torch.einsum(formula, *torch.chunk(sides.float(), 2, dim=-1))
        return self.last(self.second(t)) * self.last_gate(y).sigmoid()


class ByMatmul(nn.Module):
    """In OpenFold's manner: a projection and a gate for each side, and channels moved in front."""

    def __init__(self, outgoing):
        super().__init__()
        self.outgoing, self.first, self.second = outgoing, nn.LayerNorm(16), nn.LayerNorm(8)
        self.sides = nn.ModuleList(nn.Linear(16, 8) for _ in range(4))
        self.last, self.last_gate = nn.Linear(8, 16), nn.Linear(16, 16)

    def forward(self, x, mask):
        mask, y = mask.unsqueeze(-1), self.first(x)
        a, b = (mask * torch.sigmoid(self.sides[n](y)) * self.sides[n + 1](y) for n in (0, 2))
        along, across = (0, 3, 1, 2), (0, 3, 2, 1)
        orders = (along, across) if self.outgoing else (across, along)
        t = torch.matmul(a.permute(orders[0]), b.permute(orders[1])).permute(0, 2, 3, 1)
        return self.last(self.second(t)) * torch.sigmoid(self.last_gate(y))


def found(function, *args, **options):
    rewrites = []

    def backend(module, inputs):
        rewrites.extend(rewriting.find(module.graph, "compile"))
        return module.forward

    torch.compiler.reset()
    with targets.assume(targets.named("sm90")):
        torch.compile(function, backend=backend, **options)(*args)
    return [(one.entry.name, one.constants["direction"]) for one in rewrites]


def inputs(device="cpu"):
    x = torch.randn(2, 5, 5, 16, device=device, requires_grad=True)
    return x, (torch.rand(2, 5, 5, device=device) < 0.8).float()


OPS = {
    ByEinsum: "opsreg::triangle_multiplication",
    ByMatmul: "opsreg::triangle_multiplication_split",
}


@pytest.mark.parametrize("spelling", OPS)
@pytest.mark.parametrize(
    ("direction", "dynamic", "autocast"), [("incoming", True, False), ("outgoing", False, True)]
)
def test_a_models_own_spelling_is_found(spelling, direction, dynamic, autocast):
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        rewrites = found(spelling(direction == "outgoing"), *inputs(), dynamic=dynamic)
    assert rewrites == [(OPS[spelling], direction)]


def test_a_model_whose_norms_differ_in_eps_is_left_alone():
    model = ByEinsum(outgoing=True)
    model.second.eps = 1e-3
    assert found(model, *inputs()) == []


@pytest.mark.parametrize("spelling", OPS)
def test_a_rewritten_model_keeps_its_values_and_gradients(spelling, device, graphs):
    model, (x, mask) = spelling(outgoing=False).to(device), inputs(device)

    def backend(module, inputs):
        opsreg.rewriting()["pre_grad_custom_pass"](module.graph)
        module.recompile()
        return backends.collecting(graphs)(module, inputs)

    def results(run):
        out = run(x, mask)
        return out, *torch.autograd.grad(out.sin().sum(), [x, *model.parameters()])

    torch.compiler.reset()
    with simulation.recorded() if device == "cuda" else simulation.simulated("sm90"):
        got = results(torch.compile(model, backend=backend, fullgraph=True))
    assert [bool(list(_torch.triton_launches(graph))) for graph in graphs] == [True, True]
    torch.testing.assert_close(got, results(model), atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("spelling", OPS)
def test_inductor_runs_the_kernels_in_a_plain_model(spelling):
    model, args = spelling(outgoing=True).cuda(), inputs("cuda")
    compiled = torch.compile(model, options=opsreg.rewriting(), dynamic=True)
    compiled(*args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        got = compiled(*args)
        torch.cuda.synchronize()
    assert any(event.name.startswith("input_stage_kernel") for event in profile.events())
    torch.testing.assert_close(got, model(*args), atol=1e-4, rtol=1e-4)
