"""Which batches the Gluon kernel takes, and its results on sequences of many tiles."""

import itertools
from contextlib import nullcontext

import pytest
import torch
import triton

import opsreg
from opsreg.kernels import tables
from opsreg.ops import hstu_attention
from opsreg.testing import simulation

GLUON, TRITON = "hopper_forward_kernel", "attention_query_kernel"


@pytest.fixture
def hopper():
    with opsreg.pin("hopper"), simulation.recorded() as launches:
        yield launches
    assert GLUON in {one.kernel.__name__ for one in launches}


@pytest.fixture
def seen(monkeypatch):
    """Each attention kernel that reaches Triton as if on Hopper, and whether it is only built."""
    found = []

    def run(kernel, *args, warmup, **kwargs):
        if kernel.__name__ in (GLUON, TRITON):
            found.append((kernel.__name__, warmup))

    monkeypatch.setattr(triton.JITFunction, "run", run)
    with opsreg.targets.assume(opsreg.targets.named("sm90")):
        yield found


def attend(lengths, max_len):
    q = torch.empty(sum(lengths), 2, 64, dtype=torch.bfloat16)
    hstu_attention(q, q, q, torch.tensor([0, *itertools.accumulate(lengths)]), max_len=max_len)


@pytest.mark.parametrize(
    ("lengths", "max_len", "launched", "built"),
    [
        ([600] * 30, 600, GLUON, TRITON),
        ([200] * 200, 200, TRITON, GLUON),
        ([4000], 4000, TRITON, GLUON),
        ([600] + [20] * 1000, 4000, TRITON, GLUON),
    ],
)
def test_short_batches_take_the_triton_kernel_and_both_are_built(
    seen, lengths, max_len, launched, built
):
    attend(lengths, max_len)
    assert seen == [(built, True), (launched, False)]


def test_a_pin_gets_the_gluon_kernel_at_any_size(seen):
    with opsreg.pin("hopper"):
        attend([3], 3)
    assert seen == [(GLUON, False)]


@pytest.mark.parametrize(("needing", "gluon"), [("qkv", True), ("kv", False), ("qkvs", False)])
def test_the_backward_follows_its_forward_out_of_a_pin(needing, gluon):
    given = {name: torch.empty(3, 2, 64).bfloat16() for name in "qkv"} | {"s": torch.ones(3)}
    q, k, v, scale = (x.requires_grad_(name in needing) for name, x in given.items())
    sm90 = opsreg.targets.assume(opsreg.targets.named("sm90"))
    with sm90, simulation.recorded(launching=False) as launches:
        with opsreg.pin("hopper"):
            scaled = {"scale": scale} if "s" in needing else {}
            out = hstu_attention(q, k, v, torch.tensor([0, 3]), max_len=3, **scaled)
        out.backward(out)
    assert (launches[-1].kernel.__name__ == "hopper_backward_kernel") == gluon


def test_a_tuner_is_not_asked_about_a_kernel_that_does_not_run(seen):
    asked = []
    with tables.choosing(lambda tunable, key: asked.append(tunable)):
        attend([600] * 30, 600)
    assert (asked, seen) == ([], [(GLUON, False)])


@pytest.mark.parametrize(
    ("pin", "route"),
    [
        ((), "hopper"),
        (("hopper", hstu_attention), "hopper"),
        (("triton", hstu_attention), "triton"),
        (("triton", opsreg.ops.hstu_uvqk), "hopper"),
        (("reference", hstu_attention), "reference"),
    ],
)
def test_a_layer_follows_a_pin_on_its_attention(pin, route):
    x, uvqk, output = (torch.empty(n, m).bfloat16() for n, m in ((9, 8), (8, 256), (64, 8)))
    sizes = {"heads": 1, "qk_width": 64, "v_width": 64, "max_len": 9, "target": "sm90"}
    with opsreg.pin(*pin) if pin else nullcontext():
        decision = opsreg.ops.hstu_attention_layer.explain(
            x, torch.tensor([0, 9]), uvqk, output, **sizes
        )
    assert decision.route == route


MASKS = {
    "causal": lambda n: {},
    "meta": lambda n: {"num_targets": n // 3, "context": 150, "window": 200, "full_tail": 30},
    "nvidia": lambda n: {"num_targets": n // 2, "context_lengths": n // 5, "target_group": 7},
    "sliding": lambda n: {"num_targets": n // 2, "window": 90, "target_group": 140},
    "scaled": lambda n: {"num_targets": n // 9},
}


@pytest.mark.hopper
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("width", "dtype"), [(64, torch.float16), (128, torch.bfloat16)])
def test_each_mask_is_right_beside_rows_of_nan(hopper, width, dtype, mask):
    """There are more tiles than programs. Every other sequence, and the rows outside, are NaN."""
    lengths = torch.tensor([0, 1, 63, 64, 65, 127, 128, 129, 192, 193, 256, 700, 1025] * 4).cuda()
    offsets = torch.cat([lengths[:1], lengths.cumsum(0)]) + 5
    is_clean = (torch.arange(len(lengths)).cuda() % 2 == 0).repeat_interleave(lengths)
    clean = is_clean.nonzero()[:, 0] + 5
    rows = torch.full((int(offsets[-1]) + 7, 3, 3, width), torch.nan, device="cuda", dtype=dtype)
    rows[clean] = torch.randn_like(rows[clean])
    scale = torch.rand(len(rows), device="cuda") if mask == "scaled" else None

    def run(rows, grad):
        """The result and the gradients, side by side."""
        out = hstu_attention(
            *rows.requires_grad_().unbind(1), offsets, max_len=1025, alpha=width**-0.5, divisor=30,
            scale=scale, **MASKS[mask](lengths),
        )  # fmt: skip
        return torch.cat([out[:, None], *torch.autograd.grad(out, rows, grad)], 1)

    def references(rows, n):
        given = rows.nan_to_num(), rows[:, 0].flip(2).nan_to_num()
        with opsreg.pin("reference"):
            return run(*given)[clean, n], run(*(x.double() for x in given))[clean, n]

    got = run(rows.clone(), rows[:, 0].flip(2))
    assert (mask == "scaled") != any(x.kernel.__name__ == "hopper_backward_kernel" for x in hopper)
    assert not got[:5].any()
    assert not got[-7:].any()
    for n in range(4):
        opsreg.testing.assert_accurate(
            got[clean, n], *references(rows, n),
            others=lambda n=n: [references(torch.randn_like(rows), n) for _ in range(10)],
        )  # fmt: skip


@pytest.mark.hopper
def test_a_thousand_passes_give_the_same_bits(hopper):
    offsets = torch.randint(1500, (41,), device="cuda").cumsum(0)
    rows = torch.randn(3, int(offsets[-1]), 4, 128, device="cuda").bfloat16().requires_grad_()

    def run():
        hopper.clear()  # It would keep every result.
        out = hstu_attention(*rows, offsets, max_len=1500, alpha=0.1)
        return torch.cat([out.detach()[None], *torch.autograd.grad(out, rows, rows[0])])

    first = run()
    assert not sum((run() != first).any() for _ in range(1000))
