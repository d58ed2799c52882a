"""What a manifest learns of its inputs from the ops that they reach. Nothing here is compiled."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn
from torch.export import Dim

import opsreg
from opsreg.export.building import requests
from opsreg.export.building.describe import describe
from opsreg.export.building.tracing import for_inference, trace
from opsreg.export.runtime.checks import Checks
from opsreg.ops import jagged_offsets, jagged_to_padded


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.table = function, nn.Embedding(7, 2)

    def forward(self, x, n):
        return self.function(self.table, x, n)


def described(function, n, roles=None, dim=None):
    model, shapes = Model(function), ({0: Dim("rows")}, {0: dim or Dim("count", min=1)})
    with for_inference(model):
        return describe(trace(model, (torch.ones(6, 2), torch.tensor(n)), shapes), roles or {})


def refusal(manifest, n, rows=6):
    checks, tensors = Checks(manifest, 0), [torch.ones(rows, 2), torch.tensor(n)]
    try:
        checks.values(tensors, checks.sizes(tensors))
    except opsreg.ArgumentError as error:
        return str(error)
    return None


def padded(x, offsets):
    return jagged_to_padded(x, offsets, 4)


@pytest.mark.parametrize(
    "offsets",
    [
        jagged_offsets,
        lambda n: F.pad(n.cumsum(0), (1, 0)),
        lambda n: torch.cat([n.new_zeros(1), n.cumsum(0)]).int(),
    ],
)
def test_lengths_are_found_however_their_offsets_are_spelled(offsets):
    manifest = described(lambda _, x, n: padded(x, offsets(n)), [2, 4])
    assert manifest.inputs[1].role == "lengths of x"
    assert refusal(manifest, [0, 3, 3]) is None
    assert refusal(manifest, [3, -1]).startswith("n[1] is -1, but must be at least 0")
    assert "is 7, but must be at most 6" in refusal(manifest, [3, 4])


def test_offsets_are_found_under_autocast():
    def function(_, x, n):
        with torch.autocast("cpu", torch.bfloat16):
            return padded(x @ x.T, n)

    manifest = described(function, [0, 2, 6], dim=Dim("users") + 1)
    assert (manifest.inputs[1].role, manifest.ranges["users"]) == ("offsets of x", (0, None))
    assert refusal(manifest, [0, 6]) is None
    assert_expected_inline(
        "\n".join(refusal(manifest, n) for n in ([0, 3, 2], [0, 7], [-1, 2])),
        """\
n[2] - n[1] is -1, but must be at least 0 (a length in jagged_to_padded's offsets)
n[1] is 7, but must be at most 6 (the rows of jagged_to_padded's values)
n[0] is -1, but must be at least 0 (the start of jagged_to_padded's offsets)""",
    )


@pytest.mark.parametrize(
    ("function", "example", "good", "bad"),
    [
        (lambda table, x, n: table(n), [0, 1], [0, 6], [[7], [-1]]),
        (lambda table, x, n: table(n + 1), [0, 1], [-1, 5], [[6], [-2]]),
        (lambda table, x, n: table(n % 7), [0, 1], [-9, 99], []),
        (lambda table, x, n: table(n.clamp(0, 6)), [0, 1], [-9, 99], []),
        (lambda table, x, n: table(n[:, 1]), [[0, 1]] * 2, [[99, 6]], [[[0, 7]]]),
        (lambda table, x, n: F.embedding_bag(n, table.weight), [[0, 1]] * 2, [[6, 0]], [[[0, 7]]]),
        (lambda table, x, n: x[n], [0, 1], [-6, 5], [[6], [-7]]),
        (lambda table, x, n: x.index_select(0, n), [0, 1], [0, 5], [[6], [-1]]),
        (lambda table, x, n: table.weight.T[:, n], [0, 1], [6], [[7]]),
    ],
)
def test_ids_are_refused_only_where_eager_would_fail(function, example, good, bad):
    manifest = described(function, example)
    Model(function)(torch.ones(6, 2), torch.tensor(good))
    assert refusal(manifest, good) is None
    for n in bad:
        assert "but must be at" in refusal(manifest, n)
        with pytest.raises((IndexError, RuntimeError)):
            Model(function)(torch.ones(6, 2), torch.tensor(n))


def test_a_role_replaces_what_was_inferred():
    def looked_up(table, x, n):
        return table(n)

    assert refusal(described(looked_up, [0, 1], {"n": "unchecked"}), [99]) is None
    assert "at most 2" in refusal(described(looked_up, [0, 1], {"n": "ids below 3"}), [3])
    offsets = described(lambda _, x, n: x + n.sum(), [0, 1], {"n": "offsets of x"})
    assert refusal(offsets, [0, 6]) is None
    assert "at most 6" in refusal(offsets, [0, 7])
    for roles in {"m": "unchecked"}, {"x": "unchecked"}, {"n": "ids"}, {"n": "lengths of y"}:
        with pytest.raises(opsreg.ArgumentError, match="role"):
            described(looked_up, [0, 1], roles)


@pytest.mark.parametrize(
    ("holds", "text", "good", "bad"),
    [
        (lambda rows, count: rows > count, "rows > count", 3, 2),
        (lambda rows, count: rows * count < 50, "(count * rows) < 50", 24, 25),
        (lambda rows, count: rows % count == 0, "(rows % count) == 0", 8, 9),
    ],
)
def test_a_branch_on_sizes_becomes_a_condition(holds, text, good, bad):
    manifest = described(lambda _, x, n: x * 2 if holds(x.shape[0], n.shape[0]) else x, [0, 1])
    assert refusal(manifest, [0, 1], good) is None
    assert refusal(manifest, [0, 1], bad) == (
        f"the model was traced for {text}, but count = 2, rows = {bad}"
    )
    example = {"x": torch.ones(6, 2), "n": torch.tensor([0, 1])}
    assert requests.made(manifest, example, {"rows": bad, "count": 2}) is None
