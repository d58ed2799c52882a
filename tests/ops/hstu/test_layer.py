import pytest
import torch

import opsreg
from opsreg.ops import hstu_attention, hstu_attention_layer
from opsreg.testing import simulation


def arguments(device="cpu", **options):
    shapes = {"x": (40, 16), "uvqk_weight": (16, 64), "output_weight": (16, 16)}
    tensors = {
        n: torch.randn(shape, device=device, requires_grad=True) for n, shape in shapes.items()
    }
    sizes = {"heads": 2, "qk_width": 8, "v_width": 8, "max_len": 30}
    return tensors | sizes | {"offsets": torch.tensor([0, 30, 40], device=device)} | options


@pytest.mark.parametrize("silu_all", [False, True])
def test_recomputing_changes_no_bit_and_keeps_no_projection(on_kernels, device, silu_all):
    given = arguments(device, silu_all=silu_all, dropout=0.2)

    def run(recompute):
        kept = []
        torch.manual_seed(1)
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x)
        with on_kernels(), hooks:
            out = hstu_attention_layer(**given, recompute=recompute)
            grads = torch.autograd.grad(out.square().sum(), [given["x"], given["uvqk_weight"]])
        return [out, *grads], sum(x.shape == (40, 64) for x in kept)

    (again, none), (kept, some) = run(True), run(False)
    assert all(map(torch.equal, again, kept))
    assert (none, some) == (0, 1 + silu_all)


def test_the_compiler_keeps_no_projection_either(traced, graphs):
    with simulation.simulated("sm90"):
        traced(hstu_attention_layer)(**arguments()).sum().backward()
    kept = [tuple(node.meta["val"].shape) for node in graphs[1].find_nodes(op="placeholder")]
    assert sorted(shape for shape in kept if shape[0] == 40) == [(40, 16)] * 3  # x, attention, grad


def test_the_layer_gives_way_to_a_pin_or_a_kernel_on_one_of_its_stages(monkeypatch):
    def route():
        return hstu_attention_layer.explain(**arguments(), target="sm90").route

    assert route() == "triton"
    with opsreg.pin("reference", hstu_attention):
        assert route() == "reference"
    monkeypatch.setattr(hstu_attention._entry, "kernels", hstu_attention._entry.kernels)
    monkeypatch.setattr(hstu_attention._entry, "prepared", {})
    monkeypatch.setattr(hstu_attention_layer._entry, "prepared", {})
    calls = []
    hstu_attention.kernel("mine", backward="autograd")(lambda v, **_: calls.append(1) or v.clone())
    with simulation.interpreted():
        hstu_attention_layer(**arguments())
    assert (route(), calls) == ("reference", [1])
