"""Neither a live process nor a warm cache serves code from before an edit."""

import gc
import importlib
import sys
from types import SimpleNamespace

import pytest
import torch
from torch._inductor import config

import opsreg
from opsreg.testing import simulation

HELPERS = """
import triton, triton.language as tl

TABLE = {"sm90": [64, 101]}

def gain():
    return 102

class Tiles:
    ROWS = 103

    def rows(self):
        return self.ROWS

@triton.jit
def inner(x):
    return x * 104

@triton.jit
def outer(x, out, BY: tl.constexpr):
    tl.store(out, inner(tl.load(x)) + BY)

def unused():
    return 105
"""
OPS = """
import torch, opsreg, helpers

KIND, SLOPE, TILES = "ga", 201, helpers.Tiles()

@opsreg.op("NAME")
def op(x: torch.Tensor) -> torch.Tensor:
    return x * 202

@op.kernel("kernel", backward=lambda grad: grad * SLOPE)
def _(x):
    return x * getattr(helpers, KIND + "in")() + helpers.TABLE["sm90"][1] + TILES.rows()

@op.kernel("triton", requires=[opsreg.gpu()], backward=lambda grad: grad * 203)
def _(x):
    torch.library.wrap_triton(helpers.outer)[1,](x, out := torch.empty_like(x), BY=204)
    return out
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
            return importlib.import_module("hashed_ops")
        finally:
            del sys.modules["hashed_ops"], sys.modules["helpers"]

    return load


def key(module, route):
    torch.compiler.reset()
    with opsreg.pin(route), simulation.simulated("sm90"):
        torch.compile(lambda x: module.op(x), backend="eager")(torch.ones(1, requires_grad=True))
    return config.unsafe_marked_cacheable_functions["opsreg"]


EDITS = {"kernel": "101 102 103 201", "triton": "104 203 204", "reference": "202"}


@pytest.mark.parametrize(("route", "old"), [(r, n) for r, x in EDITS.items() for n in x.split()])
def test_an_edit_to_anything_that_the_op_runs_changes_the_key(load, route, old):
    assert key(load(), route) != key(load(old, "999"), route)


@pytest.mark.parametrize("route", ["kernel", "triton"])
def test_other_edits_do_not(load, route):
    assert key(load(), route) == key(load("105", "999"), route)


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module, "SLOPE", 5),
        lambda module: setattr(module, "TILES", SimpleNamespace(rows=lambda: 5)),
        lambda module: setattr(module.TILES, "ROWS", 5),
        lambda module: setattr(module.helpers.Tiles, "ROWS", 5),
        lambda module: setattr(module.helpers, "gain", lambda: 5),
        lambda module: module.helpers.TABLE["sm90"].reverse(),
    ],
)
def test_compiled_code_follows_a_change_in_the_live_process(load, traced, change):
    module, x = load(), torch.ones(1, requires_grad=True)
    compiled = traced(lambda x: module.op(x))

    def results(function):
        return (y := function(x)).item(), torch.autograd.grad(y, x)[0].item()

    before = results(compiled)
    module.helpers.unused = None
    with torch.compiler.set_stance("fail_on_recompile"):
        assert results(compiled) == before
    change(module)
    assert results(compiled) == results(module.op) != before


def test_what_the_collector_runs_is_not_taken_for_the_ops_code(name, traced, graphs):
    @opsreg.op(name)
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    scope = {"__name__": "users", "runs": []}
    exec(compile("def note(*_): runs.append(0)", "users.py", "exec"), scope)
    compiled, thresholds = traced(double), gc.get_threshold()
    gc.callbacks.append(scope["note"])
    gc.set_threshold(20, 10**6, 10**6)
    try:
        compiled(torch.ones(2))
        gc.collect(0)
        compiled(torch.ones(2))
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()
    assert len(graphs) == 1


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

    assert run()[:2] == ["306", "201"]
    assert run() == ["306", "201", "1"]
    assert run("101", "111")[:2] == ["316", "201"]
    assert run(OPSREG_ROUTE="reference")[:2] == ["202", "202"]
