"""Admission and expiry, against a dict of counts and an `nn.Embedding`."""

import random
from collections import Counter

import pytest
import torch
from torch import nn

import opsreg
from opsreg.nn import DynamicEmbedding, DynamicEmbeddingCollection

KEYS = 600


def held(table):
    return set(table.items()[0].tolist())


def see(table, *ids):
    table(torch.tensor(ids, dtype=torch.int64)).sum().backward()
    table.step()


def admitting_run(seed, device, rounds, batch):
    def made(**options):
        options |= {"optimizer": "sgd", "lr": 0.1, "initial_capacity": 1, "device": device}
        return DynamicEmbedding(3, 1024, gpu_budget=[None, 0, 600][seed % 3], **options)

    draw, table = random.Random(seed), made(admit_after=3, max_age=4)
    with torch.no_grad():
        first = table(torch.arange(KEYS, device=device))
    twin, counts, last = nn.Embedding.from_pretrained(first.clone(), freeze=False), Counter(), {}
    for n in range(rounds):
        ids = [int(KEYS * draw.random() ** 2) for _ in range(draw.choice([1, batch]))]
        counts.update(key for key in ids if key not in last)
        earned = {key for key in ids if counts[key] >= 3}
        last |= {key: n for key in ids if key in last or key in earned}
        results = [module(torch.tensor(ids, device=device)) for module in (table, twin)]
        torch.testing.assert_close(*results)
        sum(x.sin().sum() for x in results).backward()
        table.step()
        erased = set(draw.sample(range(KEYS), 20)) if n % 3 == 1 else set()
        table.erase(torch.tensor([*erased], dtype=torch.int64, device=device))
        last = {key: at for key, at in last.items() if n - at < 4 and key not in erased}
        counts = Counter({key: x for key, x in counts.items() if key not in earned | erased})
        with torch.no_grad():
            is_held = torch.tensor([key in last for key in range(KEYS)], device=device)
            twin.weight.copy_((twin.weight - 0.1 * twin.weight.grad).where(is_held[:, None], first))
            twin.zero_grad()
        if n % 5 == 3:
            state, table = table.state_dict(), made()
            table.load_state_dict(state)
        assert table.items()[0].tolist() == sorted(last)
        torch.testing.assert_close(table.items()[1], twin.weight[is_held], check_device=False)
    assert last
    assert counts


@pytest.mark.parametrize("seed", range(3))
def test_a_random_run_follows_the_counts_and_ages_on_the_reference(seed):
    admitting_run(seed, "cpu", rounds=40, batch=300)


@pytest.mark.parametrize("seed", [2, *(pytest.param(n, marks=pytest.mark.gpu) for n in (0, 1))])
def test_a_random_run_follows_the_counts_and_ages_on_the_kernels(seed, device, on_kernels):
    with on_kernels():
        admitting_run(seed, device, *((40, 500) if device == "cuda" else (3, 80)))


def test_full_counters_admit_no_id_early_and_go_on_admitting():
    table, seen = DynamicEmbedding(2, 10_000, admit_after=3, admission_capacity=128), Counter()
    size = sum(x.nbytes for x in table.buffers())
    for n in range(60):
        ids = [*range(-n - 3, -n), *[*range(40 * n, 40 * n + 40)] * 2]
        seen.update(ids)
        see(table, *ids)
    assert held(table) == {key for key, count in seen.items() if count >= 3} != set()
    assert sum(x.nbytes for x in table.buffers()) == size


def test_each_table_counts_its_own_ids_and_evaluation_counts_none():
    tables = DynamicEmbeddingCollection(2, {"a": 9, "b": 9}, admit_after=2)
    ids, lengths = torch.tensor([7, 8, 8, 7]), torch.tensor([3, 1])
    tables(ids, lengths).sum().backward()
    tables.step()
    assert tables.eval()(ids, lengths).any(1).tolist() == [False, True, True, False]
    assert [tables.counts(name).size for name in "ab"] == [1, 0]


def test_a_row_outlives_its_age_by_less_than_an_eighth():
    table = DynamicEmbedding(2, 999, max_age=24, eviction="frequency")
    for n in range(60):
        see(table, n)
        assert set(range(max(n - 23, 0), n + 1)) <= held(table) <= set(range(n - 26, n + 1))


def test_the_options_can_be_turned_on_for_an_older_state():
    see(old := DynamicEmbedding(2, 999), 1, 2)
    table = DynamicEmbedding(2, 999, admit_after=2, max_age=2)
    table.load_state_dict(old.state_dict())
    see(table, 1, 3)
    assert held(table) == {1, 2}
    for _ in range(3):
        see(table, 1, 3)
    assert held(table) == {1, 3}


@pytest.mark.parametrize("lost", ["waiting_tags", "admit_after", "last_steps", "max_age"])
def test_a_state_that_lacks_part_of_an_option_is_refused(lost):
    state = DynamicEmbedding(2, 9, admit_after=2, max_age=2).state_dict()
    del state[f"store.{lost}"]
    with pytest.raises(opsreg.ArgumentError, match=f"lacks the tensor store.{lost}"):
        DynamicEmbedding(2, 9).load_state_dict(state)


@pytest.mark.parametrize("option", ["admit_after", "admission_capacity", "max_age"])
def test_each_option_is_a_count(option):
    for value in (0, 1.5, 2**31):
        with pytest.raises(opsreg.ArgumentError, match=option):
            DynamicEmbedding(2, 9, **{option: value})
