"""Requests in one batch, on programs that are exported but not compiled."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.export import Dim

import opsreg
from benchmarks.ways import Function
from opsreg import ops
from opsreg.export.building import tracing
from opsreg.export.building.describe import describe
from opsreg.export.building.verify import Verifier
from opsreg.export.runtime.checks import Checks
from opsreg.export.runtime.joining import Joiner
from opsreg.export.server.batching import Batcher
from opsreg.export.server.following import Follower
from opsreg.export.server.screening import Screen
from opsreg.nn import DynamicEmbedding, HSTUConfig, HSTURanker

ROWS, USERS = {0: Dim("rows")}, Dim("users", max=6)


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, offsets):
        return self.function(x, offsets)


def sums(x, offsets):
    return ops.jagged_to_padded(x, offsets, 9).sum(1)


def request(*lengths):
    return {"x": torch.randn(sum(lengths), 2), "offsets": ops.jagged_offsets(torch.tensor(lengths))}


def verified(function):
    model, example = Model(function), [*request(3, 5, 2).values()]
    with tracing.for_inference(model):
        manifest = describe(tracing.trace(model, example, (ROWS, {0: USERS + 1})), {})
    lowered = SimpleNamespace(epsilon=2**-23, keeps_state=False, largest_bytes=lambda _: 0)

    def run(tensors):
        return [function(*tensors)]

    verifier = Verifier(manifest, lowered, example, run, run)
    return replace(manifest, epsilon=lowered.epsilon, joinable=verifier._is_joinable(manifest))


def batcher(function, manifest, calls):
    def run(inputs):
        calls.append(len(inputs["offsets"]) - 1)
        return {"output": function(**inputs)}

    answer = Batcher(SimpleNamespace(run=run, weights_version=0), manifest, 10**4)

    def in_torch(requests):
        replies = answer([{name: x.numpy() for name, x in one.items()} for one in requests])
        in_torch.joins = answer.joins
        return [
            x if isinstance(x, Exception) else {"output": torch.tensor(x["output"])}
            for x in replies
        ]

    return in_torch


@pytest.mark.parametrize(
    ("function", "is_joinable"),
    [
        (sums, True),
        (lambda x, offsets: sums(x - x.mean(0), offsets), False),
        (lambda x, offsets: sums(x, offsets) / offsets.diff().max(), False),
        (lambda x, offsets: sums(x, offsets) + offsets[1:, None], False),
        (lambda x, offsets: sums(x, offsets).sum(0), False),
        (lambda x, offsets: x + offsets.sum() * 0, False),
    ],
    ids=["sums", "a mean", "the longest", "a position", "one result", "no rule"],
)
def test_only_a_model_whose_users_stay_apart_is_joinable(function, is_joinable):
    assert verified(function).joinable == is_joinable


def test_ids_of_another_inputs_rows_are_not_joined():
    model = Function(lambda x, ids: x[ids])
    with tracing.for_inference(model):
        program = tracing.trace(
            model, (torch.ones(3), torch.arange(2)), ((ROWS, ROWS | {0: USERS}),)
        )
    assert "no offsets or lengths tie" in Joiner(describe(program, {})).obstacle()


def test_odd_requests_run_alone_and_the_rest_within_the_ranges():
    calls, requests = [], [request(2, 0), request(4), *(request(1, 3) for _ in range(6))]
    requests[2]["offsets"][0] = 1
    requests[3]["offsets"][-1] = 3
    requests[4]["x"][0] = torch.nan
    requests[5]["offsets"][1] = 7
    replies = batcher(sums, verified(sums), calls)(requests)
    assert "offsets" in str(replies.pop(5))
    del requests[5]
    torch.testing.assert_close(
        [reply["output"] for reply in replies], [sums(**x) for x in requests], equal_nan=True
    )
    assert calls == [3, 1, 4, 2, 2, 2, 2]


def test_a_batch_that_differs_from_its_requests_is_never_sent():
    def mixed(x, offsets):
        return sums(x - x.mean(0), offsets)

    answer, requests = batcher(mixed, verified(sums), []), [request(2), request(3)]
    torch.testing.assert_close(
        [x["output"] for x in answer(requests)], [mixed(**x) for x in requests]
    )
    assert not answer.joins


def test_a_request_that_fails_in_the_package_fails_no_other():
    def picky(x, offsets):
        if (x == 7).any():
            raise RuntimeError("seven")
        return sums(x, offsets)

    requests = [request(2), request(3)]
    requests[0]["x"][0] = 7
    bad, good = batcher(picky, verified(sums), [])(requests)
    assert str(bad) == "seven"
    torch.testing.assert_close(good["output"], sums(**requests[1]))


def test_the_screen_vouches_for_just_the_requests_that_the_checks_pass():
    config = HSTUConfig.nvidia(width=4, heads=1, qk_width=4, v_width=4, divisor=9)
    ranker, users = (
        HSTURanker(config, layers=1, items=4, max_len=5),
        {0: Dim("users", min=1, max=2)},
    )
    names = "item_ids", "lengths", "candidate_ids", "num_candidates"

    def drawn():
        counts = torch.randint(4, (2, int(torch.randint(4, ()))))
        given = [x for own in counts for x in (torch.randint(4, (int(own.sum()),)), own)]
        if torch.rand(()) < 0.5:
            x = given[at := int(torch.randint(4, ()))]
            given[at] = [x[1:], x + 1, x - 1, x + 2**62][torch.randint(4, ())]
        return given

    example = torch.arange(3), None, torch.tensor([1, 2]), torch.arange(4), torch.tensor([2, 2])
    with tracing.for_inference(ranker):
        program = tracing.trace(ranker, example, (ROWS, None, users, {0: Dim("shown")}, users))
    checks = Checks(manifest := describe(program, {}), 0)

    def checked(given):
        with contextlib.suppress(opsreg.ArgumentError):
            checks.values(given, sizes := checks.sizes(given))
            return sizes

    found = []
    for requests in ([drawn() for _ in range(4)] for _ in range(200)):
        arrays = [{n: x.numpy() for n, x in zip(names, one, strict=True)} for one in requests]
        are_alike = all(len(x[1]) == len(x[3]) for x in requests)
        expected = [*map(checked, requests)] if are_alike else [None] * 4
        assert Screen(manifest)(arrays) == expected
        found += expected
    assert 100 < found.count(None) < 700


def test_deltas_that_arrive_out_of_order_wait_for_the_earlier_ones(tmp_path):
    writer, taken = opsreg.export.DeltaWriter(nn.Sequential(DynamicEmbedding(2, 9))), []
    first, _ = (writer.write(tmp_path / name) for name in ("9.delta", "10.delta"))

    def apply(path):
        if path != first and not taken:
            raise opsreg.DeltaError("it is out of order")
        taken.append(path.name)

    follower, hidden = (
        Follower(SimpleNamespace(apply=apply), tmp_path),
        first.rename(tmp_path / "x"),
    )
    follower.poll()
    assert (taken, follower.stuck) == ([], 1)
    hidden.rename(first)
    for _ in range(2):
        follower.poll()
        assert (taken, follower.stuck) == (["9.delta", "10.delta"], 0)
