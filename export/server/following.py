"""Gives a package the deltas that appear in a folder."""

import logging
from pathlib import Path

from opsreg.errors import DeltaError
from opsreg.export.runtime import deltas
from opsreg.export.runtime.loader import Package, identity

_log = logging.getLogger(__name__)


class Follower:
    """Takes them in the order in which they were written, whatever their names.

    One that is refused is tried again when it changes, or when one from before it has been taken.
    """

    def __init__(self, package: Package, folder: Path) -> None:
        self._package, self._folder = package, folder
        self._seen: dict[Path, tuple[int, ...] | None] = {}
        self._refused: dict[Path, int] = {}
        self._latest = 0

    @property
    def stuck(self) -> int:
        """How many of the refused files may be newer than the weights."""
        return sum(written == 0 or written > self._latest for written in self._refused.values())

    def poll(self) -> None:
        now = {path: identity(path) for path in self._folder.glob("[!.]*.delta")}
        self._refused = {path: written for path, written in self._refused.items() if path in now}
        new = {x: deltas.time_of(x) for x, state in now.items() if self._seen.get(x, ()) != state}
        self._seen, before = now, self._latest
        for path, written in sorted((self._refused | new).items(), key=lambda item: item[1]):
            if path in new or before < self._latest < written:
                self._take(path, written)

    def _take(self, path: Path, written: int) -> None:
        try:
            self._package.apply(path)
        except DeltaError as error:
            self._refused[path] = written
            _log.warning("%s", error)
        else:
            self._refused.pop(path, None)
            self._latest = written
            _log.info("Took %s", path)
