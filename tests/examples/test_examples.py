import re

import pytest
import torch


@pytest.fixture
def movielens(root, monkeypatch):
    monkeypatch.syspath_prepend(root / "examples")
    import movielens

    return movielens


def test_histories_run_oldest_first_and_keep_ties_in_file_order(movielens):
    rows = [(7, 50, 9), (7, 30, 9), (2, 30, 1), (7, 10, 3)]
    users, items = movielens.histories(movielens.Log.of(*torch.tensor(rows).T))
    assert (items, [u.tolist() for u in users]) == (3, [[[2, 1]], [[1, 3], [3, 9], [2, 9]]])


def test_a_bad_file_ends_without_a_traceback(python, root, tmp_path):
    (tmp_path / "u.data").write_text("1\t2\t3\t100\n1\tx\t3\t100\n")
    done = python([root / "examples/movielens.py", "u.data"], cwd=tmp_path, status=2)
    assert done.stderr.endswith(
        "u.data: line 2: the item is 'x', but must be a plain whole number like the others; or say that ids are text\n"
    )
    assert "Traceback" not in done.stderr


def test_the_package_never_takes_the_place_of_the_ratings(python, root, tmp_path):
    command = [root / "examples/movielens.py", "u.data", "--package", tmp_path / "u.data"]
    assert "would overwrite the ratings" in python(command, cwd=tmp_path, status=2).stderr


@pytest.mark.full
def test_movielens_learns_a_cycle_and_scores_it_from_the_package(python, root, tmp_path):
    rows = [f"{u}::{(u + t) % 60}::5::{10**9 + t}" for u in range(300) for t in range(8 + u % 5)]
    (tmp_path / "ratings.dat").write_text("\n".join(rows))
    done = python([root / "examples/movielens.py", "ratings.dat", "--epochs", 30], cwd=tmp_path)
    hit_rate = re.fullmatch(r"HR@10 (\d\.\d{4}) NDCG@10 \d\.\d{4}", done.stdout.splitlines()[-1])[1]
    assert float(hit_rate) > 0.9


@pytest.mark.full
def test_the_custom_op_goes_from_declaration_to_package(python, root):
    assert "the package match eager" in python([root / "examples/custom_op.py"]).stdout


@pytest.mark.full
def test_the_wrapped_kernel_conforms_and_compiles(python, root):
    assert "It conforms, and compiles" in python([root / "examples/wrap_kernel.py"]).stdout


@pytest.mark.full
def test_the_served_ranker_learns_what_item_means_cannot(python, root, tmp_path):
    rows = [f"{u},{(u + t) % 7},{1 + u % 2 * 4},{10**9 + t}" for u in range(100) for t in range(40)]
    (tmp_path / "ratings.csv").write_text("\n".join(rows))
    printed = python([root / "examples/serve_ranker.py", "ratings.csv"], cwd=tmp_path).stdout
    model, baseline = re.search(r"AUC (\S+), item-mean baseline (\S+)", printed).groups()
    assert float(model) > 0.95 > 0.6 > float(baseline)
    assert float(re.search(r"at most (\S+) from the full pass", printed)[1]) < 1e-4
    assert int(re.search(r"(\d+)% of the histories", printed)[1]) > 40


@pytest.mark.full
def test_the_following_ranker_serves_items_that_came_after_its_package(python, root, tmp_path):
    def item(user, time):
        return time // 4 * 6 + (user + time) % 6

    rows = [
        f"{u},{item(u, t)},{1 + item(u, t) * 7919 % 11 % 2 * 4},{10**9 + t}"
        for u in range(200)
        for t in range(24)
    ]
    (tmp_path / "ratings.csv").write_text("\n".join(rows))
    command = [root / "examples/follow_ranker.py", "ratings.csv", "--periods=12", "--epochs=4"]
    printed = python(command, cwd=tmp_path).stdout
    fresh, stale = map(
        float, re.search(r"AUC (\S+) with the deltas, (\S+) without", printed).groups()
    )
    assert fresh > stale + 0.1
    assert sum(map(int, re.findall(r"(\d+) new items", printed))) == 30
    assert max(map(float, re.findall(r"is (\S+) from the trainer", printed))) < 1e-4


@pytest.mark.full
def test_the_trained_ranker_is_the_same_in_any_number_of_processes(python, root, tmp_path):
    def losses(processes, *options):
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
        script = [root / "examples/train_ranker.py", *options]
        printed = python(launcher * bool(processes) + script, CUDA_VISIBLE_DEVICES="").stdout
        assert float(re.search(r"AUC (\S+)", printed)[1]) > 0.9
        return [float(x) for x in re.findall(r"loss (\S+)", printed)]

    first = losses(2, "--epochs=2", "--checkpoint", tmp_path, "--no-balance")
    rest = losses(3, "--fsdp", "--checkpoint", tmp_path)
    assert first + rest == pytest.approx(losses(0), abs=2e-4)


@pytest.mark.full
@pytest.mark.parametrize("example", ["pairformer.py", "llm_decode.py"])
def test_a_package_matches_eager_at_every_size(python, root, example):
    printed = python([root / "examples" / example]).stdout
    distances = [float(x) for x in re.findall(r"(\S+) from eager", printed)]
    assert len(distances) >= 4
    assert all(x < (0.02 if torch.cuda.is_available() else 1e-5) for x in distances)


@pytest.mark.full
def test_the_potentials_package_conserves_energy_as_the_eager_model_does(python, root, tmp_path):
    printed = python([root / "examples/potential.py"], cwd=tmp_path).stdout
    first, *_, last = map(float, re.findall(r"off by (\S+)%", printed))
    drifts = [*map(float, re.findall(r"drifts by (\S+)", printed))]
    assert last < first / 5
    assert drifts[::2] == pytest.approx(drifts[1::2], rel=0.05)
    assert 0 < max(drifts) < 1e-3
