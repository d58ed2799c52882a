"""Rankers and retrievers with further features, and the search of a catalogue."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opsreg
from opsreg.nn import (
    DynamicEmbedding,
    HSTUConfig,
    HSTURanker,
    HSTURecommender,
    HSTURetriever,
    HSTUUserCache,
)

SIZES = {"width": 8, "heads": 2, "qk_width": 4, "v_width": 4, "divisor": 20}
LENGTHS, COUNTS = torch.tensor([3, 0, 5]), torch.tensor([2, 1, 1])


def tables():
    return {
        "item_features": {"tags": 5, "vector": nn.Embedding.from_pretrained(torch.randn(9, 3))},
        "event_features": {"type": DynamicEmbedding(4, 9, init_bound=1), "dwell": nn.Linear(2, 8)},
        "user_features": {"country": 4},
    }


def features():
    given = {"tags": torch.randint(5, (8, 2)), "vector": torch.randint(9, (8,))}
    return given | {
        "type": torch.randint(3, (8,)) * 10**15,
        "dwell": torch.randn(8, 2),
        "country": torch.tensor([3, 0, 1]),
    }


def ranker(actions):
    model = HSTURanker(
        HSTUConfig.nvidia(**SIZES),
        layers=1,
        items=9,
        actions=actions,
        max_len=20,
        head=(2,),
        **tables(),
    )
    shown = {"candidate_tags": torch.randint(5, (4, 2)), "candidate_vector": torch.randint(9, (4,))}
    ids = torch.randint(9, (8,))
    return model, (ids, ids % 3 if actions else None, LENGTHS, ids[:4], COUNTS), features() | shown


@pytest.mark.parametrize("actions", [0, 3])
def test_a_users_tokens_are_the_sums_written_out(actions, traced):
    model, request, given = ranker(actions)
    got, (ids, action_ids, *_) = model(*request, features=given), request
    item, event, user = model.item_features, model.event_features, model.user_features

    def items(ids, tags, vector):
        brought = item.of_vector.projection(item.of_vector.table.weight[vector])
        return model.items(ids) + item.of_tags.table.weight[tags].sum(1) + brought

    past = items(ids[3:], given["tags"][3:], given["vector"][3:])
    deeds = event.of_type.projection(event.of_type.table(given["type"][3:]))
    deeds = deeds + event.of_dwell.table(given["dwell"][3:])
    past = (
        torch.stack([past, model.actions(action_ids[3:]) + deeds], 1).flatten(0, 1)
        if actions
        else past + deeds
    )
    shown = items(ids[3:4], given["candidate_tags"][3:], given["candidate_vector"][3:])
    x = torch.cat([past, shown]) + user.of_country.table.weight[1]
    x = model.stack(x, torch.tensor([0, len(x)]), max_len=20, num_targets=torch.tensor([1]))
    torch.testing.assert_close(got[3], model.head(F.normalize(x[-1], dim=0)))
    if actions:
        torch.testing.assert_close(traced(model.eval())(*request, features=given), got)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"other": torch.ones(8)}, "features has .*'other'.*, but the model needs"),
        (
            {"country": torch.tensor([0, 1])},
            "country has shape .2., which makes batch 2, but by lengths",
        ),
        ({"country": torch.tensor([0, 1, 4])}, r"country\[2\] is 4"),
        ({"candidate_tags": torch.ones(4, 2)}, "candidate_tags is float32"),
        ({"dwell": torch.ones(8, 3)}, "dwell has shape .8, 3., which makes numbers 3"),
        ({"dwell": [1.0]}, "dwell is of type list"),
    ],
)
def test_a_bad_feature_is_named(change, message):
    model, request, given = ranker(3)
    with pytest.raises(opsreg.ArgumentError, match=message):
        model(*request, features=given | change)


def test_a_cache_refuses_a_ranker_whose_features_it_would_not_see():
    with pytest.raises(opsreg.ArgumentError, match="no further features"):
        HSTUUserCache(ranker(3)[0], pages=1)


def test_tasks_may_be_regressions_and_lack_labels():
    logits = torch.tensor([[0.0, 2], [1, 5]], requires_grad=True)
    loss = HSTURanker.loss(logits, torch.tensor([[1, 4], [torch.nan, 4]]), regression=[1])
    torch.testing.assert_close(loss, (torch.tensor(2.0).log() + 4 + 1) / 3)
    assert torch.autograd.grad(loss, logits)[0][1, 0] == 0


@pytest.mark.parametrize("exclude_seen", [False, True])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_the_recommender_gives_the_best_ids_of_the_catalogue(is_dynamic, exclude_seen, traced):
    config, times = HSTUConfig.meta_research(**SIZES), torch.arange(8) ** 3
    catalogue = torch.arange(1, 7) * (-(10**12) if is_dynamic else 1)
    options = {"items": DynamicEmbedding(8, 99), **tables()} if is_dynamic else {"items": 6}
    model = HSTURetriever(config, layers=1, max_len=6, **options)
    ids, given = catalogue[[0, 1, 1, 5, 4, 3, 2, 1]], features() if is_dynamic else None
    described = given and {name: given[name][:7] for name in ("tags", "vector")}
    later = torch.tensor([1, 8, 900, 64, 125, 216, 343, 700])
    users = model.encode(ids, LENGTHS, times, later, given)
    offered = torch.cat([catalogue, torch.tensor([77])]) if is_dynamic else None  # 77 has no row.
    vectors = model.eval().item_vectors(offered, described)
    scores = users @ (vectors[:6] if is_dynamic else vectors[1:]).T
    if exclude_seen:
        scores[0, :2] = scores[2, 1:] = -torch.inf
    scores, order = F.pad(scores, (0, 1), value=-torch.inf).sort(descending=True, stable=True)
    expected = F.pad(catalogue, (0, 1))[order].masked_fill(scores == -torch.inf, -1)
    search = HSTURecommender(
        model, 7, catalogue=offered, features=described, exclude_seen=exclude_seen
    )
    call = traced(search) if is_dynamic and exclude_seen else search
    with torch.no_grad():
        got = call(ids, LENGTHS, times, torch.tensor([900, 0, 700]), given)
    torch.testing.assert_close(got, {"item_ids": expected, "scores": scores})
