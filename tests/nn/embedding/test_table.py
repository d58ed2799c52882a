"""One table's eviction, optimizers and checkpoints."""

import copy

import pytest
import torch
from torch import nn

import opsreg
from opsreg.nn import DynamicEmbedding, DynamicEmbeddingCollection

ENDS = [0, -1, -2, -3, -4, 2**63 - 1, -(2**63)]


@pytest.mark.parametrize(
    ("eviction", "victims"),
    [("recency", [126, 127]), ("step", [2, 3]), ("frequency", [0, 1]), ("score", [63, 64])],
)
def test_the_least_score_is_evicted(device, eviction, victims):
    table, ids = DynamicEmbedding(2, 100, eviction=eviction, device=device), torch.arange(128)
    for batch in (ids[2:], ids[2:].flip(0), ids[:2], torch.tensor([500, 501, 500])):
        scores = (2 * batch - 127).abs().to(device) if eviction == "score" else None
        table(batch.to(device), scores)
    assert sorted(set(range(128)) - set(table.items()[0].tolist())) == victims
    assert table.counts() == (128, 128, 2, 0)


def test_capacity_is_in_whole_buckets_and_costs_under_48_bytes_a_row():
    table = DynamicEmbedding(4, 3000, initial_capacity=300, optimizer="adam")
    assert table.counts().capacity == 384
    table.reserve(10**9)
    assert table.counts().capacity == 3072
    assert sum(x.nbytes for x in table.buffers()) < 3072 * (4 * 12 + 48)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_steps_are_those_of_torchs_sparse_optimizers(device, optimizer):
    table = DynamicEmbedding(3, 999, initial_capacity=1, optimizer=optimizer, eps=0.0).to(device)
    with torch.no_grad():
        static = nn.Embedding.from_pretrained(
            table(torch.arange(300, device=device) << 40), freeze=False, sparse=True
        )
    kind = torch.optim.SGD if optimizer == "sgd" else torch.optim.SparseAdam
    theirs = kind(static.parameters(), lr=1.0, **{"eps": 1e-30} if optimizer == "adam" else {})
    for step in range(1, 7):
        ids, grad = torch.randint(50 * step, (5, 9), device=device), torch.randn(5, 9, 3).to(device)
        table.lr = theirs.param_groups[0]["lr"] = 0.1 / step
        theirs.zero_grad()
        for out in (table(ids << 40), static(ids)):
            out.mul_(2).backward(grad)
        table.step()
        theirs.step()
    ids, rows = table.items()
    torch.testing.assert_close(rows, static.weight[ids >> 40].detach())


def test_a_gradient_never_reaches_the_id_that_took_its_slot(device):
    table, ids = DynamicEmbedding(2, 128, device=device), torch.arange(128, device=device)
    old = table(ids)
    new = table(ids + 1000).detach()
    old.sum().backward()
    table.step()
    assert torch.equal(table.items()[1], new)
    assert not table.store.state.any()


@pytest.mark.parametrize("first", [None, 1])
@pytest.mark.parametrize("capacity", [128, 256, 20_480])
def test_no_id_is_lost_until_the_table_is_full(device, capacity, first):
    table = DynamicEmbedding(1, capacity, initial_capacity=first, device=device)
    ids = torch.randint(2**62, (capacity + 1,), device=device)
    for part in ids[1:].split(3000):
        table(part)
    assert table.counts() == (capacity, capacity, 0, 0)
    assert torch.equal(table.items()[0], ids[1:].sort().values)
    table(ids[:1])
    assert table.counts() == (capacity, capacity, 1, 0)


def test_ids_that_are_chosen_to_collide_are_all_held():
    ids = torch.arange(40_000)
    ids = ids[opsreg.ops.hash_buckets(ids, torch.tensor([0, 16])) == 0][:1024]
    table = DynamicEmbedding(1, 1024)
    table(ids)
    assert table.counts() == (1024, 1024, 0, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_updates_below_the_rows_precision_add_up(device, dtype):
    table = DynamicEmbedding(32, 99, optimizer="sgd", lr=2e-5, init_bound=0.5, dtype=dtype).to(
        device
    )
    before = table(ids := torch.arange(64, device=device)).detach().float()
    for _ in range(100):
        table(ids).sum().backward()
        table.step()
    assert float((before - table.items()[1]).mean()) == pytest.approx(2e-3, rel=0.05)


def test_the_options_are_stored():
    options = {"eviction": "frequency", "eps": 0.1, "betas": (0.5, 0.6), "init_bound": 2.0}
    table, other = (DynamicEmbedding(3, 256, optimizer="adam", **x) for x in (options, {}))
    trained(table, range(2)).lr = 0.125
    other.load_state_dict(table.state_dict())
    assert other.lr == 0.125
    states = (trained(x, range(2, 9)).state_dict() for x in (table, other))
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_a_reused_slot_starts_fresh_and_an_erased_row_is_gone(device):
    table, ids = (
        DynamicEmbedding(4, 128, optimizer="adam").to(device),
        torch.tensor(ENDS).to(device),
    )
    first = table(ids)
    first.sum().backward()
    table.step()
    table.erase(ids)
    assert not any(getattr(table.store, x).any() for x in ("ids", "weight", "state"))
    assert torch.equal(table(ids.flip(0)), first.flip(0))
    assert len(first.unique()) == first.numel()


def trained(table, steps):
    for step in steps:
        torch.manual_seed(step)
        ids = (torch.rand(200) ** 3 * 2000).long().to(table.store.ids.device)
        table(ids).sin().sum().backward()
        table.step()
    return table


@pytest.mark.parametrize("optimizer", ["sgd", "rowwise_adagrad", "adam"])
@pytest.mark.parametrize("pause", [1, 9])
def test_a_resumed_run_equals_an_unbroken_one(device, optimizer, pause):
    def table(first):
        return DynamicEmbedding(3, 700, initial_capacity=first, optimizer=optimizer, device=device)

    unbroken, resumed = trained(table(1), range(pause)), trained(table(700), [99])
    resumed.load_state_dict(unbroken.state_dict())
    states = (trained(x, range(pause, 14)).state_dict() for x in (resumed, unbroken))
    torch.testing.assert_close(*states, atol=0, rtol=0)
    assert unbroken.counts().evicted


def test_a_checkpoint_moves_into_a_smaller_table_only_if_it_fits():
    large, small = trained(DynamicEmbedding(3, 9000), range(2)), DynamicEmbedding(3, 700)
    small.load_state_dict(large.state_dict())
    torch.testing.assert_close(small.items(), large.items())
    state = trained(copy.deepcopy(large), range(2, 30)).state_dict()
    for bad, message in [
        (state, "rows of state_dict do not fit in the table 'table'"),
        (state | {"store.format": torch.tensor(3)}, "format is 3, but this opsreg reads up to 2"),
        (state | {"store.rows": 0 * state["store.rows"]}, "rows is damaged"),
        (DynamicEmbedding(4, 9).state_dict(), r"weight has shape \[128, 4\], but dim 3"),
        (DynamicEmbedding(3, 9, optimizer="sgd").state_dict(), "not made with rowwise_adagrad"),
        (DynamicEmbeddingCollection(3, {"a": 9}).state_dict(), "is not a store of table"),
        ({k: x for k, x in state.items() if "tags" not in k}, "lacks the tensor store.tags"),
    ]:
        with pytest.raises(opsreg.ArgumentError, match=message):
            small.load_state_dict(bad)
    torch.testing.assert_close(small.items(), large.items())


def test_a_cast_leaves_the_optimizers_state_in_float32():
    table = trained(DynamicEmbedding(3, 999), range(2))
    state = table.store.state.clone()
    assert table.bfloat16()(torch.tensor([1])).dtype == torch.bfloat16
    assert torch.equal(table.store.state, state)


def test_a_bad_rate_loses_no_gradient():
    with torch.inference_mode():
        table = DynamicEmbedding(1, 9, optimizer="sgd", init_bound=0)
    table(torch.tensor(4)).sum().backward()
    table.lr = -1
    with pytest.raises(opsreg.ArgumentError, match="lr is -1"):
        table.step()
    table.lr = 2
    table.step()
    assert table.items()[1].tolist() == [[-2]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DynamicEmbedding(0, 9), "dim is 0, but must be at least 1"),
        (lambda: DynamicEmbedding(4, 1e6), "max_capacity is 1000000.0, but must be an integer"),
        (lambda: DynamicEmbedding(4, 2**31), "may be at most 2,147,483,647"),
        (lambda: DynamicEmbedding(4, 9, eviction="lru"), "eviction is 'lru', but must be one of"),
        (lambda: DynamicEmbedding(4, 9, optimizer="rms"), "optimizer is 'rms', but must be one"),
        (lambda: DynamicEmbedding(4, 9, betas=(0.9, 1)), "the betas are"),
        (lambda: DynamicEmbedding(4, 9)(torch.ones(3)), "ids is float32, but must be int32 or"),
        (lambda: DynamicEmbedding(4, 9)([1]), "ids is of type list"),
        (lambda: DynamicEmbedding(4, 9, eviction="score")(torch.arange(3)), "scores go with"),
        (lambda: DynamicEmbedding(4, 9)(torch.arange(3), torch.arange(3)), "scores go with"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(opsreg.ArgumentError, match=message):
        make()


def test_a_gradient_that_changes_before_the_step_is_refused():
    table, grad = DynamicEmbedding(2, 9), torch.ones(3, 2)
    table(torch.arange(3)).backward(grad)
    grad.zero_()
    with pytest.raises(opsreg.ArgumentError, match="changed before step"):
        table.step()
    table.zero_grad()
    table.step()
    assert not table.store.state.any()
