"""Compiled for the CPU, attention's memory follows the tokens."""

import pytest
import torch
from torch.export import Dim

import opsreg
from opsreg import _torch
from opsreg.nn import HSTUConfig, HSTUStack
from opsreg.ops import hstu_attention, hstu_delta_attention, jagged_offsets

SKEWED = [[700] + [3] * 200, [5, 0, 900, 40]]


def largest(graph):
    """The most elements that a tensor of the graph, or of a loop in it, had in the example."""
    modules = (m for m in graph.owning_module.modules() if isinstance(m, torch.fx.GraphModule))
    values = (node.meta.get("val") for module in modules for node in module.graph.nodes)
    return max(_torch.example_size(x.numel()) for x in values if torch.is_tensor(x))


def with_gradient(function, x, *args):
    out = function(x, *args)
    return out, *torch.autograd.grad(out.sin().sum(), x)


def test_one_graph_serves_skewed_batches_without_padding_them(traced, graphs):
    def attend(x, offsets, longest, window, alpha):
        options = {"max_len": longest, "window": window, "alpha": alpha, "divisor": 50}
        return hstu_attention(x, x, x, offsets, **options)

    compiled = traced(attend, dynamic=True)
    for n, lengths in enumerate(SKEWED):
        x = torch.randn(sum(lengths), 2, 8, requires_grad=True)
        args = x, jagged_offsets(torch.tensor(lengths)), max(lengths), 300 + n, 0.3
        got, expected = (with_gradient(f, *args) for f in (compiled, attend))
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    tiles, heads = sum(SKEWED[0]) // 32 + len(SKEWED[0]) + 1, 2
    assert [largest(graph) for graph in graphs] == [tiles * heads * 32 * 32] * 2


@pytest.mark.full
@torch.no_grad()
def test_inductor_builds_the_loop_where_two_sizes_are_found_equal():
    def attend(q, k, offsets):
        return hstu_attention(q, k, k, offsets, max_len=300, divisor=50)

    args = torch.randn(70, 1, 8), torch.randn(70, 1, 8), torch.tensor([0, 3, 70])
    for x in args:
        _torch.mark_dynamic(x, 0)
    with opsreg.pin("tiles"):
        got = torch.compile(attend, fullgraph=True)(*args)
    torch.testing.assert_close(got, attend(*args))


class Attention(torch.nn.Module):
    def __init__(self, longest):
        super().__init__()
        self.longest = longest

    def forward(self, x, offsets):
        return hstu_attention(x, x, x, offsets, max_len=self.longest)


@pytest.mark.parametrize(("longest", "route"), [(256, "reference"), (257, "tiles")])
def test_short_sequences_are_padded(longest, route):
    x, offsets = torch.ones(3, 1, 8), torch.tensor([0, 3])
    model = Attention(longest)
    (call,) = opsreg.coverage.report(model, (x, offsets), target="cpu").calls
    assert [call.decisions[mode].route for mode in ("compile", "export")] == [route] * 2


def test_export_asks_nothing_of_the_sizes():
    class Delta(torch.nn.Module):
        def forward(self, q, k, v, q_offsets, offsets, counts, bias):
            options = {"max_len": k.shape[0] + 300, "num_targets": counts, "position_bias": bias}
            return hstu_delta_attention(q, k, v, q_offsets, offsets, **options)

    tensors = torch.randn(7, 3, 5), torch.randn(70, 3, 5), torch.randn(70, 3, 6)
    args = *tensors, *torch.tensor([[0, 3, 7], [0, 9, 70]]), torch.tensor([1, 2]), torch.randn(9)
    new, tokens, users, heads, a, v = torch.export.dims("new", "tokens", "users", "heads", "a", "v")
    shapes = (new, heads, a), (tokens, heads, a), (tokens, heads, v), (users + 1,), (users + 1,)
    with opsreg.pin("tiles"):
        program = torch.export.export(Delta(), args, dynamic_shapes=(*shapes, (users,), None))
    torch.testing.assert_close(program.module()(*args), Delta()(*args))


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"width": 16, "heads": 2, "qk_width": 8, "v_width": 8, "divisor": 300}
        self.stack = HSTUStack(HSTUConfig.meta_research(**sizes, dropout=0.0), layers=1)

    def forward(self, x, offsets, times):
        out, cache = self.stack.prefill(x, offsets, max_len=2000, timestamps=times)
        return out + self.stack.score(x, offsets, cache, max_len=2000, timestamps=times + 9)


def request(lengths):
    x, times = torch.randn(sum(lengths), 16), torch.arange(sum(lengths)) ** 2
    return x.requires_grad_(), jagged_offsets(torch.tensor(lengths, dtype=torch.int64)), times


@pytest.mark.full
def test_inductor_trains_and_packages_a_stack_with_a_cache(tmp_path):
    model, tokens = Scorer(), {0: Dim("tokens")}
    shapes = tokens, {0: Dim("users") + 1}, tokens
    path = opsreg.export.package(model, request([4, 9]), tmp_path / "m.pt2", dynamic_shapes=shapes)
    served, compiled = opsreg.export.load(path), torch.compile(model, fullgraph=True, dynamic=True)
    routes = served.manifest["routes"]
    assert {route["route"] for route in routes if "attention" in route["op"]} == {"tiles"}
    for x, *rest in map(request, SKEWED):
        expected = with_gradient(model, x, *rest)
        got = *with_gradient(compiled, x, *rest), served(x.detach(), *rest)
        torch.testing.assert_close(got, (*expected, expected[0]), rtol=1e-3, atol=1e-3)
