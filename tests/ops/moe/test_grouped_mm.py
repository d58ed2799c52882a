from functools import partial

import pytest
import torch

import opsreg
from opsreg import ops
from opsreg.testing import simulation
from opsreg.testing.accuracy import assert_accurate

ROUTES = ["reference", "triton"]
SHAPES = {
    "rows": ((32, 16), (4, 16, 8)),
    "depth": ((8, 32), (32, 16)),
    "columns": ((4, 8, 16), (16, 32)),
}


def with_gradients(product, a, b, offs):
    out = product(a, b, offs)
    return out, *torch.autograd.grad(out, (a, b), out.detach().cos())


@pytest.mark.parametrize("divided", SHAPES)
def test_the_reference_is_torchs(divided):
    a, b = (torch.randn(shape, requires_grad=True) for shape in SHAPES[divided])
    offs = torch.tensor([8, 8, 20, 32], dtype=torch.int32)
    with opsreg.pin("reference"):
        got = with_gradients(ops.grouped_mm, a, b, offs)
    torch.testing.assert_close(got, with_gradients(torch._grouped_mm, a, b, offs))


@pytest.mark.parametrize("route", [*ROUTES, "loop"])
def test_nan_in_an_idle_expert_or_past_the_last_group_reaches_nothing(route, routed, device):
    device = "cpu" if route == "loop" else device
    a, b = torch.randn(9, 5, device=device), torch.randn(3, 5, 4, device=device)
    a[7:], b[0] = torch.nan, torch.nan
    offs = torch.tensor([0, 3, 7], device=device)
    with routed(route):
        out, grad_a, grad_b = with_gradients(
            ops.grouped_mm, a.requires_grad_(), b.requires_grad_(), offs
        )
    torch.testing.assert_close(out[:7], torch.cat([a[:3] @ b[1], a[3:7] @ b[2]]))
    assert all(x.isfinite().all() for x in (grad_a, grad_b))
    assert not any(x.any() for x in (out[7:], grad_a[7:], grad_b[0]))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("shape", [(16000, 50), (50, 16000)])
def test_the_loop_sums_few_deep_rows_as_well_as_many(threads, shape, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    a, b, grad = torch.randn(64, shape[0]), torch.randn(3, *shape), torch.randn(64, shape[1])
    b[1:] = b[0]
    with opsreg.pin("loop"):
        out = ops.grouped_mm(a.requires_grad_(), b, torch.tensor([1, 7, 64]))
    (grad_a,) = torch.autograd.grad(out, a, grad)
    for got, x, y in ((out, a, b[0]), (grad_a, grad, b[0].T)):
        assert_accurate(got, x @ y, x.double() @ y.double())


def test_the_loop_has_a_second_derivative():
    a, b = torch.randn(7, 300, requires_grad=True), torch.randn(2, 300, 4, requires_grad=True)

    def second(route):
        with opsreg.pin(route):
            out = ops.grouped_mm(a, b, torch.tensor([2, 6]))
        first = torch.autograd.grad(out.square().mean(), (a, b), create_graph=True)
        return torch.autograd.grad(sum(x.square().mean() for x in first), (a, b))

    torch.testing.assert_close(second("loop"), second("reference"))


@pytest.mark.parametrize("ends", [(9, 3, 7), (-4, 2, 5), (1, 2**30, 3), (2**40, 0, 2**33 + 1)])
def test_bad_ends_are_named_and_otherwise_stay_in_bounds(ends, on_kernels, device):
    a, b = (torch.randn(shape, device=device, requires_grad=True) for shape in ((9, 5), (3, 5, 4)))
    offs = torch.tensor(ends, device=device)
    with opsreg.checked(), pytest.raises(opsreg.ArgumentError, match=r"offs\[\d\] is"):
        ops.grouped_mm(a, b, offs)
    with opsreg.checked(False), on_kernels():  # The interpreter refuses any stray access.
        assert with_gradients(ops.grouped_mm, a, b, offs)[0].shape == (9, 4)


@pytest.mark.parametrize("by_column", [False, True])
def test_hoppers_tiles_load_through_descriptors(by_column, device):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only sm90's table asks for them")
    a, b = (
        torch.randn(200, 72).to(device, torch.half),
        torch.randn(2, 72, 40).to(device, torch.half),
    )
    b, offs = b.mT.contiguous().mT if by_column else b, torch.tensor([150, 190], device=device)
    watching = simulation.recorded() if device == "cuda" else simulation.simulated("sm90")
    with opsreg.pin("triton"), watching as launches:
        got = ops.grouped_mm(a, b, offs)
    assert launches[-1].arguments["TMA"]
    with opsreg.pin("reference"):
        expected = ops.grouped_mm(a, b, offs), ops.grouped_mm(a.double(), b.double(), offs)
    opsreg.testing.assert_accurate(got, *expected)


@pytest.mark.parametrize("bound_for", ["python", "cpp_wrapper", "package"])
def test_traced_launches_use_tma_whatever_they_are_bound_for(bound_for):
    from torch._inductor import config
    from torch._inductor.virtualized import V
    from torch.fx.experimental.proxy_tensor import make_fx

    args = torch.ones(200, 72).half(), torch.ones(2, 72, 40).half(), torch.tensor([150, 190])
    with (
        config.patch(cpp_wrapper=bound_for == "cpp_wrapper"),
        V.set_aot_compilation(bound_for == "package"),
        simulation.built_for("sm90") as binaries,
    ):
        make_fx(lambda *x: ops.grouped_mm(*x), tracing_mode="fake")(*args)(*args)
    assert "cp.async.bulk.tensor" in binaries[1].asm["ptx"]


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("tokens", [8, 3000])
def test_weights_past_32_bits_are_right_in_the_last_expert(tokens):
    sizes = (72, 2 * 4096, 8192), (72, 8192, 4096)
    gate_up, down = (torch.empty(size, device="cuda", dtype=torch.bfloat16) for size in sizes)
    for matrices in (gate_up, down):
        matrices.fill_(torch.nan)[-1].normal_(std=0.015)
    x, weights = (torch.randn(tokens, n, device="cuda").bfloat16() for n in (8192, 1))

    def results(dtype, first):
        leaves = [y.to(dtype).detach().requires_grad_() for y in (x, gate_up[first:], down[first:])]
        indices = torch.full((tokens, 1), 71 - first, device="cuda")
        out = ops.moe_experts(leaves[0], indices, weights, *leaves[1:])
        grad_x, *grads = torch.autograd.grad(out.sum(), leaves)
        return out, grad_x, *(grad[-1] for grad in grads)

    with opsreg.pin("triton"):
        got = results(torch.bfloat16, 0)
    with opsreg.pin("reference"):
        expected = results(torch.bfloat16, 71), results(torch.float64, 71)
    for three in zip(got, *expected, strict=True):
        opsreg.testing.assert_accurate(*three)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [5, 700])
def test_a_layer_replays_from_a_cuda_graph_on_new_routes(tokens):
    shapes = (tokens, 64), (tokens, 8), (8, 64, 64), (8, 64, 32)
    x, logits, gate_up, down = (torch.randn(shape, device="cuda").bfloat16() for shape in shapes)

    def layer():
        weights, indices = ops.topk_softmax(logits, 2)
        return ops.moe_experts(x, indices, weights, gate_up, down)

    with opsreg.pin("triton"):
        layer()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = layer()
        logits.normal_()
        graph.replay()
        assert torch.equal(out, layer())
