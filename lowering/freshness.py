"""Keeps compiled code from outliving the code and the values that an op's body was traced from.

To Dynamo an op is only a name. So each distinct call is traced once more, with its backward. A hash
of that trace joins the caches' keys, and a guard watches what the user's functions read in it.
"""

import gc
import hashlib
import numbers
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch

from opsreg import _torch
from opsreg._torch import compiling, graphs
from opsreg.lowering.validation import stand_ins
from opsreg.registry import pins
from opsreg.registry.call import Arguments, tensors_among
from opsreg.registry.entry import ENTRIES, Entry

_LIBRARIES = {"mpmath", "numpy", "opsreg", "optree", "sympy", "torch", "triton"}
_LIBRARIES |= {"typing_extensions"} | sys.stdlib_module_names - {"__main__"}
_PATCHES = "patches 1"
"""Raise it when a patch to the compiler changes results, so that caches drop their older code."""
_LITERALS = (str, bytes, numbers.Number, type(None), torch.dtype)

Frames = dict[CodeType, dict[str, Any]]
"""The user's code that ran, with its globals."""


def follow(entry: Entry, arguments: Arguments, run: Callable[[Arguments], Any]) -> None:
    """Call it where Dynamo meets an op. `run` is the op's body."""
    if (store := compiling.current()) is None or store.get("paused"):
        return
    facts = (
        (x.shape, x.stride(), x.dtype, x.device, x.requires_grad) if torch.is_tensor(x) else x
        for x in arguments.values()
    )
    call = repr((entry.name, *facts, torch.is_grad_enabled(), pins.current()))
    if call in store:
        return
    lines, frames = [_PATCHES, call, entry.autocast, *entry.keep_dtype], Frames()
    roots = [f for other in ENTRIES.values() for f in other.functions if _is_users(f)]
    store[call] = True
    try:
        with paused(), _watching(frames) if roots else nullcontext():
            _trace(entry, arguments, run, lines)
    except Exception:  # The compiler will say why, if it needs that backward at all.
        lines.append(uuid.uuid4().hex)
    compiling.add_to_cache_keys(hashlib.sha256("\n".join(lines).encode()).hexdigest())
    if frames:
        compiling.guard(partial(_unchanged, frames, roots), f"what {entry.name} reads is unchanged")


@contextmanager
def paused() -> Iterator[None]:
    """For calls that are not in the graph."""
    store = compiling.current()
    store = {} if store is None else store
    before, store["paused"] = store.get("paused"), True
    try:
        yield
    finally:
        store["paused"] = before


@contextmanager
def unwatched() -> Iterator[None]:
    """For code that is only tried. It may be left out of the graph, and change as it likes."""
    before = sys.gettrace()
    sys.settrace(None if getattr(before, "__module__", None) == __name__ else before)
    try:
        yield
    finally:
        sys.settrace(before)


def _trace(
    entry: Entry, arguments: Arguments, run: Callable[[Arguments], Any], lines: list[str]
) -> None:
    given, tensors = stand_ins(arguments), tensors_among(arguments)
    wanted = [n for n, x in tensors.items() if x.requires_grad and not entry.writes(n)]
    leaves = [given[name].requires_grad_() for name in wanted]
    with compiling.recording(lines) as note:
        note(given)
        note(outputs := graphs.tensors_in(run(given)))
        if ends := [x for x in outputs if x.requires_grad]:
            grads = [torch.empty_like(x) for x in ends]
            note(torch.autograd.grad(ends, leaves, grads, allow_unused=True))


def is_library(scope: dict[str, Any]) -> bool:
    """Whether these globals are those of a module of ours, of torch's or of Python's."""
    return (scope.get("__name__") or "torch").partition(".")[0] in _LIBRARIES


def _is_users(x: Any) -> bool:
    x = x.func if isinstance(x, partial) else x
    name = x.__name__ if isinstance(x, ModuleType) else getattr(x, "__module__", None)
    return str(name).partition(".")[0] not in _LIBRARIES


@contextmanager
def _watching(frames: Frames) -> Iterator[None]:
    def note(frame: Any, event: str, _: Any) -> None:
        if not is_library(frame.f_globals) and frame.f_code.co_filename != "<string>":
            frames[frame.f_code] = frame.f_globals

    before, was_collecting = sys.gettrace(), gc.isenabled()
    gc.disable()  # The collector's callbacks and finalisers would pass for the op's own code.
    sys.settrace(note)
    try:
        yield
    finally:
        sys.settrace(before)
        if was_collecting:
            gc.enable()


def _unchanged(frames: Frames, roots: list[Any]) -> Callable[[], bool]:
    """A test of the globals that this code names, and of what it can read through them."""
    words = {x for code in frames for x in (*code.co_names, *code.co_consts) if isinstance(x, str)}
    words |= {code.co_name for code in frames}
    named = [(scope, n) for code, scope in frames.items() for n in {*code.co_names, code.co_name}]
    words |= {scope[name] for scope, name in named if isinstance(scope.get(name), str)}
    reads: list[Callable[[], Any]] = [partial(scope.get, n) for scope, n in named if n in scope]
    watched, seen = [], {}
    for x in roots:
        reads += _reads_through(x, words, frames)
    while reads:
        watched.append((read := reads.pop(), x := read()))
        if not isinstance(x, _LITERALS) and id(x) not in seen:
            seen[id(x)] = x
            reads += _reads_through(x, words, frames)
    return lambda: all(_is_same(read(), old) for read, old in watched)


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (type(new) is type(old) and isinstance(old, _LITERALS) and new == old)


def _reads_through(x: Any, words: set[str], frames: Frames) -> Iterable[Callable[[], Any]]:
    """Of its parts. Of its attributes only those that the code has a word for."""
    if isinstance(x, torch.Tensor):
        return [partial(_torch.writes_to, x)]
    if isinstance(x, numpy.ndarray):
        return [x.tobytes]
    if isinstance(x, dict):
        return [x.__len__, *(partial(x.get, key) for key in x)]
    if isinstance(x, list | tuple):
        return [x.__len__, *(lambda n=n: x[n] if n < len(x) else None for n in range(len(x)))]  # type: ignore[misc]
    if isinstance(x, set):
        return [partial(repr, x)]
    if isinstance(x, FunctionType) and x.__code__ in frames:
        parts = [partial(getattr, x, n) for n in ("__code__", "__defaults__", "__kwdefaults__")]
        return [*parts, *(partial(getattr, c, "cell_contents", None) for c in x.__closure__ or ())]
    if isinstance(x, partial | MethodType | staticmethod | classmethod):
        names = "func", "args", "keywords", "__func__", "__self__"
        return [partial(getattr, x, name) for name in names if hasattr(x, name)]
    if isinstance(x, type | ModuleType) and not _is_users(x):
        return []
    classes = (x if isinstance(x, type) else type(x)).__mro__
    held = [getattr(x, "__dict__", {}), *map(vars, filter(_is_users, classes))]
    if isinstance(x, torch.nn.Module):
        held += [vars(x)[part] for part in _torch.MODULE_PARTS]
    known = [word for word in words if any(word in names for names in held)]
    slots = words.intersection(getattr(type(x), "__slots__", ()))
    reads = [partial(names.get, word) for word in known for names in held]
    return [*reads, *(partial(getattr, x, word, None) for word in slots)]
