"""The suite bites: a kernel with one deliberate fault fails the check that is there for it."""

import contextlib

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor

import opsreg
from opsreg import testing
from opsreg.launching import launch
from opsreg.ops.expect import FLOATS, INTEGERS, Shapes
from opsreg.ops.jagged.rows import locate


# fmt: off
@triton.jit
def double_kernel(
    x, out, offsets, stride, step, rows, batch, width, FAULT: tl.constexpr, BLOCK: tl.constexpr,
):
    # fmt: on
    row = tl.program_id(0) + tl.program_id(1)
    if FAULT != "32-bit addresses":
        row = row.to(tl.int64)
    if FAULT == "ignores strides":
        step = 1
    column = tl.arange(0, BLOCK)
    first, end = tl.load(offsets), tl.load(offsets + batch)
    if FAULT == "trusts offsets":
        tl.load(x + (tl.maximum(end, 1) - 1) * stride)
    inside = (row >= first) & (row < end)
    y = 2 * tl.load(x + row * stride + column * step, inside & (column < width), other=0.0)
    if FAULT == "slightly off":
        y *= 1.00001
    if FAULT == "reads its neighbour":
        y += 0.0 * tl.load(x + (row + 1) * stride, inside & (row + 1 < rows), other=0.0)
    if FAULT == "writes its input":
        tl.store(x + row * stride + column * step, y, inside & (column < width))
    written = column < width
    if FAULT == "skips spare rows":
        written &= inside
    if FAULT == "atomics":
        tl.store(out + row * width + column, 0.0, written)
        tl.atomic_add(out + row * width + column, y, written)
    else:
        tl.store(out + row * width + column, y, written)


def declare(name, fault):
    @opsreg.op(name, jagged={"offsets": "x"})
    def double(x: Tensor, offsets: Tensor) -> Tensor:
        return torch.where(locate(offsets, x.shape[0])[2][:, None], 2 * x, 0).contiguous()

    @double.fake
    def _(x, offsets):
        shapes = Shapes()
        if fault != "a lax fake":
            shapes.expect("x", x, "rows width", FLOATS)
        shapes.expect("offsets", offsets, "entries", INTEGERS)
        return x.new_empty(x.shape)

    def forward(x, offsets):
        rows = int(x.shape[0]) if fault == "specialises" else x.shape[0]
        if fault == "falls back":
            return double._entry.reference(x, offsets)
        out, width = x.new_empty(x.shape), int(x.shape[1])
        launch(
            double_kernel, (1, rows) if fault == "rows on the second axis" else (rows,),
            x, out, offsets.contiguous(), *x.stride(), rows, offsets.shape[0] - 1, width,
            FAULT=fault, BLOCK=8,
        )  # fmt: skip
        return out.T.contiguous().T if fault == "another layout" else out

    def backward(grad, offsets):
        return double._entry.reference(grad, offsets) * (1.01 if fault == "wrong gradient" else 1)

    requires = [opsreg.gpu(), opsreg.dtypes(torch.float32), opsreg.at_most("x", 1, 8)]
    double.kernel("triton", requires=requires, backward=backward)(forward)
    double.samples(lambda make: [(make(9, 5), make.offsets(3, 0, 4, start=1))])
    return double


def only(op, check):
    (case,) = [case for case in testing.cases(op) if f"-triton-{check}-" in str(case)]
    return case


def test_the_right_kernel_passes(name):
    op = declare(name, "none")
    testing.check(op)
    assert len(testing.cases(op)) > 20


@pytest.mark.parametrize(
    ("fault", "check", "message"),
    [
        ("slightly off", "accuracy", "output 0 is off by"),
        ("wrong gradient", "accuracy", "the gradient of x is off by"),
        ("skips spare rows", "accuracy", "off by nan"),
        ("skips spare rows", "empty", "off by nan"),
        ("falls back", "accuracy", "launched nothing"),
        ("falls back", "traces", "no Triton launch"),
        ("ignores strides", "strides", "with transposed inputs"),
        ("another layout", "fake", "but the fake gives"),
        ("reads its neighbour", "leaks", "NaN in sequence"),
        ("writes its input", "repeatable", "it wrote to x"),
        ("a lax fake", "bad_arguments", "x with one axis more"),
        ("rows on the second axis", "traces", "can pass 65535"),
        ("specialises", "traces", "Constraints violated"),
    ],
)
def test_a_fault_is_caught(name, fault, check, message):
    with pytest.raises(Exception, match=message):
        only(declare(name, fault), check).run()


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter watches memory")
@pytest.mark.parametrize(
    ("fault", "check", "message"),
    [
        ("32-bit addresses", "overflow", "goes outside its tensors"),
        ("trusts offsets", "bad_offsets", "goes outside its tensors"),
        ("atomics", "repeatable", "float atomics in deterministic mode"),
    ],
)
def test_a_fault_in_memory_is_caught(name, fault, check, message):
    with pytest.raises(Exception, match=message):
        only(declare(name, fault), check).run()


@pytest.mark.parametrize(
    ("rate", "one_mask", "message"),
    [(0.6, True, "rate is off"), (0.3, False, "not that of the forward's")],
)
def test_wrong_dropout_is_caught(name, rate, one_mask, message):
    @opsreg.op(name, dropout="p")
    def drop(x: Tensor, p: float = 0.0) -> Tensor:
        return torch.nn.functional.dropout(x, p).clone()

    def mask(x):
        return torch.nn.functional.dropout(torch.ones_like(x), rate)

    @drop.kernel("triton", backward=lambda g, kept: g * (kept if one_mask else mask(g)), saves="kept")
    def _(x, p):
        kept = mask(x)
        return x * kept, kept

    drop.samples(lambda make: [make(30, 30)])
    with pytest.raises(AssertionError, match=message):
        only(drop, "dropout").run()


@triton.jit
def vast_kernel(x, out, steps):
    square = tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :]
    acc = tl.zeros((128, 128), tl.float32)
    for step in range(steps):
        acc += tl.dot(tl.load(x + step * 16384 + square), tl.load(out + step * 16384 + square))
    tl.store(out + square, acc)


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU the kernel is run, not built")
def test_a_tile_too_large_for_a_card_is_caught(name):
    @opsreg.op(name)
    def same(x: Tensor) -> Tensor:
        return x.clone()

    @same.kernel("triton", requires=[opsreg.gpu()])
    def _(x):
        out = torch.empty_like(x)
        launch(vast_kernel, (1,), x, out, 2, num_stages=5, num_warps=8)
        return out

    same.samples(lambda make: [make(256, 128)])
    with pytest.raises(AssertionError, match="bytes of shared memory, and sm80 has 166912"):
        only(same, "builds").run()


def in_whole_blocks(x, block=16):
    return x[:, : x.shape[1] // block * block].sum(1)


@pytest.mark.parametrize(
    ("kernel", "requires", "check", "message"),
    [
        (lambda x: x[:, :1024].sum(1), [opsreg.at_most("x", 1, 1024)], "edge_sizes", None),
        (lambda x: x[:, :1024].sum(1), [opsreg.at_most("x", 1, 1025)], "edge_sizes", "= 1025"),
        (lambda x: x[:, :1024].sum(1), [], "edge_sizes", r"x.shape\[1\] = 16387"),
        (lambda x: x[:99].sum(1), [opsreg.Requirement(lambda c: c["x"].shape[0] < 101, "")], "edge_sizes", r"x.shape\[0\] = 100"),
        (lambda x: in_whole_blocks(x), [opsreg.multiple_of("x", 1, 16)], "edge_sizes", None),
        (lambda x: in_whole_blocks(x), [opsreg.multiple_of("x", 1, 8)], "edge_sizes", "= 8,"),
        (lambda x: x.flip(1).sum(1), [], "float64", None),
        (lambda x: x.float().sum(1).to(x.dtype), [], "float64", "accept float64"),
    ],
)  # fmt: skip
def test_a_kernel_that_claims_more_than_it_can_do_is_caught(name, kernel, requires, check, message):
    @opsreg.op(name)
    def total(x: Tensor) -> Tensor:
        return x.sum(1)

    total.kernel("triton", requires=requires)(kernel)
    total.samples(lambda make: [make(3, 32)])
    with pytest.raises(AssertionError, match=message) if message else contextlib.nullcontext():
        only(total, check).run()


def test_a_spelling_that_means_something_else_is_caught(name):
    op = declare(name, "none")
    op.spelling(lambda x, offsets: 2 * x)
    with pytest.raises(AssertionError, match="spelling 1 differs from the reference in output 0"):
        next(case for case in testing.cases(op) if "spellings" in str(case)).run()


@pytest.mark.full
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, `compiles` does this")
def test_a_reference_that_inductor_cannot_write_for_a_gpu_is_caught(name, monkeypatch):
    from torch._inductor.codegen.triton import TritonKernelOverrides

    @opsreg.op(name)
    def wave(x: Tensor) -> Tensor:
        return x.sin()

    wave.samples(lambda make: [make(3, 32)])
    cases = {case.labels[2]: case for case in testing.cases(wave, full=True)}
    assert not cases["schedules"].outcome().fault
    monkeypatch.setattr(TritonKernelOverrides, "cos", None)  # Only the backward needs it.
    assert "is not callable" in cases["schedules"].outcome().fault
    assert not cases["compiles"].outcome().fault


def test_check_lists_every_fault(name):
    with pytest.raises(AssertionError, match=r"(?s)triton-accuracy-0.*triton-strides-0"):
        testing.check(declare(name, "wrong gradient"))


def test_an_op_that_cannot_be_checked_says_so(name):
    op = declare(name, "none")
    op.kernel("never", requires=[opsreg.at_most("x", 0, 0)])(lambda x, offsets: x)
    with pytest.raises(opsreg.DeclarationError, match="accepts none of the op's samples"):
        testing.cases(op)
    op.samples(lambda make: [])
    with pytest.raises(opsreg.DeclarationError, match="has no samples"):
        testing.cases(op)


def test_a_reference_may_multiply_a_cast_tensor_by_a_float32_one(name):
    @opsreg.op(name)
    def mixed(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x.float() @ weight

    mixed.kernel("same")(lambda x, weight: x.float() @ weight)
    mixed.samples(lambda make: [(make(3, 4), make(4, 2).float())])
    accuracy = [case for case in opsreg.testing.cases(mixed) if case.labels[2] == "accuracy"]
    assert {case.outcome()[-2:] for case in accuracy} == {("", "")}
