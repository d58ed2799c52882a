"""Carries a launch into a traced graph, so that compiled code and packages run eager's kernel.

Inductor would rebuild a kernel from its source text as plain Triton, without groups of arguments
or options such as `maxnreg`. So it is handed a stand-in with only the launch's tensors and numbers,
whose body says which it writes. When Inductor builds that, it gets the binary of an entry point
with the same parameters, which calls the real kernel with the launch's constants.
"""

import functools
import hashlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opsreg import _torch, _triton, targets
from opsreg._torch import graphs, patches
from opsreg._triton import tl, triton
from opsreg.errors import DeclarationError
from opsreg.launching.groups import leaves
from opsreg.launching.launches import Launch, read_by, with_scratch
from opsreg.launching.source import define

_NUMBERS = int, float, torch.SymInt, torch.SymFloat
_CHOICE = "CHOICE"

_stand_ins: dict[str, Any] = {}
_entries: dict[str, list[Any]] = {}
_written: dict[Any, list[str]] = {}
_written_parameters: dict[Any, list[str]] = {}


@contextmanager
def tracing(read_only: Iterable[Any]) -> Iterator[None]:
    """Puts the block's launches into the graph. It must not write to the tensors in `read_only`."""
    storages = {graphs.storage(x) for x in read_only if isinstance(x, Tensor)}
    with read_by(functools.partial(_carry, storages)):
        yield


def require_carriable(launch: Launch) -> None:
    """Raises what `tracing` would for its arguments."""
    for one in launch.alternatives(as_tuned=True):
        _Call(one)


def written_by(launch: Launch) -> list[Tensor]:
    """The tensors that a bare kernel's launch may write. All, if that cannot be told."""
    given, kernel = launch.given, launch.kernel
    if _triton.INTERPRETING or targets.assumed() == targets.INTERPRETER:  # There is no compiler.
        return graphs.tensors_in(given)
    constants = [kernel.arg_names[number] for number in kernel.constexprs]
    kinds = [
        x if name in constants else x.dtype if type(x) is Tensor else _kind(x)
        for name, x in given.items()
    ]
    if (names := _written_parameters.get(key := (kernel.fn, *given, *kinds))) is None:
        try:
            call = _Call(launch.bound())
            stored = call.owners if kernel.is_gluon() else _stored(call)
            names = [call.owners[name].partition(".")[0] for name in stored if name in call.owners]
        except DeclarationError:
            names = [*given]
        _written_parameters[key] = names
    members = (getattr(x, "base", x) for name in names for x in leaves(given[name]))
    return [x for x in members if isinstance(x, Tensor)]


def _kind(x: Any) -> Any:
    if type(x) in (int, float):
        return type(x)
    if isinstance(x, tuple):
        return tuple(map(_kind, x))
    return x if isinstance(x, bool | tl.constexpr) else getattr(x, "dtype", type(x))


@dataclass
class _Call:
    """A bound launch, as Python that calls its kernel from flat parameters."""

    launch: Launch
    shared: Collection[int] = ()
    """The ids of tensors that get one parameter, however often they are passed."""
    values: dict[str, Any] = field(default_factory=dict)
    """What the parameters are given."""
    scope: dict[str, Any] = field(default_factory=dict)
    owners: dict[str, str] = field(default_factory=dict)
    """For each tensor, the kernel's parameter that it is, or its place in one, as `out.start`."""

    def __post_init__(self) -> None:
        pairs = list(zip(self.launch.kernel.params, self.launch.args, strict=True))
        self.arguments = ", ".join(self._spell(p, p.name, x) for p, x in pairs)
        self.options = {name: _fixed(x) for name, x in self.launch.kwargs.items()}
        self.options |= {"debug": True} if self.launch.kernel.debug else {}
        constants = (getattr(x, "value", x) for x in self.scope.values())
        keys = [getattr(x, "cache_key", None) or getattr(x, "_fields", x) for x in constants]
        self.identity = repr((self.launch.kernel.cache_key, self.arguments, keys, self.options))

    def entry(self, *, loading: bool = False) -> Any:
        """With `loading` it takes its numbers from memory."""
        kernel, digest = self.launch.kernel, hashlib.sha256(self.identity.encode()).hexdigest()
        numbers = (name for name, x in self.values.items() if not isinstance(x, Tensor))
        loads = "".join(f"    {name} = tl.load({name})\n" for name in numbers if loading)
        source = f"{_head(kernel, self.values)}{loads}    _carried({self.arguments})  # {digest}\n"
        return type(kernel)(define(source, self.scope | {"_carried": kernel})[kernel.__name__])

    def _spell(self, parameter: Any, place: str, x: Any) -> str:
        if isinstance(x, tuple):
            parts = zip(getattr(x, "_fields", range(len(x))), x, strict=True)
            members = "".join(f"{self._spell(parameter, f'{place}.{n}', y)}, " for n, y in parts)
            return f"{self._constant(type(x)) if hasattr(x, '_fields') else ''}({members})"
        if x is None:
            return "None"
        if parameter.is_constexpr or isinstance(x, tl.constexpr):
            return self._constant(tl.constexpr(_fixed(getattr(x, "value", x))))
        if isinstance(x, bool | torch.SymBool):
            return f"tl.core.to_tensor({bool(x)})"
        if _is_descriptor(x):  # It is made again inside the kernel, since it holds an address.
            base = self._spell(parameter, place, x.base)
            shape, strides = (
                [self._spell(parameter, f"{place}.{what}{n}", y) for n, y in enumerate(sizes)]
                for what, sizes in (("shape", x.shape), ("stride", x.strides[:-1]))
            )
            axes = f"[{', '.join(shape)}], [{', '.join([*strides, '1'])}]"
            block = [*map(int, x.block_shape)]
            return f"tl.make_tensor_descriptor({base}, {axes}, {block}, {x.padding!r})"
        if not isinstance(x, (Tensor, *_NUMBERS)):
            raise DeclarationError(
                f"{self.launch.kernel.__name__} takes a {type(x).__name__} as {parameter.name}, "
                "but compiled code passes only tensors, numbers, constants and Triton's descriptors"
            )
        if id(x) in self.shared and (same := [n for n, y in self.values.items() if y is x]):
            return same[0]
        name = place.replace(".", "_")
        name += "_" * sum(known.rstrip("_") == name for known in self.values)
        self.values[name] = x
        if isinstance(x, Tensor):
            self.owners[name] = place
            return name
        if isinstance(x, torch.SymFloat):  # By memory, as Inductor would compile in its value.
            self.values[name] = torch.ones((), dtype=torch.float32, device=_device(self.launch)) * x
            name = f"tl.load({name})"
        # Inductor passes floats in 64 bits, and makes a constant of any 1.
        # Gluon leaves a branch on such a constant in place, and then fails on its dead side.
        is_number = parameter.do_not_specialize and isinstance(x, int | torch.SymInt)
        if is_number and self.launch.kernel.is_gluon() and _torch.is_known(x == 1):
            self.values[name], name = 2, f"({name} - 1)"
        kind = parameter.annotation_type or ("fp32" if isinstance(x, float) else None)
        if kind:
            return f"tl.cast({name}, {self._constant(tl.str_to_ty(kind, None))})"
        return f"tl.core.to_tensor({name})" if parameter.do_not_specialize else name

    def _constant(self, x: Any) -> str:
        self.scope[name := f"_{len(self.scope)}"] = x
        return name


def _is_descriptor(x: Any) -> bool:
    """Triton's, made on the host. Gluon's has a layout as well."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    return isinstance(x, TensorDescriptor) and not getattr(x, "round_f32_to_tf32", False)


def _carry(read_only: set[int], launch: Launch) -> None:
    calls = [_Call(one) for one in launch.alternatives(as_tuned=True)]
    first = calls[0]
    if any(_parameters(call) != _parameters(first) for call in calls):
        calls = [first]  # Inductor gives all its configurations the same arguments.
    if any(call.options.get("num_ctas", 1) > 1 for call in calls) and _torch.wrapping_in_cpp():
        raise DeclarationError("Inductor's cpp_wrapper cannot launch clusters; turn it off")
    with read_by(None):
        written = _writes(calls, read_only)
        every, own = [*map(id, first.values.values())], [first.values[name] for name in written]
        if shared := {id(x) for x in own if every.count(id(x)) > 1}:  # Else each would be a copy.
            first, *_ = calls = [_Call(call.launch, shared) for call in calls]
            written = [name for name, x in first.values.items() if any(x is y for y in own)]
        zeroed = [name for name in getattr(launch.kernel, "reset_to_zero", ()) if name in written]
        stand_in = _stand_in(calls, written, zeroed)
        grids = [call.launch.grid for call in calls]
        _torch.trace_launch(stand_in, lambda given: grids[given[_CHOICE]], first.values.values())


def _parameters(call: _Call) -> list[Any]:
    return [(name, id(x) if isinstance(x, Tensor) else str(x)) for name, x in call.values.items()]


def _writes(calls: list[_Call], read_only: set[int]) -> list[str]:
    first, launch = calls[0], calls[0].launch
    if launch.writes is not None:
        for place in launch.writes:
            name, *fields = place.split(".")
            try:
                functools.reduce(getattr, fields, launch.given[name])
            except (KeyError, AttributeError):
                kernel = launch.kernel.__name__
                raise DeclarationError(f"{kernel} has no {place!r} to write") from None
        places = tuple(f"{place}." for place in launch.writes)
        return [name for name, owner in first.owners.items() if f"{owner}.".startswith(places)]
    found = first.owners if launch.kernel.is_gluon() else {n for c in calls for n in _stored(c)}
    written = [name for name in first.owners if name in found]
    if len(written) < len(first.owners):
        return written
    return [name for name in written if graphs.storage(first.values[name]) not in read_only]


def _stored(call: _Call) -> list[str]:
    """By torch's analysis, which given numbers would follow only the branches that they take."""
    kinds = {int: torch.int32, torch.SymInt: torch.int32, float: torch.float32}
    dtypes = {name: kinds.get(type(x)) or x.dtype for name, x in call.values.items()}
    if (found := _written.get(key := (call.identity, *dtypes.items()))) is None:
        found = _torch.stored_to(call.entry(loading=True), dtypes, {_CHOICE: 0})
        if len(found) < len(dtypes):  # Else it failed, perhaps only for want of a GPU's driver.
            _written[key] = found
    return found


def _stand_in(calls: list[_Call], written: list[str], zeroed: list[str]) -> Any:
    first = calls[0]
    facts = [call.identity for call in calls], [*first.values], written, zeroed
    if (key := hashlib.sha256(repr(facts).encode()).hexdigest()) not in _stand_ins:
        options = [call.options for call in calls]
        _entries[key] = [call.entry() for call in calls]
        # Inductor would fuse the next operation into a kernel with a single store.
        stores = "".join(f"    tl.store({name}, tl.load({name}))\n" for name in written * 2)
        head = _head(first.launch.kernel, first.values)
        function = define(f"{head}{stores}    pass\n", {})[first.launch.kernel.__name__]
        text = (
            f"{head}    tl.static_assert(False, 'only opsreg can build this kernel')\n"
            f"import opsreg.launching.carrier\n"
            f"opsreg.launching.carrier.adopt(globals(), {key!r}, {options!r})\n"
        )
        configs = [triton.Config({_CHOICE: n}) for n in range(len(calls))]
        tuned = triton.autotune(configs, [], reset_to_zero=zeroed, restore_value=written)
        _stand_ins[key] = tuned(_stand_in_kind()(function, text, _entries[key], options))
        patches.launch_whole_from_cpp()
        patches.copy_before_launches(_stand_in_kind())
        patches.provide_scratch()
    return _stand_ins[key]


@functools.cache
def _stand_in_kind() -> Any:
    class StandIn(triton.JITFunction):
        """Torch analyses its function, Inductor copies its `src`, and other backends `run` it."""

        def __init__(self, function: Any, text: str, entries: list[Any], options: Any) -> None:
            super().__init__(function)
            self._text, self._entries, self._options = text, entries, options

        @property
        def src(self) -> str:
            return self._text

        def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            given = Launch(self, grid, args, kwargs).given
            own, choice = [given[name] for name in self.arg_names], given[_CHOICE]
            run = self._entries[choice].run
            return with_scratch(run, *own, grid=grid, warmup=warmup, **self._options[choice])

    return StandIn


def adopt(module: dict[str, Any], key: str, options: list[dict[str, Any]]) -> None:
    """Inductor's copy of a stand-in's module calls this."""
    patches.build_instead(module, functools.partial(_build, key, options))


def _build(key: str, options: list[dict[str, Any]], stand_in: Any, target: Any) -> Any:
    """A graph from Inductor's cache comes with its binaries, so it needs no entry point."""
    from triton.experimental.gluon._runtime import GluonASTSource

    given = stand_in.signature, stand_in.constants, stand_in.attrs
    choice = stand_in.constants[(stand_in.fn.arg_names.index(_CHOICE),)]
    entry = _entries[key][choice] if key in _entries else stand_in.fn
    source = (GluonASTSource if entry.is_gluon() else type(stand_in))(entry, *given)
    source.hash = lambda: hashlib.sha256(repr((key, given)).encode()).hexdigest()
    if key not in _entries:
        source.make_ir = _lost
    own = {"debug": triton.knobs.runtime.debug} | options[choice]
    return triton.compiler.compile(source, target=target, options=own)


def _lost(*_: Any) -> None:
    """Inductor takes an `OSError` for a miss in its cache, and traces the graph again."""
    raise FileNotFoundError("the binaries of a cached graph are not in Triton's cache")


def _head(kernel: Any, parameters: Iterable[str]) -> str:
    return f"def {kernel.__name__}({', '.join(parameters)}, {_CHOICE}: tl.constexpr):\n"


def _device(launch: Launch) -> torch.device:
    return graphs.tensors_in(launch.args)[0].device


def _fixed(x: Any) -> Any:
    kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return kinds[type(x)](x) if type(x) in kinds else x
