"""The report as Markdown."""

import re
from collections.abc import Iterable, Sequence

from opsreg.coverage.formats import sections


def render(data: sections.Data) -> str:
    parts = [f"# {sections.title(data)}"]
    for section in sections.sections(data):
        parts += f"## {section.title}", table(section.headers, section.rows)
    return "\n\n".join([*parts, *map(escape, sections.closing(data))]) + "\n"


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *([*map(escape, row)] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def escape(text: str) -> str:
    """An underscore inside a word is no emphasis, so stays readable."""
    markup = r"[\\`*\[\]<>|&~$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    return re.sub(markup, lambda found: "\\" + found[0], text)
