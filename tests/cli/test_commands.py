import re
import sys

import pytest
import torch
from expecttest import assert_expected_inline

import opsreg
from opsreg import cli
from opsreg.kernels import tables

MODELS = """
import torch

def linear():
    return torch.nn.Linear(2, 3), (torch.ones(4, 2),), ({0: torch.export.Dim("batch")},)

def bare():
    return torch.nn.Linear(2, 3)

def broken():
    raise KeyError("[bold]oops")
"""
JOINS = """
import torch, opsreg

class Joins(torch.nn.Module):
    def forward(self, x, offsets):
        return opsreg.ops.jagged_concat(x, x, offsets, offsets)

def build():
    return Joins(), (torch.randn(900, 32).cuda(), torch.tensor([0, 400, 900]).cuda())
"""


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(cli.console.out, "width", 80)
    (tmp_path / "models.py").write_text(MODELS)

    def run(*args, status=0):
        monkeypatch.setattr(sys, "argv", ["opsreg", *map(str, args)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        printed = capsys.readouterr()
        assert stopped.value.code == status, printed.err
        text = printed.err if status else printed.out
        return "\n".join(line.rstrip() for line in text.splitlines())

    return run


def test_ops_lists_ours_and_a_modules_own(run, root, name):
    listing = " ".join(run("ops", root / "examples/custom_op.py").split())
    assert "opsreg::hstu_attention triton, blocks, reference" in listing
    assert "example::swiglu triton (no backward), reference" in listing


def test_report_gives_routes_and_reasons(run):
    printed = run("report", "opsreg.cli.demo:ranker", "--target", "sm75")
    assert_expected_inline(
        re.sub(r"─+\n|(?<=py):\d+ *(?= )", "", printed),
        """\
Routes on sm75

op                     source          calls   eager       compile     export
jagged_offsets         ranker.py 1       reference   reference   reference
jagged_offsets         ranker.py 1       reference   reference   reference
jagged_concat          ranker.py 1       reference   reference   reference
hstu_attention_layer   layer.py 2       reference   reference   reference
jagged_split           ranker.py 1       reference   reference   reference

not triton: the target is sm75 (use an NVIDIA GPU, sm80 or newer)
  jagged_offsets, jagged_concat, hstu_attention_layer, jagged_split""",
    )
    assert run("report", "models.py:linear") == "The model calls no registry op."


def test_doctor_says_what_is_missing(run, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("OPSREG_TUNING", "models.py")
    printed = run("doctor")
    assert "the tuning table models.py cannot be used" in printed
    assert torch.__version__ in printed
    assert "No C++ compiler: packaging and compiling for the CPU fail" in printed


def test_bad_input_is_one_line_with_no_traceback(run):
    mistakes = [
        ("report", "models.py"),
        ("report", "absent.py:linear"),
        ("report", "absent:linear"),
        ("report", "models.py:absent"),
        ("report", "models.py:bare"),
        ("report", "models.py:broken"),
        ("export", "models.py:linear", "-o", "absent/model.pt2"),
        ("tune", "atention"),
    ]
    errors = [run(*args, status=2).splitlines()[-1] for args in mistakes]
    assert_expected_inline(
        "\n".join(errors),
        """\
error: MODEL is 'models.py', but must be file.py:function or module:function
error: the file absent.py does not exist
error: importing absent raised ModuleNotFoundError: No module named 'absent'
error: models.py has no function 'absent'
error: models.py:bare returned a Linear, but must return (model, args) or (model, args, dynamic_shapes), with an nn.Module and a tuple
error: models.py:broken raised KeyError at models.py:11: '[bold]oops'
error: path absent/model.pt2 is in a folder that does not exist, but must name a file to write
error: no op is named 'atention'; `opsreg ops` lists them""",
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_tune_needs_a_gpu(run):
    assert "needs an NVIDIA GPU from sm80 on, but this is cpu" in run("tune", status=2)


@pytest.mark.gpu
def test_tune_adds_a_models_kernels_to_a_table(run, tmp_path):
    path = tmp_path / "tuning.json"
    tables.write(path, {"sm75": {}})
    (tmp_path / "joins.py").write_text(JOINS)
    assert f"set OPSREG_TUNING={path}" in run("tune", "joins.py:build", "-o", path)
    (kept, added) = tables.read(path).values()
    assert (kept, list(added["jagged_concat"])) == ({}, ["bytes=4 width=32"])


@pytest.mark.full
def test_export_writes_a_package(run):
    assert run("export", "models.py:linear", "-o", "linear.pt2").startswith("Wrote linear.pt2")
    assert opsreg.export.load("linear.pt2")(torch.ones(1, 2)).shape == (1, 3)


@pytest.mark.full
def test_the_demo_agrees_with_eager(python, tmp_path):
    assert "agree with eager" in python(["-m", "opsreg", "demo"], cwd=tmp_path).stdout
