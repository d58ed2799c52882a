"""Results go to standard output, progress and errors to standard error. Text is never markup."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

out = Console(markup=False, highlight=False, emoji=False)
errors = Console(markup=False, highlight=False, emoji=False, stderr=True)


def table(*headers: str) -> Table:
    columns = (Column(header, overflow="fold") for header in headers)
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)


@contextmanager
def step(doing: str) -> Iterator[None]:
    """A spinner on a terminal, and elsewhere a line at the start. Either way, the time taken."""
    start = time.monotonic()
    if not errors.is_terminal:
        errors.print(f"{doing} ...", soft_wrap=True)
    with errors.status(Text(doing)):
        yield
    errors.print(f"{doing}: done in {time.monotonic() - start:.0f} s", soft_wrap=True)
