"""Results go to standard output, progress and errors to standard error. Text is never markup."""

import ctypes
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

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
def printing_to_errors() -> Iterator[None]:
    """Keeps what the user's code prints, from Python or C, out of the results."""
    sys.stdout.flush()
    results = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(results, 1)
        os.close(results)


@contextmanager
def step(doing: str) -> Iterator[None]:
    """A spinner on a terminal, and elsewhere a line at the start. Either way, the time taken."""
    start = time.monotonic()
    if not errors.is_terminal:
        errors.print(f"{doing} ...", soft_wrap=True)
    with errors.status(Text(doing)):
        yield
    errors.print(f"{doing}: done in {time.monotonic() - start:.0f} s", soft_wrap=True)
