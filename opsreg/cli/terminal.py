"""The report for a terminal of 80 columns or more."""

import io

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from opsreg.cli.console import table
from opsreg.coverage.formats import sections
from opsreg.coverage.formats.sections import Data, Section, plain
from opsreg.coverage.results import MODES
from opsreg.registry.entry import REFERENCE

_MOST_TIMINGS, _MOST_RANKED = 20, 8


def as_text(data: Data) -> str:
    text = io.StringIO()
    show(data, Console(file=text, width=80, markup=False, highlight=False, emoji=False))
    return "".join(f"{line.rstrip()}\n" for line in text.getvalue().splitlines())


def show(data: Data, console: Console) -> None:
    def heading(text: str) -> None:
        console.print("", Text(text, "bold"), sep="\n")

    def indented(depth: int, text: str, style: str = "") -> None:
        if text:
            console.print(Padding(Text(text, style), (0, 0, 0, depth), expand=False))

    console.print(Text(sections.title(data), "bold"))
    if (ranked := sections.ranking(data)).rows:
        heading(f"{ranked.title} ({min(len(ranked.rows), _MOST_RANKED)} of {len(ranked.rows)})")
    for ms, source, what, remedy in ranked.rows[:_MOST_RANKED]:
        indented(2, f"{ms} ms  {source}  {what}")
        indented(4, remedy and f"-> {remedy}")
    if data["calls"]:
        console.print("", _calls(data))
    if data["calls"] or data["timings"]:
        on_kernels = sections.coverage(data)
        console.print("", _table(on_kernels._replace(headers=("on kernels", *MODES))))
    if (passed_over := sections.objections(data)).rows:
        heading(passed_over.title)
    for kernel, modes, verdict, reason, remedy, calls in passed_over.rows:
        indented(2, f"{kernel} ({modes}): {verdict}, {reason}")
        indented(4, calls, "dim")
        indented(4, remedy and f"-> {remedy}")
    for section in (section for section in sections.findings(data) if section.rows):
        heading(f"{section.title} ({len(section.rows)})")
        for source, code, what, remedy, times in section.rows:
            indented(2, f"{source}  {what}{f' ({times} times)' * (times != '1')}")
            indented(4, code, "dim")
            indented(4, remedy and f"-> {remedy}")
    if (timings := sections.timings(data)).rows:
        heading(f"{timings.title} ({min(len(timings.rows), _MOST_TIMINGS)} of {len(timings.rows)})")
        console.print(_table(timings._replace(rows=timings.rows[:_MOST_TIMINGS])))
    elif (estimated := sections.estimates(data)).rows:
        heading(estimated.title)
        console.print(_table(estimated))
    if lines := sections.closing(data):
        console.print("", *lines, sep="\n")


def _calls(data: Data) -> Table:
    listing = table("op", "calls", *MODES, "FLOPs")
    listing.collapse_padding = True
    for column in listing.columns[1:]:
        column.no_wrap = True
    for call in data["calls"]:
        shapes = list(call["shapes"].items())
        dynamic = [(name, shape) for name, shape in shapes[1:] if ".." in shape]
        details = [f"{call['source']} {call['module']}", *map(" ".join, shapes[:1] + dynamic[:2])]
        name = Text(plain("└ " * bool(call["within"]) + sections.name_of(call | {"within": None})))
        name.append("".join(f"\n  {plain(line)}" for line in details), "dim")
        routes = (Text(r, "yellow" if r == REFERENCE else "green") for r in call["routes"].values())
        listing.add_row(
            name, str(call["count"]), *routes, sections.share(call["flops"], data["flops"])
        )
    return listing


def _table(section: Section) -> Table:
    listing = table(*section.headers)
    for row in section.rows:
        listing.add_row(*row)
    return listing
