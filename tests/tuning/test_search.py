import pytest
import torch
import triton
from torch import Tensor

import opsreg
from opsreg import targets
from opsreg.kernels import tables
from opsreg.launching import launch
from opsreg.nn import HSTUConfig, HSTUStack
from opsreg.testing import simulation
from opsreg.tuning import calls, search
from opsreg.tuning.building import Builder

SM90 = targets.named("sm90")
KERNEL = """
import triton
import triton.language as tl

@triton.jit
def kernel(x, out, size, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 16)
    if BLOCK == 256:
        square = tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :]
        acc = tl.zeros((128, 128), tl.float32)
        for step in tl.range(size, num_stages=5):
            acc += tl.dot(tl.load(x + step * 128 + square), tl.load(out + step * 128 + square))
        tl.store(out + square, acc)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(x + index, index < size) * 2, index < size - (BLOCK == 64))
"""


@pytest.fixture
def op(name, tmp_path, monkeypatch):
    """Of its blocks, 16 does not compile, 64 leaves an element unwritten and 256 is too large."""
    (tmp_path / "doubling.py").write_text(KERNEL)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(tables, "TUNABLES", dict(tables.TUNABLES))
    from doubling import kernel

    space = {"block": (8, 16, 32, 64, 128, 256)}
    tunable = tables.Tunable(
        "double", kernel, ("bytes",), space, lambda target, **key: {"block": 8}
    )

    @opsreg.op(name)
    def double(x: Tensor) -> Tensor:
        return 2 * x

    @double.kernel("triton", requires=[opsreg.gpu()])
    def _(x):
        block, out = tunable.choose(SM90, bytes=4)["block"], x.new_empty(x.shape)
        launch(kernel, (triton.cdiv(len(x), block),), x, out, len(x), BLOCK=block, num_warps=8)
        return out

    double.workloads(lambda make: [{"x": make(size).detach().float()} for size in (100, 300)])
    return double


def test_the_fastest_right_configuration_wins(op):
    def timer(launches, repeats):
        (one,) = launches
        return {8: 3.0, 32: 2.0, 64: 1.0, 128: 2.5}[one.arguments["BLOCK"]]

    with Builder(SM90, 2) as builder, simulation.simulated("sm90"):
        (found,) = search.prepare(list(calls.of_op(op._entry, "cpu")), SM90, builder)
        best = search.conclude(found, timer)
    assert (str(found), best.config, best.times) == ("double for bytes=4", {"block": 32}, [2, 2])
    rejections = {c.config["block"]: c.rejection for c in found.candidates if c.rejection}
    assert rejections == {
        16: "does not compile: CompileTimeAssertionFailure",
        64: "wrong",
        256: "too large",
    }


@pytest.mark.parametrize("training", [False, True])
def test_a_model_gives_each_distinct_call_once(training):
    class Model(HSTUStack):
        def forward(self, x, lengths):
            return super().forward(x, opsreg.ops.jagged_offsets(lengths), max_len=5)

    model = Model(HSTUConfig.nvidia(width=8, heads=1, qk_width=8, v_width=8, divisor=5), layers=3)
    with simulation.interpreted():
        found = calls.of_model(model.train(training), (torch.randn(5, 8), torch.tensor([5])))
        results = found[1].run()
    assert [w.entry.name for w in found] == [
        "opsreg::jagged_offsets",
        "opsreg::hstu_attention_layer",
    ]
    assert len(results) == (8 if training else 1)
