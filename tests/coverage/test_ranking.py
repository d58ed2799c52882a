"""What the report says to do next, and how far it gets."""

import pytest
import torch
from torch import Tensor, nn

import opsreg
from opsreg.coverage.formats import markdown


class Block(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.head = nn.Linear(64, vocabulary, bias=False)

    def forward(self, x):
        x = (x @ x.mT / 8).softmax(-1) @ x
        print("a line")
        return self.head(x.sort(1).values.relu() + 1)


def ranked(model, *args, **options):
    found = opsreg.coverage.report(model, args, target="sm90", **options)
    assert [one["ms"] for one in found.as_json()["ranked"]] == sorted(
        (x.ms for _, x in found.ranked), reverse=True
    )
    return [one for _, one in found.ranked]


def test_the_order_follows_the_sizes():
    with torch.device("meta"):
        long = ranked(Block(1001).bfloat16(), torch.ones(8, 8192, 64).bfloat16())
        wide = ranked(Block(500_001).bfloat16(), torch.ones(8, 512, 64).bfloat16())
        tiny = ranked(Block(8), torch.ones(1, 2, 64))
    assert (long[0].reason, long[0].code) == (
        "attention writes its scores to memory",
        "x = (x @ x.mT / 8).softmax(-1) @ x",
    )
    assert long[0].ms == pytest.approx(4 * 8 * 8192**2 * 2 / 3.35e9 / 0.7)
    assert wide[0].remedy == "pad that axis to 500008"
    assert "print" in tiny[0].code
    assert "CUDA graphs" in tiny[2].remedy
    assert "aten::sort" in [one.reason for one in long]


def test_float32_products_are_named_until_they_are_cast():
    with torch.device("meta"):
        model, x = nn.Linear(4096, 4096), torch.ones(4096, 4096)
    assert "bfloat16" in ranked(model, x)[0].remedy
    assert not ranked(model.bfloat16(), x.bfloat16())


@pytest.fixture
def gram(name):
    @opsreg.op(name)
    def gram(x: Tensor) -> Tensor:
        return (x @ x.T).exp().sum(1)

    return gram


class Calling(nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x):
        return self.op(x)


def test_an_op_on_its_reference_is_ranked_with_its_remedy(gram):
    gram.kernel("narrow", requires=[opsreg.at_most("x", 1, 8)])(lambda x: x.sum(1))
    wide, narrow = (torch.ones(8192, n, dtype=torch.bfloat16, device="meta") for n in (16, 8))
    assert "make x.shape[1] at most 8" in [one.remedy for one in ranked(Calling(gram), wide)[:2]]
    assert not [one for one in ranked(Calling(gram), narrow) if "reference" in one.reason]


def test_an_opaque_route_is_listed_with_its_cause_and_its_cost(gram):
    gram.wrap("theirs", lambda x: (x @ x.T).exp().sum(1) * float(x.sum() > 0))
    found = opsreg.coverage.report(
        Calling(gram), (torch.ones(512, 512, requires_grad=True),), train=True
    )
    (one,) = found.opaque
    assert "since it reads a tensor's values, at test_ranking.py:" in one.reason
    assert one.reason.endswith("it splits a CUDA graph; it keeps 1 MiB for the backward")
    assert one.ms > 0
    assert not found.graph_breaks + found.blockers


def test_it_says_how_far_it_got_in_a_model_that_it_cannot_trace():
    class Native(nn.Module):
        def forward(self, x):
            if type(x) is not Tensor:
                raise TypeError("this extension takes only real tensors")
            return x

    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), Native(), nn.Linear(2, 2))
    found = opsreg.coverage.report(model, (torch.ones(3, 2),))
    assert found.stopped.endswith("after 2 operations in 2 of 4 innermost modules")
    assert "takes only real tensors" in found.blockers[0].reason
    assert "None found up to there" in markdown.render(found.as_json())
