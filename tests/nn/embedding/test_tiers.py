"""A budget and prefetching change no bit of any result."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import opsreg
from opsreg.nn import DynamicEmbedding, DynamicEmbeddingCollection


def table(device, budget, most=512, **options):
    torch.manual_seed(0)
    options = {"initial_capacity": 1, "init_bound": 0.5, "lr": 0.1} | options
    return DynamicEmbedding(6, most, gpu_budget=budget, device=device, **options)


def popular(count, keys, device):
    return (torch.rand(count).pow(3) * keys).long().to(device) << 33


def step(module, ids):
    (out := module(ids)).float().sin().sum().backward()
    module.step()
    return out.detach()


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_device=False)


def twin_run(device, budget, rounds, batch, most=512, **options):
    whole, tiered = (table(device, x, most, **options) for x in (None, budget))
    draw, ids = random.Random(0), popular(batch, 3 * most, device)
    for n in range(rounds):
        coming = popular(draw.choice([0, batch // 8, batch]), 3 * most, device)
        for module in (whole, tiered):
            module(ids).float().sin().sum().backward()
        tiered.prefetch(draw.choice([coming, coming.cpu(), ids, coming + 1]))
        for module in (whole, tiered):
            module.step()
            if n % 3 == 2:
                module.erase(ids[::5])
        if n % 7 == 5:
            state, tiered = tiered.state_dict(), table(device, budget, most, **options)
            tiered.load_state_dict(state)
        assert_same(tiered(ids := coming), whole(coming))
    assert tiered.store.tiers
    assert_same(tiered.items(), whole.items())
    assert_same(tiered.state_dict(), whole.state_dict())
    return whole.counts()


@pytest.mark.parametrize("budget", [0, 100, 4000])
@pytest.mark.parametrize(
    "options", [{}, {"optimizer": "adam"}, {"optimizer": "sgd", "dtype": torch.bfloat16}], ids=str
)
def test_a_tiered_table_is_its_whole_twin_on_the_reference(budget, options):
    assert twin_run("cpu", budget, rounds=30, batch=400, **options).evicted


def test_a_tiered_table_is_its_whole_twin_on_the_kernels(device, on_kernels):
    with on_kernels() as launches:
        twin_run(device, 900, rounds=5, batch=40, most=128)
    assert "_move_kernel" in {launch.kernel.__name__ for launch in launches}


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [0, 10**5, 3 * 10**6])
@pytest.mark.parametrize("options", [{}, {"optimizer": "adam"}], ids=str)
def test_a_tiered_table_is_its_whole_twin_under_contention(budget, options):
    with opsreg.pin("triton"):
        assert twin_run("cuda", budget, 40, batch=100_000, most=200_000, **options).evicted


def test_the_cache_keeps_to_its_budget_and_holds_the_popular_rows(device):
    tiered = table(device, 100 * 28 + 27, most=2048, initial_capacity=None)
    step(tiered, torch.arange(2000, device=device))
    hot = torch.arange(1900, 1930, device=device)
    for _ in range(12):
        step(tiered, torch.cat([hot, torch.randint(1900, (10,), device=device)]))
    with tiered.store.tiers.turn() as cached:
        assert cached["cache"].nbytes + cached["cache_state"].nbytes == 2800
        assert (cached["lines"][tiered.store.find(hot, None)] >= 0).all()
    assert tiered.state_dict()["store.weight"].is_cpu


def test_a_table_within_its_budget_has_no_tiers(device):
    small = table(device, 128 * 28)
    step(small, torch.arange(100, device=device))
    assert small.store.tiers is None
    step(small, torch.arange(200, device=device))
    assert small.store.tiers


def test_copies_casts_averages_and_checkpoints_have_the_cached_rows(device, tmp_path):
    def results(budget):
        model = nn.Sequential(table("cpu", budget, initial_capacity=None))
        step(model[0], popular(300, 400, "cpu"))
        average = AveragedModel(model.to(device))
        for _ in range(3):
            step(model[0], ids := popular(300, 400, device))
            average.update_parameters(model)
            average.eval()(ids)
        step(model[0], ids)
        opsreg.distributed.save(tmp_path / str(budget), model)
        loaded = nn.Sequential(table(device, budget))
        opsreg.distributed.load(tmp_path / str(budget), loaded)
        step(model[0], ids)
        twin = copy.deepcopy(model)
        step(model[0], ids)
        assert bool(twin[0].store.tiers) == bool(budget)
        return [x[0].items() for x in (average.module, loaded, twin, model.double())]

    assert_same(results(2000), results(None))


def test_a_tiered_collection_compiles_whole(device, traced):
    def run(budget, wrap):
        torch.manual_seed(0)
        tables = DynamicEmbeddingCollection(
            4, {"a": 300, "b": 300}, pooling="mean", gpu_budget=budget, device=device
        )
        lookup, lengths = wrap(tables), torch.tensor([9, 0, 11, 20], device=device)
        for _ in range(4):
            tables.prefetch(ids := popular(40, 90, device), lengths)
            lookup(ids, lengths).sin().sum().backward()
            tables.step()
        tables.eval()
        return lookup(ids, lengths)

    assert_same(run(500, traced), run(None, lambda x: x))


def test_threads_may_share_a_tiered_table(device):
    whole, tiered = table(device, None).eval(), table(device, 1500).eval()
    for module in (whole, tiered):
        step(module.train(), torch.arange(500, device=device) << 33)
    requests = [popular(20, 500, device) for _ in range(200)]
    with ThreadPoolExecutor(8) as pool:
        assert_same([*pool.map(tiered.eval(), requests)], [*map(whole.eval(), requests)])


@pytest.mark.parametrize("strict", [False, True])
def test_stock_export_refuses_a_tiered_table(strict):
    with pytest.raises(Exception, match="over its gpu_budget"):
        torch.export.export(table("cpu", 0).eval(), (torch.arange(9),), strict=strict)


def test_the_report_finds_no_blocker():
    found = opsreg.coverage.report(nn.Sequential(table("cpu", 0)), (torch.arange(9),))
    assert not found.blockers + found.graph_breaks


@pytest.mark.parametrize("budget", [-1, "4GB", float("nan")])
def test_a_budget_is_a_number_of_bytes(budget):
    with pytest.raises(opsreg.ArgumentError, match="must be a number of bytes"):
        table("cpu", budget)
