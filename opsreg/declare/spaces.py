"""An author's search space for a kernel, which `opsreg tune` searches."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from opsreg import _triton, targets
from opsreg._triton import triton
from opsreg.errors import ArgumentError, DeclarationError
from opsreg.kernels import tables
from opsreg.kernels.tables import Config, Tunable
from opsreg.registry.call import dtype_name
from opsreg.registry.signatures import require_known, require_takes


def tunable(
    name: str,
    kernel: Any,
    *,
    space: Mapping[str, Iterable[int]],
    key: Iterable[str] = (),
    default: Config | None = None,
    worth_trying: Callable[..., bool] = lambda config, **key: True,
    table: str | os.PathLike[str] | None = None,
) -> Callable[..., Config]:
    """Declares a kernel's search space, and gives the function that a launcher asks for settings.

    That takes a tensor, for its device, and then the key's fields by name.

    Args:
        name: `namespace::name`, under which tables list it.
        kernel: the Triton or Gluon kernel whose launch is timed.
        space: each setting's values, which are integers or bools.
        key: what the best settings depend on, such as a width or a dtype. Never a token count.
        default: the settings where no table has any. Otherwise each one's first value.
        worth_trying: takes settings and the key's fields, and says whether to try those.
        table: the file that ships with your package. It need not exist yet.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w+::[\w.]+", name):
        raise DeclarationError(f"name is {name!r}, but must be like 'mylib::my_kernel'")
    while _triton.INSTALLED and isinstance(kernel, triton.runtime.Heuristics):
        kernel = kernel.fn
    if (_triton.INSTALLED and isinstance(kernel, triton.runtime.Autotuner)) or not hasattr(
        kernel, "arg_names"
    ):
        raise DeclarationError(f"{name}: kernel must be a @triton.jit function with no autotuner")
    fields = (key,) if isinstance(key, str) else tuple(key)
    values = {n: tuple(x) if isinstance(x, Iterable) else () for n, x in space.items()}
    if not values or not all(x and all(isinstance(n, int) for n in x) for x in values.values()):
        raise DeclarationError(f"{name}: space is {space}, but must be like {{'BLOCK': [64, 128]}}")
    require_known(f"the default of {name}", default or (), values)
    first = {setting: x[0] for setting, x in values.items()} | dict(default or {})
    if outside := [setting for setting in values if first[setting] not in values[setting]]:
        raise DeclarationError(f"{name}: add the default of {outside[0]} to its values in space")
    require_takes(f"worth_trying of {name}", worth_trying, "config", names=fields)
    if (old := tables.TUNABLES.get(name)) and repr(old.kernel) != repr(kernel):
        raise DeclarationError(f"the space {name} is already declared; pick another name")
    path = None if table is None else Path(table).absolute()
    own = Tunable(name, kernel, fields, values, lambda _, **key: first, worth_trying, path)

    def choose(x: torch.Tensor, /, **given: Any) -> Config:
        if given.keys() != {*fields}:
            raise ArgumentError(f"{name} is given {[*given]}, but its key is {[*fields]}")
        return dict(own.choose(targets.of(x.device), **{n: _word(n, given[n]) for n in fields}))

    return choose


def _word(name: str, x: Any) -> Any:
    if isinstance(x, torch.dtype):
        return dtype_name(x)
    if isinstance(x, bool | torch.SymBool | int | torch.SymInt):
        return bool(x) if isinstance(x, bool | torch.SymBool) else int(x)
    if not (isinstance(x, str) and re.fullmatch(r"\S+", x)):
        raise ArgumentError(f"the key {name} is {x!r}, but must be an int, bool, dtype or word")
    return x
