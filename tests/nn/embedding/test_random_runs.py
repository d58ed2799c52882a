"""Seeded runs of a dynamic table, against a dict."""

import random
from collections import defaultdict

import numpy
import pytest
import torch

import opsreg
from opsreg.nn import DynamicEmbedding

ENDS = [0, -1, -2, -3, -4, 2**63 - 1, -(2**63)]


class Mirror:
    """A dict of rows with row-wise Adagrad, which learns of evictions only as they are counted."""

    def __init__(self, table, most):
        self.table, self.most, self.rows, self.squares, self.grads = table, most, {}, {}, []

    def look_up(self, ids):
        before, device = self.table.counts(), self.table.store.ids.device
        out = self.table(torch.tensor(ids, dtype=torch.int64, device=device))
        held, after = set(self.table.items()[0].tolist()), self.table.counts()
        gone = self.rows.keys() - held
        assert len(gone) == after.evicted - before.evicted
        assert len(set(ids) - held) == after.unplaced - before.unplaced
        assert held <= self.rows.keys() | set(ids)
        assert gone.isdisjoint(ids)
        assert after.size == self.most or after[2:] == before[2:]
        self.forget(gone)
        got = out.detach().double().cpu().numpy()
        for key, row in zip(ids, got, strict=True):
            if key in held and key not in self.rows:
                assert 0 < abs(row).max() <= 0.5
                self.rows[key], self.squares[key] = row, 0
        is_held = [key in held for key in ids]
        self.assert_holds([key for key in ids if key in held], got[is_held])
        out.backward(grad := torch.randn_like(out))
        self.grads += zip(ids, grad.double().cpu().numpy(), strict=True)

    def step(self):
        self.table.step()
        sums = defaultdict(float)
        for key, grad in self.grads:
            sums[key] += grad
        for key in sums.keys() & self.rows.keys():
            self.squares[key] += (sums[key] ** 2).mean()
            self.rows[key] = self.rows[key] - 0.1 * sums[key] / (self.squares[key] ** 0.5 + 1e-8)
        self.grads = []

    def forget(self, ids):
        for key in ids:
            self.rows.pop(key, None)

    def assert_holds(self, ids, rows):
        expected = numpy.array([self.rows.get(key, numpy.zeros(5)) for key in ids]).reshape(-1, 5)
        numpy.testing.assert_allclose(rows, expected, atol=2e-5, rtol=0)


def random_run(seed, device, most, batch, rounds):
    def table():
        first = draw.choice([1, most // 4, most]) if mirror else 1
        return DynamicEmbedding(
            5, most, initial_capacity=first, lr=0.1, init_bound=0.5, device=device,
            eviction=["recency", "step", "frequency"][seed % 3],
        )  # fmt: skip

    def ids(count):
        popular = draw.choices(pool[: draw.choice([1, 9, most // 8])], k=count // 2)
        return popular + draw.choices(pool, k=count - len(popular))

    draw, mirror = random.Random(seed), None
    pool = ENDS + [draw.getrandbits(64) - 2**63 for _ in range(4 * most)]
    mirror = Mirror(table(), most)
    for n in range(rounds):
        for _ in range(draw.choice([1, 1, 2])):
            mirror.look_up(ids(draw.choice([0, batch // 8, batch, batch]) if n else 20))
        mirror.step()
        if n % 3 == 1:
            mirror.forget(erased := ids(batch // 4))
            mirror.table.erase(torch.tensor(erased, device=device))
        if n % 4 == 2:
            state, mirror.table = mirror.table.state_dict(), table()
            mirror.table.load_state_dict(state)
        asked = ids(batch // 4)
        mirror.assert_holds(asked, mirror.table.eval()(torch.tensor(asked, device=device)).cpu())
        held, rows = mirror.table.train().items()
        assert held.tolist() == sorted(mirror.rows)
        mirror.assert_holds(held.tolist(), rows.cpu())
    return mirror.table.counts()


@pytest.mark.parametrize("seed", range(6))
def test_a_random_run_loses_nothing_on_the_reference(seed):
    with opsreg.pin("reference"):
        assert random_run(seed, "cpu", most=896, batch=500, rounds=24).evicted


@pytest.mark.parametrize(
    "seed", [2, *(pytest.param(seed, marks=pytest.mark.full) for seed in (0, 1))]
)
def test_a_random_run_loses_nothing_on_the_kernels(seed, device, on_kernels):
    with on_kernels():
        assert random_run(seed, device, most=128, batch=140, rounds=5).evicted


@pytest.mark.gpu
@pytest.mark.parametrize(("seed", "most"), [(0, 256), (1, 5120), (2, 38400)])
def test_a_random_run_loses_nothing_under_contention(seed, most, on_kernels):
    with on_kernels():
        counts = random_run(seed, "cuda", most, batch=50_000, rounds=8)
    assert counts.unplaced if most == 256 else counts.evicted
