"""A sum that passes 65,504 before it is scaled or normalised leaves a float16 result right."""

import pytest
import torch

import opsreg
from opsreg import ops


def large(*shape, size=150.0):
    return size * (1 + torch.randn(shape) / 10)


def triangle_multiplication():
    weights = {f"{name}_weight": torch.randn(16, 16) / 4 for name in ("p_out", "g_out")}
    weights |= {"p_in_weight": 25 * torch.randn(32, 16), "g_in_weight": torch.randn(32, 16) / 4}
    return ops.triangle_multiplication, {
        "x": torch.randn(32, 32, 16) + 2 * torch.randn(16)
    } | weights


def hstu_attention():
    tensors = {"q": large(40, 1, 8), "k": large(40, 1, 8), "v": large(40, 1, 8)}
    sizes = {"max_len": 40, "alpha": 2.0**-10, "divisor": 2**14}
    return ops.hstu_attention, tensors | sizes | {"offsets": torch.tensor([0, 40])}


def pair_attention(op, shape):
    tensors = {"q": large(*shape), "k": large(*shape), "v": torch.randn(shape)}
    return op, tensors | {"bias": torch.randn(1, 1, 9, 9), "scale": 2.0**-14}


def paged_attention():
    tensors = {"q": large(3, 1, 8), "key_cache": large(1, 16, 1, 8)}
    tensors |= {"value_cache": torch.randn(1, 16, 1, 8), "block_table": torch.tensor([[0]])}
    lengths = {"cu_seqlens_q": torch.tensor([0, 3]), "seqused_k": torch.tensor([9])}
    return ops.paged_attention, tensors | lengths | {"softmax_scale": 2.0**-14}


CALLS = {
    "triangle_multiplication": triangle_multiplication,
    "hstu_attention": hstu_attention,
    "triangle_attention": lambda: pair_attention(ops.triangle_attention, (1, 2, 1, 9, 8)),
    "pair_bias_attention": lambda: pair_attention(ops.pair_bias_attention, (1, 2, 9, 1, 8)),
    "paged_attention": paged_attention,
}


@pytest.mark.parametrize(
    ("name", "route"),
    [(name, route) for name in CALLS for route in getattr(ops, name).routes if route != "hopper"],
)
def test_results_and_gradients_are_right(device, routed, name, route):
    op, arguments = CALLS[name]()
    device, first = "cpu" if route in ("blocks", "tiles") else device, next(iter(arguments))

    def results(dtype):
        given = {n: x.to(device) if torch.is_tensor(x) else x for n, x in arguments.items()}
        given |= {
            n: x.half().to(dtype)
            for n, x in given.items()
            if getattr(x, "dtype", 0) == torch.float32
        }
        out = op(**given | {first: given[first].requires_grad_(name != "paged_attention")})
        weights = torch.arange(out.numel(), device=device).view(out.shape).sin().to(dtype)
        return [
            out,
            *(torch.autograd.grad(out, given[first], weights) if out.requires_grad else ()),
        ]

    with routed(route):
        found = results(torch.float16)
    for got, exact in zip(found, results(torch.float64), strict=True):
        assert (got - exact).abs().max() < 0.03 * exact.abs().max()


def test_a_tables_mean(device):
    tables = opsreg.nn.DynamicEmbeddingCollection(8, {"a": 9}, pooling="mean", init_bound=900)
    ids = torch.zeros(500, dtype=torch.int64, device=device)
    mean = tables.to(device, torch.float16)(ids, ids[:1] + 500)
    torch.testing.assert_close(mean, tables.items("a")[1])
