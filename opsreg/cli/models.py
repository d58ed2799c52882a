"""Finds the user's model from `file.py:function` or `module:function`."""

import importlib
import importlib.metadata
import importlib.util
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, NamedTuple

import typer
from torch import nn

from opsreg.declare import OPS, Op
from opsreg.errors import ArgumentError
from opsreg.registry.entry import find

ModelOrProgram = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="file.py:function or module:function, which returns (model, args) or "
        "(model, args, dynamic_shapes). Or a .pt2 from torch.export.save.",
    ),
]
Imports = Annotated[
    list[str] | None,
    typer.Option("--import", metavar="MODULE", help="Declares the ops of a saved program."),
]


class Example(NamedTuple):
    model: nn.Module
    args: tuple[Any, ...]
    dynamic_shapes: Any = None


def is_program(name: str) -> bool:
    return name.endswith(".pt2") or (Path(name).is_file() and not name.endswith(".py"))


def keep_safe(name: str, *outputs: Path | None) -> None:
    """Refuses an output that is the model's own file."""
    source = Path(name if is_program(name) else name.rpartition(":")[0])
    for output in outputs:
        if output and output.exists() and source.is_file() and output.samefile(source):
            raise ArgumentError(f"that would overwrite {source}; name another file")


def build(name: str) -> Example:
    place, _, function_name = name.rpartition(":")
    if not place or not function_name:
        raise ArgumentError(f"MODEL is {name!r}, but must be file.py:function or module:function")
    function = getattr(import_code(place), function_name, None)
    if not callable(function):
        raise ArgumentError(f"{place} has no function {function_name!r}")
    with _reporting(name):
        made = function()
    need = "(model, args) or (model, args, dynamic_shapes), with an nn.Module and a tuple"
    if not isinstance(made, tuple | list):
        raise ArgumentError(f"{name} returned a {type(made).__name__}, but must return {need}")
    if len(made) not in (2, 3) or not (
        isinstance(made[0], nn.Module) and isinstance(made[1], tuple | list)
    ):
        kinds = ", ".join(type(item).__name__ for item in made)
        raise ArgumentError(f"{name} returned ({kinds}), but must return {need}")
    return Example(made[0], tuple(made[1]), *made[2:])


def declared_by(places: Iterable[str]) -> list[Op[..., Any]]:
    """The ops that each file, module or package declares, adds a kernel to, or holds by name."""
    found: dict[str, Op[..., Any]] = {}
    for place in places:
        module = import_code(place)
        held = [x for x in vars(module).values() if isinstance(x, Op)]
        own = [op for op in OPS.values() if _is_from(module, op)]
        if not (own or held):
            raise ArgumentError(f"{place} declares no op; declare one with @opsreg.op")
        found |= {op.name: op for op in own or held}
    return list(found.values())


def is_code(name: str) -> bool:
    """Whether it names a file or a module, and not an op."""
    if "::" in name or f"opsreg::{name}" in OPS:
        return False
    sys.path.append(str(Path.cwd()))
    return not name.isidentifier() or importlib.util.find_spec(name) is not None


def named_ops(names: Iterable[str]) -> list[Op[..., Any]]:
    """Those of each file or module, and each that is named itself."""
    names = list(names)
    files = [name for name in names if is_code(name)]
    return [*declared_by(files), *(OPS[find(name).name] for name in names if name not in files)]


def _is_from(module: ModuleType, op: Op[..., Any]) -> bool:
    functions = op._entry.reference, *(kernel.forward for kernel in op._entry.kernels)
    homes = (f"{getattr(function, '__module__', '')}." for function in functions)
    return any(home.startswith(f"{module.__name__}.") for home in homes)


def import_ops(modules: Iterable[str] | None) -> None:
    """Those of each installed library that has an entry point for them, and of these modules."""
    for point in importlib.metadata.entry_points(group="opsreg.ops"):
        with _reporting(f"importing the ops of {point.dist.name if point.dist else point.name}"):
            point.load()
    for module in modules or ():
        import_code(module)


def import_code(place: str) -> ModuleType:
    """Imports a module as `python -m` would find it, or a file as `python file.py` would."""
    if not place.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        with _reporting(f"importing {place}"):
            return importlib.import_module(place)
    path = Path(place).resolve()
    if not path.is_file():
        raise ArgumentError(f"the file {place} does not exist")
    if Path(getattr(sys.modules.get(path.stem), "__file__", None) or "").resolve() == path:
        return sys.modules[path.stem]  # Under a second name, its ops would be declared twice.
    sys.path.insert(0, str(path.parent))
    name = f"_opsreg_{path.stem}" if path.stem in sys.modules else path.stem
    spec: Any = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    with _reporting(f"importing {place}"):
        spec.loader.exec_module(module)
    return module


@contextmanager
def _reporting(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [f for f in frames if f.filename != __file__ and "importlib" not in f.filename]
        at = f" at {Path(theirs[0].filename).name}:{theirs[0].lineno}" if theirs else ""
        raise ArgumentError(f"{doing} raised {type(error).__name__}{at}: {error}") from error
