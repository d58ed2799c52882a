"""Lists of tensors, optional outputs, float8, sizes that depend on data, and backwards as ops."""

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor

import opsreg
from opsreg.testing import simulation

FLOAT8 = torch.float8_e4m3fn


@pytest.fixture(params=["eager", "traced"])
def way(request, traced):
    return lambda op: op if request.param == "eager" else traced(lambda *args: op(*args))


@pytest.fixture
def ran():
    return []


@pytest.fixture
def scaled(name, ran):
    @opsreg.op(name)
    def scaled(xs: list[Tensor], scale: Tensor, total: bool) -> tuple[list[Tensor], Tensor | None]:
        return [x * scale for x in xs], sum(x.sum() for x in xs) if total else None

    def backward(grads, grad_total, xs, scale, needs_grad):
        ran.append(needs_grad)
        extra = 0 if grad_total is None else grad_total
        own = sum((g * x).sum() for g, x in zip(grads, xs, strict=True))
        return {"xs": [g * scale + extra for g in grads], "scale": own}

    one_axis = opsreg.Requirement(lambda call: all(len(x.shape) == 1 for x in call["xs"]), "")
    is_scalar = opsreg.Requirement(lambda call: not call["scale"].shape, "")

    @scaled.kernel("mine", backward=backward, requires=[one_axis, is_scalar], replay=True)
    def _(xs, scale, total):
        return [scale * x for x in xs], torch.cat(xs).sum() if total else None

    return scaled


@pytest.mark.parametrize("total", [False, True])
def test_lists_and_optional_outputs_keep_the_kernel(scaled, ran, way, total):
    for count in 2, 2, 2, 3:  # The third call is a replay.
        xs = [torch.full((n + 2,), 2.0, requires_grad=n > 0) for n in range(count)]
        outputs, summed = way(scaled)(xs, scale := torch.tensor(3.0, requires_grad=True), total)
        assert [x.tolist() for x in outputs] == [[6] * len(x) for x in xs]
        assert summed == 2 * sum(map(len, xs)) if total else summed is None
        (outputs[1].sum() + (summed if total else 0)).backward()
        assert (xs[0].grad, xs[1].grad.tolist(), scale.grad) == (None, [3 + total] * 3, 6)
    assert set(ran) == {("xs", "scale")}


def test_an_op_with_lists_conforms(scaled):
    scaled.samples(lambda make: [([make(5), make(3)], make(1)[0], True)])
    opsreg.testing.check(scaled)


def test_a_list_has_a_second_derivative(scaled):
    x, scale = torch.ones(2, requires_grad=True), torch.tensor(3.0, requires_grad=True)
    (slope,) = torch.autograd.grad(scaled([x, x], scale, False)[0][1].sum(), x, create_graph=True)
    assert torch.autograd.grad(slope.sum(), scale)[0] == 2


def test_a_bad_member_of_a_list_is_named(scaled):
    with pytest.raises(opsreg.ArgumentError, match=r"xs is of type list, but must be List\[Tensor"):
        scaled([torch.ones(1), 2], torch.ones(()), True)
    with pytest.raises(opsreg.ArgumentError, match=r"xs\[1\] is on meta and xs\[0\] on cpu"):
        scaled([torch.ones(1), torch.ones(1, device="meta")], torch.ones(()), True)


def test_a_list_may_be_written_in_place(name, way):
    @opsreg.op(name, mutates="weights")
    def step(weights: list[Tensor], grads: list[Tensor]) -> None:
        for weight, grad in zip(weights, grads, strict=True):
            weight.sub_(grad)

    step.kernel("doubled")(
        lambda weights, grads: torch._foreach_sub_(weights, grads, alpha=2) and None
    )
    weights = [torch.ones(2), torch.ones(1)]
    way(step)(weights, [torch.ones(2), torch.ones(1)])
    assert torch.cat(weights).tolist() == [-1] * 3


@triton.jit
def scale_kernel(x, scale, out, size, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(x + index, index < size).to(tl.float32) * tl.load(scale).to(tl.float32)
    tl.store(out + index, y.to(out.dtype.element_ty), index < size)


def test_an_op_on_float8_conforms_and_autocast_leaves_it(name):
    @opsreg.op(name, autocast="lower", keep_dtype="scale")
    def rescaled(x: Tensor, scale: Tensor, narrow: bool) -> Tensor:
        y = x.float() * scale.float().reshape(())
        return y.to(FLOAT8 if narrow else scale.dtype).contiguous()

    kinds = opsreg.dtypes(FLOAT8, torch.float32)

    @rescaled.kernel("triton", requires=[opsreg.gpu("sm89"), kinds])
    def _(x, scale, narrow):
        out = x.new_empty(x.shape, dtype=FLOAT8 if narrow else scale.dtype)
        scale_kernel[(triton.cdiv(x.numel(), 4096),)](x.contiguous(), scale, out, x.numel(), 4096)
        return out

    rescaled.samples(lambda make: [(make(9, 7).to(FLOAT8), make(1), n) for n in (True, False)])
    opsreg.testing.check(rescaled)
    with torch.autocast("cpu"), simulation.interpreted() as launches:
        rescaled(torch.ones(2).to(FLOAT8), torch.ones(1), False)
    assert launches[0].arguments["x"].dtype == FLOAT8


@pytest.fixture(params=["no fake", "fake"])
def positive(request, name, ran):
    @opsreg.op(name)
    def positive(x: Tensor) -> Tensor:
        return x[x > 0]

    if request.param == "fake":
        positive.fake(lambda x: x.new_empty(opsreg.dynamic_size(x.numel())))

    @positive.kernel(
        "counting", backward=lambda grad, x: torch.zeros_like(x).masked_scatter(x > 0, grad)
    )
    def _(x):
        ran.append(True)
        order = (x > 0).flatten().int().argsort(descending=True, stable=True)
        count = (x > 0).sum().item()
        return x.flatten()[order[torch.arange(count, device=x.device)]]

    return positive


@pytest.mark.parametrize("route", ["counting", "reference"])
def test_a_size_may_depend_on_data(positive, route, ran):
    graphs = []

    def backend(module, inputs):
        graphs.append(module)
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    def model(x):
        return 2 * positive(x + 1)

    torch.compiler.reset()
    with opsreg.pin(route, positive):
        for run in model, torch.compile(model, backend=backend):  # Without `fullgraph`.
            for values, due in ([1.0, -3, 2], [4, 6]), ([-2.0, -3, 0], [2]):
                (out := run(x := torch.tensor(values, requires_grad=True))).sum().backward()
                assert (out.tolist(), x.grad.tolist()) == (due, [2 * (n > -1) for n in values])
    assert (len(graphs), bool(ran)) == (1, route == "counting")


def test_the_report_finds_a_wait_there_and_no_break(positive):
    class Model(torch.nn.Module):
        def forward(self, x):
            return positive(x)

    with opsreg.pin("reference"):
        found = opsreg.coverage.report(Model(), (torch.ones(3),))
    assert (len(found.host_syncs), found.graph_breaks, found.blockers) == (1, (), ())


def test_an_op_whose_size_depends_on_data_conforms(positive):
    positive.samples(lambda make: [make(6, 5)])
    for case in opsreg.testing.cases(positive):
        assert not case.outcome().fault or case.labels[2] == "bad_arguments", case.outcome()


def test_a_wrong_dtype_is_still_found_where_a_size_depends_on_data(positive):
    positive.kernel("wrong")(lambda x: x[x > 0].double())
    with pytest.raises(opsreg.DeclarationError, match=r"returned float64\[1\] as output 0"):
        positive(torch.ones(1))


def test_a_backward_that_is_an_op_gives_second_derivatives_on_kernels(name, ran):
    @opsreg.op(f"{name}_backward")
    def slope(grad: Tensor, x: Tensor) -> Tensor:
        return 3 * x**2 * grad

    def curvature(outer, grad, x):
        ran.append("second")
        return 3 * x**2 * outer, 6 * x * grad * outer

    @slope.kernel("mine", backward=curvature)
    def _(grad, x):
        ran.append("first")
        return (3 * x**2 * grad).detach()

    @opsreg.op(name)
    def cube(x: Tensor) -> Tensor:
        return x**3

    cube.kernel("mine", backward=slope, replay=True)(lambda x: x**3)
    for _ in range(3):
        ran.clear()
        (first,) = torch.autograd.grad(
            cube(x := torch.tensor(2.0, requires_grad=True)), x, create_graph=True
        )
        assert (first, torch.autograd.grad(first, x)[0], ran) == (12, 12, ["first", "second"])
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    (jacobian,) = torch.autograd.grad(cube(x), x, torch.eye(2), is_grads_batched=True)
    assert jacobian.tolist() == [[3, 0], [0, 12]]
