import pickle

import pytest
import torch
from expecttest import assert_expected_inline
from torch import Tensor

import opsreg
from opsreg import DeclarationError


def message(kind, function):
    with pytest.raises(kind) as caught:
        function()
    return str(caught.value)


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


def test_a_bad_declaration_is_named(name):
    def untyped(x):
        return x

    def listed(xs: list[Tensor], x: Tensor) -> Tensor:
        return x

    def counting(x: Tensor) -> int:
        return 1

    def declaring(function, **options):
        return message(DeclarationError, lambda: opsreg.op(name, **options)(function))

    messages = [
        message(DeclarationError, lambda: opsreg.op("no_namespace")),
        declaring(affine, autocast="half"),
        declaring(affine, keep_dtype="scale"),
        declaring(listed),
        declaring(counting),
    ]
    assert_expected_inline(
        "\n".join(messages).replace(name, "OP"),
        """\
name is 'no_namespace', but must be like 'mylib::my_op', in ASCII
autocast is 'half', but must be in ('lower', 'float32', 'promote')
OP names 'scale', which is not among x, bias
listed takes a list of tensors; name each instead
counting must return a Tensor, a fixed tuple of Tensors or None""",
    )
    assert "must have a type annotation" in declaring(untyped)


def test_a_bad_kernel_is_named(name):
    op = opsreg.op(name)(affine)

    def adding(forward=lambda x: x, kernel="k", **options):
        return message(DeclarationError, lambda: op.kernel(kernel, **options)(forward))

    messages = [
        adding(kernel="reference"),
        adding(requires=[opsreg.gpu]),
        adding(lambda y: y),
        adding(lambda bias: bias),
        adding(saves="bias"),
        adding(backward=lambda a, b, mean: a),
    ]
    assert_expected_inline(
        "\n".join(messages).replace(name, "OP"),
        """\
OP's kernel 'reference' needs a one-word name other than 'reference'
OP's kernel 'k': requires must hold Requirements, such as opsreg.gpu()
OP's kernel 'k' names 'y', which is not among x, bias, scale, needs_grad
OP's kernel 'k' must take the op's argument 'x'
OP's kernel 'k' saves 'bias', but that name is taken
the backward of OP's kernel 'k' names 'mean', which is not among x, bias, scale, x_shape, x_dtype, bias_shape, bias_dtype, needs_grad""",
    )
    assert op.routes == ["reference"]
