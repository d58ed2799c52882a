"""Named tuples of a kernel's arguments: pointers, numbers, constants, None and further groups."""

from collections.abc import Callable
from typing import Any, TypeVar

from opsreg._torch import patches
from opsreg._triton import tl

G = TypeVar("G", bound=tuple[Any, ...])


def group(kind: type[G], /, *args: Any, **kwargs: Any) -> G:
    """`kind(*args, **kwargs)`, whose fields that are annotated `tl.constexpr` are constants."""
    given: Any = kind(*args, **kwargs)
    marked = (name for name, note in kind.__annotations__.items() if note is tl.constexpr)
    return given._replace(**{name: tl.constexpr(getattr(given, name)) for name in marked})


def grouped(kernel: Any) -> Any:
    """Decorates a kernel whose `do_not_specialize` names a group, and so all its integers."""
    if isinstance(getattr(kernel, "device_caches", None), dict):  # Else it is never compiled.
        patches.unspecialize_groups(kernel)
    return kernel


def leaves(x: Any) -> list[Any]:
    """An argument, or the members of a group."""
    return [leaf for member in x for leaf in leaves(member)] if isinstance(x, tuple) else [x]


def mapped(function: Callable[[Any], Any], x: Any) -> Any:
    """An argument or a group of the same kind, with `function` applied to each of its leaves."""
    if not isinstance(x, tuple):
        return function(x)
    return getattr(type(x), "_make", tuple)([mapped(function, member) for member in x])
