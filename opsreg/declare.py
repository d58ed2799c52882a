"""`op` makes a registry entry from a plain PyTorch function and has it lowered."""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, Generic, Literal, ParamSpec, TypeVar, get_args

import numpy
import torch

from opsreg import _torch
from opsreg._torch import graphs
from opsreg.errors import ArgumentError, DeclarationError
from opsreg.lowering import dispatch, library, validation
from opsreg.lowering.autograd import NEEDS_GRAD, TRAITS
from opsreg.lowering.rewriting import rewrite
from opsreg.registry import pins
from opsreg.registry.call import tensors_among
from opsreg.registry.entry import (
    ENTRIES,
    REFERENCE,
    Autocast,
    Entry,
    Function,
    Kernel,
    Spelling,
    find,
)
from opsreg.registry.requirements import Requirement
from opsreg.registry.routing import Decision

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Function)

_revisions = itertools.count()
OPS: dict[str, "Op[..., Any]"] = {}


def op(
    name: str,
    *,
    autocast: Autocast = "promote",
    keep_dtype: Iterable[str] = (),
    mutates: Iterable[str] = (),
    jagged: Mapping[str, Iterable[str]] | None = None,
    dropout: str | None = None,
) -> Callable[[Callable[P, R]], "Op[P, R]"]:
    """Declares an op. The function's signature is its schema, and the body its reference.

    Args:
        name: `namespace::name`.
        autocast: what floating tensors become under `torch.autocast`: its `"lower"` precision,
            `"float32"`, or by `"promote"` the widest of their dtypes.
        keep_dtype: tensors that autocast leaves alone.
        mutates: tensors that the op writes in place.
        jagged: each offsets argument, with the arguments whose rows it divides.
        dropout: the argument that is a dropout rate.
    """
    if not isinstance(name, str) or not re.fullmatch(r"(?a)[A-Za-z_]\w*::[A-Za-z_]\w*", name):
        raise DeclarationError(f"name is {name!r}, but must be like 'mylib::my_op', in ASCII")
    if autocast not in get_args(Autocast):
        raise DeclarationError(f"autocast is {autocast!r}, but must be in {get_args(Autocast)}")
    written, kept = _names(mutates), _names(keep_dtype)
    divided = {offsets: _names(rows) for offsets, rows in (jagged or {}).items()}

    def declare(reference: Callable[P, R]) -> Op[P, R]:
        types, outputs = library.read_signature(reference, written)
        entry = Entry(name, reference, types, outputs, written, autocast, kept, divided, dropout)
        _require_known(name, [*kept, *divided, *sum(divided.values(), ())], entry.tensors)
        _require_known(name, [dropout] if dropout else [], entry.defaults)
        if name in ENTRIES:
            _require_same_origin(f"the op {name}", ENTRIES[name].reference, reference)
        return Op(entry)

    return declare


class Op(Generic[P, R]):
    """A declared op. Call it as you would its reference."""

    def __init__(self, entry: Entry) -> None:
        functools.update_wrapper(self, entry.reference)
        self.name = entry.name
        self._entry = entry
        self._overload, self._varying = library.register(entry)
        self._numbers = entry.numbers
        self._positional = entry.positional
        ENTRIES[entry.name], OPS[entry.name] = entry, self
        self._revise()

    def __repr__(self) -> str:
        return f"<op {self.name}: {', '.join(self.routes)}>"

    def __reduce__(self) -> str:
        return self._entry.reference.__qualname__

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_dynamo_compiling():
            return self._call_under_dynamo(args, kwargs)
        if not torch.overrides.has_torch_function((*args, *kwargs.values())):
            if not _torch.is_profiling():
                return dispatch.run(self._entry, self._entry.bind(args, kwargs))
            with _torch.profiled_as(self.name):
                return dispatch.run(self._entry, self._entry.bind(args, kwargs))
        if pinned := pins.current():
            kwargs[library.PINS_ARGUMENT] = pinned
        return self._overload(*args, **kwargs)

    def _call_under_dynamo(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Reading the revision, the pins and `checked` here makes Dynamo guard on them."""
        assert self._revision.isdigit()
        is_export, pinned = _torch.is_strict_export(), pins.current()
        if not is_export and validation.wants_values_checked(False):
            pinned = f"{pinned},{pins.CHECKED}".strip(",")
        args = [*map(self._as_number, self._positional, args), *args[len(self._positional) :]]
        kwargs = {name: self._as_number(name, x) for name, x in kwargs.items()}
        floats = [x for x in (*args, *kwargs.values()) if isinstance(x, float)]
        varies = not is_export and not all(map(_torch.has_static_value, floats))
        if pinned:
            kwargs[library.PINS_ARGUMENT] = pinned
        return (self._varying if varies else self._overload)(*args, **kwargs)

    def _as_number(self, name: str, x: Any) -> Any:
        if name in self._numbers and isinstance(x, torch.Tensor | numpy.ndarray | numpy.generic):
            return _torch.item_in_graph(torch.as_tensor(x))
        return x

    @property
    def routes(self) -> list[str]:
        """The kernels' names in the order in which they are tried, then `"reference"`."""
        return self._entry.routes

    def explain(self, *args: Any, target: str | None = None, **kwargs: Any) -> Decision:
        """The route of this call and the reasons, from real, meta or fake tensors.

        `target`, such as `"sm90"`, defaults to the tensors' device, and for meta tensors to this
        machine's GPU or else its CPU. Symbolic sizes are judged over their whole ranges.
        """
        entry = self._entry
        arguments = entry.bind(args, kwargs)
        arguments |= validation.plain_numbers(entry, arguments)
        validation.check_types(entry, arguments)
        sizes = [size for x in tensors_among(arguments).values() for size in x.shape]
        if any(isinstance(x, torch.SymInt) for x in (*sizes, *arguments.values())):
            return dispatch.explain(entry, arguments, target, "export")
        return dispatch.explain(entry, arguments, target, "eager")

    def kernel(
        self,
        name: str,
        *,
        requires: Iterable[Requirement] = (),
        backward: Function | Literal["autograd"] | None = None,
        saves: Iterable[str] = (),
        priority: int = 0,
        replay: bool = False,
    ) -> Callable[[F], F]:
        """Adds a route. The function takes the op's arguments by name and returns its outputs.

        An optional argument that it does not take must be at its default for it to be chosen.
        It may also take `needs_grad`, to save nothing where no backward follows.

        Args:
            requires: what must hold of a call.
            backward: takes one gradient per output, then by name what it needs kept: arguments,
                saved tensors, `<tensor>_shape`, `<tensor>_dtype` and `needs_grad`. It returns
                gradients in a dict by name, or in the order of the op's tensors. `"autograd"` says
                that the kernel is differentiable PyTorch. Without one it serves only inference.
            saves: names for the private tensors that the kernel returns after the outputs.
            priority: the highest eligible one runs; of equals, the one added last.
            replay: promises that the function and its backward read nothing that changes but their
                arguments, and have no effects but torch's calls and launches. Eager calls then
                repeat a recording of those, which is quicker than running them.
        """
        entry, requirements, saved = self._entry, tuple(requires), _names(saves)
        who = f"{entry.name}'s kernel {name!r}"
        if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name) or name == REFERENCE:
            raise DeclarationError(f"{who} needs a one-word name other than {REFERENCE!r}")
        if not all(isinstance(requirement, Requirement) for requirement in requirements):
            raise DeclarationError(f"{who}: requires must hold Requirements, such as opsreg.gpu()")
        if not (backward in (None, "autograd") or callable(backward)):
            raise DeclarationError(f"{who}: backward must be a function, 'autograd' or None")
        if clashes := set(saved) & {*entry.defaults, NEEDS_GRAD}:
            raise DeclarationError(f"{who} saves {clashes.pop()!r}, but that name is taken")
        if callable(backward) and entry.mutates:
            raise DeclarationError(f"{who} cannot have a backward, since the op works in place")
        if replay and backward == "autograd":
            raise DeclarationError(f"{who} cannot be replayed, since autograd has to see it run")

        def add(forward: F) -> F:
            takes = _arguments_taken(who, forward, entry, NEEDS_GRAD)
            keeps: tuple[str, ...] = ()
            if callable(backward):
                keeps = _parameters(backward, entry.outputs, [*takes, *saved])
                traits = [f"{tensor}_{trait}" for tensor in entry.tensors for trait in TRAITS]
                available = [*entry.defaults, *saved, *traits, NEEDS_GRAD]
                _require_known(f"the backward of {who}", keeps, available)
            for old in (k for k in entry.kernels if k.name == name):
                _require_same_origin(who, old.forward, forward)
            kernel = Kernel(
                name, forward, takes, requirements, priority, backward, keeps, saved, replay
            )
            kernels = [kernel, *(k for k in entry.kernels if k.name != name)]
            entry.kernels = tuple(sorted(kernels, key=lambda k: -k.priority))
            for declared in OPS.values():  # Another op's reference may call this one.
                declared._revise()
            return forward

        return add

    def fake(self, function: F) -> F:
        """Sets the function that checks shapes and dtypes and returns empty outputs."""
        self._entry.fake = function
        self._revise()
        return function

    def bounds(self, function: F) -> F:
        """Sets the generator of an `opsreg.Bound` for each range that ids or counts must keep to.

        They are checked where `opsreg.checked` applies, and by the loader of any package whose
        inputs reach the op.
        """
        self._entry.bounds = function
        self._revise()
        return function

    def ends(self, function: F) -> F:
        """Sets the function that limits offsets whose rows are those of no argument.

        It gives, by the offsets' names, the most at which each may end and what that is.
        """
        self._entry.ends = function
        self._revise()
        return function

    def check_values(self, function: F) -> F:
        """Sets the function for other checks of values, where `opsreg.checked` applies."""
        self._entry.check_values = function
        self._revise()
        return function

    def samples(self, function: F) -> F:
        """Sets the generator of small, awkward arguments for `opsreg.testing`.

        It is given an `opsreg.testing.Maker`, and yields tuples or dicts of arguments.
        """
        self._entry.samples = function
        return function

    def workloads(self, function: F) -> F:
        """Like `samples`, at full size and as dicts. `opsreg tune` times the kernels on them."""
        self._entry.workloads = function
        return function

    def spelling(self, function: F) -> F:
        """Adds another way to write the reference, which `opsreg.rewriting` also looks for.

        It takes arguments by name. An optional one that it does not take is at its default.
        """
        takes = _arguments_taken(f"a spelling of {self.name}", function, self._entry)
        self._entry.spellings += (Spelling(function, takes),)
        return function

    def flops(self, function: F) -> F:
        """Sets the report's estimate of a forward call's FLOPs, from its arguments' shapes.

        Without one the reference's operations are counted.
        """
        self._entry.flops = function
        return function

    def _revise(self) -> None:
        self._entry.prepared.clear()
        self._revision = str(next(_revisions))  # Dynamo would make an int dynamic.


@contextmanager
def pin(route: str, op: "Op[..., Any] | str | None" = None) -> Iterator[None]:
    """Forces a route on one op or on all, for this thread, inside a `with` block.

    A call that the route cannot run raises `RouteError` with every reason.
    """
    entries = list(ENTRIES.values()) if op is None else [find(getattr(op, "name", str(op)))]
    if not any(route in entry.routes for entry in entries):
        known = dict.fromkeys(name for entry in entries for name in entry.routes)
        raise ArgumentError(f"route is {route!r}, but must be one of {', '.join(known)}")
    # Backward stays on this thread, so that a checkpoint is recomputed by the same route.
    compiling = torch.compiler.is_dynamo_compiling()
    this_thread = nullcontext() if compiling else torch.autograd.set_multithreading_enabled(False)
    with this_thread, pins.added(route if op is None else f"{entries[0].name}={route}"):
        yield


def rewriting(
    options: Mapping[str, Any] | None = None, *, ops: "Iterable[Op[..., Any] | str] | None" = None
) -> dict[str, Any]:
    """`options` for `torch.compile`, with a pass that puts ops in place of their formulas.

    The pass follows any `pre_grad_custom_pass` that is in `options`, or else set in Inductor's
    config by now. `ops` defaults to every op with a kernel and samples that asks nothing of its
    tensors' values.
    """
    named = None if ops is None else [find(getattr(op, "name", str(op))) for op in ops]
    for entry in named or ():
        if not entry.samples or entry.mutates or not entry.outputs:
            raise ArgumentError(
                f"{entry.name} needs samples, and no work in place, to be rewritten"
            )
    return graphs.with_pre_grad_pass(
        dict(options or {}), lambda graph: rewrite(graph, "compile", named)
    )


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _parameters(function: Function, skip: int, rest: Iterable[str]) -> tuple[str, ...]:
    """The names that `function` takes after its first `skip`, with `rest` for a `**` parameter."""
    names: list[str] = []
    for parameter in list(inspect.signature(function).parameters.values())[skip:]:
        names += rest if parameter.kind is parameter.VAR_KEYWORD else [parameter.name]
    return tuple(dict.fromkeys(names))


def _arguments_taken(who: str, function: Function, entry: Entry, *more: str) -> tuple[str, ...]:
    takes = _parameters(function, 0, entry.defaults)
    _require_known(who, takes, [*entry.defaults, *more])
    for argument, default in entry.defaults.items():
        if argument not in takes and default is inspect.Parameter.empty:
            raise DeclarationError(f"{who} must take the op's argument {argument!r}")
    return takes


def _require_known(who: str, names: Iterable[str], known: Iterable[str]) -> None:
    for name in names:
        if name not in known:
            raise DeclarationError(f"{who} names {name!r}, which is not among {', '.join(known)}")


def _require_same_origin(who: str, old: Function, new: Function) -> None:
    """Running a module or a notebook cell again may replace what it declared. Nothing else may."""
    before, now = (
        (getattr(f, "__module__", ""), getattr(f, "__qualname__", "")) for f in (old, new)
    )
    if before != now:
        raise DeclarationError(
            f"{who} is already declared by {'.'.join(before)}; pick another name"
        )
