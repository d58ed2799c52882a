import json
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
NOISY = """
import os, torch, opsreg

class Model(torch.nn.Module):
    def forward(self, x):
        print("from Python")
        return opsreg.ops.jagged_offsets(x)

def build():
    os.write(1, b"from C")
    return Model(), (torch.tensor([3, 4]),)
"""
OPS = """
import torch, opsreg

@opsreg.op("mine::total")
def total(x: torch.Tensor) -> torch.Tensor:
    return x.sum(-1)

needs = [opsreg.dtypes(torch.float32), opsreg.at_most("x", -1, 64)]
total.kernel("fast", requires=needs)(lambda x: x[..., :32].sum(-1))
total.samples(lambda make: [make(3, 5)])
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
        text = printed.err if status == 2 else printed.out
        return "\n".join(line.rstrip() for line in text.splitlines())

    return run


def test_ops_lists_ours_and_a_modules_own(run, root, name):
    listing = " ".join(run("ops", root / "examples/custom_op.py").split())
    assert "opsreg::hstu_attention hopper, triton, blocks, tiles, reference" in listing
    assert "example::swiglu triton (no backward), reference" in listing
    assert "sm80-sm120 bfloat16, float32 triton reference" in listing


def test_the_manuals_op_reference_is_that_of_the_declarations(python, root):
    made = python(["-m", "opsreg", "ops", "--format", "markdown"]).stdout
    assert made == (root / "docs/ops.md").read_text()


def test_report_gives_routes_and_reasons(run):
    printed = run("report", "opsreg.cli.demo:ranker", "--target", "sm90")
    assert_expected_inline(
        re.sub(r"─+\n|(?<=py):\d+", "", printed),
        """\
Routes on sm90, for inference

What to do next, by estimated time saved (2 of 2)
  0.27 ms  ranker.py  eager code launches 43 kernels, which fuse into about
  13
    -> use torch.compile
  0.052 ms  ranker.py  even compiled, the GPU would wait for the host to
  launch its kernels
    -> compile with mode="reduce-overhead" for CUDA graphs, or take a larger
    batch

op                            calls  eager   compile  export  FLOPs
jagged_offsets                1      triton  triton   triton  0.1%
  ranker.py
  lengths int64[0..]
jagged_offsets                1      triton  triton   triton  0.1%
  ranker.py
  lengths int64[0..]
jagged_concat                 1      triton  triton   triton  0.1%
  ranker.py
  left float32[0.., 64]
  right float32[0.., 64]
  left_offsets int64[1..]
hstu_attention_layer          2      triton  triton   triton  99.4%
  layer.py stack.layers.*
  x float32[0.., 64]
  offsets int64[1..]
  num_targets int64[0..]
jagged_split                  1      triton  triton   triton  0.1%
  ranker.py
  values float32[0.., 64]
  left_offsets int64[1..]
  right_offsets int64[1..]

on kernels           eager    compile   export
by op calls          6 of 6   6 of 6    6 of 6
by estimated FLOPs   99.4%    99.4%     99.4%

Kernels passed over
  hopper (eager, compile, export): no, it needs x in 16 bits
    hstu_attention_layer at layer.py

The heaviest kernels, of an estimated 0.086 ms in eager code
call                   source          ms      share
embedding              ranker.py   0.004   4.7%
sub                    ranker.py   0.004   4.7%
bitwise_and            ranker.py   0.004   4.7%
hstu_attention_layer   layer.py     0.004   4.7%
addmm                  ranker.py   0.004   4.7%
embedding              ranker.py   0.002   2.3%

None found: blockers, graph breaks, host synchronisations.""",
    )
    printed = run("report", "opsreg.cli.demo:ranker", "--target", "sm75", "--train")
    assert "no, the target is sm75" in printed
    assert "-> use an NVIDIA GPU, sm80 or newer" in printed
    assert max(map(len, printed.splitlines())) <= 80
    assert "The model calls no registry op." in run("report", "models.py:linear")


def test_json_is_all_that_goes_to_standard_output(python, tmp_path):
    (tmp_path / "model.py").write_text(NOISY)
    command = ["-m", "opsreg", "report", "model.py:build", "--format", "json", "--target", "sm90"]
    done = python(command, cwd=tmp_path)
    report = json.loads(done.stdout)
    assert [(call["op"], call["source"], call["routes"]) for call in report["calls"]] == [
        (
            "opsreg::jagged_offsets",
            "model.py:7",
            dict.fromkeys(["eager", "compile", "export"], "triton"),
        )
    ]
    assert (report["format"], [one["source"] for one in report["graph_breaks"]]) == (
        1,
        ["model.py:6"],
    )
    assert all(text in done.stderr for text in ("from Python", "from C"))


def test_a_lock_passes_moved_lines_and_fails_a_new_break(run, tmp_path):
    def check(name, text, *options, status=0):
        (tmp_path / name).mkdir()
        (tmp_path / name / "locked.py").write_text(text)
        return run("report", f"{name}/locked.py:build", *options, status=status)

    check("first", NOISY, "--target", "sm90", "--lock", "routes.lock")
    assert (
        check("moved", "\n\n" + NOISY, "--check", "routes.lock")
        == "Nothing is worse than routes.lock."
    )
    worse = NOISY.replace(
        "return opsreg",
        "if x.any(): x = x + 1\n        with opsreg.pin('reference'): return opsreg",
    )
    printed = check("worse", worse, "--check", "routes.lock", "--lock", "routes.lock", status=1)
    assert_expected_inline(
        re.sub(r"(?<=Data-dependent branching).*", "", printed),
        """\
Worse than routes.lock:
opsreg::jagged_offsets at locked.py:8
- eager: triton, compile: triton, export: triton
+ eager: reference, compile: reference, export: reference
  pinned
+ graph break at locked.py:7: Data-dependent branching
+ blocker at locked.py:7: Python needs a tensor's value here, to branch or as a fixed number""",
    )
    assert check("again", NOISY, "--check", "routes.lock") == "Nothing is worse than routes.lock."


def test_check_tabulates_what_holds_and_exits_1_on_a_fault(run, tmp_path, name):
    (tmp_path / "my_ops.py").write_text(OPS)
    assert_expected_inline(
        re.sub(r"─+\n|, but there.*", "", run("check", "my_ops.py", status=1)),
        """\
mine::total     fast        reference
accuracy        holds       -
fake            holds       holds
repeatable      holds       holds
bad_arguments   holds       holds
autocast        holds       holds
strides         holds       -
fresh_values    holds       -
edge_sizes      FAILS 1/1   -
few_rows        holds       -
traces          holds       holds
exports         holds       holds
opcheck         -           holds

mine::total-fast-edge_sizes-0-float32
  AssertionError: the requirements accept x.shape[1] = 64
17 of 18 cases hold.""",
    )


def test_the_pytest_plugin_runs_the_suite(python, tmp_path):
    (tmp_path / "my_ops.py").write_text(OPS)
    command = ["-m", "pytest", "-p", "pytest_opsreg", "-q", "-k", "accuracy or edge"]
    printed = python([*command, "--opsreg", "my_ops.py"], cwd=tmp_path, status=1).stdout
    assert "accuracy holds edge_sizes FAILS 1/1" in " ".join(printed.split())
    assert "1 failed, 1 passed" in printed
    (tmp_path / "pytest.ini").write_text("[pytest]\nopsreg_modules = absent.py\n")
    assert "absent.py does not exist" in python(command, cwd=tmp_path, status=2).stdout
    assert "False" in python("import pytest_opsreg, sys; print('torch' in sys.modules)").stdout


def test_doctor_says_what_is_missing(run, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("OPSREG_TUNING", "models.py")
    printed = run("doctor")
    assert "the tuning table models.py cannot be used" in printed
    assert torch.__version__ in printed
    assert "No C++ compiler: packaging and compiling for the CPU fail" in printed


@pytest.mark.parametrize("words", [("export", "-o"), ("report", "-o"), ("report", "--lock")])
def test_no_output_takes_the_place_of_the_model(run, tmp_path, words):
    refusal = run(words[0], "models.py:linear", words[1], tmp_path / "models.py", status=2)
    assert "would overwrite models.py" in refusal
    assert (tmp_path / "models.py").read_text() == MODELS


def test_bad_input_is_one_line_with_no_traceback(run):
    mistakes = [
        ("report", "models.py"),
        ("report", "absent.py:linear"),
        ("report", "absent:linear"),
        ("report", "models.py:absent"),
        ("report", "models.py:bare"),
        ("report", "models.py:broken"),
        ("report", "models.py:linear", "--target", "h100"),
        ("report", "models.py:linear", "--check", "absent.lock"),
        ("report", "models.py:linear", "--check", "models.py"),
        ("report", "absent.pt2"),
        ("check", "models.py"),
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
error: target is 'h100', but must be one of cpu, interpreter, sm70, sm75, sm80, sm86, sm87, sm89, sm90, sm100, sm103, sm110, sm120, sm121, or a newer GPU
error: the lock absent.lock cannot be read: No such file or directory
error: the lock models.py cannot be used: Expecting value: line 2 column 1 (char 1). Restore it, or write it again with --lock
error: absent.pt2 cannot be read: No such file or directory
error: models.py declares no op; declare one with @opsreg.op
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


def test_an_installed_library_of_ops_needs_no_import(python, tmp_path):
    (info := tmp_path / "my_kernels-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-kernels\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[opsreg.ops]\nmine = my_kernels\n")
    (module := tmp_path / "my_kernels.py").write_text(
        "import opsreg, torch\n"
        "@opsreg.op('mine::twice')\n"
        "def twice(x: torch.Tensor) -> torch.Tensor:\n"
        "    return 2 * x\n"
    )
    assert "mine::twice" in python(["-m", "opsreg", "ops"], cwd=tmp_path).stdout
    module.write_text("import absent_dependency\n")
    failed = python(["-m", "opsreg", "ops"], cwd=tmp_path, status=2)
    assert "importing the ops of my-kernels raised ModuleNotFoundError" in failed.stderr
