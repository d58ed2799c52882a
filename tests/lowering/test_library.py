"""What the compiler and export see of an op."""

import io

import pytest
import torch
from expecttest import assert_expected_inline
from torch import Tensor

import opsreg
from opsreg import _torch
from opsreg.nn import HSTUConfig, HSTULayer
from opsreg.testing import simulation

CONFIG = HSTUConfig.nvidia(width=16, heads=2, qk_width=8, v_width=8, divisor=9)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = HSTULayer(CONFIG)

    def forward(self, x, lengths):
        return self.layer(x, opsreg.ops.jagged_offsets(lengths), max_len=9)


def inputs(device="cpu"):
    return torch.randn(12, 16, device=device), torch.tensor([5, 0, 7], device=device)


def test_export_keeps_one_portable_node_for_each_op():
    model, args, file = Model(), inputs(), io.BytesIO()
    torch.export.save(torch.export.export(model, args), file)
    file.seek(0)
    program = torch.export.load(file)
    nodes = [node for node in program.graph.nodes if str(node.target).startswith("opsreg")]
    assert_expected_inline(
        "\n".join(f"{node.target} {node.args}" for node in nodes),
        """\
opsreg.jagged_offsets.default (lengths,)
opsreg.hstu_attention_layer.default (x, jagged_offsets, p_layer_uvqk_weight, p_layer_output_weight)""",
    )
    torch.testing.assert_close(program.module()(*args), model(*args))


def test_kernels_are_inlined_in_both_passes(traced, graphs):
    with simulation.simulated("sm90"):
        traced(Model())(*inputs()).sum().backward()
    launches = [" ".join(name for name, *_ in _torch.triton_launches(graph)) for graph in graphs]
    assert_expected_inline(
        "\n".join(launches),
        """\
_offsets_kernel _norm_forward_kernel _silu_kernel _schedule_kernel attention_query_kernel _norm_forward_kernel spoil_kernel
_norm_forward_kernel _norm_backward_kernel _schedule_kernel _silu_kernel attention_key_kernel _schedule_kernel attention_query_kernel _norm_backward_kernel""",
    )


def test_a_reference_fuses_with_its_neighbours(name, device):
    from torch._inductor import metrics
    from torch._inductor.utils import run_and_get_code

    @opsreg.op(name)
    def gated(a: Tensor, b: Tensor) -> Tensor:
        return torch.nn.functional.silu(a) * b

    def model(x):
        return gated(x.sin(), x).cos()

    x = torch.randn(64, device=device)
    metrics.reset()
    out, (code,) = run_and_get_code(torch.compile(model, fullgraph=True), x)
    torch.testing.assert_close(out, model(x))
    assert metrics.generated_kernel_count == 1
    assert "torch.ops.test" not in code


@pytest.mark.gpu
def test_a_layer_replays_in_a_cuda_graph():
    model, (x, lengths) = Model().cuda(), inputs("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), opsreg.pin("triton"):
        model(x, lengths)
        with torch.cuda.graph(graph):
            out = model(x, lengths)
        lengths.copy_(torch.tensor([1, 9, 2]))
        graph.replay()
    with opsreg.pin("reference"):
        torch.testing.assert_close(out, model(x, lengths))


@pytest.mark.gpu
def test_a_layer_trains_under_reduce_overhead():
    from torch._dynamo.utils import counters

    model, args = Model().cuda(), inputs("cuda")
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    skips = counters["inductor"]["cudagraph_skips"]

    def gradients(function, route):
        with opsreg.pin(route):
            return torch.autograd.grad(function(*args).square().sum(), list(model.parameters()))

    expected = gradients(model, "reference")
    for _ in range(4):
        torch.testing.assert_close(gradients(compiled, "triton"), expected, rtol=1e-4, atol=1e-4)
    assert counters["inductor"]["cudagraph_skips"] == skips
