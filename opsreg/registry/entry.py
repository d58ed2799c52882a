"""What is known of each op: its reference, its kernels and the slots of its declaration."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch

from opsreg import _torch
from opsreg.errors import ArgumentError
from opsreg.registry import lists
from opsreg.registry.requirements import Requirement
from opsreg.registry.signatures import TENSOR, Function

REFERENCE = "reference"

Autocast = Literal["lower", "float32", "promote"]


class Bound(NamedTuple):
    """Every element of the integer tensor `values`, if that is given, is from `least` to `most`."""

    name: str
    values: Any
    most: Any
    """A number, or a tensor like `values`."""
    what: str
    """What `most` is, for the error."""
    least: Any = 0


@dataclass(frozen=True)
class Kernel:
    name: str
    forward: Function
    forward_takes: tuple[str, ...]
    requires: tuple[Requirement, ...] = ()
    priority: int = 0
    backward: Function | Literal["autograd"] | None = None
    backward_takes: tuple[str, ...] = ()
    saves: tuple[str, ...] = ()
    replay: bool = False
    backward_is_op: bool = False
    checks_offsets: bool = False
    is_wrapped: bool = False
    """Whether it is code that was not written for opsreg, so may break a kernel's rules."""
    is_opaque: bool = False
    """Whether its author has said that it must not be traced."""


@dataclass(frozen=True)
class Axis:
    """One way to divide an op's work among ranks."""

    name: str
    dims: Mapping[str, int]
    outputs: tuple[int | Literal["sum"], ...]
    count: str | None
    local: Function | None


@dataclass(frozen=True)
class Spelling:
    """Another way to write the reference."""

    function: Function
    takes: tuple[str, ...]

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        return self.function(**{name: lists.value(arguments, name) for name in self.takes})

    def fits(self, entry: "Entry", arguments: Mapping[str, Any]) -> bool:
        """Whether each argument that it does not take is at its default."""
        others = ((arguments[n], x) for n, x in entry.defaults.items() if n not in self.takes)
        return all(type(given) is type(default) and given == default for given, default in others)


@dataclass(eq=False)
class Entry:
    name: str
    reference: Function
    schema: str
    """Of the arguments."""
    returns: tuple[str, ...]
    mutates: tuple[str, ...]
    autocast: Autocast
    keep_dtype: tuple[str, ...]
    jagged: Mapping[str, tuple[str, ...]]
    dropout: str | None
    fake: Function | None = None
    bounds: Callable[..., Iterable[Bound]] | None = None
    ends: Callable[..., Mapping[str, tuple[Any, str]]] | None = None
    check_values: Function | None = None
    samples: Callable[[Any], Iterable[Any]] | None = None
    workloads: Callable[[Any], Iterable[Any]] | None = None
    flops: Function | None = None
    spellings: tuple[Spelling, ...] = ()
    axes: tuple[Axis, ...] = ()
    shards_as_reference: bool = False
    kernels: tuple[Kernel, ...] = ()
    """From the highest priority down."""
    prepared: dict[Any, Any] = field(default_factory=dict, repr=False)
    """What eager dispatch has worked out, by the static facts of a call."""

    @cached_property
    def types(self) -> dict[str, str]:
        """Each argument's, such as `Optional[Tensor]`."""
        arguments = _torch.parse_schema(f"op{self.schema} -> ()").arguments
        return {argument.name: str(argument.real_type) for argument in arguments}

    @cached_property
    def outputs(self) -> int:
        return len(self.returns)

    @cached_property
    def lists(self) -> tuple[str, ...]:
        return tuple(name for name in self.tensors if "List" in self.types[name])

    @cached_property
    def is_flat(self) -> bool:
        """Whether it takes no list of tensors, and each of its outputs is a tensor."""
        return not self.lists and all(kind == TENSOR for kind in self.returns)

    @property
    def operator(self) -> Any:
        namespace, name = self.name.split("::")
        return getattr(getattr(torch.ops, namespace), name).default

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.reference)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """Every argument in order, with `inspect.Parameter.empty` for the required ones."""
        return {name: p.default for name, p in self.signature.parameters.items()}

    @cached_property
    def positional(self) -> tuple[str, ...]:
        parameters = self.signature.parameters.values()
        return tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)

    @cached_property
    def tensors(self) -> tuple[str, ...]:
        return tuple(name for name, kind in self.types.items() if "Tensor" in kind)

    @cached_property
    def numbers(self) -> dict[str, str]:
        """The arguments that are numbers or lists of them, each with `int`, `float` and so on."""
        kinds = {name: kind.rstrip("]").rpartition("[")[2] for name, kind in self.types.items()}
        return {name: x for name, x in kinds.items() if x in ("int", "float", "bool", "number")}

    @property
    def asks_of_values(self) -> bool:
        return bool(self.jagged or self.bounds or self.ends or self.check_values)

    @property
    def functions(self) -> list[Function]:
        """Those that decide what a call computes."""
        every = [self.reference]
        for k in self.kernels:
            every += k.forward, k.backward, *(requirement.holds for requirement in k.requires)  # type: ignore[arg-type]
        return list(filter(callable, every))

    def call(self, function: Function, arguments: Mapping[str, Any]) -> Any:
        """Of a function that takes the op's arguments by name."""
        return function(**(lists.nested(arguments) if self.lists else arguments))

    def writes(self, key: str) -> bool:
        return lists.owner(key) in self.mutates

    def written(self, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        return {key: x for key, x in arguments.items() if self.writes(key) and torch.is_tensor(x)}

    def offsets_in(self, arguments: Mapping[str, Any]) -> dict[str, list[tuple[Any, str]]]:
        """For each offsets argument that is given, where it may end at most, and what that is."""
        limits: dict[str, list[tuple[Any, str]]] = {}
        for name, owners in self.jagged.items():
            rows = ((owner, arguments[owner]) for owner in owners)
            limits[name] = [
                (x.shape[0], f"the rows of {n}") for n, x in rows if x is not None and x.ndim
            ]
        for name, limit in self.call(self.ends, arguments).items() if self.ends else ():
            limits.setdefault(name, []).append(limit)
        return {name: own for name, own in limits.items() if arguments[name] is not None}

    @property
    def routes(self) -> list[str]:
        return [*(kernel.name for kernel in self.kernels), REFERENCE]

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Every argument by name. Missing ones are left to validation, which is cached."""
        try:
            return self._binder(*args, **kwargs)
        except TypeError:
            try:
                self.signature.bind_partial(*args, **kwargs)  # Its words name no lambda.
            except TypeError as error:
                raise TypeError(f"{self.name}: {error}") from None
            raise

    @cached_property
    def _binder(self) -> Callable[..., dict[str, Any]]:
        """Python binds to a function of the same signature faster than a loop can."""
        parameters = [f"{name}=defaults[{name!r}]" for name in self.defaults]
        if len(self.positional) < len(parameters):
            parameters.insert(len(self.positional), "*")
        entries = ", ".join(f"{name!r}: {name}" for name in self.defaults)
        bind = eval(f"lambda {', '.join(parameters)}: {{{entries}}}", {"defaults": self.defaults})
        if not self.lists:
            return bind
        return lambda *args, **kwargs: lists.flattened(bind(*args, **kwargs), self.lists)


ENTRIES: dict[str, Entry] = {}


def find(name: str) -> Entry:
    """The op of this name. Ours may go without their namespace."""
    entry = ENTRIES.get(name) or ENTRIES.get(f"opsreg::{name}")
    if entry is None:
        raise ArgumentError(f"no op is named {name!r}; `opsreg ops` lists them")
    return entry
