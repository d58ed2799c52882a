import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opsreg
from opsreg.distributed import balance, global_mean, hstu_flops, partition
from opsreg.nn import HSTUConfig


def test_a_partition_worked_by_hand():
    # The runs are (1, 2), (4, 9) and (10, 13). Their spreads 5 and 3 leave 2, and that with 1, 1.
    assert partition([13, 1, 9, 4, 10, 2], 2) == [[1, 2, 4], [0, 3, 5]]


@given(st.lists(st.integers(0, 50).map(lambda n: n**3), max_size=40), st.integers(1, 6))
def test_ranks_get_equally_many_and_refining_never_hurts(costs, ranks):
    heaviest = []
    for refine in (False, True):
        parts = partition(costs, ranks, refine=refine)
        loads = [sum(costs[n] for n in part) for part in parts]
        assert sorted(n for part in parts for n in part) == list(range(len(costs)))
        assert {len(part) for part in parts} <= {len(costs) // ranks, -(-len(costs) // ranks)}
        assert len(parts) == ranks
        assert loads == sorted(loads, reverse=True)
        assert loads[0] - loads[-1] <= max(costs, default=0)
        heaviest.append(loads[0])
    assert heaviest[1] <= heaviest[0]


def test_refining_gives_a_giant_the_lightest_company():
    costs = [100, 1, 1, 30, 30, 30]
    assert [partition(costs, 2, refine=r)[0] for r in (False, True)] == [[0, 1, 3], [0, 1, 2]]


@pytest.mark.parametrize("cost", [-1, float("nan"), [1]])
def test_a_bad_cost_is_named(cost):
    with pytest.raises(opsreg.ArgumentError, match=r"costs\[1\] is"):
        partition([1, cost], 2)


def test_the_cost_of_nvidias_layer():
    config = HSTUConfig.nvidia(width=6, heads=2, qk_width=3, v_width=3, divisor=1)
    assert hstu_flops(config, torch.tensor([0, 7])).tolist() == [0, 10 * 7 * 6**2 + 2 * 7**2 * 6]


def test_one_process_keeps_its_batch_and_its_mean():
    move, x = balance(torch.ones(2)), torch.arange(3.0, requires_grad=True)
    assert move(x, torch.tensor([1, 2])).tolist() == [0, 1, 2]
    with pytest.raises(opsreg.ArgumentError, match="makes samples 3"):
        move(x)
    (mean := global_mean(x)).backward()
    assert [mean.item(), *x.grad.tolist()] == pytest.approx([1] + [1 / 3] * 3)
    assert global_mean(x[:0]) == 0
