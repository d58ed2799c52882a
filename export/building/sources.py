"""Where in the model's code something happens: the innermost line outside opsreg and torch.

The layers of `opsreg.nn` count as a model's code.
"""

import functools
import inspect
import linecache
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from opsreg import errors

_PACKAGE, _TORCH = Path(errors.__file__).parent, Path(torch.__file__).parent
_STANDARD = Path(sysconfig.get_path("stdlib"))
_MODELS = (
    _PACKAGE / "nn",
    _PACKAGE / "compat" / "meta" / "modules.py",
    _PACKAGE / "cli" / "demo.py",
)
# In a checkout without links, these lie beside the package.
_OURS = (_PACKAGE, *(_PACKAGE.parent / name for name in ("export", "kernels", "lowering")))


@dataclass(frozen=True)
class Place:
    source: str = "an unknown line"
    """Such as `model.py:31`."""
    function: str = ""
    code: str = ""
    module: str = ""


def here(modules: Mapping[int, str] | None = None) -> Place:
    """Of the running code, up to the report that runs it. `modules` gives paths by `id`."""
    frames: list[FrameType] = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "opsreg.coverage.reporting":
            break
        frames.append(frame)
    methods = (f for f in frames if modules and f.f_code.co_varnames[:1] == ("self",))
    paths = (
        modules[key] for f in methods if modules and (key := id(f.f_locals.get("self"))) in modules
    )
    lines = ((f.f_code.co_filename, f.f_lineno, f.f_code.co_name) for f in frames)
    return _innermost(lines, next(paths, "")) or Place()


def is_torchs_call() -> bool:
    """Whether the code that called into opsreg is torch's own."""
    files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(sys._getframe()))
    wrappers = ("eval_frame.py", "_compile.py")
    caller = next(f for f in files if not f.is_relative_to(_PACKAGE) and f.name not in wrappers)
    return caller.is_relative_to(_TORCH)


def of_frames(frames: Iterable[traceback.FrameSummary], otherwise: Place | None = None) -> Place:
    """The outermost frame comes first."""
    lines = [(frame.filename, frame.lineno, frame.name) for frame in frames]
    return _innermost(lines[::-1]) or otherwise or Place()


def of_error(error: BaseException, otherwise: Place | None = None) -> Place:
    frames = [
        *traceback.extract_tb(error.__traceback__),
        *(getattr(error, "real_stack", None) or ()),
    ]
    return of_frames(frames, otherwise)


def of_function(function: Any) -> Place:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return (code and _innermost([(code.co_filename, code.co_firstlineno, code.co_name)])) or Place()


def of_node(node: torch.fx.Node) -> Place:
    """A saved graph names files on another machine, so only its own copy of the line is shown."""
    pattern = r'File "(.+?)", line (\d+), in (\S+)(?:\n +(?!File ")(.*))?'
    frames = re.findall(pattern, node.meta.get("stack_trace") or "")[::-1]
    path = str([("",), *(node.meta.get("nn_module_stack") or {}).values()][-1][0])
    for file, line, function, code in sorted(frames, key=lambda frame: _rank(frame[0]))[:1]:
        return Place(f"{Path(file).name}:{line}", _plain(function), code.strip(), path)
    return Place(module=path)


def summary(error: Exception, lines: int = 12) -> str:
    return "\n".join(f"{type(error).__name__}: {error}".strip().splitlines()[:lines])


def _innermost(lines: Iterable[tuple[str, Any, str]], module: str = "") -> Place | None:
    lines = (one for one in lines if (one[0], one[2]) != ("<string>", "__init__"))  # A dataclass's.
    file, line, function = min(lines, key=lambda one: _rank(one[0]), default=("<none>", 0, ""))
    if _rank(file) > 1:
        return None
    code = linecache.getline(file, line or 0).strip()
    return Place(f"{Path(file).name}:{line}", _plain(function), code, module)


def _plain(function: str) -> str:
    """Without what Dynamo adds to the name of the rest of a function, which holds a line number."""
    return re.sub(r"^(torch_dynamo_resume_in_)+(.*?)(_at_\d+)+$", r"\2", function)


@functools.cache
def _rank(file: str) -> int:
    """0 for a model's code, 1 for torch's layers, which stand in if there is none, and else 2."""
    path = Path(file)
    if any(map(path.is_relative_to, _MODELS)):
        return 0
    if path.is_relative_to(_TORCH) or "/site-packages/torch/" in file:
        return 1 if path.parent.name == "modules" and path.name != "module.py" else 2
    standard = path.is_relative_to(_STANDARD) and "site-packages" not in path.parts
    is_generated = file.startswith("<") and not file.startswith(("<stdin", "<string", "<ipython"))
    is_library = "/site-packages/triton/" in file or any(map(path.is_relative_to, _OURS))
    return 2 if standard or is_generated or is_library else 0
