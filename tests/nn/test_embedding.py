"""Dynamic tables, against a dict and against torch's own embeddings and optimizers."""

import copy
import random
from collections import defaultdict

import numpy
import pytest
import torch
from torch import nn
from torch.export import Dim

import opsreg
from opsreg import _torch
from opsreg.nn import DynamicEmbedding, DynamicEmbeddingCollection
from opsreg.testing import simulation

ENDS = [0, -1, -2, -3, -4, 2**63 - 1, -(2**63)]
routes = pytest.mark.parametrize("route", ["reference", "triton"])


@pytest.fixture
def routed(on_kernels):
    return lambda route: on_kernels() if route == "triton" else opsreg.pin(route)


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
        assert after.capacity == self.most or after[2:] == (0, 0)
        self.forget(gone)
        got = out.detach().double().cpu().numpy()
        for key, row in zip(ids, got, strict=True):
            if key in held and key not in self.rows:
                assert 0 < abs(row).max() <= 0.5
                self.rows[key], self.squares[key] = row, 0
        self.assert_holds(ids, got)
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


def test_capacity_is_in_whole_buckets_and_costs_under_24_bytes_a_row():
    table = DynamicEmbedding(4, 3000, initial_capacity=300, optimizer="adam")
    assert table.counts().capacity == 384
    table.reserve(10**9)
    assert table.counts().capacity == 3072
    assert sum(x.nbytes for x in table.buffers()) < 3072 * (4 * 12 + 24)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_steps_are_those_of_torchs_sparse_optimizers(device, optimizer):
    table = DynamicEmbedding(3, 999, initial_capacity=1, optimizer=optimizer, eps=0.0).to(device)
    with torch.no_grad():
        static = nn.Embedding.from_pretrained(
            copy.deepcopy(table)(torch.arange(300, device=device) << 40), freeze=False, sparse=True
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
        (state | {"store.format": torch.tensor(2)}, "format is 2, but this opsreg reads 1"),
        (DynamicEmbedding(4, 9).state_dict(), r"weight has shape \[1, 128, 4\], but dim 3"),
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


FEATURES = {"seen": "items", "tags": "tags", "liked": "items"}


def collection(pooling, **options):
    sizes = {"tags": 200, "items": 5000}
    return DynamicEmbeddingCollection(4, sizes, features=FEATURES, pooling=pooling, **options)


def keyed(users, device="cpu"):
    lengths = torch.randint(4, (3 * users,))
    return torch.randint(-20, 20, (int(lengths.sum()),)).to(device), lengths.int().to(device)


@routes
@pytest.mark.parametrize("pooling", [None, "sum", "mean"])
def test_a_collection_is_its_tables_side_by_side(device, routed, route, pooling):
    fused = collection(pooling, optimizer="sgd", lr=1.0, initial_capacity=1, device=device)
    batches = [keyed(users, device) for users in (4, 0, 2)]
    with routed(route):
        outputs = [fused(*batch) for batch in batches]
    tables = {name: fused.items(name) for name in ("tags", "items")}
    weights = {name: rows.requires_grad_() for name, (_, rows) in tables.items()}
    assert len(torch.cat([*weights.values()]).unique(dim=0)) == sum(map(len, weights.values()))

    def plain(values, lengths):
        names = [name for name in FEATURES.values() for _ in range(len(lengths) // 3)]
        bags = zip(names, values.split(lengths.tolist()), strict=True) if names else ()
        bags = [weights[n][torch.searchsorted(tables[n][0], ids)] for n, ids in bags]
        if not (pooling and bags):
            return torch.cat([values.new_zeros(0, 12 if pooling else 4).float(), *bags])
        pooled = [x.sum(0) / (max(len(x), 1) if pooling == "mean" else 1) for x in bags]
        return torch.stack(pooled).view(3, -1, 4).transpose(0, 1).flatten(1)

    expected = [plain(*batch) for batch in batches]
    torch.testing.assert_close(outputs, expected)
    with routed(route):
        for results in (outputs, expected):
            torch.cat(results).sin().sum().backward()
        fused.step()
    for name, x in weights.items():
        torch.testing.assert_close(fused.items(name)[1], (x - x.grad).detach())


def test_one_table_of_a_collection_grows_and_fills_without_harm_to_another():
    fused = DynamicEmbeddingCollection(2, {"a": 128, "b": 2000}, initial_capacity=1)
    for step in range(5):
        fused(torch.arange(200) + 200 * step, torch.tensor([100, 100]))
    fused.erase("b", torch.tensor([100, 0]))
    assert (fused.counts("a"), fused.counts("b")) == ((128, 128, 372, 0), (499, 1536, 0, 0))


def test_tables_made_on_meta_begin_empty():
    args, made = keyed(5), []
    for device in ("meta", "cpu"):
        torch.manual_seed(0)
        with torch.device(device):
            made.append(collection("sum"))
    with pytest.raises(opsreg.ArgumentError, match="call to_empty"):
        made[0].load_state_dict(made[1].state_dict(), assign=True)
    assert torch.equal(made[0].to_empty(device="cpu")(*args), made[1](*args))


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.ids, self.bags = DynamicEmbedding(4, 10**5, **options), collection("mean", **options)
        self.head = nn.Linear(4, 5)

    def forward(self, values, lengths):
        return self.head(self.ids(values) * self.ids(values // 2)), self.bags(values, lengths)

    def step(self, outputs):
        sum(x.sin().sum() for x in outputs).backward()
        self.ids.step()
        self.bags.step()


WAYS = [
    "traced reference",
    pytest.param("traced kernels", marks=pytest.mark.full),
    pytest.param("inductor on the cpu", marks=pytest.mark.full),
    pytest.param("inductor on the gpu", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("way", WAYS)
def test_training_compiles_whole_and_not_again_as_the_tables_grow(way, graphs):
    device = "cuda" if "gpu" in way else "cpu"
    eager = Model(initial_capacity=1300, lr=0.5).to(device)
    model, is_simulated = copy.deepcopy(eager), way == "traced kernels"
    torch.compiler.reset()
    backend = "inductor" if "inductor" in way else _torch.graph_collecting_backend(graphs)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for step in range(3):
        args = keyed(6 + 2 * step, device)
        stance = torch.compiler.set_stance("fail_on_recompile" if step else "default")
        route = opsreg.pin("triton" if is_simulated or device == "cuda" else "reference")
        with stance, route, simulation.simulated("sm90") if is_simulated else opsreg.checked():
            model.step(got := compiled(*args))
        eager.step(expected := eager(*args))
        for each in (model, eager):
            each.ids.reserve(3000 << step)
            each.bags.reserve("items", 3000 << step)
        torch.testing.assert_close(got, expected)
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    if is_simulated:
        assert any(list(_torch.triton_launches(graph)) for graph in graphs)


@pytest.mark.parametrize("way", ["aot_eager", pytest.param("cuda graphs", marks=pytest.mark.gpu)])
def test_each_of_two_equal_lookups_keeps_its_gradient(way):
    device = "cpu" if way == "aot_eager" else "cuda"
    options = {"backend": way} if way == "aot_eager" else {"mode": "reduce-overhead"}
    table = DynamicEmbedding(2, 9, optimizer="sgd", lr=1.0, init_bound=0, device=device)
    compiled = torch.compile(lambda x: (table(x) + table(x)).sum(), fullgraph=True, **options)
    for _ in range(5):
        compiled(torch.arange(3, device=device)).backward()
        table.step()
    assert table.items()[1].tolist() == [[-10, -10]] * 3


def test_the_report_and_export_leave_the_tables_alone():
    model, args = Model(initial_capacity=1), keyed(200)
    model.step(model(*keyed(3)))
    before = copy.deepcopy(model.state_dict())
    calls = opsreg.coverage.report(model, args, target="sm90", train=True).as_json()["calls"]
    assert {"opsreg::hash_insert", "opsreg::embedding_gather"} <= {call["op"] for call in calls}
    assert {
        route for call in calls for route in (call["routes"]["eager"], call["routes"]["compile"])
    } == {"triton"}
    model.ids.step()
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    program = torch.export.export(model.eval(), args, strict=True)
    assert "ids.store.weight" in program.graph_signature.buffers
    torch.testing.assert_close(program.module()(*args), model(*args))


def test_compiled_lookups_that_outrun_growth_evict_nothing(traced):
    table = DynamicEmbedding(2, 10**4, initial_capacity=1)
    compiled = traced(table)
    for first in (0, 100):
        compiled(torch.arange(first, first + 100)).sum().backward()
    table.step()
    assert table.counts() == (128, 768, 0, 72)
    assert table.items()[0].tolist() == list(range(128))


def test_nothing_is_read_from_the_device(device):
    model, args = Model().to(device), keyed(5, device)
    if device == "cpu":
        model, args = model.to("meta"), [x.to("meta") for x in args]
    else:
        torch.cuda.set_sync_debug_mode("error")
    try:
        model.step(model(*args))
        assert model.eval()(*args)[1].shape == (5, 12)
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.full
def test_a_package_holds_the_tables_and_takes_new_ones(device, tmp_path):
    model, users = Model(optimizer="adam").to(device), Dim("users", min=1)
    model.step(model(*keyed(3, device)))
    state = copy.deepcopy(model.state_dict())
    with opsreg.pin("triton" if device == "cuda" else "reference"):
        shapes = {0: Dim("ids")}, {0: 3 * users}
        opsreg.export.package(model, keyed(4, device), tmp_path / "m.pt2", dynamic_shapes=shapes)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert (tmp_path / "m.pt2").stat().st_size < sum(x.nbytes for x in state.values())
    loaded = opsreg.export.load(tmp_path / "m.pt2")
    for users in (1, 9):
        values, lengths = keyed(users, device)
        values[: len(ENDS)] = values.new_tensor(ENDS[: len(values)])
        torch.testing.assert_close(loaded(values, lengths), model.eval()(values, lengths))
        model.step(model.train()(values, lengths))
        loaded.load_state_dict(model.state_dict())
    with pytest.raises(opsreg.ArgumentError, match=r"lengths.sum\(\) is"):
        loaded(values, lengths + 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DynamicEmbedding(0, 9), "dim is 0, but must be at least 1"),
        (lambda: DynamicEmbedding(4, 1e6), "max_capacity is 1000000.0, but must be an integer"),
        (lambda: DynamicEmbedding(4, 2**31), "may have at most 2,147,483,647"),
        (lambda: DynamicEmbedding(4, 9, eviction="lru"), "eviction is 'lru', but must be one of"),
        (lambda: DynamicEmbedding(4, 9, optimizer="rms"), "optimizer is 'rms', but must be one"),
        (lambda: DynamicEmbedding(4, 9, betas=(0.9, 1)), "the betas are"),
        (lambda: DynamicEmbedding(4, 9)(torch.ones(3)), "ids is float32, but must be int32 or"),
        (lambda: DynamicEmbedding(4, 9)([1]), "ids is of type list"),
        (lambda: DynamicEmbedding(4, 9, eviction="score")(torch.arange(3)), "scores go with"),
        (lambda: DynamicEmbedding(4, 9)(torch.arange(3), torch.arange(3)), "scores go with"),
        (lambda: DynamicEmbeddingCollection(4, {}), "the number of tables is 0"),
        (lambda: DynamicEmbeddingCollection(4, {"a": 9}, features={"f": "b"}), "table is 'b'"),
        (lambda: collection("max"), "pooling is 'max'"),
        (lambda: collection(None)(torch.arange(1), torch.arange(2)), "in each of 3 features"),
        (lambda: collection(None)(torch.arange(2), torch.arange(3)), "lengths sums to 3, but"),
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
