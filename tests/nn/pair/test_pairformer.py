import copy

import pytest
import torch

import opsreg
from opsreg import _torch
from opsreg.export.building.tracing import for_inference, trace
from opsreg.nn import PairformerBlock
from opsreg.testing import simulation


def small_block(device="cpu"):
    return PairformerBlock(16, 8, 2, triangle_heads=1, triangle_head_width=8).to(device).eval()


def inputs(block, batch, tokens):
    """The last fifth of the tokens is padding."""
    like = block.attention.proj_q.weight
    single = torch.randn(batch, tokens, block.width).to(like)
    pair = torch.randn(batch, tokens, tokens, block.pair_width, device=like.device).to(like)
    mask = torch.arange(tokens, device=like.device) < tokens - tokens // 5
    return single, pair, mask.repeat(batch, 1)


def with_gradients(run, block, args):
    outputs = run(*args)
    loss = sum(x.sin().sum() for x in outputs)
    return *outputs, *torch.autograd.grad(loss, [*block.parameters()])


def test_a_block_is_its_modules_with_their_residuals():
    block = small_block()
    single, pair, mask = args = inputs(block, 2, 5)
    for name in ("tri_mul_out", "tri_mul_in", "tri_att_start", "tri_att_end"):
        pair = pair + getattr(block, name)(pair, mask[:, :, None] & mask[:, None])
    pair = pair + block.transition_z(pair)
    single = single + block.attention(single, pair, mask)
    torch.testing.assert_close(block(*args), (single + block.transition_s(single), pair))


@pytest.mark.parametrize(("kept", "shared_axis"), [("tri_att_start", 2), ("tri_att_end", 1)])
def test_dropout_takes_whole_rows_or_for_the_ending_node_columns(kept, shared_axis):
    block = small_block().train()
    for name, child in block.named_children():
        if name != kept:
            child.requires_grad_(False).apply(lambda m: [p.zero_() for p in m.parameters()])
    single, pair, _ = inputs(block, 2, 30)
    dropped = (block(single, pair)[1] == pair).all(3)
    assert torch.equal(dropped.all(shared_axis), dropped.any(shared_axis))
    assert 0.1 < dropped.float().mean() < 0.45


def test_autocast_leaves_the_single_in_float32():
    block = small_block()
    single, pair, mask = inputs(block, 1, 4)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = block(single.bfloat16(), pair.bfloat16(), mask)
    assert [x.dtype for x in outputs] == [torch.float32, torch.bfloat16]


@pytest.mark.full
@pytest.mark.parametrize("route", ["reference", "triton"])
def test_one_whole_graph_serves_every_size_forward_and_backward(traced, graphs, device, route):
    block = small_block(device)
    compiled = traced(block, dynamic=True)
    for batch, tokens in ((2, 5), (3, 7)):
        args = inputs(block, batch, tokens)
        as_on_gpu = simulation.recorded() if device == "cuda" else simulation.simulated("sm90")
        with as_on_gpu, opsreg.pin(route):
            got = with_gradients(compiled, block, args)
        with opsreg.pin("reference"):
            expected = with_gradients(block, block, args)
        torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-3)
    launches = [bool(list(_torch.triton_launches(graph))) for graph in graphs]
    assert launches == 2 * [route == "triton"]


def test_the_references_export_for_every_size_from_one():
    block, n = small_block(), torch.export.Dim("tokens")
    with for_inference(block):
        program = trace(block, inputs(block, 2, 6), ({1: n}, {1: n, 2: n}, {1: n})).module()
        for args in (inputs(block, 2, 1), inputs(block, 2, 9)):
            torch.testing.assert_close(program(*args), block(*args))


def assert_accurate(got, block, args, results):
    """Against float32, since the reference in float64 would not fit the largest pair."""
    wide = copy.deepcopy(block).float()
    with opsreg.pin("reference"):
        rounded = results(block, args)
        exact = results(wide, [x.float() if x.is_floating_point() else x for x in args])
    for three in zip(got, rounded, exact, strict=True):
        opsreg.testing.assert_accurate(*three)


@pytest.mark.gpu
@pytest.mark.full
def test_inductor_compiles_a_block_forward_and_backward():
    block = PairformerBlock(384, 128).cuda().bfloat16().eval()
    args = inputs(block, 2, 70)
    with opsreg.pin("triton"):
        got = with_gradients(torch.compile(block, fullgraph=True), block, args)
    assert_accurate(got, block, args, lambda model, args: with_gradients(model, model, args))


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.xdist_group("large")
@torch.no_grad()
def test_one_package_serves_every_size(tmp_path):
    block = PairformerBlock(384, 128, triangle_heads=1).cuda().bfloat16().eval()
    batch, n = torch.export.Dim("batch", max=64), torch.export.Dim("tokens", max=4096)
    shapes = {0: batch, 1: n}, {0: batch, 1: n, 2: n}, {0: batch, 1: n}
    with opsreg.pin("triton"):
        path = opsreg.export.package(
            block, inputs(block, 2, 24), tmp_path / "block.pt2", dynamic_shapes=shapes
        )
    served = opsreg.export.load(path)
    assert {route["route"] for route in served.manifest["routes"]} == {"triton"}
    for size in ((1, 1), (3, 37), (1, 500), (1, 1024)):
        args = inputs(block, *size)
        assert_accurate(served(*args), block, args, lambda model, args: model(*args))


@pytest.mark.gpu
@pytest.mark.full
@torch.no_grad()
def test_48_blocks_in_bfloat16_drift_at_most_twice_as_far_as_the_reference(on_kernels):
    trunk = torch.nn.ModuleList(PairformerBlock(384, 128) for _ in range(48)).bfloat16().cuda()
    start = inputs(trunk[0], 1, 100)

    def run(dtype):
        single, pair = (x.to(dtype) for x in start[:2])
        for block in trunk.to(dtype).eval():
            single, pair = block(single, pair, start[2])
        return single.float(), pair.float()

    with on_kernels():
        got = run(torch.bfloat16)
    with opsreg.pin("reference"):
        rounded, exact = run(torch.bfloat16), run(torch.float32)
    for ours, theirs, truth in zip(got, rounded, exact, strict=True):
        errors = [((x - truth).norm() / truth.norm()).item() for x in (ours, theirs)]
        print("relative errors of the kernels and the reference:", errors)
        assert errors[0] <= 2 * errors[1]
