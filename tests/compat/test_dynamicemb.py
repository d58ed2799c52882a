"""DynamicEmb's dumps, as its documentation lays them out."""

import json
import os
import shutil

import numpy
import pytest
import torch

import opsreg
from opsreg.compat.nvidia import dump_embeddings, load_embeddings
from opsreg.nn import DynamicEmbedding, DynamicEmbeddingCollection

KEYS = numpy.arange(128) * 2**55


def file(folder, item, rank=1):
    return folder / f"item_emb_{item}.rank_{rank}.world_size_2"


def settle(folder, **changes):
    settings = {"opt_type": "exact_row_wise_adagrad", "lr": 0.5, "eps": 1e-8}
    settings |= {"evict_strategy": "EvictStrategy.KLru", "dist_type": "roundrobin"} | changes
    (folder / "item_opt_args.json").write_text(json.dumps(settings))


@pytest.fixture
def folder(tmp_path):
    """Row n is [n, -n], its accumulator 3 n, and its age n nanoseconds."""
    for rank in range(2):
        n = numpy.arange(128)[rank::2]
        KEYS[n].tofile(file(tmp_path, "keys", rank))
        numpy.stack([n, -n], 1).astype("f").tofile(file(tmp_path, "values", rank))
        n.tofile(file(tmp_path, "scores", rank))
        (3 * n).astype("f").tofile(file(tmp_path, "opt_values", rank))
    settle(tmp_path)
    return tmp_path


def test_a_dump_gives_rows_accumulators_and_ages(folder):
    table, ids = DynamicEmbedding(2, 128, lr=1.0), torch.from_numpy(KEYS)
    table(torch.tensor([7]))
    load_embeddings(table, folder)
    n = torch.arange(128.0)
    torch.testing.assert_close(table.items(), (ids, torch.stack([n, -n], 1)))
    table(torch.tensor([KEYS[5], 9])).sum().backward()
    table.step()
    rows = table.eval()(ids)
    assert rows[5].tolist() == pytest.approx([5 - 1 / 4, -5 - 1 / 4])
    assert (rows[126].tolist(), rows[127].tolist()) == ([126, -126], [0, 0])


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_scores_in_either_order_the_count_decides(folder, order):
    for rank in range(2):
        n = numpy.arange(128)[rank::2]
        numpy.stack([n + 17 * 10**17, abs(n - 40) + 1][::order], 1).tofile(
            file(folder, "scores", rank)
        )
    settle(folder, evict_strategy="EvictStrategy.KLfu")
    table = DynamicEmbedding(2, 128, eviction="frequency")
    load_embeddings(table, folder)
    table(torch.tensor([9]))
    assert set(KEYS) - set(table.items()[0].tolist()) == {KEYS[40]}


def test_a_continuous_dump_gives_the_ids_that_its_ranks_were_sent(folder):
    """Of 9 ids rank 0 has 0 to 4 and rank 1 the next five. Larger ones alternate."""
    for rank in range(2):
        numpy.array([0, 4, 5, *range(2**62, 2**62 + 61)]).tofile(file(folder, "keys", rank))
    settle(folder, dist_type="continuous")
    table = DynamicEmbedding(2, 128)
    with pytest.raises(opsreg.ArgumentError, match="pass the num_embeddings that 'item' was"):
        load_embeddings(table, folder)
    load_embeddings(table, folder, num_embeddings=9)
    rows = table.eval()(torch.tensor([0, 5, 4, 9, 10, 11, -(2**63), 1 - 2**63]))
    assert rows[:, 0].tolist() == list(range(8))


def test_the_folder_above_a_collections_is_taken_unless_it_is_ambiguous(folder):
    files, table = list(folder.iterdir()), DynamicEmbedding(2, 128)
    (folder / "model.sparse").mkdir()
    for path in files:
        path.rename(folder / "model.sparse" / path.name)
    load_embeddings(table, folder)
    assert table.counts().size == 128
    shutil.copytree(folder / "model.sparse", folder / "model.other")
    with pytest.raises(opsreg.ArgumentError, match="both hold 'item'"):
        load_embeddings(table, folder)


@pytest.mark.parametrize(
    ("optimizer", "eviction"),
    [("sgd", "step"), ("rowwise_adagrad", "recency"), ("adam", "frequency")],
)
def test_training_goes_on_from_a_dump(tmp_path, optimizer, eviction):
    def tables(**options):
        torch.manual_seed(0)  # Which ids share a bucket follows from the seed.
        sizes = {"a": 256, "b [1]": 999, "unused": 1}
        return DynamicEmbeddingCollection(
            3, sizes, features={"x": "a", "y": "b [1]"}, optimizer=optimizer, eviction=eviction,
            init_bound=0, **options,
        )  # fmt: skip

    def trained(module, steps):
        for step in steps:
            ids = torch.randint(900, (120,), generator=torch.Generator().manual_seed(step))
            (module(ids, torch.tensor([90, 30])) + ids[:, None]).sin().sum().backward()
            module.step()
        return [module.items(name) for name in ("a", "b [1]")]

    old, new = tables(), tables(initial_capacity=1)
    trained(old, range(5))
    dump_embeddings(old, tmp_path / "new")
    load_embeddings(new, tmp_path / "new")
    torch.testing.assert_close(trained(new, range(5, 9)), trained(old, range(5, 9)))
    assert new.counts("a").evicted
    assert (tmp_path / "new/a_emb_values.rank_0.world_size_1").stat().st_size == 256 * 3 * 4


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: os.truncate(file(f, "keys"), 509), "keys.rank_1.* 509 bytes, but needs a multi"),
        (lambda f: os.truncate(file(f, "values"), 504), "values.rank_1.* 504 bytes, but needs 512"),
        (lambda f: os.truncate(file(f, "scores"), 0), "scores.rank_1.* has 0 bytes"),
        (lambda f: file(f, "opt_values").unlink(), "opt_values.rank_1.* No such file"),
        (lambda f: KEYS[::2].tofile(file(f, "keys")), "hold the key 0 twice"),
        (lambda f: (f / "item_emb_keys.rank_0.world_size_1").touch(), r"world sizes \[1, 2\]"),
        (lambda f: (f / "user_emb_keys.rank_0.world_size_1").touch(), "name must choose one"),
        (lambda f: (f / "item_opt_args.json").write_text("{"), "item_opt_args.json is no JSON"),
        (lambda f: settle(f, opt_type="adam"), "has the optimizer 'adam'"),
        (lambda f: settle(f, evict_strategy="EvictStrategy.KLfu"), "evicts by"),
        (lambda f: settle(f, dist_type="other"), "has dist_type 'other'"),
        (lambda f: settle(f, iters="3"), "has iters '3', but must have a count"),
    ],
)
def test_a_bad_dump_is_named_and_changes_nothing(folder, damage, message):
    table = DynamicEmbedding(2, 999)
    table(torch.arange(5))
    before = {key: x.clone() for key, x in table.state_dict().items()}
    damage(folder)
    with pytest.raises(opsreg.ArgumentError, match=message):
        load_embeddings(table, folder)
    torch.testing.assert_close(table.state_dict(), before, atol=0, rtol=0)


def test_another_optimizer_can_take_the_rows_alone(folder):
    table = DynamicEmbedding(2, 999, optimizer="adam")
    load_embeddings(table, folder, name="item", with_optimizer=False)
    assert (table.counts().size, table.store.state.any()) == (128, False)


def test_what_cannot_be_dumped_or_held_is_refused(folder):
    table = DynamicEmbedding(2, 999)
    table(torch.arange(-1, 200))
    with pytest.raises(opsreg.ArgumentError, match="which DynamicEmb reserves"):
        dump_embeddings(table, folder)
    table.erase(torch.tensor([-1]))
    for name, message in ("item", "already holds a dump of item"), ("../up", "needs a name"):
        with pytest.raises(opsreg.ArgumentError, match=message):
            dump_embeddings(table, folder, name=name)
    dump_embeddings(table, folder)
    with pytest.raises(opsreg.ArgumentError, match=r"72 rows of .* do not fit"):
        load_embeddings(DynamicEmbedding(2, 128), folder, name="table")
