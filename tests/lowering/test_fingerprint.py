"""A warm compiler cache never serves code from before an edit."""

import importlib
import sys

import pytest

import opsreg
from opsreg.lowering.fingerprint import fingerprint

HELPERS = """
import triton

TABLE = {"sm90": (64, 101)}

def helper(x):
    return x + 102

class Tiles:
    def rows(self):
        return 103

@triton.jit
def inner(x):
    return x * 104

@triton.jit
def outer(x):
    return inner(x)

def unused():
    return 105
"""
OPS = """
import torch, opsreg, helpers

def backward(grad):
    return grad * 201

@opsreg.op("NAME")
def op(x: torch.Tensor) -> torch.Tensor:
    return helpers.helper(x) * 202

@op.kernel("kernel", backward=backward, requires=[opsreg.at_most("x", 0, 203)])
def _(x):
    if x.is_cuda:
        helpers.outer[helpers.Tiles().rows(),](x)
    return x * 204 + helpers.TABLE["sm90"][1]
"""


def write(folder, name, old="", new=""):
    for module, source in (("helpers", HELPERS), ("hashed_ops", OPS)):
        (folder / f"{module}.py").write_text(source.replace("NAME", name).replace(old, new))


@pytest.fixture
def load(name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(old="", new=""):
        write(tmp_path, name, old, new)
        importlib.invalidate_caches()
        try:
            return importlib.import_module("hashed_ops").op._entry
        finally:
            del sys.modules["hashed_ops"], sys.modules["helpers"]

    return load


@pytest.mark.parametrize("number", ["101", "102", "103", "104", "201", "202", "203", "204"])
def test_an_edit_to_anything_that_the_op_runs_changes_the_hash(load, number):
    assert fingerprint(load()) != fingerprint(load(number, "999"))


@pytest.mark.parametrize(("old", "new"), [("105", "999"), ("\ndef ", "\n# A comment.\ndef ")])
def test_other_edits_do_not(load, old, new):
    assert fingerprint(load()) == fingerprint(load(old, new))


def test_a_pin_changes_the_hash(load):
    entry = load()
    with opsreg.pin("reference"):
        pinned = fingerprint(entry)
    assert pinned != fingerprint(entry)


def test_a_warm_cache_is_used_until_an_edit(python, tmp_path):
    """Each process's first call is the compiled one."""
    code = """
        import torch, hashed_ops
        from torch._dynamo.utils import counters
        x = torch.ones(1, requires_grad=True)
        y = torch.compile(lambda x: hashed_ops.op(x), fullgraph=True)(x)
        y.backward()
        print(int(y.detach()), int(x.grad), counters["aot_autograd"]["autograd_cache_hit"])
    """

    def run(old="", new="", **variables):
        write(tmp_path, "cached::op", old, new)
        return python(code, cwd=tmp_path, PYTHONDONTWRITEBYTECODE="1", **variables).stdout.split()

    assert run()[:2] == ["305", "201"]
    assert run() == ["305", "201", "1"]
    assert run("101", "111")[:2] == ["315", "201"]
    assert run(OPSREG_ROUTE="reference")[:2] == [str(103 * 202), "202"]
