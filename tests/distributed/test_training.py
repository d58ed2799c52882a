"""Several processes on gloo, against one on the same global batches."""

import runpy
from types import SimpleNamespace

import numpy
import pytest
import torch
from safetensors.torch import load_file

from opsreg.compat import nvidia
from opsreg.export.runtime import deltas
from opsreg.nn.embedding import layout

pytestmark = pytest.mark.xdist_group("processes")


@pytest.fixture(scope="module")
def job(root):
    return SimpleNamespace(**runpy.run_path(f"{root}/tests/distributed/job.py"))


@pytest.fixture(scope="module")
def torchrun(python, root):
    launcher = "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--standalone"
    script = root / "tests/distributed/job.py"
    return lambda ranks, *args: python(
        [*launcher, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", script, *args],
        GLOO_SOCKET_IFNAME="lo",
    )


@pytest.fixture(scope="module")
def folder(torchrun, tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    for ranks in (2, 3):
        torchrun(ranks, folder, "cpu")
    return folder


@pytest.fixture(scope="module")
def alone(job):
    results = job.train("", range(job.STEPS))
    assert results["ranker.items.store.losses"][:, 0].sum() > 0
    return results


def comparable(results, first_step=0):
    """By id, since slots depend on the order of arrival. So do the scores for recency."""
    results = {k: x for k, x in results.items() if k != "ranker.items.store.scores"}
    results = {k: x.int() if k.endswith("tags") else x for k, x in results.items()}
    for store in ("ranker.items.store.", "ranker.contexts.store.", "bags.store."):
        order = results[store + "ids"].argsort(dim=1, stable=True)
        place = torch.arange(len(order))[:, None], order
        for name in ("weight", "state"):
            if store + name in results:
                rows = results[store + name][results[store + "rows"]]
                results[store + name] = rows * (results[store + "tags"] != 0)[..., None]
        del results[store + "rows"]
        for name in ("ids", "tags", "scores", "weight", "state"):
            if store + name in results:
                results[store + name] = results[store + name][place]
    return results | {"losses": results["losses"][first_step:]}


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-6, rtol=0)


def test_the_batches_leave_each_rank_empty_at_times(job):
    for ranks in (2, 3):
        sizes = torch.tensor(
            [[len(job.batch(step, r, ranks)[1]) for r in range(ranks)] for step in range(job.STEPS)]
        )
        assert set(sizes.sum(1).tolist()) == {0, job.USERS}
        assert (sizes[sizes.any(1)] == 0).any(0).all()


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("way", ["ddp", "fsdp"])
def test_losses_and_weights_are_those_of_one_process(folder, alone, ranks, way):
    assert_same(comparable(load_file(folder / f"{ranks} {way}")), comparable(alone))


@pytest.mark.parametrize("ranks", [2, 3])
def test_balancing_changes_neither_losses_nor_weights(folder, job, ranks):
    assert_same(
        *(comparable(load_file(folder / f"{ranks} {way}")) for way in ("step balanced", "step"))
    )


@pytest.mark.parametrize("way", ["ddp", "fsdp"])
def test_a_checkpoint_from_two_resumes_on_three_and_on_one(folder, job, alone, way):
    expected = comparable(alone, job.PAUSE)
    assert_same(comparable(load_file(folder / f"3 {way} resumed")), expected)
    resumed = job.train("", range(job.PAUSE, job.STEPS), load=folder / "pause" / way)
    assert_same(comparable(resumed), expected)


def test_a_dump_of_sharded_tables_loads_sharded_or_not(folder, job, tmp_path):
    expected = job.train("", range(job.PAUSE), dump=tmp_path)
    assert_same(comparable(load_file(folder / "3 dumped")), comparable(expected))
    for rank in range(3):
        keys = numpy.fromfile(folder / f"dump-3/a_emb_keys.rank_{rank}.world_size_3", "int64")
        assert set(keys % 3) == {rank}
    ours, theirs = job.Model().bags, job.Model().bags
    nvidia.load_embeddings(ours, tmp_path)
    nvidia.load_embeddings(theirs, folder / "dump-3")
    assert len(ours.items("a")[0]) > 100
    assert_same([theirs.items(name) for name in "ab"], [ours.items(name) for name in "ab"])


def assert_follows(folder, job, ranks):
    alone, totals = job.following(range(job.STEPS))
    assert_same(load_file(folder / f"{ranks} totals")["totals"], totals)
    published = {}
    for step in range(job.STEPS):
        delta = deltas.read(folder / f"{ranks} {step}.delta")
        for prefix, (ids, _, rows) in delta.listings.items():
            own = published.setdefault(prefix, {})
            if delta.changes[prefix].since is None:
                own.clear()
            for key in ids.tolist():
                own.pop(key, None)
            own |= zip(ids.tolist(), rows, strict=False)
            held = (
                torch.tensor([*own], dtype=torch.int64),
                torch.stack([*own.values(), rows.new_zeros(rows.shape[1])])[:-1],
            )
            assert (
                layout.prints_of(held[0], 0 * held[0], held[1]).sum()
                == delta.changes[prefix].digest
            )
    for name, own in zip("ab", published.values(), strict=True):
        assert own
        assert_same(own, {int(key): row for key, row in zip(*alone.items(name), strict=True)})
    resumed = job.following(range(job.STEPS, job.STEPS + 4), load=folder / f"{ranks} following")
    assert_same(resumed[1], job.following(range(job.STEPS + 4))[1][job.STEPS :])


@pytest.mark.parametrize("ranks", [2, 3])
def test_tiers_admission_prefetching_and_deltas_are_those_of_one_process(folder, job, ranks):
    assert_follows(folder, job, ranks)


@pytest.mark.gpu
def test_nccl_on_one_gpu_gives_the_same(torchrun, alone, job, tmp_path):
    torchrun(1, tmp_path, "cuda")
    for way in ("ddp", "fsdp"):
        assert_same(comparable(load_file(tmp_path / f"1 {way}")), comparable(alone))
    resumed = job.train("", range(job.PAUSE, job.STEPS), "cuda", load=tmp_path / "pause/fsdp")
    assert_same(comparable({k: x.cpu() for k, x in resumed.items()}), comparable(alone, job.PAUSE))
    assert_follows(tmp_path, job, 1)
