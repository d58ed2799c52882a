"""Changes to torch's and Triton's globals that only one thread sees."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_lock = threading.Lock()
_in_force: dict[tuple[int, str], tuple[Callable[[], None], dict[int, list[Any]]]] = {}
"""For each attribute what restores it, and each thread's replacements."""


@contextmanager
def _overriding(owner: Any, name: str, own: Any, stand_in: Callable[..., Any]) -> Iterator[None]:
    """The attribute is patched by the first thread that comes, and restored by the last to go."""
    key, thread = (id(owner), name), threading.get_ident()
    with _lock:
        if key not in _in_force:
            original, by_thread = getattr(owner, name), dict[int, list[Any]]()
            _in_force[key] = _restorer(owner, name, original), by_thread
            setattr(owner, name, stand_in(original, by_thread))
        restore, by_thread = _in_force[key]
        by_thread.setdefault(thread, []).append(own)
    try:
        yield
    finally:
        with _lock:
            by_thread[thread].pop()
            if not by_thread[thread]:
                del by_thread[thread]
            if not by_thread:
                del _in_force[key]
                restore()


def _restorer(owner: Any, name: str, original: Any) -> Callable[[], None]:
    """`mock.patch` would take longer than the launch that it is around."""
    if not isinstance(owner, type):
        return functools.partial(setattr, owner, name, original)
    if name in vars(owner):
        return functools.partial(setattr, owner, name, vars(owner)[name])
    return functools.partial(delattr, owner, name)


def replacing(
    owner: Any, name: str, replacement: Callable[..., Any], wrap: Any = lambda method: method
) -> Any:
    """On this thread, `replacement` is called in place of a function, and is given it first."""

    def stand_in(original: Any, by_thread: dict[int, list[Any]]) -> Any:
        def function(*args: Any, **kwargs: Any) -> Any:
            called = original
            for one in by_thread.get(threading.get_ident(), ()):
                called = functools.partial(one, called)
            return called(*args, **kwargs)

        return wrap(function)

    return _overriding(owner, name, replacement, stand_in)


class _Flag:
    def __init__(self, original: bool, by_thread: dict[int, list[Any]]) -> None:
        self._original, self._by_thread = original, by_thread

    def __bool__(self) -> bool:
        return threading.get_ident() in self._by_thread or bool(self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, (bool(self),)


@contextmanager
def turning_on(config: Any, name: str) -> Iterator[None]:
    """A flag of a torch config. On torch 2.11 all threads share those, and on 2.14 none do."""
    is_shared = not isinstance(config._config[name].user_override, ContextVar)
    with _overriding(config, name, True, _Flag) if is_shared else config.patch({name: True}):
        yield
