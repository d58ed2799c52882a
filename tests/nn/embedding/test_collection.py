"""Collections, and models that hold them: eager, compiled and packaged."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim

import opsreg
from opsreg import _torch
from opsreg._torch import backends
from opsreg.nn import DynamicEmbedding, DynamicEmbeddingCollection
from opsreg.testing import simulation

ENDS = [0, -1, -2, -3, -4, 2**63 - 1, -(2**63)]
routes = pytest.mark.parametrize("route", ["reference", "triton"])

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
    assert (fused.counts("a"), fused.counts("b")) == ((128, 128, 372, 0), (499, 1024, 0, 0))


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
    backend = "inductor" if "inductor" in way else backends.collecting(graphs)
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
    assert {"opsreg::hash_find", "opsreg::embedding_gather"} <= {call["op"] for call in calls}
    assert {
        route for call in calls for route in (call["routes"]["eager"], call["routes"]["compile"])
    } == {"triton"}
    model.ids.step()
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    program = torch.export.export(model.eval(), args, strict=True)
    assert "ids.store.weight" in program.graph_signature.buffers
    torch.testing.assert_close(program.module()(*args), model(*args))


def test_compiled_lookups_never_outrun_growth(traced):
    table = DynamicEmbedding(2, 10**4, initial_capacity=1, optimizer="sgd", lr=1.0)
    compiled, parts = traced(table), torch.arange(3000).split(1500)
    firsts = [compiled(ids) for ids in parts]
    sum(firsts).sum().backward()
    table.step()
    assert table.counts() == (3000, 3072, 0, 0)
    assert torch.cat(firsts).all()
    torch.testing.assert_close(table.items()[1], torch.cat(firsts).detach() - 1)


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
