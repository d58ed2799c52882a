"""Beside TorchRec's own modules, where that is installed."""

import copy

import pytest
import torch

import opsreg

torchrec = pytest.importorskip("torchrec")
from opsreg.compat import torchrec as ours  # noqa: E402

KEYS = ["other", "tags", "liked", "seen"]


def configs(kind, **widths):
    features = {"movies": ["seen", "liked"], "tags": [], "again": ["liked"]}
    return [
        kind(name=name, embedding_dim=dim, num_embeddings=200, feature_names=features[name])
        for name, dim in widths.items()
    ]


def batch(device, weighted=False, users=5):
    lengths = torch.randint(4, (len(KEYS) * users,), dtype=torch.int32)
    values = torch.randint(200, (int(lengths.sum()),))
    weights = torch.rand(len(values)) if weighted else None
    return torchrec.KeyedJaggedTensor(KEYS, values, weights, lengths).to(torch.device(device))


def pair(name, tables, device, **options):
    peer = getattr(torchrec, name)(copy.deepcopy(tables), device=torch.device(device), **options)
    own = getattr(ours, name)(tables, device=device, optimizer="sgd", lr=0.5, **options)
    models = [torch.nn.ModuleDict({"sparse": x}) for x in (own, peer)]
    assert models[0].load_state_dict(models[1].state_dict()) == ([], [])
    return own, peer


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_bags_train_as_the_peers_do(device, weighted, compiled, traced):
    tables = configs(torchrec.EmbeddingBagConfig, movies=8, tags=4, again=4)
    tables[1].pooling = torchrec.PoolingType.SUM if weighted else torchrec.PoolingType.MEAN
    own, peer = pair("EmbeddingBagCollection", tables, device, is_weighted=weighted)
    optimizer = torch.optim.SGD([*own.parameters(), *peer.parameters()], lr=0.5)
    run = traced(own) if compiled else own
    for _ in range(3):
        given = batch(device, weighted=True)
        got, expected = run(given), peer(given)
        assert got.keys() == expected.keys() == ["seen", "liked@movies", "tags", "liked@again"]
        torch.testing.assert_close(got.to_dict(), expected.to_dict())
        optimizer.zero_grad()
        (got.values().sin().sum() + expected.values().sin().sum()).backward()
        optimizer.step()


@pytest.mark.parametrize("compiled", [False, True])
def test_sequences_equal_the_peers(device, compiled, traced):
    tables = configs(torchrec.EmbeddingConfig, movies=4, tags=4, again=4)
    own, peer = pair("EmbeddingCollection", tables, device, need_indices=True)
    got, expected = (traced(own) if compiled else own)(given := batch(device)), peer(given)
    assert list(got) == list(expected)
    assert own.embedding_names_by_table() == peer.embedding_names_by_table()
    for part in ("values", "lengths", "weights"):
        for key, x in expected.items():
            torch.testing.assert_close(getattr(got[key], part)(), getattr(x, part)())


def test_a_collection_takes_the_real_tensor_in_one_graph(device, traced):
    features = {"seen": "movies", "tags": "tags"}
    tables = opsreg.nn.DynamicEmbeddingCollection(
        4, {"movies": 999, "tags": 999}, features=features, pooling="sum", device=device
    )
    given = batch(device, weighted=True)
    own = given.permute([3, 1])
    expected = tables(own.values(), own.lengths(), weights=own.weights())
    torch.testing.assert_close(traced(tables)(given), expected)


def test_weights_that_do_not_fit_change_nothing():
    tables = configs(torchrec.EmbeddingBagConfig, movies=8, tags=4)
    own, peer = pair("EmbeddingBagCollection", tables, "cpu")
    before, state = copy.deepcopy(own.state_dict()), peer.state_dict()
    state["embedding_bags.movies.weight"] = torch.zeros(200, 8)
    for bad, message in (torch.ones(300, 4), "44 rows of state_dict"), (torch.ones(9, 5), "4 wide"):
        with pytest.raises(opsreg.ArgumentError, match=message):
            own.load_state_dict(state | {"embedding_bags.tags.weight": bad})
    torch.testing.assert_close(own.state_dict(), before)
