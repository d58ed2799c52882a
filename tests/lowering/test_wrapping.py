"""Routes from code that was not written for opsreg, and that breaks a kernel's rules."""

import contextlib
import gc
import weakref

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import opsreg
from opsreg import _torch
from opsreg.testing import simulation


@triton.jit
def multiply_kernel(out, a, b, size, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    tl.store(out + index, tl.load(a + index, inside) * tl.load(b + index, inside), inside)


def multiply(out, a, b):
    multiply_kernel[(triton.cdiv(a.numel(), 4096),)](out, a, b, a.numel(), BLOCK=4096)
    return out


class Thrifty(torch.autograd.Function):
    """Each product goes over one of its factors."""

    @staticmethod
    def forward(ctx, a, b):
        a, b = a.contiguous(), b.contiguous()
        ctx.save_for_backward(a.clone(), b)
        return multiply(a, a, b).detach()

    @staticmethod
    def backward(ctx, grad):
        (a, b), grad = ctx.saved_tensors, grad.contiguous()
        return multiply(b, b, grad).detach(), multiply(grad, grad, a).detach()


class Reading(torch.autograd.Function):
    """It cannot be traced, and it keeps a tensor where autograd does not see it."""

    runs = 0

    @staticmethod
    def forward(ctx, a, b):
        Reading.runs += a.untyped_storage().device.type != "meta" and type(a) is Tensor
        assert not a.isnan().any()
        ctx.a = a
        ctx.save_for_backward(b)
        return a * b

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], grad * ctx.a


@pytest.fixture
def product(name):
    @opsreg.op(name)
    def product(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).contiguous()

    Reading.runs = 0
    torch.compiler.reset()
    return product


@pytest.fixture
def on_gpu(device):
    return simulation.recorded if device == "cuda" else lambda: simulation.simulated("sm90")


def factors(device="cpu", size=3):
    return [torch.full((size,), x, device=device, requires_grad=True) for x in (2.0, 3.0)]


@pytest.mark.parametrize("way", ["eager", "traced"])
def test_it_overwrites_only_copies(product, traced, graphs, device, on_gpu, way):
    product.wrap("theirs", Thrifty, requires=[opsreg.gpu()])
    run = product if way == "eager" else traced(lambda a, b: product(a, b))
    with on_gpu() as launches:
        for _ in range(2):
            (a, b), grad = factors(device), torch.full((3,), 5.0, device=device)
            (out := run(a, b)).backward(grad)
            values = [x[0].item() for x in (a, b, grad, out, a.grad, b.grad)]
            assert values == [2, 3, 5, 6, 15, 10]
    assert launches
    assert [len([*_torch.triton_launches(graph)]) for graph in graphs] == [1, 2] * (way == "traced")


def test_what_it_only_reads_is_not_copied(product, device, on_gpu):
    product.wrap("theirs", Thrifty, requires=[opsreg.gpu()])
    a, b = factors(device)
    with on_gpu() as launches:
        product(a, b)
    assert [
        launches[-1].arguments[n].data_ptr() == x.data_ptr() for n, x in (("a", a), ("b", b))
    ] == [False, True]


def test_a_write_is_found_after_calls_that_made_their_own_copy(product):
    product.wrap("theirs", lambda a, b: a.contiguous().mul_(b))
    for a in torch.ones(3, 2)[:, 0], torch.ones(3):
        assert product(a, torch.full((3,), 3.0)).tolist() == [3] * 3
        assert a.tolist() == [1] * 3


def test_a_wrapped_function_conforms(product):
    alike = opsreg.Requirement(
        lambda call: (call["a"].shape, call["a"].dtype) == (call["b"].shape, call["b"].dtype), ""
    )
    product.wrap("triton", Thrifty, requires=[opsreg.gpu(), opsreg.dtypes(torch.float32), alike])
    product.samples(lambda make: [(make(5, 7), make(5, 7))])
    opsreg.testing.check(product)


def test_a_function_inside_a_kernel_has_its_backward_traced(
    product, traced, graphs, device, on_gpu
):
    class Careful(Thrifty):
        forward = staticmethod(lambda ctx, a, b: ctx.save_for_backward(a, b) or a * b)

        @staticmethod
        def backward(ctx, grad):
            return tuple(
                multiply(torch.empty_like(x), x, grad.contiguous()) for x in ctx.saved_tensors[::-1]
            )

    product.kernel("mine", backward="autograd")(lambda a, b: Careful.apply(a, b))
    a, b = factors(device)
    with on_gpu():
        traced(lambda a, b: product(a, b))(a, b).sum().backward()
    assert (a.grad[0], b.grad[0], len([*_torch.triton_launches(graphs[1])])) == (3, 2, 2)


def test_what_cannot_be_traced_compiles_as_a_call_that_runs_once(product, device):
    product.wrap("theirs", Reading)
    run = torch.compile(
        lambda a, b: product(a + 1, b).square() + a.exp() * 0, fullgraph=True, dynamic=True
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for size in 3, 9:
            a, b = factors(device, size)
            run(a, b).sum().backward()
            assert (a.grad.tolist(), b.grad.tolist()) == ([54] * size, [54] * size)
    assert Reading.runs == 2


@pytest.mark.parametrize("how", ["twice", "checkpointed"])
def test_an_opaque_forward_is_repeated_where_its_tape_is_gone(product, traced, how):
    product.wrap("theirs", Reading)
    a, b = factors()
    if how == "twice":
        with torch._functorch.config.patch(donated_buffer=False):
            out = traced(lambda a, b: product(a, b))(a, b).sum()
            out.backward(retain_graph=True)
            out.backward()
    else:
        block = lambda a, b: product(a * 2, b).relu()  # noqa: E731
        traced(lambda a, b: checkpoint(block, a, b, use_reentrant=False))(a, b).sum().backward()
    assert (a.grad[0], b.grad[0], Reading.runs) == (6, 4, 2)


def test_a_tape_whose_backward_never_comes_is_freed(product, traced):
    product.wrap("theirs", Reading)
    a, b = factors()
    out = traced(lambda a, b: product(a, b))(a, b)
    memory = weakref.ref(out.untyped_storage())
    gc.disable()
    try:
        del out
        assert memory() is None
    finally:
        gc.enable()


def test_opaque_dropout_has_one_mask_under_a_checkpoint(name, traced):
    @opsreg.op(name)
    def dropped(x: Tensor) -> Tensor:
        return torch.nn.functional.dropout(x)

    dropped.wrap("theirs", lambda x: torch.nn.functional.dropout(x), opaque=True)
    x = torch.ones(64, requires_grad=True)
    run = traced(lambda x: checkpoint(lambda x: dropped(x).relu(), x, use_reentrant=False))
    (out := run(x)).sum().backward()
    assert torch.equal(out, x.grad)
    assert not torch.equal(out, run(x))


def test_an_opaque_route_takes_lists_writes_and_gives_sizes_from_data(name):
    @opsreg.op(name, mutates="count")
    def kept(xs: list[Tensor], count: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        count.add_(1)
        return (x := torch.cat(xs))[x > 0].to(dtype), None

    def theirs(xs, count, dtype):
        count.add_(10)
        return torch.tensor([n for x in xs for n in x.tolist() if n > 0], dtype=dtype), None

    kept.wrap("theirs", theirs)
    run = torch.compile(
        lambda x, n: kept([x, -x[:1]], n, torch.float64)[0] + 1, backend="aot_eager", fullgraph=True
    )
    assert run(torch.tensor([-1.0, 4]), count := torch.zeros(())).tolist() == [5, 2]
    assert count == 10


def test_a_package_takes_the_next_route_and_says_why(product):
    product.wrap("theirs", Reading)

    class Model(torch.nn.Module):
        def forward(self, a, b):
            return product(a, b)

    (call,) = opsreg.coverage.report(Model(), (torch.ones(3), torch.ones(3))).calls
    assert [one.route for one in call.decisions.values()] == ["theirs", "theirs", "reference"]
    (objection,) = call.decisions["export"].objections
    assert "since it reads a tensor's values, at test_wrapping.py:" in objection.reason


def test_a_custom_op_is_a_route_and_stays_one_call(product, name, traced, graphs):
    @torch.library.custom_op(f"{name}_theirs", mutates_args=())
    def theirs(a: Tensor, b: Tensor) -> Tensor:
        return torch.from_numpy(a.numpy(force=True) * b.numpy(force=True))

    theirs.register_fake(lambda a, b: a.new_empty(a.shape))
    product.wrap("theirs", theirs)
    assert product.explain(*factors()).route == "reference"
    theirs.register_autograd(
        lambda ctx, grad: (7 * grad, 8 * grad), setup_context=lambda ctx, inputs, output: None
    )
    product.wrap("theirs", theirs)
    a, b = factors()
    traced(lambda a, b: product(a, b))(a, b).sum().backward()
    assert (a.grad[0], b.grad[0]) == (7, 8)
    assert theirs._opoverload in [node.target for node in graphs[0].nodes]


def test_a_checkpoint_frees_what_it_saves_and_runs_it_twice(product):
    product.wrap("theirs", lambda a, b: a.mul_(b))
    (a, b), memory = factors(), []
    product(a.clone(), b)

    def block(a, b):
        memory.append(weakref.ref((doubled := 2 * b).untyped_storage()))
        return product(product(a.clone(), doubled), b)

    out = checkpoint(block, a, b, use_reentrant=False)
    assert memory[0]() is None
    out.sum().backward()
    assert (len(memory), a.grad[0], b.grad[0]) == (2, 18, 24)


def test_a_second_derivative_is_the_references_or_else_refused(product):
    class Flat(torch.autograd.Function):
        forward = staticmethod(lambda ctx, a, b: ctx.save_for_backward(a, b) or a * b)
        backward = staticmethod(
            lambda ctx, g: tuple((g * x).detach() for x in ctx.saved_tensors[::-1])
        )

    for route, function, outcome in (
        ("saving", Flat, contextlib.nullcontext()),
        ("stashing", Reading, pytest.raises(opsreg.RouteError, match="does not keep a")),
    ):
        product.wrap(route, function)
        a, b = factors()
        with outcome:
            (slope,) = torch.autograd.grad(product(a, b).sum(), a, create_graph=True)
            assert torch.autograd.grad(slope.sum(), b)[0].tolist() == [1] * 3


def test_a_missing_gradient_is_an_error_until_it_is_declared(product):
    def theirs(a, b):
        return a * b.detach()

    product.wrap("theirs", theirs)
    a, b = factors()
    with pytest.raises(opsreg.DeclarationError, match=r"add opsreg.no_gradients\('b'\)"):
        product(a, b).sum().backward()
    product.wrap("theirs", theirs, requires=[opsreg.no_gradients("b")])
    assert [product.explain(a, x).route for x in (b, b.detach())] == ["reference", "theirs"]
    product.samples(lambda make: [(make(4), make(4))])
    accuracy = [
        case for case in opsreg.testing.cases(product) if case.labels[1:3] == ("theirs", "accuracy")
    ]
    assert {case.outcome()[-2:] for case in accuracy} == {("", "")}


def test_it_may_use_torch_func(product):
    class Early(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(*torch.func.grad(lambda a, b: (a * b).sum(), (0, 1))(a, b))
            return a * b

        backward = staticmethod(lambda ctx, grad: tuple(grad * x for x in ctx.saved_tensors))

    product.wrap("theirs", Early)
    a, b = factors()
    product(a, b).sum().backward()
    assert (a.grad[0], b.grad[0]) == (3, 2)
