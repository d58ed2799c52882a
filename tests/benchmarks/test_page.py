import json

from benchmarks import page


def test_the_manuals_tables_are_those_of_its_json():
    text = (page.DOCS / "performance.md").read_text()
    made = page.tables(page.load(page.DOCS / "performance.json"))
    assert page.filled(text, made) == text
    assert all(table in text for table in made.values())


def test_only_a_peer_from_another_run_is_marked(tmp_path):
    def attention(gpu):
        row = {
            "workload": "A1",
            "pass": "forward",
            "wall_ms": 1,
            "memory_mib": 1,
            "share_of_ceiling": 1,
        }
        rows = [
            row | {"contender": who, "gpu_ms": ms}
            for who, ms in (("opsreg", 1), ("Meta Triton", 2))
        ]
        (tmp_path / "run.json").write_text(json.dumps({"gpu": gpu, "results": rows}))
        return page.tables(page.load(tmp_path / "run.json"))["attention"]

    assert attention("NVIDIA H200").endswith("| 0.606† (0.61×), 260 MiB | 2.00 (2.00×), 1 MiB |\n")
    assert attention("another card").endswith("|  | 2.00 (2.00×), 1 MiB |\n")
