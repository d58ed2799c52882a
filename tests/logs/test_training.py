import os
import re

import pandas
import pytest
import torch

import opsreg
from benchmarks.server import served
from opsreg.logs import Columns, Log, Recipe, train_ranker, train_retriever, visits
from opsreg.logs.training import retrieval_metrics

SMALL = {"width": 16, "layers": 1, "batch": 16}


def test_training_never_sees_a_held_out_event():
    users = torch.arange(4).repeat_interleave(torch.tensor([1, 4, 9, 400]))
    log = Log.of(users, torch.arange(414))
    trained, tested = visits.for_training(log, 0.2), visits.for_testing(log, 0.2)
    held = [13, *range(334, 414)]
    assert sorted(visits.rows_of(tested).candidates.tolist()) == held
    assert sorted(visits.rows_of(trained).candidates.tolist()) == sorted({*range(414)} - {*held})
    for visit in trained + tested:
        assert visit.split - visit.start <= visits.HISTORY
        assert users[visit.start] == users[visit.end - 1] == visit.user


def test_the_metrics_of_a_retriever():
    hits = torch.tensor([[False, False, True], [False, False, False]])
    assert retrieval_metrics(hits) == pytest.approx({"HR@3": 0.5, "NDCG@3": 0.25})


def featured():
    """A purchase depends on the item's price, and a click on the user's country."""
    users, price = torch.arange(40).repeat_interleave(10), 100 * torch.rand(400).double()
    numbers = {"price": price, "bought": (price < 50).double().where(price > 2, torch.nan)}
    ids = {"Home country": users % 2, "event": users % 2 + 5, "device": users * 0}
    return Log.of(users, (users + torch.arange(400)) % 12, ids=ids, numbers=numbers)


FEATURES = {"ids": {"Home country": "user", "device": "event"}, "numbers": {"price": "item"}}


def test_a_ranker_learns_each_task_from_its_feature():
    columns = Columns(tasks=["bought", "event=6"], **FEATURES)
    trained = train_ranker(featured(), columns, Recipe(epochs=6, **SMALL))
    assert trained.metrics.keys() == {"AUC of bought", "AUC of event=6"}
    assert min(trained.metrics.values()) > 0.9


def test_a_retriever_learns_a_cycle():
    trained = train_retriever(featured(), Columns(action="event"), Recipe(epochs=40, **SMALL), k=1)
    assert trained.metrics["HR@1"] > 0.9


@pytest.mark.full
@pytest.mark.parametrize("train", [train_ranker, train_retriever])
def test_a_model_with_features_packages_and_can_be_joined(train, tmp_path):
    columns = Columns(action="event", tasks=["bought"], **FEATURES)
    trained = train(featured(), columns, Recipe(epochs=1, **SMALL))
    loaded = opsreg.export.load(trained.package(tmp_path / "model.pt2"))
    torch.testing.assert_close(loaded(*trained.example), trained.model(*trained.example))
    assert loaded.manifest["joinable"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"tasks": ["price"]}, "must be 0 or 1; give a task like 'price>="),
        ({"tasks": ["price>=high"]}, "the task is 'price>=high', but must be like"),
        ({"tasks": ["price>=1000"]}, "must hold of some events"),
        ({"tasks": ["event=buy"]}, "event is never 'buy'"),
        ({"tasks": ["bought"], "numbers": {"bought": "item"}}, "bought tells what the user did"),
        ({"tasks": ["bought"], "ids": {"device": "phone"}}, "device is a feature of 'phone'"),
    ],
)
def test_a_task_that_cannot_be_learned_is_refused(columns, message):
    with pytest.raises(opsreg.OpsregError, match=message):
        train_ranker(featured(), Columns(**columns))


@pytest.mark.server
def test_the_readme_leads_from_a_csv_to_a_reply(python, root, tmp_path):
    """On the first 10,000 of MovieLens's ratings. Its licence keeps it out of the repository."""
    if not (source := os.environ.get("OPSREG_MOVIELENS")):
        pytest.skip("OPSREG_MOVIELENS names no file of MovieLens-100K")
    log = opsreg.logs.read_log(source, ids=["rating"])
    columns = {"userId": log.users, "movieId": log.items, "rating": log.ids["rating"]}
    table = pandas.DataFrame(columns | {"timestamp": log.times})
    table[:10_000].to_csv(tmp_path / "ratings.csv", index=False)
    readme = (root / "README.md").read_text()
    train = (
        re.search(r"(?m)^opsreg (train ratings.csv [^#\n]*)", readme)[1].replace("'", "").split()
    )
    assert re.search(r"(?m)^opsreg serve model.pt2.*\npython examples/ask.py", readme)
    printed = python(
        ["-m", "opsreg", *train, "--width=16", "--layers=1", "--epochs=3"], cwd=tmp_path
    ).stdout
    assert float(re.search(r"AUC of rating>=4: (\S+)", printed)[1]) > 0.65
    with served(tmp_path / "model.pt2") as (ports, _):
        reply = python([root / "examples/ask.py", f"127.0.0.1:{ports.http}"]).stdout
    liked, disliked = map(float, re.findall(r"item \d+: (\S+)", reply))
    assert 1 > liked > disliked > 0
