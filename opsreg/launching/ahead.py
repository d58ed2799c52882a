"""Builds the kernels that a route would take at another size, so that no later call waits."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from opsreg import _torch
from opsreg.launching import replay
from opsreg.launching.launches import Launch, is_read_by, read_by
from opsreg.launching.recording import is_recording

F = TypeVar("F", bound=Callable[..., Any])


def build_ahead(launcher: Callable[..., Any], *args: Any) -> None:
    """Runs a function that only allocates and launches, but builds its kernels in place of that.

    A route's first eager call is never a recorded one, so its replays have nothing to add. A tuner,
    which suspends replays, must not take these kernels for ones that ran.
    """
    if not (_torch.tracer_active() or is_recording() or replay.is_suspended()):
        with read_by(_build):
            launcher(*args)


def is_building() -> bool:
    """Whether `build_ahead` is running this launcher, whose results nobody will read."""
    return is_read_by(_build)


def either(is_first: bool, first: F, second: F, *args: Any) -> F:
    """One of two launchers. The other's kernels are built, as it would launch them on `args`."""
    chosen, other = (first, second) if is_first else (second, first)
    build_ahead(other, *args)
    return chosen


def _build(launch: Launch) -> None:
    with read_by(None):
        replace(launch, grid=(0,), ahead=launch.ahead or [{}]).make()
