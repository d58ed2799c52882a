import pickle
import re
import runpy

import pytest
import torch
from torch import Tensor

import opsreg
from opsreg import DeclarationError


def affine(x: Tensor, bias: Tensor | None = None, *, scale: float = 2.0) -> tuple[Tensor, Tensor]:
    """Scales and shifts."""
    y = x * scale if bias is None else x * scale + bias
    return y, y.sum()


def test_a_reference_alone_is_an_op(name, traced):
    op, x = opsreg.op(name)(affine), torch.tensor([1.0, 2.0])
    assert (op.routes, op.__doc__) == (["reference"], "Scales and shifts.")
    by_dispatcher = getattr(torch.ops, name.split("::")[0]).op
    for call in (op, by_dispatcher, traced(op)):
        assert call(x)[0].tolist() == [2, 4]
        assert call(x, bias=x, scale=3.0)[1] == 12


def test_a_kernel_serves_only_the_optional_arguments_that_it_takes(name):
    op, x = opsreg.op(name)(affine), torch.ones(2)

    @op.kernel("plain")
    def _(x, scale):
        return -x, x.sum()

    assert op(x, scale=5.0)[0].tolist() == [-1, -1]
    assert op(x, x)[0].tolist() == [3, 3]
    assert [o.reason for o in op.explain(x, x).objections] == ["it needs bias to be None"]


@pytest.mark.parametrize("route", ["reference", "kernel"])
def test_an_op_can_write_in_place(name, traced, route):
    @opsreg.op(name, mutates="cache")
    def write(cache: Tensor, rows: Tensor, values: Tensor) -> None:
        cache[rows] = values

    @write.kernel("kernel")
    def _(cache, rows, values):
        cache.index_copy_(0, rows, values)

    for call in (write, traced(write)):
        cache = torch.zeros(3)
        with opsreg.pin(route, write):
            assert call(cache, torch.tensor([2]), torch.ones(1)) is None
        assert cache.tolist() == [0, 0, 1]


def test_autograd_notices_a_kernels_write(name):
    @opsreg.op(name, mutates="x")
    def clear(x: Tensor) -> None:
        x.zero_()

    @clear.kernel("unseen")
    def _(x):
        x.numpy().fill(0)

    x, weight = torch.ones(2), torch.ones(2, requires_grad=True)
    loss = (x * weight).sum()
    clear(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_user_can_add_a_kernel_to_our_op(monkeypatch):
    op, lengths = opsreg.ops.jagged_offsets, torch.tensor([3, 4])
    monkeypatch.setattr(op._entry, "kernels", op._entry.kernels)
    monkeypatch.setattr(op._entry, "prepared", {})
    assert op(lengths).tolist() == [0, 3, 7]

    @op.kernel("mine", requires=[opsreg.eager_cpu()])
    def _(lengths):
        return lengths.new_full((len(lengths) + 1,), -1)

    assert op.routes == ["mine", "triton", "reference"]
    assert op(lengths).tolist() == [-1, -1, -1]


def test_a_kernel_added_after_compiling_is_used(name, traced):
    op, x = opsreg.op(name)(affine), torch.ones(2)
    compiled = traced(lambda x: op(x)[0])
    assert compiled(x).tolist() == [2, 2]
    op.kernel("late")(lambda x: (x * 7, x.sum()))
    assert compiled(x).tolist() == [7, 7]


def test_only_the_same_code_may_declare_a_name_again(name, traced):
    def cell(factor):
        @opsreg.op(name)
        def scaled(x: Tensor) -> Tensor:
            return x * factor

        return scaled

    assert [traced(cell(factor))(torch.ones(())) for factor in (2, 3)] == [2, 3]
    with pytest.raises(DeclarationError, match=r"already declared by .*scaled"):
        opsreg.op(name)(affine)


def test_an_op_pickles_by_name():
    assert pickle.loads(pickle.dumps(opsreg.ops.hstu_attention)) is opsreg.ops.hstu_attention


def test_a_name_outside_ascii_is_refused():
    with pytest.raises(DeclarationError, match="in ASCII"):
        opsreg.op("mylib::größe")


HEAD = """import torch, triton, opsreg
from torch import Tensor
@opsreg.op(NAME)
def op(x: Tensor, bias: Tensor | None = None, heads: int = 1) -> Tensor:
    return x + 1
class Theirs(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x
"""
MISTAKES = {
    "@opsreg.op\ndef f(x: Tensor) -> Tensor: ...  #": 'write @opsreg.op("mylib::f")',
    "opsreg.op('plain')  #": "must be like 'mylib::my_op'",
    "opsreg.op(NAME, autocast='half')  #": "must be in ('lower', 'float32', 'promote')",
    "opsreg.op(NAME, jagged='x')  #": "must be like {'offsets': ('q', 'k')}",
    "@opsreg.op(NAME + '2', keep_dtype='xs')  #\ndef f(x: Tensor) -> Tensor: ...": "write 'x'",
    "@opsreg.op(NAME + '2')\ndef f(x: Tensor,\n y,  #\n) -> Tensor: ...": "such as `y: Tensor`",
    "@opsreg.op(NAME + '2')\ndef f(x: Tensor,\n y: dict,  #\n) -> Tensor: ...": "must be a Tensor, int",
    "@opsreg.op(NAME + '2')\ndef f(x: Tensor,\n *ys: Tensor,  #\n) -> Tensor: ...": "take a list[Tensor]",
    "@opsreg.op(NAME + '2', mutates='n')\ndef f(x: Tensor,\n n: int,  #\n) -> None: ...": "is in mutates",
    "@opsreg.op(NAME + '2')\ndef f(x: Tensor,\n) -> int: ...  #": "returning Tensor, Tensor | None",
    "@opsreg.op(NAME + '2')\ndef f(x: Tensor): ...  #": "returning Tensor, Tensor | None",
    "@opsreg.op(NAME + '2')\ndef f(x: Tensor) -> Tensor:  #\n return x, x\nf(torch.ones(1))": "returned (Tensor, Tensor), but the op's annotation says (Tensor)",
    "opsreg.op(NAME + '2')(Theirs)  #": "add this to it with op.wrap",
    "@op.kernel\ndef k(x): ...  #": 'needs a name first, such as "triton"',
    "op.kernel('reference')  #": "a one-word name other than 'reference'",
    "op.kernel('k', requires=opsreg.gpu())  #": "such as [opsreg.gpu()]",
    "op.kernel('k', requires=[opsreg.gpu])  #": "such as [opsreg.gpu()]",
    "op.kernel('k', requires=[opsreg.at_most('bais', 0, 8)])  #": "write 'bias'",
    "opsreg.dtypes('float16')  #": "write dtypes(torch.float32, torch.bfloat16)",
    "op.kernel('k', saves='bias')  #": "saves 'bias', but that name is taken",
    "op.kernel('k')(Theirs)  #": "add it with op.wrap",
    "@op.kernel('k')  #\n@triton.jit\ndef k(x): ...": "a function that allocates the outputs",
    "@op.kernel('k')\ndef k(x,\n head,  #\n): ...": "write 'heads'",
    "@op.kernel('k')\ndef k(bias): ...  #": "must take the op's argument 'x'",
    "def back(ctx, grad): ...  #\nop.kernel('k', backward=back)(lambda x: x)": "write (grad_0, ...)",
    "def back(grad,\n mean,  #\n): ...\nop.kernel('k', backward=back)(lambda x: x)": "names 'mean', which is not among x, bias, heads, x_shape",
    "@op.kernel('k')\ndef k(x):  #\n return x.sum()\nop(torch.ones(2))": "returned float32[] as output 0, but the op gives float32[2]",
    "@op.kernel('k')\ndef k(x):  #\n x + 1\nop(torch.ones(2))": "returned 0 values, but the op has 1",
    "@op.fake\ndef fake(x): ...  #": "must take (x, bias, heads)",
    "@op.samples\ndef samples(): ...  #": "must take (make)",
    "op.wrap('k', lambda y: y)  #": "names 'y', which is not among x, bias, heads",
    "op.shard('heads', {'x': 1})  #": "must be a dim or 'sum'",
    "op.shard('heads', {'q': 1}, outputs=1)  #": "names 'q', which is not among x, bias",
    "opsreg.tunable('my::k', op, space={'BLOCK': [8]})  #": "must be a @triton.jit function",
}


@pytest.mark.parametrize(("code", "advice"), MISTAKES.items(), ids=range(len(MISTAKES)))
def test_a_mistake_is_named_at_its_line_with_what_to_write(name, tmp_path, code, advice):
    """A comment marks the line. The message names it, or else the traceback ends there."""
    (path := tmp_path / "mine.py").write_text(text := HEAD + code)
    with pytest.raises(DeclarationError) as caught:
        runpy.run_path(str(path), {"NAME": name})
    frames = [entry.lineno + 1 for entry in caught.traceback if entry.path == path]
    line = [*frames, *map(int, re.findall(r'mine.py", line (\d+)', str(caught.value)))][-1]
    assert advice in str(caught.value)
    assert text.splitlines()[line - 1].endswith("#")


def test_a_function_that_takes_other_arguments_is_shown_at_its_forward(name):
    class Theirs(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x

    with pytest.raises(
        DeclarationError, match=r"(?s)\(ctx, x, bias, scale\).*def forward\(ctx, x\)"
    ):
        opsreg.op(name)(affine).wrap("theirs", Theirs)
