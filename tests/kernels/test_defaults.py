"""Whatever a card takes from the defaults or the shipped table fits its shared memory."""

import itertools

import pytest
import torch

import opsreg
from opsreg import targets
from opsreg.testing import races, simulation

QUICK = [("sm86", "bfloat16", 256, False), ("sm120", "float32", 128, True)]
CARDS = ("sm80", "sm86", "sm89", "sm90", "sm100", "sm120")
EVERY = itertools.product(CARDS, ("bfloat16", "float32"), (64, 128, 256), (False, True))
CASES = [pytest.param(*case, marks=() if case in QUICK else pytest.mark.full) for case in EVERY]


def assert_fit(binaries, card):
    assert max(binary.metadata.shared for binary in binaries) <= targets.named(card).shared_memory
    assert not any(map(races.found_in, binaries))


@pytest.mark.parametrize(("card", "dtype", "width", "biased"), CASES)
def test_a_layer_builds_within_shared_memory(card, dtype, width, biased):
    x, uvqk, output, position_bias, time_bias = (
        torch.zeros(shape, dtype=getattr(torch, dtype), requires_grad=True)
        for shape in ((16, 128), (128, 4 * width), (width, 128), (31,), (129,))
    )
    bias = {"position_bias": position_bias, "time_bias": time_bias, "timestamps": torch.arange(16)}
    with opsreg.pin("triton"), simulation.built_for(card) as binaries:
        opsreg.ops.hstu_attention_layer(
            x, torch.tensor([0, 16]), uvqk, output, heads=1, qk_width=width, v_width=width,
            max_len=16, silu_all=True, **bias if biased else {},
        ).sum().backward()  # fmt: skip
    assert sum(binary.name.startswith("attention") for binary in binaries) == 3
    assert max(binary.metadata.shared for binary in binaries) <= targets.named(card).shared_memory


@pytest.mark.parametrize(
    ("card", "dtype", "width"),
    [pytest.param(*case.values[:3], marks=case.marks) for case in CASES if not case.values[3]],
)
def test_paged_attention_builds_within_shared_memory(card, dtype, width):
    rows, cache = (torch.zeros(*n, 1, width, dtype=getattr(torch, dtype)) for n in ([16], [1, 64]))
    offsets, table, lengths = map(torch.tensor, ([0, 16], [[0]], [64]))
    with opsreg.pin("triton"), simulation.built_for(card) as binaries:
        opsreg.ops.hstu_paged_attention(
            rows, rows, rows, offsets, cache, cache, table, lengths, max_len=80
        )
    (binary,) = (binary for binary in binaries if binary.name.startswith("attention"))
    assert binary.metadata.shared <= targets.named(card).shared_memory


@pytest.mark.full
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("width", [128, 512])
def test_the_pair_ops_build_within_shared_memory_and_without_a_race(card, dtype, width):
    block = opsreg.nn.PairformerBlock(4 * width, width, triangle_head_width=width // 4)
    block.to(getattr(torch, dtype))
    single, pair = (
        torch.zeros(shape, dtype=getattr(torch, dtype), requires_grad=True)
        for shape in ((1, 32, 4 * width), (1, 32, 32, width))
    )
    with opsreg.pin("triton"), simulation.built_for(card) as binaries:
        block(single, pair, torch.ones(1, 32))[0].sum().backward()
    assert_fit(binaries, card)


@pytest.mark.full
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("width", [64, 128, 256, 512])
def test_softmax_over_pages_builds_within_shared_memory_and_without_a_race(card, dtype, width):
    with opsreg.pin("triton"), simulation.built_for(card) as binaries:
        for tokens, page in ((1, 16), (99, 16), (99, 64)):
            q, cache = (
                torch.zeros(*n, width, dtype=getattr(torch, dtype))
                for n in ([tokens, 1], [1, page, 1])
            )
            batch = map(torch.tensor, ([0, tokens], [16], [[0]]))
            if width <= 256:
                opsreg.ops.paged_attention(q, cache, cache, *batch)
            else:
                caches = cache[:, :, 0], cache[:, :, 0, :64]
                opsreg.ops.paged_mla(q, q[..., :64], *caches, *batch, softmax_scale=1.0)
    assert_fit(binaries, card)


@pytest.mark.full
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_experts_build_within_shared_memory_and_without_a_race(card, dtype):
    with opsreg.pin("triton"), simulation.built_for(card) as binaries:
        for tokens in (1, 99):
            x, weights, gate_up, down = (
                torch.zeros(shape, dtype=getattr(torch, dtype), requires_grad=True)
                for shape in ((tokens, 512), (tokens, 1), (2, 1024, 512), (2, 512, 512))
            )
            opsreg.ops.moe_experts(x, weights.int(), weights, gate_up, down).sum().backward()
    assert_fit(binaries, card)
