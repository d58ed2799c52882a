"""A package follows its trainer, from Python and from C++."""

import copy
import gc
import importlib.util
import random
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch._inductor.codecache
from safetensors.torch import load_file, save_file
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.export import Dim

import opsreg
from opsreg.export import DeltaWriter, load, package
from opsreg.export.program import portable
from opsreg.export.runtime import agreement, deltas
from opsreg.nn import (
    DynamicEmbedding,
    DynamicEmbeddingCollection,
    HSTUConfig,
    HSTURanker,
    HSTUUserCache,
)

pytestmark = pytest.mark.xdist_group("packages")

KEYS = 3000
SHAPES = ({0: Dim("ids")},)


class Model(nn.Module):
    def __init__(self, seed=0, most=2**20, **options):
        super().__init__()
        torch.manual_seed(seed)
        options |= {"initial_capacity": 1, "init_bound": 1, "lr": 0.5}
        self.table = self.tied = DynamicEmbedding(64, most, **options)
        self.pairs = DynamicEmbeddingCollection(2, {"a": 300, "b": most}, **options)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, ids):
        lengths = torch.full((2,), ids.shape[0], device=ids.device)
        a, b = self.pairs(torch.cat([ids, ids]), lengths).view(2, ids.shape[0], 2).unbind()
        return torch.cat([self.table(ids)[:, :2], self.tied(ids)[:, -1:], a, b], 1) * self.scale

    def learn(self, ids):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.01)
        self.train()(spread(ids, self.scale.device)).sin().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def answer(self):
        with torch.no_grad():
            return self.eval()(spread(range(KEYS), self.scale.device))


def spread(numbers, device):
    return torch.tensor(list(numbers), dtype=torch.int64, device=device) * (2**52 + 1) - 1


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_device=False)


@pytest.fixture(scope="module")
def start(device, tmp_path_factory):
    """100 rows in a table of 2^20, their package, and a request for every id."""
    (model := Model().to(device)).learn(range(100))
    model.table.reserve(2**20)
    path, small = tmp_path_factory.mktemp("served") / "model.pt2", Model(most=1024).to(device)
    with opsreg.pin("triton" if device == "cuda" else "reference"):
        package(model, (spread(range(9), device),), path, dynamic_shapes=SHAPES)
    small.load_state_dict(model.state_dict())

    def trainer(**options):
        made = Model(most=1024, **options).to(device)
        made.load_state_dict(small.state_dict())
        return made

    every = spread(range(KEYS), device)
    return SimpleNamespace(path=path, trainer=trainer, every=every, answer=model.answer())


def random_deltas(model, folder, seed, count, dense=True):
    """Yields each file with the answer that is due after it."""
    draw, writer, device = random.Random(seed), DeltaWriter(model), model.scale.device
    scale = model.scale.detach().clone()
    for n in range(count):
        for _ in range(draw.choice([0, 1, 3])):
            model.learn(int(KEYS * draw.random() ** 2) for _ in range(draw.choice([3, 400])))
        if n % 3 == 1:
            erased = spread(draw.sample(range(KEYS // 3), 90), device)
            model.table.erase(erased)
            model.pairs.erase("b", erased)
        if n % 11 == 9:
            model.load_state_dict(copy.deepcopy(model.state_dict()))
        if not dense:
            model.scale.data.copy_(scale)
        yield writer.write(folder / f"{n}.delta", dense=dense), model.answer()


def test_the_package_is_sized_by_its_rows_and_stock_torch_runs_it(start):
    assert start.path.stat().st_size < 5e6
    assert_same(torch._inductor.aoti_load_package(str(start.path))(start.every), start.answer)
    served = load(start.path)
    assert_same(served(start.every), start.answer)
    assert served.manifest["tables"][0]["rows"][0].endswith(".so")


@pytest.mark.parametrize(
    ("training", "serving"),
    [
        ({}, {}),
        ({"gpu_budget": 9000, "admit_after": 2}, {"spare_rows": 0, "buckets": {}}),
        ({"max_age": 5}, {"gpu_budget": 30_000}),
        ({"gpu_budget": 0}, {"gpu_budget": 0, "spare_rows": 50}),
    ],
    ids=str,
)
def test_a_package_follows_a_random_run(start, tmp_path, training, serving):
    model, served = start.trainer(**training), load(start.path, **serving)
    for path, answer in random_deltas(model, tmp_path, len(training), 24, dense=len(serving) < 2):
        served.apply(path)
        assert_same(served(start.every), answer)
    assert model.pairs.counts("a").evicted or "max_age" in training
    assert served.weights_version == 24


@pytest.mark.parametrize(
    "options",
    [[], ["--spare-rows", "0", "--buckets", "ids=4096"], ["--gpu-budget", "3e4"]],
    ids=str,
)
def test_the_runner_follows_a_random_run(start, run, tmp_path, options):
    paths, answers = zip(
        *random_deltas(start.trainer(), tmp_path, 0, 18, dense=not options), strict=True
    )
    given = [word for path in paths for word in ("--delta", path)]
    run(start.path, {"ids": start.every}, *options, *given, "--repeat", "3")
    assert_same(load_file(tmp_path / "out.safetensors")["output"], answers[-1])


def test_a_delta_has_only_what_changed_and_brings_its_rows_to_the_gpu(start, tmp_path):
    served, writer = load(start.path, gpu_budget=20 * 272), DeltaWriter(model := start.trainer())
    model.learn([98, 1, 500, 1])
    model.table.erase(erased := spread([7, 600], model.scale.device))
    erased.zero_()
    delta = deltas.read(path := writer.write(tmp_path / "d", dense=False))
    listing = delta.listings["table.store."]
    assert sorted(listing.ids[:3].tolist()) == spread([1, 98, 500], "cpu").tolist()
    assert (listing.ids[3:].tolist(), len(listing.rows)) == (spread([7], "cpu").tolist(), 3)
    assert not delta.dense
    served.apply(path)
    table = served._updates._held[0].table
    assert (table.rows.view(-1)[table.found(listing)[1][:3]] < table.split).all()
    assert table.weight.nbytes <= 20 * 272


def test_new_weights_keep_the_buckets_and_have_them_compared_again(start, monkeypatch):
    served, compared = load(start.path, buckets={"ids": [64]}), []
    monkeypatch.setattr(agreement, "difference", lambda *args: compared.append(args))
    for count in (3, 6):
        for _ in range(5):
            served(start.every[:9])
        assert len(compared) == count
        served.load_state_dict({"scale": torch.tensor(2.0)})
        assert len(served._buckets._buckets) == 1


def test_a_package_frees_its_tables_when_it_goes_even_under_a_tracer(start):
    served = load(start.path)
    lent = [*served._updates._aliases.values()]
    with FakeTensorMode():
        del served
        gc.collect()
    assert {x.untyped_storage().nbytes() for x in lent} == {0}


def test_a_long_journal_is_compacted(start, tmp_path, monkeypatch):
    monkeypatch.setattr(opsreg.nn.embedding.journal, "_LEAST_COMPACTED", 64)
    served = load(start.path)
    for path, answer in random_deltas(start.trainer(), tmp_path, 5, 8):
        served.apply(path)
        assert_same(served(start.every), answer)


def test_a_table_that_was_packaged_after_the_mark_takes_the_next_delta(start, tmp_path):
    served, writer = load(start.path), DeltaWriter(model := start.trainer())
    model.learn(range(50, 700))
    served.load_state_dict(model.state_dict())
    model.learn(range(30))
    served.apply(writer.write(tmp_path / "d"))
    assert_same(served(start.every), model.answer())


def test_weights_come_with_the_tables_or_without(start, run, tmp_path):
    served, model = load(start.path), start.trainer()
    model.learn(range(900))
    tables = {k: x for k, x in model.state_dict().items() if k != "scale"}
    served.load_state_dict({"scale": torch.arange(3.0)[2]})
    (before := start.trainer()).scale.data.fill_(2)
    assert_same(served(start.every), before.answer())
    served.load_state_dict(tables)
    model.scale.data.fill_(2)
    assert_same(served(start.every), model.answer())
    save_file({k: x.cpu().clone() for k, x in tables.items()}, tmp_path / "tables")
    save_file({"scale": torch.tensor(2.0)}, tmp_path / "dense")
    writer = DeltaWriter(model)
    model.learn(range(880, 920))
    given = "--weights", "dense", "--weights", "tables"
    given += "--delta", writer.write(tmp_path / "d", dense=False)
    model.scale.data.fill_(2)
    run(start.path, {"ids": start.every}, *given)
    assert_same(load_file(tmp_path / "out.safetensors")["output"], model.answer())


@pytest.fixture
def refusals(start, tmp_path):
    """Yields the files that are taken first, one that is refused, and its words."""

    def written(model, name, *steps, **options):
        writer, paths = DeltaWriter(model, **options), []
        for n, ids in enumerate(steps):
            model.learn(ids) if ids else model.table.erase(start.every[:9])
            paths.append(writer.write(tmp_path / f"{name}{n}"))
        return paths

    def cases():
        a, b, c, _, e = written(start.trainer(), "good", range(9), range(5, 200), [3], None, [50])
        yield [a], a, "is repeated: the package has just taken it"
        yield [a, b], a, "is repeated or out of order"
        yield [a], c, "is out of order: its table 'table.store' starts from version"
        yield [a, b, c], e, "does not follow from the package's rows"
        yield [a], written(start.trainer(), "fork", range(40, 60), [1])[1], "from another run"
        yield [], written(Model(seed=1).to(start.every.device), "other", [1])[0], "another table"
        yield [], written(start.trainer(), "narrow", [1], dtype=torch.bfloat16)[0], "that dtype"
        del (fewer := start.trainer()).pairs
        yield [], DeltaWriter(fewer).write(tmp_path / "fewer"), "lacks the table 'pairs.store'"
        (more := start.trainer()).head = nn.Linear(1, 1)
        yield [], DeltaWriter(more).write(tmp_path / "more"), "has head.* which the package lacks"
        whole, bad = b.read_bytes(), tmp_path / "bad"
        for content in (whole[:-1], whole[:40], b"", whole[:-9] + bytes(9)):
            bad.write_bytes(content)
            yield [a], bad, "is damaged"
        bad.write_bytes(whole.replace(rb"\"format\": 1", rb"\"format\": 2"))
        yield [a], bad, "has format 2, but this opsreg reads up to 1"
        bad.write_bytes(whole.replace(rb"\"until\": ", rb"\"until\":1"))
        yield [a], bad, "fails its checksum"
        save_file({"x": torch.ones(1)}, bad)
        yield [], bad, "was not written by a DeltaWriter"
        yield [], tmp_path / "absent", "cannot be read: No such file"

    return cases()


def test_a_bad_delta_is_refused_by_name_and_changes_nothing(start, refusals, run):
    for taken, path, words in refusals:
        served = load(start.path)
        for earlier in taken:
            served.apply(earlier)
        before = served(start.every)
        with pytest.raises(opsreg.DeltaError, match=words) as caught:
            served.apply(path)
        assert str(caught.value).startswith(str(path))
        assert_same(served(start.every), before)
        assert served.weights_version == len(taken)
        given = [word for delta in (*taken, path) for word in ("--delta", delta)]
        said = run(start.path, {"ids": start.every}, *given, status=2)
        assert said == str(caught.value) or words in said


def test_a_failed_write_keeps_the_mark(start, tmp_path):
    served, writer = load(start.path), DeltaWriter(model := start.trainer())
    for path in (tmp_path / "no folder" / "d", tmp_path):
        model.learn(torch.randint(300, (40,)).tolist())
        with pytest.raises(opsreg.DeltaError, match="cannot be written"):
            writer.write(path)
    served.apply(writer.write(tmp_path / "d"))
    assert_same(served(start.every), model.answer())


def test_a_trainer_that_is_killed_while_it_writes_leaves_the_server_right(start, python, tmp_path):
    save_file({k: x.cpu().clone() for k, x in start.trainer().state_dict().items()}, tmp_path / "s")
    killed = f"""
        import resource, runpy, signal
        from safetensors.torch import load_file, save_file
        test = runpy.run_path({__file__!r})
        (model := test["Model"](most=1024)).load_state_dict(load_file("s"))
        writer = test["DeltaWriter"](model)
        model.learn(range(300))
        save_file({{"answer": model.answer()}}, "answer")
        writer.write("1.delta")
        model.learn(range(900))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        writer.write("2.delta")
    """
    python(killed, cwd=tmp_path, status=-signal.SIGXFSZ)
    assert [path.name for path in tmp_path.glob("*.delta")] == ["1.delta"]
    (served := load(start.path)).apply(tmp_path / "1.delta")
    writer = DeltaWriter(model := start.trainer())  # It goes back to its checkpoint.
    for refused in (*tmp_path.glob(".*"), writer.write(tmp_path / "behind")):
        with pytest.raises(opsreg.DeltaError):
            served.apply(refused)
    assert_same(served(start.every), load_file(tmp_path / "answer")["answer"])
    for whole in (True, False):
        served.apply(writer.write(tmp_path / "2.delta", whole=whole))
        assert_same(served(start.every), model.answer())
        model.learn(range(90, 120))


@pytest.mark.gpu
def test_a_request_may_be_a_threads_first_use_of_the_gpu(start):
    served = load(start.path, check_values=False)
    served(start.every)  # Then the allocator has no need of the device.
    with ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(served, start.every).result(), start.answer)


@pytest.mark.parametrize("options", [{}, {"buckets": {"ids": [160]}, "gpu_budget": 9000}], ids=str)
def test_every_reply_is_of_one_whole_version(start, tmp_path, options):
    paths, answers = zip(*random_deltas(start.trainer(), tmp_path, 3, 100), strict=True)
    answers, done = [start.answer, *answers], threading.Event()
    served, seen = load(start.path, spare_rows=200, **options), set()

    def ask():
        while not done.wait(0.02):
            first, reply = served.weights_version, served(start.every[:150])
            versions = range(first, min(served.weights_version + 2, len(answers)))
            assert any(torch.equal(reply, answers[n][:150]) for n in versions)
            seen.add(first)

    with ThreadPoolExecutor(16) as pool:
        asking = [pool.submit(ask) for _ in range(16)]
        try:
            for path in paths:
                served.apply(path)
        finally:
            done.set()
    assert [future.result() for future in asking] == [None] * 16
    assert len(seen) > 10


@pytest.mark.full
def test_every_reply_in_cpp_is_of_one_whole_version(start, root, python, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.18)
        project(server LANGUAGES CXX)
        add_subdirectory("{root}/export/runner" runner EXCLUDE_FROM_ALL)
        add_executable(threads "{root}/tests/export/threads.cpp")
        target_link_libraries(threads PRIVATE opsreg::package)
    """)
    headers = Path(importlib.util.find_spec("nlohmann_json").origin).with_name("include")
    settings = f"-DTORCH_ROOT={torch.__path__[0]}", f"-DNLOHMANN_JSON_INCLUDE={headers}"
    for words in ([".", *settings], ["--build", "."]):
        python(["-m", "cmake", *words], cwd=tmp_path)
    paths, answers = zip(*random_deltas(start.trainer(), tmp_path, 3, 100), strict=True)
    given = {"ids": start.every[:150], "answers": torch.stack([start.answer, *answers])[:, :150]}
    save_file({name: x.cpu().contiguous() for name, x in given.items()}, tmp_path / "request")
    command = [tmp_path / "threads", start.path, tmp_path / "request", *paths]
    replies, torn, version = map(int, subprocess.check_output(command).split())
    assert (replies > 100, torn, version) == (True, 0, 100)


@pytest.mark.full
@pytest.mark.parametrize("is_saved", [False, True])
def test_a_user_cache_follows_a_ranker_whose_rows_are_apart_from_the_code(
    device, tmp_path, ranking, is_saved
):
    config = HSTUConfig.nvidia(width=16, heads=2, qk_width=8, v_width=8, divisor=30)
    items = DynamicEmbedding(16, 999, gpu_budget=700, init_bound=1, lr=1.0)
    ranker = HSTURanker(config, layers=1, items=items, actions=3, max_len=30).to(device)
    scorer, args, shapes = HSTUUserCache(ranker, pages=4, page_size=16).example()
    writer, path, options = DeltaWriter(ranker), tmp_path / "scorer.pt2", {}
    if is_saved:
        portable.save(scorer, args, path, shapes)
        scorer, args, shapes = portable.restored(path, torch.device(device), {})
        options = {"embed_tables": False}
    served = load(package(scorer, args, path, dynamic_shapes=shapes, **options), gpu_budget=700)
    cache, users, request = HSTUUserCache(served, pages=4), torch.arange(2), ranking([9, 5])
    for dense in (False, True):
        cache(users, *request)
        ranker.train()(*request).sum().backward()
        torch.optim.SGD(ranker.parameters(), lr=0.1).step() if dense else items.step()
        served.apply(writer.write(tmp_path / "d", dense=dense))
        torch.testing.assert_close(cache(users, *request), ranker.eval()(*request))
    stock = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, -1)
    tensors = [x for x in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(x)]
    assert stock.run(tensors)[0].isnan().all()
