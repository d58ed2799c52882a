"""A loaded package: its checks, threads, buckets and new weights."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn
from torch.export import Dim

import opsreg
from opsreg.export import load, package
from opsreg.nn import HSTUUserCache

pytestmark = pytest.mark.xdist_group("packages")

BUCKETS = {"events": [8, 64], "users": [4, 16], "candidates": [32]}


def answer(loaded, args):
    try:
        return loaded(*args)
    except opsreg.ArgumentError as error:
        return str(error)


def test_a_bad_request_is_named_and_the_next_succeeds(built, ranking, malformed):
    (model, path), good = built, ranking([4, 6])
    loaded, messages = load(path), []
    for args in [*malformed, (good[0].to("meta"), *good[1:]), (good[0].tolist(), *good[1:])]:
        messages.append(answer(loaded, args).replace(str(good[0].device), "DEVICE"))
        torch.testing.assert_close(loaded(*good), model(*good))
    assert_expected_inline(
        "\n".join(messages),
        """\
item_ids is int32, but must be int64
item_ids has shape [1, 10], but must have 1 axes
action_ids.shape[0] is 10, but must be 9 to agree with item_ids.shape[0]
lengths.shape[0] is 513, but must be from 1 to 512
item_ids[7] is 50, but must be at most 49 (the last row of items)
action_ids[2] is -1, but must be at least 0 (the first row of actions)
item_ids[4321] is 1099511627776, but must be at most 49 (the last row of items)
candidate_ids[0] is 99, but must be at most 49 (the last row of items)
lengths[1] is -1, but must be at least 0 (lengths in jagged_offsets)
lengths.sum() is 11, but must be 10 (total in jagged_offsets)
num_candidates.sum() is 5, but must be 3 (total in jagged_offsets)
2 * lengths[1] + num_candidates[1] is 31, but must be at most 30 (max_len in hstu_attention_layer)
item_ids is on meta, but must be on DEVICE
item_ids is of type list, but must be a Tensor""",
    )
    assert "takes item_ids, action_ids, lengths, candidate_ids, num" in answer(loaded, good[:1])


def test_value_checks_can_be_turned_off_but_no_others(built, ranking):
    loaded, too_long = load(built[1], check_values=False), ranking([15])
    assert loaded(*too_long).shape[0] == 1
    assert "must be int64" in answer(loaded, (too_long[0].int(), *too_long[1:]))


def test_a_bad_file_or_another_machine_is_named(unloadable):
    for path, message in unloadable:
        with pytest.raises(opsreg.PackageError, match=message):
            load(path)


def test_the_checksum_is_of_the_content_and_not_of_the_zip(rewritten):
    assert load(rewritten({})).manifest["format"] == 4


@pytest.mark.parametrize("buckets", [None, BUCKETS])
def test_threads_get_the_answers_of_one(built, ranking, malformed, buckets):
    loaded = load(built[1], buckets=buckets)
    requests = [ranking(torch.randint(13, (n % 9 + 1,)).tolist()) for n in range(108)] + malformed
    expected = [answer(loaded, args) for args in requests]
    order = (torch.randperm(4 * len(requests)) % len(requests)).tolist()
    with ThreadPoolExecutor(16) as pool:
        for n, got in zip(
            order, pool.map(lambda n: answer(loaded, requests[n]), order), strict=True
        ):
            assert got == expected[n] if n >= 108 else torch.equal(got, expected[n])


def test_padding_to_a_bucket_changes_no_score(built, ranking):
    model, path = built
    loaded = load(path, buckets=BUCKETS)
    batches = [[12, 12, 9], [10], [1], [0, 3], [0], [8], [2] * 16, [2] * 17, [12] * 6, [9, 1]]
    requests = [ranking(lengths) for lengths in batches * 2]
    torch.testing.assert_close([loaded(*x) for x in requests], [model(*x) for x in requests])
    used = loaded._buckets._buckets
    assert sorted(used) == [(8, 4, 32), (64, 4, 32)]
    assert all((bucket.graph is not None) == torch.cuda.is_available() for bucket in used.values())


@pytest.mark.parametrize(
    ("buckets", "message"),
    [
        ({"tokens": [8]}, "names 'tokens', but the dynamic sizes are "),
        ({"users": [513]}, "must be sizes from 1 to 512"),
        ({"users": 4}, "must be sizes from 1 to 512"),
        ([8], "but must be like"),
    ],
)
def test_bad_buckets_are_named(built, buckets, message):
    with pytest.raises(opsreg.ArgumentError, match=message):
        load(built[1], buckets=buckets)


def retrained(model):
    model = copy.deepcopy(model)
    with torch.no_grad():
        for x in model.parameters():
            x.add_(torch.randn_like(x) / 4)
    return model


@pytest.mark.parametrize("buckets", [None, BUCKETS])
def test_new_weights_are_copied_in_whole(built, ranking, buckets):
    (old, path), args = built, ranking([4, 6])
    loaded, other, new = load(path, buckets=buckets), load(path), retrained(old)
    expected = old(*args), new(*args)

    def work(n):
        if n % 8 == 0:
            loaded.load_state_dict((old, new)[n // 8 % 2].state_dict())
        got = loaded(*args)
        return [torch.allclose(got, x, atol=1e-5) for x in expected].index(True)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(64))) == {0, 1}
    state = {k: x.cpu().double().t().contiguous().t() for k, x in new.state_dict().items()}
    loaded.load_state_dict(state)
    for x in state.values():
        x.zero_()
    torch.testing.assert_close((other(*args), loaded(*args)), expected)


def test_bad_weights_are_named_and_change_nothing(built, ranking):
    (model, path), args = built, ranking([4, 6])
    loaded, state = load(path), retrained(model).state_dict()
    last = list(state)[-1]
    for bad, message in [
        ({k: x for k, x in state.items() if k != last}, f"state_dict lacks {last}"),
        (state | {"extra": torch.ones(1)}, "has extra, which the package lacks"),
        (state | {last: torch.ones(7)}, rf"{last} has shape \[7\]"),
        (state | {last: state[last].to(torch.int8)}, f"{last} is int8, but must be float32"),
        (model, "must be a mapping"),
    ]:
        with pytest.raises(opsreg.ArgumentError, match=message):
            loaded.load_state_dict(bad)
    torch.testing.assert_close(loaded(*args), model(*args))


def test_inspect_shows_the_manifest(built, python, device):
    shown = python(["-m", "opsreg", "inspect", built[1]], COLUMNS="200").stdout
    lines = [" ".join(line.split()) for line in shown.splitlines()]
    route = "triton" if device == "cuda" else "reference"
    assert "item_ids int64[events] ids below 50" in lines
    assert "lengths int64[users] lengths of item_ids" in lines
    assert "users 1 to 512 1, 3, 512 yes" in [x.replace(", 24,", ",") for x in lines]
    assert any(x.startswith(f"opsreg::hstu_attention_layer {route}") for x in lines)
    printed = python(["-m", "opsreg", "inspect", built[1], "--json"]).stdout
    assert json.loads(printed) == load(built[1]).manifest


@pytest.mark.full
def test_weights_that_are_tiny_tied_or_transposed_are_replaced_too(tmp_path, device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
            self.second.weight = self.first.weight
            self.scale, self.shift = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.ones(1))
            self.turned, self.unused = (
                nn.Parameter(torch.randn(3, 4).t()),
                nn.Parameter(torch.ones(2)),
            )

        def forward(self, x):
            return self.second(self.first(x)) @ self.turned * self.scale + self.shift

    model, x = Model().to(device), torch.randn(2, 4, device=device)
    loaded, new = load(package(model, (x,), tmp_path / "model.pt2")), retrained(model)
    loaded.load_state_dict(new.state_dict())
    torch.testing.assert_close(loaded(x), new(x))
    with pytest.raises(opsreg.ArgumentError, match=r"differs from first\.weight, but the package"):
        loaded.load_state_dict(new.state_dict() | {"second.weight": torch.ones(4, 4)})


@pytest.mark.full
def test_a_size_that_is_averaged_over_has_no_buckets(tmp_path, device):
    class Model(nn.Module):
        def forward(self, x):
            return x - x.mean(0)

    x, shapes = torch.randn(6, 5, device=device), ({0: Dim("rows"), 1: Dim("columns")},)
    path = package(Model(), (x,), tmp_path / "model.pt2", dynamic_shapes=shapes)
    torch.testing.assert_close(load(path, buckets={"columns": [8]})(x), Model()(x))
    with pytest.raises(opsreg.ArgumentError, match="it did for columns"):
        load(path, buckets={"rows": [8]})


def test_a_bucket_that_would_change_a_result_is_not_used(tmp_path, device):
    class Model(nn.Module):
        def forward(self, x):
            return x * (x.new_full((), x.shape[0]) / 256).clamp(min=1)

    x, shapes = torch.randn(1024, device=device), ({0: Dim("rows", min=1, max=1024)},)
    path = package(Model(), (x[:8],), tmp_path / "model.pt2", dynamic_shapes=shapes)
    loaded = load(path, buckets={"rows": [64, 1024]})
    for request in (x, 0 * x[:200], x[:200], x[:300], x[:9], x[:9], x[:9]):
        torch.testing.assert_close(loaded(request), Model()(request))


@pytest.mark.full
def test_a_packaged_scorer_gives_the_full_pass_scores(built, tmp_path, device):
    model = built[0]
    scorer, args, shapes = HSTUUserCache(model, pages=1, page_size=4).example()
    path = package(scorer, args, tmp_path / "scorer.pt2", dynamic_shapes=shapes)
    for buckets in (None, {"events": [4, 32], "candidates": [8]}):
        loaded = load(path, buckets=buckets)
        cache, histories = HSTUUserCache(loaded, pages=12), torch.randint(50, (4, 12))
        for step in range(24):
            if step == 18:
                model = retrained(model)
                loaded.load_state_dict({f"ranker.{k}": x for k, x in model.state_dict().items()})
            users = torch.randperm(4)[: step % 3 + 1]
            lengths, counts = (step // 2 - users % 2).clamp(min=0), users % 2 + 1
            items = torch.cat([histories[u, :n] for u, n in zip(users, lengths, strict=True)])
            request = items, items % 3, lengths, torch.randint(50, (int(counts.sum()),)), counts
            expected = model(*(x.to(device) for x in request))
            torch.testing.assert_close(cache(users, *request), expected)
        assert cache.reused_tokens > 0
        model = built[0]

    limits, keys, _, *rest = args
    with pytest.raises(opsreg.ArgumentError, match="keys_0 and values_0 share memory"):
        loaded(limits, keys, keys, *rest)
