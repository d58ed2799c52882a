"""Packaging runs what it built, and a failure at any point leaves the old file."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from torch import nn
from torch.export import Dim

import opsreg
from opsreg.export import load, package
from opsreg.export.manifest import archive
from opsreg.export.runtime import agreement

ROWS = ({0: Dim("rows", max=40)},)


class WrongWhenLarge(nn.Module):
    def forward(self, x):
        if torch.compiler.is_exporting():
            return x * (torch.arange(x.shape[0], device=x.device) < 39)
        return x * 1


def test_a_package_that_is_wrong_only_at_the_end_of_a_range_is_refused(tmp_path, device):
    (tmp_path / "model.pt2").write_text("old")
    with pytest.raises(opsreg.PackageError, match="at rows = 40: output is off by 1,"):
        package(
            WrongWhenLarge(), (torch.ones(3, device=device),), tmp_path / "model.pt2",
            dynamic_shapes=ROWS,
        )  # fmt: skip
    assert [x.read_text() for x in tmp_path.iterdir()] == ["old"]


@pytest.mark.full
def test_a_size_of_0_that_the_model_cannot_take_is_left_out(tmp_path, device):
    class Largest(nn.Module):
        def forward(self, x):
            return x.max()

    x = torch.ones(3, device=device)
    with pytest.warns(UserWarning, match="needs rows >= 1"):
        path = package(Largest(), (x,), tmp_path / "model.pt2", dynamic_shapes=ROWS)
    with pytest.raises(opsreg.ArgumentError, match="is 0, but must be from 1 to 40"):
        load(path)(x[:0])


def test_a_size_that_it_divides_by_is_never_0(tmp_path, device):
    class Shares(nn.Module):
        def forward(self, x):
            return x * (120 // torch.sym_max(x.shape[0], 1))

    x = torch.ones(3, device=device)
    with pytest.warns(UserWarning, match="needs rows >= 1: it divides by that size"):
        path = package(Shares(), (x,), tmp_path / "model.pt2", dynamic_shapes=ROWS, verify=False)
    assert load(path)(x[:2]).tolist() == [60, 60]
    with pytest.raises(opsreg.ArgumentError, match="is 0, but must be from 1 to 40"):
        load(path)(x[:0])


@pytest.mark.gpu
def test_a_kernel_tiled_in_two_axes_serves_an_empty_batch(tmp_path):
    class Symmetric(nn.Module):
        def forward(self, x):
            return x + x.mT

    x, rows = torch.randn(3, 64, 64, device="cuda"), ({0: Dim("rows", max=10**5)},)
    path = package(Symmetric(), (x,), tmp_path / "model.pt2", dynamic_shapes=rows, verify=False)
    assert load(path)(x[:0]).shape == (0, 64, 64)


@pytest.mark.full
def test_verifying_leaves_a_models_state_alone(tmp_path, device):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            return x + self.calls.add_(1)

    model, x = Counter().to(device), torch.zeros(3, device=device)
    loaded = load(package(model, (x,), tmp_path / "model.pt2", dynamic_shapes=ROWS))
    assert [model.calls.item(), loaded(x)[0].item(), loaded(x)[0].item()] == [0, 1, 2]


WRITER = """
import itertools, sys, pathlib
from opsreg.export.manifest import archive
for n in itertools.count():
    with archive.replacing(pathlib.Path(sys.argv[1])) as scratch:
        scratch.write_bytes(bytes([n % 256]) * 2**22)
    print(flush=True)
"""


def test_a_file_being_replaced_is_whole_at_every_moment(tmp_path, root):
    """A stopped process leaves on disk what a killed one would."""
    path, variables = tmp_path / "model.pt2", {"PYTHONPATH": str(root), "TMPDIR": str(tmp_path)}
    command, seen = [sys.executable, "-c", WRITER, path], set()
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            for n in range(300):
                writer.send_signal(signal.SIGSTOP)
                content = path.read_bytes()
                assert content == content[:1] * 2**22
                seen.add(content[:1])
                writer.send_signal(signal.SIGCONT)
                if n % 30 == 0:
                    writer.stdout.readline()
                time.sleep(n % 7 / 2000)
        finally:
            writer.kill()
    assert len(seen) > 1
    assert len(path.read_bytes()) == 2**22


def test_a_replaced_file_keeps_its_mode_and_its_link(tmp_path):
    target, link = tmp_path / "v1.pt2", tmp_path / "current.pt2"
    target.touch(0o640)
    link.symlink_to(target)
    with archive.replacing(link) as scratch:
        scratch.write_text("new")
    assert (link.is_symlink(), target.read_text(), target.stat().st_mode & 0o777) == (
        True, "new", 0o640,
    )  # fmt: skip


def judged(model, built, dtype=torch.float32):
    x = torch.randn(400, 16).to(dtype)
    results = [{"output": f(x)} for f in (built, model)]
    return agreement.unexplained(*results, lambda: {"output": model(x)}, torch.finfo(dtype).eps)


def choosing(x):
    return x.gather(1, (x * 1.1 + 9).argmax(1, keepdim=True) // 2)


def test_a_choice_that_rounding_tips_is_no_difference():
    def exact(x):
        return choosing(x.double()).to(x.dtype)

    assert not torch.equal(
        *(f(x) for x in [torch.randn(400, 16).bfloat16()] for f in (exact, choosing))
    )
    assert judged(choosing, exact, torch.bfloat16) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model", [choosing, lambda x: x * (x > 0), lambda x: x.topk(3).indices])
def test_a_choice_excuses_no_wrong_result(model, dtype):
    assert judged(model, lambda x: model(x).roll(1, 0), dtype).startswith("output")


def test_a_model_of_chance_is_never_taken_for_verified():
    assert judged(torch.randn_like, torch.randn_like) is not None


@pytest.mark.full
def test_a_bound_that_is_taken_from_the_data_packages(tmp_path, device):
    class Model(nn.Module):
        def forward(self, x, lengths):
            offsets = opsreg.ops.jagged_offsets(lengths)
            return opsreg.ops.hstu_attention(x, x, x, offsets, max_len=lengths.max().item())

    def batch(*lengths):
        return torch.randn(sum(lengths), 2, 8, device=device), torch.tensor(lengths, device=device)

    shapes = {0: Dim("tokens", min=1, max=99)}, {0: Dim("users", min=1, max=9)}
    loaded = load(package(Model(), batch(5, 4, 4), tmp_path / "model.pt2", dynamic_shapes=shapes))
    for request in (batch(9, 1), batch(1)):
        torch.testing.assert_close(loaded(*request), Model()(*request))
