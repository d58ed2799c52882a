"""Kernels whose source is generated."""

import hashlib
import linecache
from typing import Any

from opsreg._triton import tl, triton
from opsreg.errors import DeclarationError

_defined: dict[tuple[Any, ...], tuple[dict[str, Any], dict[str, Any]]] = {}


def kernel_from_source(source: str, name: str, /, **scope: Any) -> Any:
    """Runs a module's `source` and gives what it defines as `name`.

    It may use `triton`, `tl` and the names in `scope`. The same source and scope give the same
    kernel, which is then built only once.
    """
    key = source, *((word, id(x)) for word, x in scope.items())
    if key not in _defined:
        _defined[key] = define(source, scope), scope  # The scope is kept so that its ids last.
    if name not in (module := _defined[key][0]):
        raise DeclarationError(f"the source defines no kernel named {name!r}")
    return module[name]


def define(source: str, scope: dict[str, Any]) -> dict[str, Any]:
    """The globals of a module with this source, which Triton can read back as if from a file."""
    file = f"<kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    module = {"__name__": "generated", "triton": triton, "tl": tl, **scope}
    exec(compile(source, file, "exec"), module)
    return module
