"""Masks, against a rule written out pair by pair, and what the conformance suite cannot know."""

import itertools
import math
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opsreg
from opsreg.kernels import splitting, tables
from opsreg.kernels.hstu.attention import blocks
from opsreg.ops import hstu_attention, hstu_delta_attention
from opsreg.testing import simulation

WIDTH = 128  # With one-hot values, a row of the result is a row of the mask.


def sees(i, j, length, targets, context, window, full_tail, target_group):
    shift = max(context - 1, 0)
    m = length - shift - targets
    r_i, r_j = max(i - shift, 0), max(j - shift, 0)
    if target_group is None:
        r_i, r_j = min(r_i, m), min(r_j, m)
    base = i == j or r_i > r_j
    if target_group is not None and r_i >= m and r_j >= m:
        base = base and (r_i - m) // target_group == (r_j - m) // target_group
    near = window == 0 or r_i - r_j <= window or (full_tail > 0 and r_i >= m - full_tail)
    return (base and near) or (context > 0 and r_i == 0 and r_j < m)


@st.composite
def sequences(draw):
    """(length, targets, context, queries)."""
    length = draw(st.integers(0, WIDTH) | st.sampled_from([31, 32, 33, 64, 65, WIDTH]))
    context = draw(st.just(0) | st.integers(0, length))
    return length, draw(st.integers(0, length - context)), context, draw(st.integers(0, length))


masks = st.fixed_dictionaries(
    {
        "window": st.just(0) | st.integers(0, 90),
        "full_tail": st.just(0) | st.integers(0, 40),
        "target_group": st.sampled_from([None, 1, 3, 40]),
    }
)


def offsets_of(lengths, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(lengths)], device=device)


def require_the_mask(batch, mask, delta, device="cpu"):
    lengths, targets, contexts, queries = zip(*batch, strict=True)
    queries = queries if delta else lengths
    rows = [
        [j < n and sees(i, j, n, t, c, **mask) for j in range(WIDTH)]
        for n, t, c, q in zip(lengths, targets, contexts, queries, strict=True)
        for i in range(n - q, n)
    ]
    expected = torch.tensor(rows, device=device).view(-1, WIDTH)

    def one_hot(positions):
        return torch.eye(WIDTH, dtype=torch.float16, device=device)[positions][:, None]

    v = one_hot([j for n in lengths for j in range(n)]).requires_grad_()
    q, k = (v.new_ones(sum(sizes), 1, 16) for sizes in (queries, lengths))
    op = hstu_delta_attention if delta else hstu_attention
    out = op(
        q, k, v, *[offsets_of(queries, device)] * delta, offsets_of(lengths, device),
        max_len=WIDTH, num_targets=torch.tensor(targets, device=device),
        context_lengths=torch.tensor(contexts, device=device), **mask,
    )  # fmt: skip
    assert torch.equal(out[:, 0] != 0, expected)

    # The backward walks the mask by keys: with one-hot gradients, dv is its transpose.
    (grad,) = torch.autograd.grad(out, v, one_hot([i for q in queries for i in range(q)]))
    for seen, own in zip(grad[:, 0].split(lengths), expected.split(queries), strict=True):
        assert torch.equal(seen[:, : len(own)] != 0, own[:, : len(seen)].T)


@pytest.mark.parametrize("route", ["reference", "blocks", "tiles"])
@settings(max_examples=40)
@given(batch=st.lists(sequences(), min_size=1, max_size=3), mask=masks, delta=st.booleans())
def test_the_formula_has_the_mask(route, batch, mask, delta):
    with opsreg.pin(route), patch.object(blocks, "_SCORES_PER_BLOCK", 2000):
        require_the_mask(batch, mask, delta)


@pytest.mark.parametrize("peel", [0, 1])
@pytest.mark.parametrize("examples", [15, pytest.param(60, marks=pytest.mark.full)])
def test_the_kernels_have_the_mask(on_kernels, device, peel, examples):
    config = {"BLOCK_M": 64, "BLOCK_N": 32, "num_warps": 4, "num_stages": 3, "PEEL": peel}

    @settings(max_examples=examples)
    @given(batch=st.lists(sequences(), min_size=1, max_size=2), mask=masks, delta=st.booleans())
    def holds(batch, mask, delta):
        with on_kernels(), tables.choosing(lambda *_: config):
            require_the_mask(batch, mask, delta, device)

    holds()


def test_a_window_skips_the_tiles_outside_it(on_kernels, device):
    """A tile that was walked would bring in the NaN, even under a mask."""
    q = torch.ones(400, 1, 16, device=device, requires_grad=True)
    v = q.detach().index_fill(0, torch.tensor(0, device=device), torch.nan)
    with on_kernels():
        out = hstu_attention(q, q, v, offsets_of([400], device), max_len=400, window=20)
    assert out[192:].isfinite().all()


def test_few_queries_share_a_long_history_among_programs(on_kernels, device):
    q, k, v = (torch.randn(rows, 1, 16, device=device) for rows in (2, 1100, 1100))
    args = q, k, v, offsets_of([2], device), offsets_of([1100], device)
    with on_kernels() as launches:
        out = hstu_delta_attention(*args, max_len=1100, alpha=0.25, divisor=30)
    with opsreg.pin("reference"):
        expected = hstu_delta_attention(*args, max_len=1100, max_queries=2, alpha=0.25, divisor=30)
    torch.testing.assert_close(out, expected)
    assert launches[-1].arguments["splits"].programs == (5 if device == "cuda" else 3)


def test_the_kernel_puts_gaps_beside_an_edge_in_the_right_bucket(on_kernels, device):
    edges = [math.ceil(math.exp(0.301 * bucket)) for bucket in range(3, 100)]
    gaps = [gap for edge in edges for gap in (edge - 1, edge)]
    ones, bias = (
        torch.ones(len(gaps), 1, 16, device=device),
        30.0 + torch.arange(129, device=device),
    )
    times = torch.tensor(gaps, device=device)
    with on_kernels():
        out = hstu_attention(
            0 * ones, ones, ones, offsets_of([1] * len(gaps), device), max_len=1,
            time_bias=bias, timestamps=0 * times, query_timestamps=times,
        )  # fmt: skip
    assert (out[:, 0, 0].round() - 30).tolist() == [int(math.log(gap) / 0.301) for gap in gaps]


@pytest.mark.parametrize(("heads", "width", "together"), [(4, 16, [4, 4, 4]), (6, 64, [3, 2, 3])])
def test_heads_that_share_a_bias_get_their_own_results(on_kernels, device, heads, width, together):
    """Times fall as well as rise, so that a row of a tile spans many buckets."""
    shapes = *[(140, heads, width)] * 3, (140,), (61,), (40,)
    inputs = [torch.randn(shape, device=device).half() for shape in shapes]
    times, grad = (torch.rand(140, device=device) * 12).exp().long(), torch.randn_like(inputs[0])

    def run(dtype):
        q, k, v, scale, positions, buckets = (x.to(dtype).requires_grad_() for x in inputs)
        out = hstu_attention(
            q, k, v, offsets_of([135, 5], device), max_len=135, alpha=width**-0.5, divisor=9,
            scale=scale, position_bias=positions, time_bias=buckets, timestamps=times,
        )  # fmt: skip
        leaves = q, k, v, scale, positions, buckets
        return out, *torch.autograd.grad(out, leaves, grad.to(dtype))

    with on_kernels() as launches:
        got = run(torch.float16)
    assert [x.TOGETHER.value for one in launches if (x := one.arguments.get("form"))] == together
    with opsreg.pin("reference"):
        for results in zip(got, run(torch.float16), run(torch.float64), strict=True):
            opsreg.testing.assert_accurate(*results)


@pytest.mark.parametrize("route", ["reference", "blocks"])
def test_the_bound_does_not_change_the_result(route):
    q, offsets = torch.randn(12, 2, 8, dtype=torch.float64), offsets_of([5, 7])
    with opsreg.pin(route):
        results = [hstu_attention(q, q, q, offsets, max_len=bound) for bound in (7, 90)]
    torch.testing.assert_close(*results)


def test_a_traced_reference_gives_nan_for_a_sequence_past_its_bound(traced):
    q = torch.randn(12, 1, 8)
    out = traced(hstu_attention)(q, q, q, offsets_of([5, 7]), max_len=6)
    assert out[:, 0].isnan().all(1).tolist() == [False] * 5 + [True] * 7


def test_eager_attention_on_the_cpu_never_pads_the_batch():
    from torch.utils._python_dispatch import TorchDispatchMode

    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            sizes.append(out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    q = torch.randn(4400, 1, 8, requires_grad=True)
    with Sizes():
        hstu_attention(q, q, q, offsets_of([2] * 200 + [4000]), max_len=4000).sum().backward()
    assert 4400 * 8 < max(sizes) < 4000**2 / 2


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [2, 60])
@pytest.mark.parametrize(
    ("a", "v"),
    [(24, 32), (64, 50), (48, 40), (64, 128), (96, 80), (128, 128), (192, 160), (256, 256)],
)
def test_tuned_tiles_are_accurate_and_repeat_on_long_sequences(on_kernels, batch, a, v):
    """The larger batch takes the table's entries for long sequences."""
    offsets = offsets_of([2500] * batch, "cuda")
    inputs = [torch.randn(2500 * batch, 1, w, device="cuda").bfloat16() for w in (a, a, v, v)]

    def run(q, k, v, grad, offsets):
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out = hstu_attention(*leaves, offsets, max_len=2500, alpha=a**-0.5, divisor=50)
        return [x[-2500:] for x in (out, *torch.autograd.grad(out, leaves, grad))]

    with on_kernels():
        got = run(*inputs, offsets)
        assert all(map(torch.equal, got, run(*inputs, offsets)))
    with opsreg.pin("reference"):
        rounded = run(*(x[-2500:] for x in inputs), offsets[:2])
        exact = run(*(x[-2500:].double() for x in inputs), offsets[:2])
    for results in zip(got, rounded, exact, strict=True):
        opsreg.testing.assert_accurate(*results)


@pytest.mark.gpu
def test_a_batch_may_pass_the_limit_of_a_grids_second_axis(on_kernels):
    q = torch.randn(33_000, 6, 16, device="cuda", requires_grad=True)

    def run():
        out = hstu_attention(q, q, q, offsets_of([3] * 11_000, "cuda"), max_len=3, alpha=0.25)
        return out, torch.autograd.grad(out.square().sum(), q)

    with on_kernels():
        got = run()
    with opsreg.pin("reference"):
        torch.testing.assert_close(got, run(), rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["hstu_attention", "hstu_delta_attention", "jagged_bmm"])
def test_tf32_meets_the_accuracy_rule(op, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    cases = opsreg.testing.cases(getattr(opsreg.ops, op))
    (case,) = [case for case in cases if str(case).endswith("-triton-accuracy-1-float32")]
    case.run()


def test_one_graph_splits_the_keys_of_a_small_batch_and_not_of_a_large_one(
    traced, graphs, monkeypatch
):
    monkeypatch.setattr(splitting, "multiprocessors", lambda device: 2)

    def attend(q, k, q_offsets, offsets):
        return hstu_delta_attention(
            q, k, k, q_offsets, offsets, max_len=600, alpha=0.25, divisor=30
        )

    compiled, joined = traced(attend, dynamic=True), []
    for batch in (2, 5):
        q, k = (torch.randn(batch * rows, 1, 16) for rows in (2, 520))
        args = q, k, offsets_of([2] * batch), offsets_of([520] * batch)
        with opsreg.pin("triton"), simulation.simulated("sm90") as launches:
            got = compiled(*args)
        torch.testing.assert_close(got, attend(*args))
        joined.append(sum(one.grid[0] for one in launches if "join" in one.kernel.fn.__name__))
    assert (joined, len(graphs)) == ([4, 0], 1)
