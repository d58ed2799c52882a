import runpy
import sys
from pathlib import Path

import pytest
import torch

import opsreg
from opsreg.compat import cuequivariance
from opsreg.testing import simulation
from tests.compat.test_golden import FOLDER, needs_files

FILES = sorted(Path(FOLDER, "equivariant").glob("*.safetensors")) if FOLDER else []


@needs_files
@pytest.mark.parametrize("route", ["reference", pytest.param("kernels", marks=pytest.mark.full)])
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_it_gives_the_peers_values_to_second_order(path, route, device):
    check = runpy.run_path(f"{FOLDER}/check_equivariant.py")["check"]
    watch = simulation.recorded if device == "cuda" else simulation.interpreted
    with opsreg.pin(route) if route == "reference" else watch() as launches:
        assert check(cuequivariance, path, device)
    assert launches or route == "reference"


def test_the_method_is_kept_and_routing_still_decides():
    linear = cuequivariance.Linear("16x1o", "16x1o", method="naive")
    [call] = opsreg.coverage.report(linear, (torch.randn(4, 48),), target="sm90").calls
    assert (linear.method, call.decisions["eager"].route) == ("naive", "triton_blocks")
    with pytest.raises(ValueError, match="method is 'fast'"):
        cuequivariance.Linear("0e", "0e", method="fast")


def test_the_peers_constants_are_passed_over_and_nothing_else_is():
    model = torch.nn.Sequential(cuequivariance.Linear("2x0e", "0e"))
    state = {"0.weight": torch.ones(1, 2), "0.f.m.graphs.0.graph.c0": torch.ones(())}
    model.load_state_dict(state)
    assert (model[0].weight.tolist(), len(state)) == ([[1, 1]], 2)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*0\.f\.bias"):
        model.load_state_dict(state | {"0.f.bias": torch.ones(())})


def test_install_stands_in_for_the_peer_unless_it_is_too_late(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuequivariance_torch", None)
    monkeypatch.setitem(sys.modules, "mace", sys)
    with pytest.raises(opsreg.OpsregError, match="mace is already imported"):
        cuequivariance.install()
    monkeypatch.delitem(sys.modules, "mace")
    cuequivariance.install()
    assert __import__("cuequivariance_torch") is cuequivariance
