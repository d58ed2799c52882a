"""Keys, weights and widths of a collection, against each table's own lookup."""

from types import SimpleNamespace

import pytest
import torch

import opsreg
from opsreg.compat import nvidia
from opsreg.nn import DynamicEmbeddingCollection

FEATURES = {"seen": "items", "tags": "tags", "liked": "items"}
WIDTHS, POOLINGS = {"items": 4, "tags": 3}, {"items": "sum", "tags": "mean"}
KEYS, USERS = ["tags", "other", "liked", "seen"], 5


def collection(device="cpu", dim=WIDTHS, pooling=POOLINGS):
    return DynamicEmbeddingCollection(
        dim, dict.fromkeys(WIDTHS, 99), features=FEATURES, pooling=pooling, optimizer="sgd", lr=0.5,
        device=device,
    )  # fmt: skip


def keyed(values, lengths, weights=None, keys=KEYS, is_variable=False):
    """What a collection asks of a `KeyedJaggedTensor`."""
    return SimpleNamespace(
        keys=lambda: keys, values=lambda: values, lengths=lambda: lengths,
        weights_or_none=lambda: weights, variable_stride_per_key=lambda: is_variable,
    )  # fmt: skip


def batch(device="cpu"):
    lengths = torch.randint(4, (len(KEYS) * USERS,), device=device)
    return torch.randint(9, (int(lengths.sum()),), device=device), lengths


def filled(device="cpu", **options):
    tables, ids = collection(device, **options), torch.arange(9, device=device)
    tables(ids.repeat(3), torch.full((3,), 9, device=device))
    return tables, {name: tables.items(name)[1].requires_grad_() for name in WIDTHS}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_bags_go_by_their_keys(device, traced, is_compiled, is_weighted):
    (tables, twins), (values, lengths) = filled(device), batch(device)
    weights = torch.rand(len(values), device=device, requires_grad=True) if is_weighted else None
    got = (traced(tables) if is_compiled else tables)(keyed(values, lengths, weights))
    twin_weights = torch.ones_like(values).float() if weights is None else weights.detach()
    bags = [
        *zip(
            *(x.split(lengths.tolist()) for x in (values, twin_weights.requires_grad_())),
            strict=True,
        )
    ]
    columns = []
    for feature, table in FEATURES.items():
        own = bags[KEYS.index(feature) * USERS :][:USERS]
        sums = [
            w @ twins[table][ids] / (max(len(ids), 1) if table == "tags" else 1) for ids, w in own
        ]
        columns.append(torch.stack(sums))
    torch.testing.assert_close(got, expected := torch.cat(columns, 1))
    (got.sin().sum() + expected.sin().sum()).backward()
    tables.step()
    for name, twin in twins.items():
        torch.testing.assert_close(tables.items(name)[1], twin - 0.5 * twin.grad)
    if is_weighted:
        torch.testing.assert_close(weights.grad, twin_weights.grad)


def test_rows_keep_the_order_of_the_values_and_other_keys_give_zeros(device):
    (tables, twins), (values, lengths) = filled(device, dim=4, pooling=None), batch(device)
    parts = zip(KEYS, values.split(lengths.view(-1, USERS).sum(1).tolist()), strict=True)
    rows = [twins[FEATURES.get(key, "tags")][ids] * (key in FEATURES) for key, ids in parts]
    torch.testing.assert_close(tables(values, lengths, keys=KEYS), torch.cat(rows))


def test_every_width_is_saved_dumped_and_given_the_rate(tmp_path):
    tables, twins = filled()
    tables.lr = 0.25
    opsreg.distributed.save(tmp_path / "checkpoint", tables)
    nvidia.dump_embeddings(tables, tmp_path / "dump")
    opsreg.distributed.load(tmp_path / "checkpoint", loaded := collection())
    nvidia.load_embeddings(dumped := collection(), tmp_path / "dump")
    for other in (loaded, dumped):
        torch.testing.assert_close({name: other.items(name)[1] for name in WIDTHS}, twins)
    assert [part.lr for part in loaded.parts()] == [0.25, 0.25]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: collection()(keyed(*batch(), keys=["seen", "tags"])), "must have 'liked' once"),
        (lambda: collection()(keyed(*batch(), keys=[*FEATURES, "tags"])), "must have 'tags' once"),
        (lambda: collection()(keyed(*batch(), is_variable=True)), "a batch size for each key"),
        (lambda: collection()(keyed(*batch()), batch()[1]), "pass it alone"),
        (lambda: collection()(keyed(*batch(), torch.ones(1))), "weights"),
        (lambda: collection(pooling=None), "not pooled need one width"),
        (lambda: collection(dim={"items": 4}), r"dim names \['items'\]"),
        (lambda: collection(pooling={"items": "sum", "tags": None}), "pooling is None"),
    ],
)
def test_what_does_not_fit_is_named(call, message):
    with pytest.raises(opsreg.ArgumentError, match=message):
        call()
