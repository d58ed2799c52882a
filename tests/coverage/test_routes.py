import pytest
import torch
from torch.export import Dim

import opsreg


class Model(torch.nn.Module):
    def forward(self, q, lengths):
        with opsreg.pin("reference"):
            offsets = opsreg.ops.jagged_offsets(lengths)
        return opsreg.ops.hstu_attention(q, q, q, offsets, max_len=9)


def routes(**options):
    found = opsreg.coverage.report(Model(), (torch.ones(7, 2, 8), torch.tensor([3, 4])), **options)
    return {c.source: [d.route for d in c.decisions.values()] for c in found.calls}


def test_each_call_has_its_line_and_its_route_in_each_mode():
    first = Model.forward.__code__.co_firstlineno
    assert routes() == {
        f"test_routes.py:{first + 2}": ["reference"] * 3,
        f"test_routes.py:{first + 3}": ["blocks", "reference", "reference"],
    }


def test_a_gpus_routes_need_no_gpu_and_follow_the_declared_ranges():
    def attention(dim):
        return list(routes(target="sm90", dynamic_shapes=({2: dim}, None)).values())

    assert attention(Dim("width", min=2, max=256)) == [["reference"] * 3, ["triton"] * 3]
    assert attention(Dim("width", min=2))[1] == ["triton", "triton", "reference"]


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture
def op(name):
    @opsreg.op(name)
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    needs = [
        opsreg.dtypes(torch.bfloat16),
        opsreg.at_most("x", 0, 64),
        opsreg.multiple_of("x", 1, 8),
    ]
    double.kernel("fast", requires=needs)(lambda x: x + x)
    return double


def test_following_each_remedy_gets_the_kernel(op):
    def call(x, shapes=None, **options):
        found = opsreg.coverage.report(Calling(op), (x,), dynamic_shapes=shapes, **options)
        (one,) = found.as_json()["calls"]
        return one["routes"], [(o["verdict"], o["remedy"], o["modes"]) for o in one["objections"]]

    x, every = torch.ones(4, 16), ["eager", "compile", "export"]
    assert call(x, ({0: Dim("rows"), 1: Dim("width")},))[1] == [
        ("no", "cast to bfloat16", every),
        ("unproven", "bound it: give its Dim max=64", ["export"]),
        ("unproven", "declare it as 8 * Dim(...)", ["export"]),
    ]
    followed = call(x.bfloat16(), ({0: Dim("rows", max=64), 1: 8 * Dim("eighth")},))
    assert followed == (dict.fromkeys(every, "fast"), [])
    routes, objections = call(x.bfloat16().requires_grad_(), train=True)
    assert list(routes.values()) == ["reference", "reference", "fast"]
    assert objections == [("no", "call it under torch.no_grad()", ["eager", "compile"])]


class Stack(torch.nn.Module):
    def __init__(self, layers=3, **sizes):
        super().__init__()
        sizes = {"width": 16, "heads": 2, "qk_width": 8, "v_width": 8, "divisor": 9} | sizes
        self.stack = opsreg.nn.HSTUStack(opsreg.nn.HSTUConfig.nvidia(**sizes), layers=layers)

    def forward(self, x):
        return self.stack(x, torch.tensor([0, 9], device=x.device), max_len=9)


def test_repeated_layers_are_grouped_and_a_reference_is_opened():
    found = opsreg.coverage.report(Stack(qk_width=272), (torch.ones(9, 16),), target="sm90")
    assert len(found.calls) == 3
    rows = [(c["op"][8:], c["count"], c["routes"]["eager"]) for c in found.as_json()["calls"]]
    assert rows == [
        ("hstu_attention_layer", 3, "reference"),
        ("hstu_uvqk", 3, "triton"),
        ("hstu_attention", 3, "reference"),
        ("hstu_output", 3, "triton"),
    ]
    assert {call["module"] for call in found.as_json()["calls"]} == {"stack.layers.*"}
    assert found.as_json()["coverage"]["calls"]["eager"] == {
        "kernel": 6,
        "reference": 6,
        "other": 0,
    }


def test_flops_are_split_between_kernels_and_the_rest():
    model = Calling(
        lambda x: opsreg.ops.jagged_bmm(x, torch.tensor([0, 10]), x[None, :4], max_len=10) @ x.T
    )
    x = torch.ones(10, 4, requires_grad=True)
    for train, passes in ((False, 1), (True, 3)):
        found = opsreg.coverage.report(model, (x,), target="sm90", train=train).as_json()
        expected = {
            "kernel": passes * 2 * 10 * 4 * 4,
            "reference": 0,
            "other": passes * 2 * 10 * 4 * 10,
        }
        assert found["coverage"]["flops"]["eager"] == expected
        assert found["calls"][0]["backward"] is train


def test_a_region_that_is_not_compiled_keeps_its_eager_route():
    def attend(q):
        return opsreg.ops.hstu_attention(q, q, q, torch.tensor([0, 4]), max_len=4)

    model = Calling(lambda q: torch.compiler.disable(attend)(q))
    (call,) = opsreg.coverage.report(model, (torch.ones(4, 1, 8),)).calls
    assert [d.route for d in call.decisions.values()] == ["blocks", "blocks", "reference"]


def test_no_activation_is_allocated():
    x = torch.ones(1, 16).expand(2**33, 16)
    found = opsreg.coverage.report(Stack(1), (x,), target="sm90", train=True)
    assert found.calls[0].shapes["x"] == "float32[8589934592, 16]"


def test_a_profile_puts_the_slowest_first_and_leaves_the_model_alone(device):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(16), Stack(1)).to(device)
    args = (torch.randn(300, 16, device=device),)
    found = opsreg.coverage.report(model, args, train=True, profile=True)
    times = [timing.ms for timing in found.timings]
    assert times == sorted(times, reverse=True)
    routes = {timing.op: timing.route for timing in found.timings}
    assert routes["opsreg::hstu_attention_layer"] == ("triton" if device == "cuda" else "reference")
    assert routes["batch_norm"] is None
    assert model[0].num_batches_tracked == 0
    assert all(parameter.grad is None for parameter in model.parameters())
    with pytest.raises(opsreg.ArgumentError, match="so the target cannot be sm70"):
        opsreg.coverage.report(model, args, target="sm70", profile=True)
