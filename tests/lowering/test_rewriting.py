import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import opsreg
from opsreg import _torch, targets
from opsreg._torch import backends
from opsreg.lowering import rewriting
from opsreg.testing import simulation


@pytest.fixture
def op(name):
    """Its kernel is plain PyTorch that is 100 too high, so a result shows whether it ran."""

    @opsreg.op(name)
    def scaled_norm(x: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6) -> Tensor:
        y = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)
        return y if weight is None else y * weight

    @scaled_norm.kernel("marked", backward="autograd", requires=[opsreg.at_most("x", -1, 16)])
    def _(x, weight, eps):
        return scaled_norm.__wrapped__(x, weight, eps=eps) + 100

    scaled_norm.samples(lambda make: [(make(3, 5), make(5))])
    return scaled_norm


def rewritten(function, names=None, graphs=None, **options):
    """`function` through the pass, and then as far as Inductor. `names` lists the ops put in."""
    torch.compiler.reset()
    graph_pass = opsreg.rewriting()["pre_grad_custom_pass"]

    def backend(module, inputs):
        graph_pass(module.graph)
        module.recompile()
        found = (n.target.name() for n in module.graph.nodes if _torch.is_operator(n.target))
        (names if names is not None else []).extend(n for n in found if "aten" not in n)
        return backends.collecting([] if graphs is None else graphs)(module, inputs)

    return torch.compile(function, backend=backend, **options)


def norm(x, eps=1e-6, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + eps)


def reused(x, w):
    mean = x.pow(2).mean(-1, keepdim=True)
    return x * torch.rsqrt(mean + 1e-6) + mean


def written_between(x, w):
    x = x.detach().clone()
    scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    x[0] = 3
    return x * scale + w


def written_inside(x, w):
    x = x.detach()
    scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    scale[1:].mul_(2)
    return x * scale + w


def partly_frozen(x, w):
    with torch.no_grad():
        scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    return x * scale


def frozen_copy(x, w):
    with torch.no_grad():
        copy = x.clone()
    return x * torch.rsqrt(copy.pow(2).mean(-1, keepdim=True) + 1e-6)


SAME = {
    "as declared": lambda x, w: norm(x) * w,
    "without the weight": lambda x, w: norm(x) + w,
    "another eps": lambda x, w: norm(x, 0.25) * w,
    "respelt": lambda x, w: w * ((x * x).mean(dim=1, keepdim=True).add(1e-6).rsqrt() * x),
    "another rank": lambda x, w: norm(x.view(2, -1, 8)) * w,
    "after a write": lambda x, w: norm(x.sin().relu_()) * w,
    "across a break": lambda x, w: (torch._dynamo.graph_break(), norm(x))[1] + w,
}
OTHER = {
    "another axis": lambda x, w: norm(x, dim=0) * w,
    "another power": lambda x, w: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6),
    "a sum": lambda x, w: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-6),
    "no kept axis": lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-6),
    "another tensor": lambda x, w: x.T * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
    "rounded inside": lambda x, w: x * torch.rsqrt(x.pow(2).half().float().mean(-1, True) + 1e-6),
    "detached inside": lambda x, w: x * torch.rsqrt(x.detach().pow(2).mean(-1, True) + 1e-6),
    "too wide for the kernel": lambda x, w: norm(x.reshape(2, -1)),
    **{
        f.__name__: f for f in (reused, written_between, written_inside, partly_frozen, frozen_copy)
    },
}


@pytest.mark.parametrize("case", [*SAME, *OTHER])
def test_only_the_very_formula_is_rewritten(op, case):
    function = (SAME | OTHER)[case]
    x, w = torch.randn(8, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    got, expected = rewritten(function)(x, w), function(x, w)
    torch.testing.assert_close(got - 100 * (case in SAME), expected, atol=1e-4, rtol=1e-4)
    grads = (torch.autograd.grad(y.sum(), (x, w), materialize_grads=True) for y in (got, expected))
    torch.testing.assert_close(*grads)


def test_a_constant_of_the_formula_must_be_the_same(name):
    @opsreg.op(name)
    def quick_gelu(x: Tensor) -> Tensor:
        return x * torch.sigmoid(1.702 * x)

    quick_gelu.kernel("marked")(lambda x: x * 0)
    quick_gelu.samples(lambda make: [make(3)])
    x = torch.ones(4)
    assert not rewritten(lambda x: x * torch.sigmoid(1.702 * x))(x).any()
    assert rewritten(lambda x: x * torch.sigmoid(1.7 * x))(x).all()


def test_a_listed_spelling_is_found_too(op):
    function, x = lambda x: x / (x.pow(2).mean(-1, keepdim=True) + 0.5).sqrt(), torch.randn(3, 4)
    assert rewritten(function)(x).max() < 50
    op.spelling(lambda x, eps: x / torch.sqrt(x.square().mean(-1, keepdim=True) + eps))
    torch.testing.assert_close(rewritten(function)(x), function(x) + 100)


def test_dynamic_sizes_stay_dynamic(op):
    graphs = []
    compiled = rewritten(lambda x: norm(x.view(x.shape[0], -1)), graphs=graphs, dynamic=True)
    for rows in (3, 9, 40):
        x = torch.randn(rows, 2, 4)
        torch.testing.assert_close(compiled(x), norm(x.flatten(1)) + 100)
    assert len(graphs) == 1


def test_a_float_that_varies_is_never_frozen(op):
    compiled, x = rewritten(norm, dynamic=True), torch.randn(3, 4)
    for eps in (0.5, 0.25, 0.5, 2.0):
        torch.testing.assert_close(compiled(x, eps), norm(x, eps) + 100)


class Stages(nn.Module):
    """HSTU's dense stages as people write them, around a stand-in for attention."""

    def __init__(self, dropout=0.0, silu_all=True):
        super().__init__()
        self.norm, self.uvqk = nn.LayerNorm(24, eps=1e-4), nn.Linear(24, 2 * (2 * 8 + 2 * 16))
        self.output_norm, self.output = nn.LayerNorm(32), nn.Parameter(torch.randn(96, 24) / 9)
        self.dropout, self.silu_all = nn.Dropout(dropout), silu_all

    def forward(self, x):
        z = self.uvqk(self.norm(x))
        u, v, q, k = (F.silu(z) if self.silu_all else z).split([32, 32, 16, 16], dim=-1)
        u = u if self.silu_all else F.silu(u)
        q, k, v = q.view(-1, 2, 8), k.view(-1, 2, 8), v.view(z.size(0), 2, 16)
        attention = ((q * k).sum(-1, keepdim=True) * v).flatten(1)
        y = torch.cat([u, attention, self.output_norm(attention) * u], dim=1)
        return torch.addmm(x, self.dropout(y), self.output)


BOTH = ["opsreg::hstu_uvqk", "opsreg::hstu_output"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_hstus_dense_stages_keep_their_values_and_gradients(device, dynamic):
    model = nn.Sequential(Stages(), Stages(silu_all=False)).to(device)
    x, names, graphs = torch.randn(11, 24, device=device, requires_grad=True), [], []
    as_on_gpu = contextlib.nullcontext() if device == "cuda" else simulation.simulated("sm90")
    with as_on_gpu, opsreg.pin("triton"):
        got = rewritten(model, names, graphs, dynamic=dynamic)(x)
        grads = torch.autograd.grad(got.sin().sum(), [x, *model.parameters()])
    expected = model(x)
    assert names[-4:] == 2 * BOTH
    assert all(list(_torch.triton_launches(graph)) for graph in graphs)
    expected_grads = torch.autograd.grad(expected.sin().sum(), [x, *model.parameters()])
    torch.testing.assert_close((got, grads), (expected, expected_grads), atol=2e-4, rtol=2e-4)


@pytest.mark.gpu
def test_hstus_dense_stages_run_on_their_kernels_compiled_and_packaged(tmp_path):
    model = nn.Sequential(Stages(), Stages(silu_all=False)).cuda()
    x = torch.randn(300, 24, device="cuda", requires_grad=True)

    def results(run, x, leaves=()):
        out = run(x)
        return out, *(torch.autograd.grad(out.sin().sum(), [x, *leaves]) if leaves else ())

    def on_kernels(*args):
        results(*args)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            got = results(*args)
            torch.cuda.synchronize()
        assert sum(e.name.startswith("_norm_forward_kernel") for e in profile.events()) == 4
        return got

    wide = copy.deepcopy(model).double()
    rounded = results(model, x, [*model.parameters()])
    exact = results(wide, x.detach().double().requires_grad_(), [*wide.parameters()])
    with opsreg.pin("triton"):
        got = on_kernels(torch.compile(model, options=opsreg.rewriting()), x, [*model.parameters()])
    for three in zip(got, rounded, exact, strict=True):
        opsreg.testing.assert_accurate(*three)
    shapes = ({0: torch.export.Dim("rows")},)
    path = opsreg.export.package(
        model, (x[:9],), tmp_path / "m.pt2", dynamic_shapes=shapes, rewrite=True
    )
    opsreg.testing.assert_accurate(
        *on_kernels(opsreg.export.load(path), x.detach()), rounded[0], exact[0]
    )


def found(model, x, target="sm90"):
    rewrites = []

    def backend(module, inputs):
        rewrites.extend(sorted(rewriting.find(module.graph, "compile"), key=lambda r: r.before))
        return module.forward

    torch.compiler.reset()
    with targets.assume(targets.named(target)):
        torch.compile(model, backend=backend)(x)
    return rewrites


def test_numbers_are_read_from_the_model():
    uvqk, output = found(Stages(dropout=0.2), torch.randn(5, 24))
    sizes = {"heads": 2, "qk_width": 8, "v_width": 16}
    assert uvqk.constants == sizes | {"eps": 1e-4, "silu_all": True}
    assert (output.constants["dropout"], output.constants["eps"]) == (0.2, 1e-5)


def test_it_fires_only_where_a_kernel_would_run():
    x = torch.randn(5, 24)
    assert found(Stages(), x, "cpu") == found(Stages().double(), x.double()) == []
    assert [one.entry.name for one in found(Stages(), x)] == BOTH[:1]  # Slower with gradients.
    with torch.no_grad():
        assert len(found(Stages().bfloat16(), x.bfloat16())) == 2
        with opsreg.pin("reference"):
            assert found(Stages(), x) == []


class WideNorm(nn.Module):
    """The output stage with a group norm in float32, and sizes read from the tensors."""

    def forward(self, attention, u, x, weight, scale, shift):
        rows, _ = attention.shape
        wide = attention.to(torch.float32).view(rows, 4, -1)
        y = F.group_norm(wide, 4, scale.float(), shift.float(), 1e-3).view(rows, -1).to(u.dtype)
        return x + (F.silu(u) * y) @ weight


def test_an_exported_graph_with_casts_is_matched():
    args = [torch.randn(s).bfloat16() for s in ((6, 32), (6, 32), (6, 9), (32, 9), (4,), (4,))]
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(WideNorm(), (*args,), dynamic_shapes=(*3 * [rows], *3 * [None]))
    with targets.assume(targets.named("sm90")), torch.no_grad():
        rewriting.rewrite(program.graph, "export")
    program.graph_module.recompile()
    (call,) = [node for node in program.graph.nodes if "hstu_output" in str(node.target)]
    assert "group_norm" not in str(program.graph)
    assert (call.kwargs["norm_groups"], call.kwargs["activation"]) == (4, "silu")
    torch.testing.assert_close(program.module()(*args), WideNorm()(*args), atol=0.1, rtol=0.05)


def test_it_fires_under_autocast():
    def run(x, model=Stages()):  # noqa: B008
        with torch.autocast("cpu", torch.bfloat16):
            return model(x)

    with torch.no_grad():
        assert [one.entry.name for one in found(run, torch.randn(5, 24))] == BOTH[:1]


@pytest.mark.full
def test_a_package_takes_the_rewrite(op, tmp_path):
    class Model(nn.Module):
        def forward(self, x):
            return norm(x, 0.5).neg()

    shapes = ({0: torch.export.Dim("rows")},)
    path = opsreg.export.package(
        Model(),
        (torch.randn(3, 8),),
        tmp_path / "m.pt2",
        dynamic_shapes=shapes,
        rewrite=True,
        verify=False,
    )
    x = torch.randn(1, 8)
    torch.testing.assert_close(opsreg.export.load(path)(x), Model()(x) - 100)


def test_inductor_runs_it_after_the_users_pass_and_never_from_a_stale_cache(op):
    def sine_to_square(graph):
        for node in graph.find_nodes(op="call_function", target=torch.sin):
            node.target = torch.square

    def run(options):
        torch.compiler.reset()
        function = lambda x: x * torch.rsqrt(torch.sin(x).mean(-1, keepdim=True) + 1.0)  # noqa: E731
        return torch.compile(function, options=options)(x)

    x, own = torch.randn(4, 8), {"pre_grad_custom_pass": sine_to_square}
    torch.testing.assert_close(run(own), norm(x, 1.0))
    torch.testing.assert_close(run(opsreg.rewriting(own)), norm(x, 1.0) + 100)
    hits = torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]
    torch.testing.assert_close(run(opsreg.rewriting(own)), norm(x, 1.0) + 100)
    assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] == hits + 1
    op.kernel("newer")(lambda x, eps: x * 0)
    assert not run(opsreg.rewriting(own, ops=[op])).any()
    torch.testing.assert_close(run(opsreg.rewriting(own, ops=[])), norm(x, 1.0))


def test_an_op_without_samples_cannot_be_asked_for(name):
    @opsreg.op(name)
    def double(x: Tensor) -> Tensor:
        return 2 * x

    with pytest.raises(opsreg.ArgumentError, match="needs samples"):
        opsreg.rewriting(ops=[double])


def test_a_graph_with_vmap_is_left_alone(op):
    def function(x):
        return torch.vmap(norm)(x)

    x, names = torch.randn(3, 4, 5), []
    torch.testing.assert_close(rewritten(function, names, fullgraph=True)(x), function(x))
    assert names == []
