import pytest
import torch
import torch.nn.functional as F

import opsreg
from opsreg import ops


def test_with_every_item_drawn_once_it_is_the_whole_softmax():
    queries, items, log_q = torch.randn(5, 4), torch.randn(7, 4), torch.randn(7)
    positives, every = torch.randint(7, (5,)), torch.arange(7)
    expected = F.cross_entropy(queries @ items.T / 0.5 - log_q, positives, reduction="none")
    for negatives in every, every.expand(5, -1):
        got = ops.sampled_softmax(queries, items, positives, negatives, log_q, temperature=0.5)
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("route", ["reference", "bags", "triton"])
def test_an_unchecked_id_outside_the_catalogue_spoils_only_its_token(route, routed, device):
    ids = torch.tensor([[0, 1, 2], [0, 3, 1], [-1, 0, 1], [1, 2**40, 0]])
    given = torch.ones(4, 2), torch.randn(3, 2), ids[:, 0], ids[:, 1:]
    with routed(route), opsreg.checked(False):
        losses = ops.sampled_softmax(*(x.to(device if route == "triton" else "cpu") for x in given))
    assert losses.isnan().tolist() == [False, True, True, True]


@pytest.mark.parametrize("route", ["blocks", "triton"])
def test_the_best_items_may_crowd_one_group_tie_across_many_or_be_nan(route, routed, device):
    items = torch.zeros(9000 if route == "blocks" else 700, 2)
    items[130:140, 0], items[699, 0], items[::97, 1] = torch.arange(10) - 2, 5.5, -1
    queries = torch.tensor([[1.0, 0], [0, -1], [torch.nan, 0], [0, 1]])
    with routed(route):
        found = ops.topk_items(
            *(x.to(device if route == "triton" else "cpu") for x in (queries, items)), 4
        )
    assert found[1].tolist() == [
        [139, 138, 699, 137],
        [0, 97, 194, 291],
        [0, 1, 2, 3],
        [1, 2, 3, 4],
    ]
    assert found[0][2].isnan().all()
