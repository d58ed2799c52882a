import contextlib

import pytest
import torch
import torch.nn.functional as F

import opsreg
from opsreg.nn import HSTUConfig, HSTURanker, HSTURetriever, HSTUStack
from opsreg.ops import jagged_concat, jagged_offsets, jagged_split

SIZES = {"width": 24, "heads": 2, "qk_width": 8, "v_width": 16, "divisor": 30}
CONFIGS = {
    "production": HSTUConfig.meta_production(**SIZES, window=5, context=2, group_norm=True),
    "research": HSTUConfig.meta_research(**SIZES),
    "nvidia": HSTUConfig.nvidia(**SIZES, target_group=2),
}


@pytest.mark.parametrize("route", ["default", "triton"])
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_cached_scores_are_the_full_passes(config, route, on_kernels, device):
    torch.set_default_device(device)
    try:
        stack, counts = HSTUStack(config, layers=2), torch.tensor([3, 0, 5])
        past, new = jagged_offsets(torch.tensor([9, 4, 17])), jagged_offsets(counts)
        history, targets, others = torch.randn(30, 24), torch.randn(8, 24), torch.randn(8, 24)
        then, now = torch.randint(10**6, (30,)), torch.randint(10**6, (8,))
    finally:
        torch.set_default_device(None)
    times = jagged_concat(then, now, past, new) if config.time_buckets else None
    options = {"max_len": 22, "num_targets": counts, "timestamps": times}
    full = stack(jagged_concat(history, targets, past, new), past + new, **options)

    with on_kernels() if route == "triton" else contextlib.nullcontext():
        _, cache = stack.prefill(jagged_concat(history, others, past, new), past + new, **options)
        scored = stack.score(
            targets, new, cache, max_len=22, timestamps=None if times is None else now
        )
    torch.testing.assert_close(scored, jagged_split(full, past, new, 30)[1], rtol=1e-4, atol=1e-4)


def ranker(**options):
    config = HSTUConfig.nvidia(width=12, heads=2, qk_width=4, v_width=4, divisor=20)
    return HSTURanker(config, layers=1, items=9, actions=3, max_len=20, head=(5, 2), **options)


def tensors(*lists):
    return [torch.tensor(values) for values in lists]


def test_the_ranker_is_the_formula_written_out():
    model = ranker(contexts=4, positions=5)
    layer = model.stack.layers[0]
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    item, action = model.items.weight, model.actions.weight
    x = torch.stack([model.contexts.weight[3], item[1], action[0], item[2], action[2], *item[7:]])
    x = x * 12**0.5 + model.positions.weight[[0, 1, 2, 3, 4, 4, 4]]
    normed = F.layer_norm(x, (12,), layer.input_norm_weight, layer.input_norm_bias)
    u, v, q, k = F.silu(normed @ layer.uvqk_weight + layer.uvqk_bias).view(7, 4, 2, 4).unbind(1)
    mask = torch.ones(7, 7).tril()
    mask[0, :5], mask[6, 5] = 1, 0
    weights = F.silu(torch.einsum("ihf,jhf->hij", q, k) / 2) * mask / 20
    attended = torch.einsum("hij,jhf->ihf", weights, v).flatten(1)
    gated = u.flatten(1) * F.layer_norm(
        attended, (8,), layer.output_norm_weight, layer.output_norm_bias
    )
    expected = model.head(F.normalize((x + gated @ layer.output_weight)[5:]))
    torch.testing.assert_close(
        model(*tensors([1, 2], [0, 2], [2], [7, 8], [2], [3], [1])), expected
    )


def test_a_score_depends_on_no_other_user_or_candidate():
    model = ranker(positions=6)
    alone = model(*tensors([1, 2], [0, 2], [2], [8], [1]))
    among = model(
        *tensors([5, 6, 7, 3, 1, 2], [1, 1, 0, 0, 0, 2], [4, 0, 2], [4, 1, 3, 8], [1, 1, 2])
    )
    torch.testing.assert_close(among[-1:], alone)


def test_the_loss_takes_task_t_from_bit_t():
    logits = torch.tensor([[20.0, -20.0], [-20.0, 20.0]])
    assert HSTURanker.loss(logits, torch.tensor([1, 2])) == pytest.approx(0, abs=1e-6)
    assert HSTURanker.loss(logits, torch.tensor([3, 2])) == pytest.approx(5)
    assert HSTURanker.loss(logits, torch.tensor([0, 0]), multiclass=True) == pytest.approx(20)


def test_the_retriever_encodes_each_user_alone_and_an_empty_one_as_zeros():
    model = HSTURetriever(CONFIGS["research"], layers=2, items=9, max_len=30)
    ids, times = tensors([3, 4, 5, 1, 9], [10, 50, 900, 20, 70])
    users = model.encode(ids, torch.tensor([3, 0, 2]), times, times + 5)
    torch.testing.assert_close(
        users[2], model(ids[3:], torch.tensor([2]), times[3:], times[3:] + 5)[1]
    )
    assert users.norm(dim=1).tolist() == pytest.approx([1, 0, 1])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (([1, 9], [0, 0], [2], [1], [1]), r"item_ids\[1\] is 9, but must be 0 to the table's last"),
        (([1, 2], [0], [2], [1], [1]), r"action_ids has shape \[1\], which makes events 1"),
        (([1, 2], [0, 0], [1], [1], [1]), "lengths sums to 1, but item_ids has 2"),
        (([1, 2], [0, 0], [2], [1.0], [1]), "candidate_ids is float32, but must be int32 or int64"),
        (([1] * 10, [0] * 10, [10], [1], [1]), "is 21, but must be 0 to max_len, 20"),
        (([1], [0], [1], [1], [1], [0], [1]), "built with contexts=0"),
    ],
)
def test_the_ranker_names_bad_input(inputs, message):
    with pytest.raises(opsreg.ArgumentError, match=message):
        ranker()(*tensors(*inputs))


def test_a_bad_configuration_is_named():
    with pytest.raises(opsreg.ArgumentError, match="heads is 0, but must be at least 1"):
        HSTUConfig(**SIZES | {"heads": 0})
    with pytest.raises(opsreg.ArgumentError, match=r"dropout is 1\.5"):
        HSTUConfig(**SIZES, dropout=1.5)
