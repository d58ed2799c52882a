"""`opsreg check` passes working kernels, and fails each with a fault of a kind that users report.

A mutant is a working kernel's source with a few words replaced.
"""

import importlib.util

import pytest
import torch

from opsreg import testing
from opsreg.testing import suite

HEAD = """
import torch, triton, triton.language as tl, opsreg
from torch import Tensor
from torch.library import wrap_triton
from triton.language.extra import libdevice
from opsreg.ops.expect import FLOATS, INTEGERS, Shapes

memory = {}

@torch.library.custom_op("NAME_in_python", mutates_args=())
def in_python(x: Tensor) -> Tensor:
    return x.clone()

in_python.register_fake(torch.empty_like)
"""

DENSE = """
@opsreg.op("NAME", autocast="lower")
def op(x: Tensor, weight: Tensor, bias: Tensor | None = None, gain: float = 1.0) -> Tensor:
    y = gain * x * weight
    return (y if bias is None else y + bias).contiguous()

@op.fake
def _(x, weight, bias, gain):
    shapes = Shapes()
    shapes.expect("x", x, "rows width", FLOATS)
    shapes.expect("weight", weight, "width", "x")
    shapes.expect("bias", bias, "width", "x")
    return x.new_empty(x.shape)

op.samples(lambda make: [(make(7, 50), make(50), make(50), 0.5)])

@triton.jit
def kernel(x, weight, bias, out, rows, width, down, across, gain, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < width
    v = tl.load(x + row * down + column.to(tl.int64) * across, inside, 0).to(tl.float32)
    y = tl.cast(gain, tl.float32) * v * tl.load(weight + column, inside, 0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + column, inside, 0).to(tl.float32)
    tl.store(out + row * width + column, y, inside)

def scaled(x, weight, bias, gain):
    out, (rows, width) = x.new_empty(x.shape), x.shape
    bias = bias if bias is None else bias.contiguous()
    wrap_triton(kernel)[(rows,)](x, weight.contiguous(), bias, out, rows, width, *x.stride(), gain, BLOCK=64)
    return out

def backward(grad, x, weight, gain, needs_grad):
    grads = {"x": scaled(grad, weight, None, gain), "bias": grad.sum(0)}
    if "weight" in needs_grad:
        grads["weight"] = (gain * grad * x).sum(0)
    return grads

@op.kernel("triton", backward=backward, requires=[opsreg.gpu(), opsreg.at_most("x", -1, 64), opsreg.dtypes(torch.float32, torch.float16)])
def _(x, weight, bias, gain, needs_grad):
    return scaled(x, weight, bias, gain)
"""

JAGGED = """
@opsreg.op("NAME", jagged={"offsets": "x"})
def op(x: Tensor, offsets: Tensor) -> Tensor:
    row = torch.arange(x.shape[0], device=x.device)
    owns = (offsets[:-1, None] <= row) & (row < offsets[1:, None])
    return (x.where(owns[..., None], 0).sum(1) / 4).contiguous()

@op.fake
def _(x, offsets):
    shapes = Shapes()
    shapes.expect("x", x, "rows width", FLOATS)
    shapes.expect_offsets("offsets", offsets)
    return x.new_empty(shapes["batch"], x.shape[1])

op.samples(lambda make: [(make(12, 5), make.offsets(3, 0, 6, 1, start=1))])

@triton.jit
def kernel(x, offsets, out, rows, width, down, across):
    b, column = tl.program_id(0).to(tl.int64), tl.arange(0, 8)
    begin = tl.maximum(tl.load(offsets + b), 0)
    end = tl.minimum(tl.load(offsets + b + 1), rows)
    total = tl.zeros((8,), tl.float32)
    for first in range(begin, end, 4):
        row = first + tl.arange(0, 4)[:, None].to(tl.int64)
        tile = tl.load(x + row * down + column * across, (row < end) & (column < width), 0)
        total += tl.sum(tile, 0)
    tl.store(out + b * width + column, total / 4, column < width)

@op.kernel("triton", requires=[opsreg.gpu(), opsreg.at_most("x", -1, 8), opsreg.dtypes(torch.float32)])
def _(x, offsets):
    out = x.new_empty(offsets.shape[0] - 1, x.shape[1])
    wrap_triton(kernel)[(out.shape[0],)](x, offsets.contiguous(), out, *x.shape, *x.stride())
    return out
"""

TABLE = """
@opsreg.op("NAME", mutates="counts")
def op(counts: Tensor, keys: Tensor, ids: Tensor) -> None:
    counts.add_((keys[:, None] == ids).sum(1))

@op.fake
def _(counts, keys, ids):
    shapes = Shapes()
    for name, x, axis in ("counts", counts, "slots"), ("keys", keys, "slots"), ("ids", ids, "ids"):
        shapes.expect(name, x, axis, (torch.int64,))

@op.samples
def _(make):
    yield make.randint(1, 9, (4,)), make.integers(-1, 0, 2**63 - 1, 7), make.integers(7, -1, 0, 7, 2**32 + 7)

@triton.jit
def kernel(counts, keys, ids, count):
    slot, at = tl.program_id(0).to(tl.int64), tl.arange(0, 8)
    found = (tl.load(ids + at, at < count, 0) == tl.load(keys + slot)) & (at < count)
    tl.store(counts + slot, tl.load(counts + slot) + tl.sum(found.to(tl.int64)))

@op.kernel("triton", requires=[opsreg.gpu(), opsreg.at_most("ids", 0, 8), opsreg.contiguous("counts")])
def _(counts, keys, ids):
    wrap_triton(kernel)[(keys.shape[0],)](counts, keys.contiguous(), ids.contiguous(), ids.shape[0])
"""


def edited(source, *pairs):
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in source, old
        source = source.replace(old, new)
    return source


FORWARD = "    return scaled(x, weight, bias, gain)"
LAUNCH = "    wrap_triton(kernel)"
STORE = "    tl.store(out"
PACKED = edited(DENSE, "opsreg.gpu()", 'opsreg.gpu(), opsreg.contiguous("x")')
ROOT = edited(
    DENSE, "y = gain * x * weight", "y = gain * (x * x).sqrt() * weight", "* v *", "* tl.abs(v) *",
    "make(7, 50)", "make(7, 50, scale=1000)", "backward=backward, ", "", "torch.float32, torch.float16", "torch.float16",
)  # fmt: skip
MASKED = edited(
    DENSE, "y = gain * x * weight", "y = gain * x * weight - 1e9 * (x < -1)",
    STORE, "    y -= 1e9 * (v < -1)\n" + STORE, "backward=backward, ", "", ", torch.float16", "",
)  # fmt: skip
IN_FLOAT = edited(
    DENSE, "y = gain * x * weight", "y = (gain * (x.float() * 9 + 90).tanh().add(x.float() * 99).sin() * weight.float()).to(x.dtype)",
    "* v *", "* libdevice.sin(libdevice.tanh(v * 9 + 90) + v * 99) *", "backward=backward, ", "",
)  # fmt: skip
WORKING = {
    "dense": DENSE, "jagged": JAGGED, "table": TABLE, "contiguous": PACKED,
    "an overflowing reference": ROOT, "huge elements": MASKED, "float32 and libdevice": IN_FLOAT,
}  # fmt: skip

# By kind: the check that must fail, the working source, and pairs of old and new words.
MUTANTS = {
    "32-bit overflow": [
        ("overflow", DENSE, "tl.program_id(0).to(tl.int64)", "tl.program_id(0)"),
        ("many_rows", PACKED, "tl.program_id(0).to(tl.int64)", "tl.program_id(0)"),
        ("many_rows", DENSE, "[(rows,)]", "[(1, rows)]", "program_id(0)", "program_id(1)"),
        ("traces", JAGGED, "[(out.shape[0],)]", "[(1, out.shape[0])]", "program_id(0)", "program_id(1)"),
    ],
    "empty input": [
        ("few_rows", DENSE, "[(rows,)]", "[(rows * rows // rows,)]"),
        ("few_rows", DENSE, "grad.sum(0)", "grad.mean(0) * len(grad)"),
        ("empty", JAGGED, "total / 4", "total / (end - begin) * (end - begin) / 4"),
    ],
    "unwritten memory": [
        ("accuracy", DENSE, "y, inside)", "y, inside & (column < 48))"),
        ("accuracy", JAGGED, "4, column < width)", "4, (column < width) & (end > begin))"),
    ],
    "leaks between sequences": [
        ("leaks", JAGGED, "(row < end) &", "(row < rows) &", "tl.sum(tile, 0)", "tl.sum(tile * (row < end), 0)"),
        ("leaks", JAGGED, "total / 4", "total / 4 + 0 * tl.load(x + tl.maximum(end - 1, 0) * down)"),
    ],
    "strides": [
        ("strides", DENSE, " * across", ""),
        ("strides", DENSE, "weight.contiguous()", "weight"),
        ("strides", DENSE, "*x.stride()", "x.stride(0) or width, x.stride(1) or 1"),
    ],
    "odd widths": [
        ("edge_sizes", DENSE, '"x", -1, 64', '"x", -1, 65'),
        ("accuracy", DENSE, "column < width", "column < width // 8 * 8"),
    ],
    "fake differs from real": [
        ("fake", DENSE, FORWARD, FORWARD + ".T.contiguous().T"),
        ("accuracy", DENSE, FORWARD, FORWARD + "[:, :, None]"),
    ],
    "silent specialisation": [
        ("traces", DENSE, "[(rows,)]", "[(int(rows),)]"),
        ("traces", JAGGED, "*x.shape", "int(x.shape[0]), x.shape[1]"),
        ("few_rows", DENSE, "grad.sum(0)", "grad.squeeze().sum(0).expand(x.shape[1])"),
    ],
    "stale cache": [
        ("other_floats", DENSE, FORWARD, FORWARD.replace("gain", 'memory.setdefault("gain", gain)')),
        ("edge_sizes", DENSE, "rows, width, *x", 'rows, memory.setdefault("width", min(width, 50)), *x'),
    ],
    "graph breaks": [
        ("traces", DENSE, FORWARD, "    gain = gain if x.isfinite().all() else 0.0\n" + FORWARD),
        ("traces", JAGGED, "*x.shape", "len(x.tolist()[0]) * 0 + x.shape[0] if x.sum() else 0, x.shape[1]"),
    ],
    "dtype drift": [
        ("autocast", DENSE, "out, (rows, width) = x.new_empty(x.shape)", "out, (rows, width) = x.new_empty(x.shape).float()"),
        ("accuracy", DENSE, "tl.cast(gain, tl.float32) * v", "tl.cast(gain, tl.float32) * v.to(tl.float16)"),
    ],
    "batch-dependent results": [
        ("accuracy", JAGGED, "total / 4", "total / (rows / 2)"),
        ("few_rows", DENSE, STORE, "    y *= rows / 7\n" + STORE),
    ],
    "trial runs": [
        ("accuracy", TABLE, LAUNCH, '    for _ in range(memory.pop("trials", 1)):\n    ' + LAUNCH, "@op.fake", 'memory["trials"] = 2\n@op.fake'),
        ("empty", JAGGED, "total / 4", "total / 4 * (tl.load(offsets + 4) / tl.load(offsets + 4))"),
    ],
    "nondeterminism": [
        ("repeatable", DENSE, "column, y, inside)", "column, 0.0, inside)\n    tl.atomic_add(out + row * width + column, y, inside)"),
        ("repeatable", DENSE, FORWARD, FORWARD + " * (1 + 2e-7 * torch.rand_like(x))"),
        ("repeatable", DENSE, STORE, "    tl.store(x + row * down + column * across, v + 1, inside)\n" + STORE),
    ],
    "bad input accepted": [
        ("bad_arguments", DENSE, '    shapes.expect("weight", weight, "width", "x")\n', ""),
        ("bad_offsets", JAGGED, "tl.minimum(tl.load(offsets + b + 1), rows)", "tl.load(offsets + b + 1)"),
        ("bad_arguments", JAGGED, '"rows width", FLOATS', '"rows width ...", FLOATS'),
    ],
    "package fails at the server": [
        ("traces", DENSE, FORWARD, FORWARD.replace("(x,", "(in_python(x),")),
        ("traces", DENSE, FORWARD, "    gain = gain if type(x) is Tensor else 1.0\n" + FORWARD),
    ],
    "hash-table state": [
        ("accuracy", TABLE, "& (at < count)", "& (at < count) & (tl.load(keys + slot) != -1)"),
        ("accuracy", TABLE, "tl.sum(found", "tl.max(found"),
        ("accuracy", TABLE, "at < count, 0) ==", "at < count, 0).to(tl.int32) =="),
        ("accuracy", TABLE, " & (at < count)", ""),
    ],
    "wrapper cost": [
        ("many_rows", JAGGED, "*x.shape", "offsets[-1].item() if type(x) is Tensor else x.shape[0], x.shape[1]"),
        ("traces", DENSE, "out, rows, width, down", "out, rows: tl.constexpr, width, down"),
    ],
    "the training loop": [
        ("backward", DENSE, "    grads = {", "    grad = grad.clamp(-65504, 65504)\n    grads = {"),
        ("backward", DENSE, "    return grads", "    return {name: x.nan_to_num(0, 0, 0) for name, x in grads.items()}"),
        ("backward", DENSE, "(gain * grad * x).sum(0)", "grad.mul_(gain * x).sum(0)"),
        ("fewer_gradients", DENSE, 'if "weight" in needs_grad', 'if "x" in needs_grad'),
        ("fewer_gradients", DENSE, FORWARD, FORWARD + " * (1 if needs_grad else -1)"),
    ],
    "lost in storage": [
        ("backward", DENSE, FORWARD, '    memory["x"] = x\n' + FORWARD, "grad * x)", 'grad * memory["x"])'),
        ("accuracy", DENSE, "grad * x)", "grad * x.half())"),
    ],
    "stale state": [
        ("fresh_values", DENSE, FORWARD, "    weight = memory.setdefault(weight.data_ptr(), (weight, weight.clone()))[1]\n" + FORWARD),
        ("fresh_values", DENSE, FORWARD, "    return memory.setdefault(x.shape, torch.empty_like(x)).detach().copy_(scaled(x, weight, bias, gain))"),
    ],
    "a check that checked nothing": [
        ("accuracy", DENSE, FORWARD, "    return op._entry.reference(x, weight, bias, gain)", "scaled(grad, weight, None, gain)", "grad * weight * gain"),
        ("accuracy", ROOT, "tl.abs(v)", "(v * 0 - 7)"),
        ("accuracy", MASKED, "* v *", "* v * 1.001 *"),
        ("accuracy", IN_FLOAT, "v * 99", "v * 99.01"),
    ],
    "a peer's file half read": [
        ("accuracy", DENSE, FORWARD, FORWARD.replace("bias", "None")),
        ("accuracy", DENSE, '"bias": grad.sum(0)', '"bias": grad[1:].sum(0)'),
    ],
    "ordinary arguments": [
        ("other_floats", DENSE, FORWARD, FORWARD.replace("gain", "round(gain, 1)")),
        ("other_floats", DENSE, "tl.cast(gain, tl.float32)", "0.5"),
    ],
}  # fmt: skip

ON_A_GPU = torch.cuda.is_available()


def listed(mutants):
    return [
        pytest.param(*mutant[:2], mutant[2:], id=f"{kind} {n}")
        for kind, own in mutants.items()
        for n, mutant in enumerate(own)
    ]


@pytest.fixture
def declared(name, tmp_path):
    def declare(source):
        (path := tmp_path / "mutant.py").write_text((HEAD + source).replace("NAME", name))
        module = importlib.util.module_from_spec(
            importlib.util.spec_from_file_location("mutant", path)
        )
        module.__spec__.loader.exec_module(module)
        return module.op

    return declare


@pytest.mark.parametrize("kind", WORKING)
def test_a_working_kernel_holds(declared, kind):
    testing.check(declared(WORKING[kind]))


@pytest.mark.skipif(ON_A_GPU, reason="a mutant may read outside its tensors")
@pytest.mark.parametrize(("check", "source", "edits"), listed(MUTANTS))
def test_a_mutant_fails(declared, check, source, edits):
    cases = testing.cases(declared(edited(source, *edits)))
    case = next(case for case in cases if case.labels[1:3] == ("triton", check))
    fault = case.outcome().fault
    assert fault
    assert not fault.startswith(("NameError", "SyntaxError", "CompilationError")), fault


@pytest.mark.skipif(ON_A_GPU, reason="a GPU runs them")
@pytest.mark.parametrize(
    ("edits", "reason"),
    [
        (("torch.float32, torch.float16", "torch.bfloat16"), "lacks bfloat16"),
        (("* v *", "* libdevice.j0(v) *"), "lacks libdevice.j0"),
        (
            ("* v *", '* tl.inline_asm_elementwise("", "=f,f", [v], tl.float32, True, 1) *'),
            "inline_asm",
        ),
    ],
)
def test_a_kernel_that_cannot_run_here_never_holds(declared, edits, reason):
    cases = testing.cases(declared(edited(DENSE, *edits)))
    outcomes = [case.outcome() for case in cases if case.labels[1:3] == ("triton", "accuracy")]
    assert reason in "".join(suite.unjudged(outcomes))
    assert suite.tabulated(outcomes).popitem()[1][1] == ("accuracy", "not run")
