"""The report as one page that needs no network."""

from html import escape
from pathlib import Path
from string import Template

from opsreg.coverage.formats import sections
from opsreg.coverage.formats.sections import Data, Section

_PARTS = {"kernel": "on a kernel", "reference": "on a reference", "other": "in no registry op"}


def render(data: Data) -> str:
    page = Template(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    return page.substitute(
        title=escape(sections.title(data)),
        legend="".join(f'<span><i class="{k}"></i>{label}</span>' for k, label in _PARTS.items()),
        chart="".join(_chart(measure, modes) for measure, modes in data["coverage"].items()),
        closing="".join(f"<p>{escape(line)}</p>" for line in sections.closing(data)),
        tables="\n".join(map(_table, sections.sections(data)[1:])),
    )


def _chart(measure: str, modes: dict[str, dict[str, float]]) -> str:
    rows = []
    for mode, parts in modes.items():
        total = sum(parts.values())
        shares = {part: sections.share(amount, total) for part, amount in parts.items()}
        label = ", ".join(f"{shares[part]} {_PARTS[part]}" for part in parts)
        bars = "".join(f'<i class="{part}" style="width:{shares[part]}"></i>' for part in parts)
        bar = f'<div class="bar" role="img" aria-label="{label}" title="{label}">{bars}</div>'
        rows.append(f"<span>{mode}</span>{bar}<b>{shares['kernel'] if total else '-'}</b>")
    return (
        f"<figure><figcaption>By {sections.MEASURES[measure]}</figcaption>{''.join(rows)}</figure>"
    )


def _table(section: Section) -> str:
    def cell(header: str, text: str) -> str:
        route = (
            "" if header not in sections.MODES else "reference" if text == "reference" else "kernel"
        )
        return f'<td class="{f"route on-{route}" if route else header.lower()}">{escape(text)}</td>'

    head = "".join(f"<th><button>{header}</button></th>" for header in section.headers)
    rows = "\n".join(f"<tr>{''.join(map(cell, section.headers, row))}</tr>" for row in section.rows)
    table = f"<table><thead><tr>{head}</tr></thead><tbody>\n{rows}\n</tbody></table>"
    return f"<section><h2>{section.title}</h2><div>{table}</div></section>"
