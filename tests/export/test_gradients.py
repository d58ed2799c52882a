"""Packages of models that call `torch.autograd.grad`."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import opsreg
from opsreg.export import load, package
from opsreg.export.building.tracing import for_inference, trace
from opsreg.export.program import portable

SHAPES = {0: Dim("atoms", min=1)}, {0: Dim("edges")}


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.product = opsreg.nn.ChannelWiseTensorProduct("1o", "1o", ["0e"])

    def forward(self, positions, pairs):
        positions = positions.clone()
        positions.requires_grad = True
        with torch.enable_grad():
            energy = self.product(positions, positions, None, pairs[:, 0], pairs[:, 1]).sin().sum()
            [slopes] = torch.autograd.grad(energy, positions, create_graph=True)
            [bends] = torch.autograd.grad([slopes], [positions], [positions.detach()])
        return energy.detach(), -slopes.detach(), bends


def request(atoms, edges, device="cpu"):
    return torch.randn(atoms, 3, device=device), torch.randint(atoms, (edges, 2), device=device)


def test_a_saved_program_packages_with_its_derivatives_and_names_a_bad_index(tmp_path, device):
    model = Forces()
    portable.save(model, request(4, 7), tmp_path / "program.pt2", SHAPES)
    restored, args, shapes = portable.restored(tmp_path / "program.pt2", torch.device(device), {})
    served = load(package(restored, args, tmp_path / "forces.pt2", dynamic_shapes=shapes))
    for sizes in (1, 1), (9, 30), (3, 0):
        given = request(*sizes, device)
        torch.testing.assert_close(served(*given), model.to(device)(*given))
    positions, pairs = request(5, 6, device)
    pairs[2, 1] = 5
    with pytest.raises(opsreg.ArgumentError, match=r"pairs.*is 5.*the last row of inputs\[2\]"):
        served(positions, pairs)


def test_the_stored_nodes():
    assert [
        str(op.default._schema) for op in (torch.ops.opsreg.requiring_grad, torch.ops.opsreg.grad)
    ] == [
        "opsreg::requiring_grad(Tensor(a) x) -> Tensor(a)",
        "opsreg::grad(Tensor[] outputs, Tensor[] inputs, Tensor[] grad_outputs, bool create_graph, bool allow_unused) -> Tensor[]",
    ]


def test_a_failed_trace_leaves_no_hook_and_no_mode():
    with for_inference(model := Forces()), pytest.raises(opsreg.ArgumentError):
        trace(model, (torch.ones(4, 2), request(4, 7)[1]), SHAPES)
    assert not torch.overrides.has_torch_function([torch.ones(1)])
    assert not model._forward_hooks | model._forward_pre_hooks


def test_a_gradient_outside_enable_grad_is_refused(tmp_path):
    class Forgetful(nn.Module):
        def forward(self, x):
            return torch.autograd.grad(x.requires_grad_().sin().sum(), x)

    with pytest.raises(opsreg.PackageError, match=r"inside `with torch.enable_grad\(\):`"):
        package(Forgetful(), (torch.ones(3),), tmp_path / "no.pt2", verify=False)
