"""The routes that the user has forced.

Pins are one string, such as `reference,opsreg::hstu_attention=triton`, in which the last match
wins. That is the syntax of OPSREG_ROUTE, what Dynamo guards on, and what an exported node keeps.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from opsreg.registry.entry import find

CHECKED = "checked="
"""Among the pins of a compiled call, it stands for `opsreg.checked`."""

_FROM_ENVIRONMENT = "".join(os.environ.get("OPSREG_ROUTE", "").split())
_local = threading.local()  # Not a subclass: Dynamo does not guard class attributes on 2.11.


def current() -> str:
    return getattr(_local, "pins", _FROM_ENVIRONMENT)


@contextmanager
def added(pins: str) -> Iterator[None]:
    before = current()
    _local.pins = f"{before},{pins}".strip(",")
    try:
        yield
    finally:
        _local.pins = before


def route_of(op: str, pins: str) -> str | None:
    for pin in reversed(pins.split(",")):
        name, _, route = pin.rpartition("=")
        if route and (not name or name == op or ("::" not in name and find(name).name == op)):
            return route
    return None


def is_pinned(*ops: str) -> bool:
    """Whether any is. A Hopper route then runs its Gluon kernels at every size."""
    return any(route_of(name, current()) for name in ops)
