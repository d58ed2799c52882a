"""Prefill's loop over the tiles that need no mask, with a running maximum or with an anchor."""

import pytest
import torch

import opsreg
from opsreg import ops
from opsreg.kernels import tables
from opsreg.testing import compiler_checks
from opsreg.testing.trial import Trial

DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def peeling(peel):
    config = {"held": 64, "step": 32, "warps": 4, "stages": 2, "programs": 2, "lag": 0, "tma": 0}
    return tables.choosing(lambda *_: config | {"peel": peel})


@pytest.fixture
def attend(on_kernels, device):
    """Queries [16, 16] at the end of 200 keys, whose first column is what each adds to a score."""

    def run(lifts, values):
        q, keys = torch.randn(16, 1, 16) / 4, torch.randn(200, 1, 1, 16)
        q[:, 0, 0], keys[:, 0, 0, 0] = 1, lifts
        floats = [x.to(device, values.dtype) for x in (q, keys, values.view(200, 1, 1, 16))]
        batch = [torch.tensor(x, device=device) for x in ([0, 16], [200], [list(range(200))])]
        options = {"softmax_scale": 1.0, "causal": True}
        with peeling(2), on_kernels() as launches:
            got = ops.paged_attention(*floats, *batch, **options)
        assert launches[1].arguments["ANCHOR"] == (values.dtype != torch.float16)
        with opsreg.pin("reference"):
            rounded, exact = (
                ops.paged_attention(*(x.to(dtype) for x in floats), *batch, **options)
                for dtype in (values.dtype, torch.double)
            )
        opsreg.testing.assert_accurate(got, rounded, exact)
        return got[:, 0].cpu()

    return run


@pytest.mark.parametrize("peel", [1, 2])
@pytest.mark.parametrize("sample", [1, 3, 5])
def test_it_is_accurate_with_windows_caps_and_slopes(peel, sample, device):
    with peeling(peel):
        Trial(ops.paged_attention, "triton", sample, torch.float32, device, True).assert_accurate()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("early", "late"),
    [(20, 0), (60, 0), (84, 88), (300, 0), (-300, -300), (0, 300)],
    ids=["a sink", "just in range", "faded to 0", "overflow", "far below", "a later maximum"],
)
def test_scores_may_be_any_distance_from_the_anchor(attend, dtype, early, late):
    lifts = torch.zeros(200)
    lifts[:8], lifts[170] = early, late
    attend(lifts, torch.randn(200, 16).to(dtype))


def test_keys_that_all_score_far_below_zero_keep_their_weights(attend):
    attend(torch.full((200,), -300.0), torch.randn(200, 16))


def test_large_values_do_not_overflow_under_large_weights(attend):
    assert attend(50.0 * (torch.arange(200) == 3), 1e30 * torch.randn(200, 16)).isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_key_that_dominates_gives_exactly_its_value(attend, dtype):
    values = (1 + torch.rand(200, 16)).to(dtype)
    assert torch.equal(attend(30.0 * (torch.arange(200) == 3), values), values[3].expand(16, 16))


@pytest.mark.gpu
@pytest.mark.parametrize("check", [compiler_checks.compiles, compiler_checks.packages])
def test_an_anchor_compiles_and_packages(check):
    with peeling(2):
        check(Trial(ops.paged_attention, "triton", 5, torch.bfloat16, "cuda", on_triton=True))
