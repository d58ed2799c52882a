"""A hash of all the code and tables that an op can run, for the compiler's cache keys.

The caches are keyed on Dynamo's graph, where an op is only a name. The hash follows each function
to the globals, closures, defaults, classes and modules that it names, and stops at torch, Triton
and the standard library. It cannot see a file that is read, or a name that is built, at run time.
"""

import enum
import functools
import hashlib
import numbers
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from opsreg import _torch
from opsreg.kernels import tables
from opsreg.registry import pins
from opsreg.registry.entry import Entry

_UNFOLLOWED = {"numpy", "sympy", "torch", "triton", *sys.stdlib_module_names} - {"__main__"}
_CORE = (
    "opsreg._",
    "opsreg.declare",
    "opsreg.lowering",
    "opsreg.registry",
    "opsreg.targets",
    tables.__name__,
)
_LITERALS = (str, bytes, numbers.Number, type(None), enum.Enum, range, slice, PurePath)
_TORCH_LITERALS = (torch.dtype, torch.device)
# Where an object of an unfollowed class keeps what was put into it: Triton's `jit`, `autotune`,
# `Config` and `constexpr`; `partial`, `cache`, `property` and `staticmethod`; our own `Op`.
_CONTENTS = (
    *("fn", "configs", "values", "kwargs", "num_warps", "num_stages", "value"),
    *("do_not_specialize", "func", "args", "keywords", "__wrapped__", "fget", "__func__"),
    *("_entry", "holds", "advisory", "forward", "backward", "requires", "name", "priority"),
    *("saves", "default"),
)


def fingerprint(entry: Entry) -> str:
    digest = hashlib.sha256(_core_digest())
    digest.update(b"".join(tables.contents().values()))
    digest.update(",".join(dict.fromkeys(pins.current().split(",")[::-1])).encode())
    for piece in _Walk().pieces(entry):
        digest.update(piece.encode(errors="replace") + b"\0")
    return digest.hexdigest()


@functools.cache
def _core_digest() -> bytes:
    """The registry's own code goes by its files, since its globals hold every op."""
    package = Path(pins.__file__).parent.parent
    folders = (package, package / "_torch", package / "registry", Path(__file__).parent)
    files = [Path(tables.__file__), *(f for folder in folders for f in sorted(folder.glob("*.py")))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def _is_followed(module: str | None) -> bool:
    module = module or ""
    return module.partition(".")[0] not in _UNFOLLOWED and not module.startswith(_CORE)


class _Walk:
    def __init__(self) -> None:
        self._seen: dict[Any, tuple[int, Any]] = {}  # Holds each object, so no id is reused.

    def pieces(self, root: Any) -> Iterator[str]:
        stack: list[tuple[Any, tuple[str, ...]]] = [(root, ())]
        while stack:
            x, names = stack.pop()
            if isinstance(x, _LITERALS + _TORCH_LITERALS):
                yield repr(x)
                continue
            key = (id(x), names) if isinstance(x, ModuleType) else id(x)
            if key in self._seen:
                yield f"#{self._seen[key][0]}"
                continue
            self._seen[key] = len(self._seen), x
            if isinstance(x, FunctionType):
                names = tuple(_names(x.__code__))
            parts = list(_parts(x, names))
            yield f"{type(x).__qualname__} {len(parts)}"
            stack += ((part, names) for part in parts)


def _parts(x: Any, names: tuple[str, ...]) -> Iterator[Any]:
    """What `x` is made of. `names` are those in the function through which it was reached."""
    if isinstance(x, Entry):
        yield from (x.name, x.reference, x.fake, x.kernels, x.mutates, x.autocast, x.keep_dtype)
    elif isinstance(x, FunctionType):
        yield from _function_parts(x, names)
    elif isinstance(x, CodeType):
        yield from (x.co_code, x.co_consts, x.co_names, x.co_varnames)
    elif isinstance(x, MethodType):
        yield from (x.__func__, x.__self__)
    elif isinstance(x, ModuleType):
        yield x.__name__
        if _is_followed(x.__name__):
            yield from (vars(x)[name] for name in names if name in vars(x))
    elif isinstance(x, type):
        yield x.__qualname__
        if _is_followed(x.__module__):
            yield from x.__bases__
            yield {k: v for k, v in vars(x).items() if callable(v) or not k.startswith("__")}
    elif isinstance(x, Mapping):
        yield from (part for item in x.items() for part in item)
    elif isinstance(x, list | tuple):
        yield from x
    elif isinstance(x, set | frozenset):
        yield from sorted(x, key=repr)
    elif isinstance(x, torch.Tensor):
        yield from _tensor_parts(x)
    elif hasattr(type(x), "tobytes"):
        yield from (str(getattr(x, "dtype", "")), hashlib.sha256(x.tobytes()).digest())
    elif _is_followed(type(x).__module__) or type(x).__module__.startswith(("types", "torch.nn")):
        slots = {name: getattr(x, name, None) for name in getattr(x, "__slots__", ())}
        yield from (type(x), getattr(x, "__dict__", None), slots)
    else:
        yield getattr(x, "__name__", None)
        yield from (getattr(x, name) for name in _CONTENTS if name in dir(x))


def _function_parts(function: FunctionType, names: tuple[str, ...]) -> Iterator[Any]:
    yield function.__qualname__
    scope = function.__globals__
    if _is_followed(scope.get("__name__")):
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
        yield from (scope[name] for name in names if name in scope)
        # An import inside the function leaves the module's name among its names.
        package = scope.get("__package__") or ""
        imported = (m for name in names for m in (name, f"{package}.{name}") if m in sys.modules)
        yield from (sys.modules[module] for module in imported if _is_followed(module))
    elif not scope.get("__name__", "").startswith(_CORE):
        yield getattr(function, "__wrapped__", None)
        return
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            continue


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _tensor_parts(x: torch.Tensor) -> Iterator[Any]:
    yield from (tuple(x.shape), x.dtype)
    if type(x) in _torch.PLAIN_TENSORS and not x.is_meta:
        with _torch.on_real_tensors():
            data = x.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        yield hashlib.sha256(data).digest()
