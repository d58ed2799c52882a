"""Whatever the cache holds, its logits are the full pass's."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st

import opsreg
from opsreg.nn import DynamicEmbedding, HSTUConfig, HSTURanker, HSTUUserCache, PagePool

SIZES = {"width": 16, "heads": 2, "qk_width": 8, "v_width": 4, "divisor": 5}
MODELS = {
    "nvidia": (HSTUConfig.nvidia(**SIZES, dropout=0.5), {"positions": 20, "input_dropout": 0.5}),
    "windowed": (HSTUConfig.meta_production(**SIZES, window=5, relative_positions=9), {}),
    "contexts": (HSTUConfig.nvidia(**SIZES, window=7), {"contexts": 4, "positions": 60}),
    "fixed context": (HSTUConfig.meta_production(**SIZES, context=3), {}),
    "timed": (HSTUConfig.meta_research(**SIZES), {}),
    "timed contexts": (HSTUConfig.meta_research(**SIZES), {"contexts": 4}),
}


def ranker(name, device):
    config, options = MODELS[name]
    return HSTURanker(config, layers=2, items=9, actions=3, max_len=60, **options).to(device).eval()


def request(histories, candidates, contexts=None):
    def joined(lists):
        return torch.tensor([*chain(*lists)], dtype=torch.int64), torch.tensor([*map(len, lists)])

    events, lengths = joined(histories)
    more = () if contexts is None else joined(contexts)
    return events // 3, events % 3, lengths, *joined(candidates), *more


def assert_as_full_pass(cache, model, users, args, **times):
    got = cache(torch.tensor(users), *args, **times)
    args, times = [x.to(got.device) for x in args], {n: x.to(got.device) for n, x in times.items()}
    with torch.no_grad(), opsreg.pin("reference"):
        torch.testing.assert_close(got, model(*args, **times))


def times_of(name, args):
    """An event's follows from its place, except that now and then one is corrected."""
    if "timed" not in name:
        return {}
    places = torch.cat([torch.arange(n) for n in args[2]])
    corrections = 10**4 * (torch.rand(len(places)) < 0.02)
    now = torch.randint(10**6, args[3].shape)
    return {"timestamps": 10**9 + places**4 + corrections, "candidate_timestamps": 10**9 + now}


def traffic(seed, rounds, with_contexts=False):
    """Users who mostly append, and sometimes edit or cut their histories, or come twice."""
    draw = random.Random(seed)
    known = {user: [] for user in (0, -1, 2**63 - 1, 5, 6)}
    for _ in range(rounds):
        users, histories = draw.choices(list(known), k=draw.randint(1, 4)), []
        for user in users:
            past = known[user] + draw.choices(range(27), k=draw.choice([0, 0, 1, 2, 7]))
            if past and draw.random() < 0.15:
                past[draw.randrange(len(past))] = draw.randrange(27)
            known[user] = past[: draw.randint(0, 25)] if draw.random() < 0.1 else past[-25:]
            histories.append(known[user])
        candidates = [draw.choices(range(9), k=draw.randint(0, 3)) for _ in users]
        contexts = [[draw.choice([1, 1, 1, 2])] * (user % 3) for user in users]
        yield users, request(histories, candidates, contexts if with_contexts else None)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("pages", "page_size"), [(100, 4), (9, 6), (30, 1)])
def test_any_traffic_gets_the_full_pass_scores(device, name, pages, page_size):
    model = ranker(name, device)
    cache = HSTUUserCache(model, pages=pages, page_size=page_size)
    for users, args in traffic(pages, 30, "contexts" in name):
        assert_as_full_pass(cache, model, users, args, **times_of(name, args))
    assert cache.reused_tokens > 0


@pytest.mark.parametrize("name", ["nvidia", "timed"])
def test_the_kernels_read_pages_in_place(device, on_kernels, name):
    model = ranker(name, device)
    cache = HSTUUserCache(model, pages=12, page_size=5)
    with on_kernels() as launches:
        for users, args in traffic(1, 4):
            assert_as_full_pass(cache, model, users, args, **times_of(name, args))
    read = filter(None, (launch.arguments.get("k_cache") for launch in launches))
    assert {x.start.data_ptr() for x in read} == {x.data_ptr() for x in cache._caches[0]}
    assert cache.reused_tokens > 0


def test_a_corrected_time_recomputes_the_events_from_there_on(device):
    model, args = ranker("timed", device), request([[1, 2, 3, 4]], [[5]])
    cache, logits = HSTUUserCache(model, pages=4, page_size=4), []
    for times in [1, 20, 300, 4000], [1, 20, 3999, 4000]:
        given = {"timestamps": torch.tensor(times), "candidate_timestamps": torch.tensor([4001])}
        logits.append(cache(torch.tensor([7]), *args, **given))
    assert (cache.reused_tokens, cache.computed_tokens) == (4, 12)
    assert not torch.equal(*logits)


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("timed", {}, "has time_buckets, but timestamps is None"),
        ("timed", {"timestamps": [1]}, "has time_buckets, but candidate_timestamps is None"),
        ("timed", {"timestamps": [1, 2], "candidate_timestamps": [3]}, "timestamps has shape"),
        ("nvidia", {"timestamps": [1]}, "timestamps is given, but .* time_buckets=0"),
    ],
)
def test_times_that_do_not_fit_the_ranker_are_named(name, given, message):
    model, args = ranker(name, "cpu"), request([[1]], [[5]])
    given = {key: torch.tensor(x) for key, x in given.items()}
    for run in model, partial(HSTUUserCache(model, pages=1), torch.tensor([7])):
        with pytest.raises(opsreg.ArgumentError, match=message):
            run(*args, **given)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["timed", "timed contexts"])
def test_a_scorer_with_a_time_bias_is_packaged(device, name, tmp_path):
    model = ranker(name, device)
    scorer, args, shapes = HSTUUserCache(model, pages=1, page_size=4).example()
    opsreg.export.package(scorer, args, tmp_path / "scorer.pt2", dynamic_shapes=shapes)
    cache = HSTUUserCache(opsreg.export.load(tmp_path / "scorer.pt2"), pages=40)
    for users, args in traffic(2, 12, "contexts" in name):
        assert_as_full_pass(cache, model, users, args, **times_of(name, args))
    assert cache.reused_tokens > 0


def computed(cache, users, histories):
    before = cache.computed_tokens
    cache(torch.tensor(users), *request(histories, [[1]] * len(users)))
    return cache.computed_tokens - before


def test_only_new_tokens_are_computed_and_the_least_recent_user_is_evicted(device):
    cache = HSTUUserCache(ranker("nvidia", device), pages=6, page_size=4)
    a, b, c = [1, 2, 3], [4, 5, 6], [7, 8, 9, 10]
    assert computed(cache, [1, 2], [a[:1], b]) == 8
    assert computed(cache, [2, 1], [b, a]) == 4
    assert computed(cache, [3], [c]) == 8
    assert computed(cache, [2], [b]) == 0
    assert computed(cache, [4], [c]) == 8
    assert [computed(cache, [user], [h]) for user, h in ((3, c), (2, b), (1, a))] == [0, 0, 6]
    cache.forget(2)
    assert computed(cache, [1, 2], [a, b]) == 6
    assert computed(cache, [9], [[1] * 13]) == 26  # It fits in no case, so it evicts nobody.
    assert computed(cache, [1, 2], [a, b]) == 0


def fused_step(model):
    for x in model.parameters():
        x.grad = torch.randn_like(x)
    torch.optim.Adam(model.parameters(), lr=0.1, fused=True).step()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(ranker("nvidia", "cpu").state_dict()),
        lambda model: model.items.weight.detach()[2].add_(1),
        lambda model: [x.data.mul_(0.5) for x in model.parameters()],
        fused_step,
        lambda model: model.items.weight.data[:4, -1].neg_(),
        lambda model: model.stack.layers[0].uvqk_weight.data[-1, -1].add_(1),
        lambda model: model.actions.weight.data.copy_(model.actions.weight.flip(0)),
    ],
    ids=["loaded", "one row", "through data", "fused step", "one item", "one weight", "reordered"],
)
def test_new_weights_empty_the_cache(device, change):
    model, args = ranker("nvidia", device), request([[1, 2, 3]], [[4]])
    cache = HSTUUserCache(model, pages=4)
    assert_as_full_pass(cache, model, [1], args)
    change(model)
    assert_as_full_pass(cache, model, [1], args)
    assert cache.reused_tokens == 0


def test_dynamic_tables_take_any_id_and_are_only_read(device):
    config = HSTUConfig.nvidia(width=8, heads=2, qk_width=4, v_width=4, divisor=9)
    items, contexts = (DynamicEmbedding(8, 9, lr=1.0) for _ in range(2))
    model = HSTURanker(config, layers=1, items=items, actions=3, contexts=contexts, max_len=60)
    cache = HSTUUserCache(model.to(device), pages=9)
    args = request([[-1, 2**63 - 1, 5]], [[-7]], [[2**40]])
    changes = [
        lambda: None,
        lambda: model(*(x.to(device) for x in args)).sum().backward(),
        items.step,
        lambda: items.erase(torch.tensor([1], device=device)),
    ]
    seen = set()
    for change, size in zip(changes, (0, 4, 4, 3), strict=True):
        change()
        got = cache(torch.tensor([0]), *args)
        assert items.counts().size == size
        torch.testing.assert_close(got, model.eval()(*(x.to(device) for x in args)))
        seen.add(got.item())
        model.train()
    assert len(seen) == len(changes)


def test_a_model_in_training_is_scored_without_dropout(device):
    model, args = ranker("nvidia", device), request([[1, 2, 3]], [[4]])
    with torch.autocast(device):
        got = HSTUUserCache(model.train(), pages=4)(torch.tensor([1]), *args)
    torch.testing.assert_close(got, model.eval()(*(x.to(device) for x in args)))


def test_a_scorer_that_fails_midway_leaves_nothing_stale(device):
    model, old = ranker("nvidia", device), request([[1, 2, 3]], [[4]])
    cache = HSTUUserCache(model, pages=4)
    assert_as_full_pass(cache, model, [1], old)
    with model.head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        cache(torch.tensor([1]), *request([[1, 20, 21]], [[4]]))
    assert_as_full_pass(cache, model, [1], old)


def test_a_caller_may_reuse_its_buffers(device):
    model, args = ranker("contexts", device), request([[1, 2]], [[4]], [[1]])
    cache = HSTUUserCache(model, pages=4)
    for context in (1, 2):
        args[5][0] = context
        assert_as_full_pass(cache, model, [1], args)


def test_threads_may_share_it(device):
    model = ranker("nvidia", device)
    cache = HSTUUserCache(model, pages=9, page_size=6)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda one: assert_as_full_pass(cache, model, *one), traffic(2, 24)))


@pytest.mark.full
def test_it_compiles_whole_and_once(device, traced, graphs):
    model = ranker("nvidia", device)
    cache = HSTUUserCache(model, pages=20, page_size=4)
    cache.scorer = traced(cache.scorer, dynamic=True)
    for users, new in (([1, 2, 3], 3), ([1, 2], 5), ([1, 2, 3, 4], 9)):
        args = request([[user] * new for user in users], [[1, 2, 3, 4, 5, 6, 7]] * len(users))
        assert_as_full_pass(cache, model, users, args)
    assert len(graphs) == 1


def test_a_bad_request_is_named_and_changes_nothing(device):
    model = ranker("nvidia", device)
    cache, good = HSTUUserCache(model, pages=4), (torch.tensor([7]), *request([[1, 2]], [[3]]))
    cache(*good)

    def refusal(index, value):
        with pytest.raises(opsreg.ArgumentError) as caught:
            cache(*good[:index], value, *good[index + 1 :])
        return str(caught.value)

    messages = [
        refusal(0, [7]),
        refusal(0, torch.tensor([7, 8])),
        refusal(1, torch.tensor([1, 9])),
        refusal(2, torch.tensor([0.0, 1.0])),
        refusal(3, torch.tensor([1])),
        refusal(5, torch.tensor([-1])),
        refusal(6, torch.tensor([0])),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
user_ids is of type list, but must be a Tensor
lengths has shape [1], which makes batch 1, but by user_ids it must be 2
item_ids[1] is 9, but must be 0 to the table's last row, 8
action_ids is float32, but must be int32 or int64
lengths sums to 1, but item_ids has 2
num_candidates[0] is -1, but must be 0 to the size of candidate_ids, 1
context_ids and context_lengths must be given together""",
    )
    with pytest.raises(
        opsreg.ArgumentError, match=r"sequence\[0\] is 61, but must be 0 to max_len"
    ):
        cache(good[0], *request([[1] * 30], [[3]]))
    assert computed(cache, [7], [[1, 2]]) == 0


@settings(max_examples=60)
@given(st.lists(st.dictionaries(st.integers(0, 6), st.integers(0, 40), max_size=4), max_size=12))
def test_the_pool_lends_no_page_twice_and_evicts_in_order(batches):
    pool, order = PagePool(10, 3), []
    for rows in batches:
        before = {owner: pool.pages_of(owner) for owner in range(7)}
        evicted = pool.reserve(rows)
        others = [owner for owner in order if owner not in rows and before[owner]]
        assert evicted == others[: len(evicted)]
        order = others[len(evicted) :] + list(rows)
        lent = [page for owner in range(7) for page in pool.pages_of(owner)]
        assert len(lent) == len(set(lent) & set(range(10)))
        for owner, count in rows.items():
            pages, needed = pool.pages_of(owner), -(-count // 3)
            assert pages[: len(before[owner])] == before[owner][:needed]
            has_room = sum(-(-n // 3) for n in rows.values()) <= 10
            assert len(pages) == needed or (not has_room and pages == before[owner])
