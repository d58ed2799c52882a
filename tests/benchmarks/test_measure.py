from benchmarks.measure import medians


def test_rounds_give_each_contender_the_median_of_each_figure():
    def row(who, wall, gpu):
        return {"workload": "G1", "contender": who, "pass": "both", "wall_ms": wall, "gpu_ms": gpu}

    rows = [row("ours", 9, 1), row("peer", 7, 7), row("ours", 2, 3), row("ours", 4, 8)]
    assert medians(rows) == [row("ours", 4, 3), row("peer", 7, 7)]
