"""The Gluon kernels of the LLM and pair ops, at sizes where a program takes many tiles."""

import pytest
import torch

import opsreg
from opsreg import ops
from opsreg.ops.fp8 import to_fp8
from opsreg.ops.moe import experts, fp8
from opsreg.ops.paged import sequences
from opsreg.ops.pair import multiplication
from opsreg.testing import Maker
from opsreg.testing.trial import Trial
from opsreg.tuning.timing import kernel_ms

pytestmark = pytest.mark.hopper
BF16, FP16 = torch.bfloat16, torch.float16


def assert_accurate(op, given, *kernels):
    trial, launches = Trial(op, "hopper", 0, BF16, "cuda", on_triton=True), []
    given = op._entry.bind((), given)
    trial.assert_accurate(lambda x: trial.run(x, listing=launches), lambda _: given)
    assert {x.kernel.__name__ for x in launches} >= {f"{name}_kernel" for name in kernels}


def paged_batch(make, page_size, shapes, left=-1, is_fp8=False):
    """Prefill, chunks, decode, too few keys and no query. Every slot that none sees is NaN."""
    queries = [300, 130, 1, 5, 0, 77, *[1] * 40]
    keys = [300, 1001, 1500, 2, 9, 141, *range(0, 1200, 30)]
    pages, batch = sequences.sample_batch(make, queries, keys, page_size, start=3)
    is_seen = torch.zeros(pages, page_size, dtype=torch.bool, device="cuda")
    for new, length, table in zip(queries, keys, batch["block_table"], strict=True):
        j = torch.arange(0 if left < 0 else max(length - new - left, 0), length, device="cuda")
        is_seen[table[j // page_size], j % page_size] = True
    for name, shape in shapes.items():
        cache = make(pages, page_size, *shape).detach()
        cache[~is_seen] = torch.nan
        batch[name] = to_fp8(60 * cache) if is_fp8 else cache
    return sum(queries) + 6, batch


@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize(
    ("dtype", "page_size", "heads", "width", "options"),
    [
        (BF16, 16, (16, 4), 128, {"causal": True}),
        (BF16, 64, (14, 2), 64, {"causal": True, "window_size": (200, 0), "softcap": 3.0}),
        (FP16, 48, (6, 6), 96, {"window_size": (37, 70), "softmax_scale": -0.1}),
        (FP16, 256, (8, 1), 256, {}),
    ],
)
def test_paged_attention(dtype, page_size, heads, width, options, is_fp8):
    make, left = Maker(dtype, "cuda"), options.get("window_size", [-1])[0]
    caches = dict.fromkeys(("key_cache", "value_cache"), (heads[1], width))
    tokens, given = paged_batch(make, page_size, caches, left, is_fp8)
    given |= {"q": make(tokens, heads[0], width), **options}
    if "softcap" in options:
        given |= {"sinks": make(heads[0]), "alibi_slopes": make(heads[0]).float().abs() / 50}
    if is_fp8:
        given |= {x: (1 + make(heads[1]).float().abs()) / 90 for x in ("k_scale", "v_scale")}
    assert_accurate(ops.paged_attention, given, "decode" if is_fp8 else "prefill")


@pytest.mark.parametrize(
    ("dtype", "page_size", "heads", "is_fp8"),
    [(BF16, 64, 16, False), (FP16, 16, 5, False), (BF16, 32, 16, True)],
)
def test_latent_attention(dtype, page_size, heads, is_fp8):
    make, caches = Maker(dtype, "cuda"), {"kv_cache": [512], "rope_cache": [64]}
    tokens, given = paged_batch(make, page_size, caches, is_fp8=is_fp8)
    given |= {"q": make(tokens, heads, 512), "q_rope": make(tokens, heads, 64), "causal": True}
    given |= {"softmax_scale": 0.05, "kv_scale": make(1).float() / 60 if is_fp8 else None}
    assert_accurate(ops.paged_mla, given, "decode")


ROWS = 0, 1, 1500, 127, 0, 129, 2600, 700


@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize(("dtype", "k", "n"), [(BF16, 1024, 1280), (FP16, 328, 1096)])
def test_grouped_mm(dtype, k, n, by_column):
    make = Maker(dtype, "cuda")
    a, b = make(sum(ROWS) + 200, k), make(len(ROWS), k, n, scale=k**-0.5)
    given = {"a": a, "b": b.mT.contiguous().mT if by_column else b, "offs": make.offsets(*ROWS)[1:]}
    assert_accurate(ops.grouped_mm, given, "product", "outer")


def test_nan_stays_in_its_group():
    a, b = (torch.randn(s, device="cuda").bfloat16() for s in ((700, 256), (4, 256, 256)))
    a[100:301], a[600:], b[2] = torch.nan, torch.nan, torch.nan
    trial = Trial(ops.grouped_mm, "hopper", 0, BF16, "cuda", on_triton=True)
    given = {"a": a, "b": b, "offs": torch.tensor([100, 301, 301, 600], device="cuda")}
    out, grad_a, grad_b = trial.run(given).values()
    assert out.isnan().any(1).nonzero()[:, 0].tolist() == [*range(100, 301)]
    assert grad_b.isnan().flatten(1).any(1).tolist() == [False, True, False, False]
    assert grad_a.isfinite().all()


@pytest.mark.parametrize(("k", "n"), [(1024, 1280), (400, 1096)])
def test_grouped_mm_fp8(k, n):
    make = Maker(BF16, "cuda")
    given = fp8._product_sample(make, sum(ROWS) + 200, make.offsets(*ROWS)[1:], k, n)
    assert_accurate(ops.grouped_mm_fp8, given | {"out_dtype": BF16}, "product")


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_experts(activation):
    make, width, inner = Maker(BF16, "cuda"), 520, 648
    given = {"x": make(1500, width), "indices": make.randint(-1, 7, (1500, 3))}
    given |= {"gate_up": make(6, 2 * inner, width, scale=0.04), "weights": make(1500, 3)}
    given |= {"down": make(6, width, inner, scale=0.04), "activation": activation}
    assert_accurate(ops.moe_experts, given, "product", "outer")


@pytest.mark.parametrize("way", ["eager", "compiled", "packaged"])
def test_a_step_of_experts_at_fixed_sizes_takes_the_short_sort(way, tmp_path):
    class Step(torch.nn.Module):
        def forward(self, *args):
            return ops.moe_experts(*args)

    make = Maker(BF16, "cuda")
    given = experts._sample(make, make.randint(-1, 21, (120, 4)), 20, 136, 72)
    args, step = tuple(x.detach() for x in given.values()), Step()
    if way == "compiled":
        step = torch.compile(step, fullgraph=True)
    elif way == "packaged":
        path = opsreg.export.package(step, args, tmp_path / "step.pt2")
        step = opsreg.export.load(path)
    assert any("sort_few" in name for name in kernel_ms(lambda: step(*args)))
    sorted_anyhow = ops.moe_experts(args[0].clone().requires_grad_(), *args[1:])
    assert torch.equal(step(*args), sorted_anyhow)


def test_experts_fp8():
    make = Maker(BF16, "cuda")
    given = fp8._layer(make, make.randint(-1, 7, (1500, 3)), 6, 528, 640)
    assert_accurate(ops.moe_experts_fp8, given | {"activation": "silu"}, "product")


@pytest.mark.parametrize(
    ("dtype", "pixels", "width", "hidden", "mask", "direction"),
    [
        (BF16, (1, 210, 210), 128, 128, "bool", "outgoing"),
        (BF16, (3, 101, 101), 384, 256, "float", "incoming"),
        (FP16, (2, 130, 130), 192, 64, "bool", "incoming"),
        (torch.float32, (190, 190), 64, 192, None, "outgoing"),
        (FP16, (1, 70, 70), 192, 192, "float", "outgoing"),
        (BF16, (1, 150, 150), 256, 320, None, "outgoing"),
    ],
)
def test_triangle_multiplication(dtype, pixels, width, hidden, mask, direction):
    make = Maker(FP16 if dtype == FP16 else BF16, "cuda")
    mask = {"bool": make(*pixels) > -1, "float": make(*pixels).abs(), None: None}[mask]
    given = multiplication._sample(make, pixels, width, hidden, mask=mask, direction=direction)
    given["x"] = given["x"].to(dtype)
    assert_accurate(ops.triangle_multiplication, given, "before", "after", "planes_norm_backward")
