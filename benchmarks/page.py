"""Makes the tables and the chart of docs/performance.md from docs/performance.json.

python -m benchmarks --json docs/performance.json && python -m benchmarks.page
"""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parent.parent / "docs"
OURS, REFERENCE, PEERS = "opsreg", "compiled reference", ("Meta CUTLASS", "Meta Triton")
PASSES = {"forward": "forward", "both": "forward + backward", "force": "training on forces"}

Rows = dict[tuple[str, str, str], dict[str, Any]]
"""By workload, pass and contender."""


def load(path: Path) -> Rows:
    """On the same kind of GPU, a peer that did not run takes its recorded figure."""
    run = json.loads(path.read_text())
    recorded = json.loads(Path(__file__).with_name("recorded.json").read_text())
    earlier = [row | {"mark": "†"} for row in recorded["results"] if recorded["gpu"] == run["gpu"]]
    return {(r["workload"], r["pass"], r["contender"]): r for r in (*earlier, *run["results"])}


def tables(rows: Rows) -> dict[str, str]:
    ordered = sorted(rows.values(), key=lambda row: (row["workload"], row["contender"]))

    def ours(pattern: str) -> list[dict[str, Any]]:
        own = (row for row in ordered if row["contender"] == OURS)
        return [row for row in own if re.fullmatch(pattern, row["workload"])]

    others = [
        row for row in ordered if row["contender"] in (f"{OURS} compiled", f"{OURS} packaged")
    ]
    pair, experts, paged, losses, searches = (
        [r for r in ordered if r["workload"][0] in initials and r["contender"].startswith(OURS)]
        for initials in ("P", "GX", "F", "S", "T")
    )
    rewritten = [row for row in ordered if row["contender"] == f"{OURS} rewritten"]
    return {
        "attention": _table(rows, ours(r"A\d"), PEERS),
        "stack": _table(rows, ours(r"M\d"), PEERS[1:]),
        "neighbours": _table(rows, ours(r"A\d-.*|B1|delta"), ()),
        "single": _table(rows, ours(r"(?!delta)[a-z-]+"), (REFERENCE,)),
        "rewritten": _table(rows, rewritten, ("compiled formula",)),
        "compiled": _table(
            rows, [row for row in others if row["workload"][0] not in "PGXFST"], (OURS,)
        ),
        "losses": _table(rows, losses, ("compiled bmm", "compiled sum")),
        "searches": _table(rows, searches, ("compiled topk",)),
        "pair": _table(rows, pair, ("cuEquivariance",)),
        "equivariant": _table(rows, ours(r"Q\d.*"), ("cuEquivariance",)),
        "experts": _table(rows, experts, ("torch", "transformers")),
        "paged": _table(rows, paged, ("SDPA flash", "SDPA cuDNN")),
    }


def _table(rows: Rows, shown: list[dict[str, Any]], beside: Iterable[str]) -> str:
    def cells(row: dict[str, Any]) -> Iterator[str]:
        who = "" if row["contender"] == OURS else f", {row['contender']}"
        yield from (row["workload"] + who, PASSES[row["pass"]], _ms(row["wall_ms"]))
        yield from (f"**{_ms(row['gpu_ms'])}**", f"{row['memory_mib']:,.0f}")
        yield f"{row['share_of_ceiling']:.0%}"
        for name in beside:
            other = rows.get((row["workload"], row["pass"], name))
            yield "" if other is None else _beside(row, other)

    head = ["workload", "pass", "wall ms", "GPU ms", "MiB", "of ceiling", *beside]
    lines = [head, ["---"] * len(head), *map(cells, shown)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _beside(row: dict[str, Any], other: dict[str, Any]) -> str:
    memory = f", {other['memory_mib']:,.0f} MiB" if "memory_mib" in other else ""
    ratio = other["gpu_ms"] / row["gpu_ms"]
    return f"{_ms(other['gpu_ms'])}{other.get('mark', '')} ({ratio:.2f}×){memory}"


def _ms(ms: float) -> str:
    return f"{ms:#.3g}".rstrip(".") if ms < 999 else f"{ms:,.0f}"


def filled(page: str, made: dict[str, str]) -> str:
    """The page with each table between `<!-- name -->` and `<!-- end -->` made anew."""
    return re.sub(
        r"(?s)(<!-- (\w+) -->\n).*?(<!-- end -->)", lambda m: m[1] + made[m[2]] + m[3], page
    )


def chart(rows: Rows, path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.hashsalt": "opsreg", "svg.fonttype": "none", "font.size": 9}
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")
    for axis, (which, title) in zip(axes, PASSES.items(), strict=False):
        names = sorted({name for name, done, who in rows if done == which and who in PEERS})
        names = [name for name in names if (name, which, OURS) in rows and "-" not in name]
        for shift, peer, colour in zip((-0.2, 0.2), PEERS, ("#1f5fa8", "#e69f00"), strict=True):
            found = {
                n: rows[key] for n, name in enumerate(names) if (key := (name, which, peer)) in rows
            }
            ratios = [
                row["gpu_ms"] / rows[names[n], which, OURS]["gpu_ms"] for n, row in found.items()
            ]
            mark = max((row.get("mark", "") for row in found.values()), default="")
            bars = axis.bar(
                [n + shift for n in found], ratios, 0.4, color=colour, label=peer + mark
            )
            axis.bar_label(bars, fmt="%.2f", fontsize=7, label_type="edge", padding=1)
        axis.axhline(1, color="grey", linewidth=0.7, zorder=0)
        axis.set(title=title, xticks=range(len(names)), xticklabels=names)
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("the peer's GPU time over ours")
    axes[0].legend(frameon=False, loc="upper left")
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    results, markdown = load(DOCS / "performance.json"), DOCS / "performance.md"
    markdown.write_text(filled(markdown.read_text(), tables(results)))
    chart(results, DOCS / "performance.svg")
