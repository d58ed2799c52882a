"""`op` makes a registry entry from a plain PyTorch function and has it lowered."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Literal, ParamSpec, TypeVar, get_args

import numpy
import torch

from opsreg import _torch
from opsreg.declare import parts
from opsreg.errors import DeclarationError
from opsreg.lowering import dispatch, library, observed, validation
from opsreg.lowering.autograd import NEEDS_GRAD
from opsreg.lowering.wrapping import obstacles
from opsreg.registry import pins, signatures
from opsreg.registry.call import tensors_among
from opsreg.registry.entry import (
    ENTRIES,
    Autocast,
    Entry,
    Kernel,
    Spelling,
)
from opsreg.registry.requirements import Requirement
from opsreg.registry.routing import Decision
from opsreg.registry.signatures import Function, fault, require_known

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
    if callable(name):
        own = getattr(name, "__name__", "my_op")
        raise fault(name, f'an op needs a name; write @opsreg.op("mylib::{own}")')
    if not isinstance(name, str) or not re.fullmatch(r"(?a)[A-Za-z_]\w*::[A-Za-z_]\w*", name):
        raise DeclarationError(f"name is {name!r}, but must be like 'mylib::my_op', in ASCII")
    if not isinstance(jagged, Mapping | None):
        raise DeclarationError(f"jagged is {jagged!r}, but must be like {{'offsets': ('q', 'k')}}")
    if autocast not in get_args(Autocast):
        raise DeclarationError(f"autocast is {autocast!r}, but must be in {get_args(Autocast)}")
    written, kept = _names(mutates), _names(keep_dtype)
    divided = {offsets: _names(rows) for offsets, rows in (jagged or {}).items()}

    def declare(reference: Callable[P, R]) -> Op[P, R]:
        schema, returns = signatures.schema_of(reference, written)
        entry = Entry(name, reference, schema, returns, written, autocast, kept, divided, dropout)
        if not any(kind in ("Tensor", "List[Tensor]") for kind in entry.types.values()):
            raise fault(reference, f"{reference.__name__} must take at least one Tensor")
        require_known(name, kept, entry.tensors)
        single = [tensor for tensor in entry.tensors if tensor not in entry.lists]
        require_known(name, [*divided, *sum(divided.values(), ())], single)
        require_known(name, [dropout] if dropout else [], entry.defaults)
        if name in ENTRIES:
            signatures.require_same_origin(f"the op {name}", ENTRIES[name].reference, reference)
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
            with observed.profiled(self._entry, arguments := self._entry.bind(args, kwargs)):
                return dispatch.run(self._entry, arguments)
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
        made_of_ops: bool = False,
        checks_offsets: bool = False,
    ) -> Callable[[F], F]:
        """Adds a route. The function takes the op's arguments by name and returns its outputs.

        An optional argument that it does not take must be at its default for it to be chosen.
        It may also take `needs_grad`, to save nothing where no backward follows.

        Args:
            requires: what must hold of a call.
            backward: takes one gradient per output, then by name what it needs kept: arguments,
                saved tensors, `<tensor>_shape`, `<tensor>_dtype` and `needs_grad`. It returns
                gradients in a dict by name, or in the order of the op's tensors. If it is an op,
                second derivatives take its routes. `"autograd"` says that the kernel is
                differentiable PyTorch. Without one it serves only inference.
            saves: names for the private tensors that the kernel returns after the outputs.
            priority: the highest eligible one runs; of equals, the one added last.
            replay: promises that the function and its backward read nothing that changes but their
                arguments, and have no effects but torch's calls and launches. Eager calls then
                repeat a recording of those, which is quicker than running them.
            made_of_ops: says that the backward calls only ops and differentiable PyTorch, so that
                higher derivatives take those routes. Its `needs_grad` then has the keys of a list's
                members too, such as `"factors[1]"`, and only what this pass of autograd asks for.
            checks_offsets: promises that the function itself fills its outputs with NaN if any
                offsets fall or overrun, which spares the launch that does so.
        """
        entry, saved = self._entry, _names(saves)
        who, requirements = parts.checked_options(entry, name, requires, priority)
        parts.check_backward(entry, who, backward, saved, replay)

        def add(forward: F) -> F:
            takes = parts.arguments_taken(who, forward, entry, NEEDS_GRAD)
            keeps = parts.kept_for(entry, who, backward, takes, saved) if callable(backward) else ()
            is_op = isinstance(backward, Op) or (made_of_ops and callable(backward))
            own = name, forward, takes, requirements, priority, backward, keeps, saved, replay
            self._add(who, Kernel(*own, backward_is_op=is_op, checks_offsets=checks_offsets))
            return forward

        return add

    def wrap(
        self,
        name: str,
        function: Any,
        *,
        requires: Iterable[Requirement] = (),
        priority: int = 0,
        differentiable: bool | None = None,
        opaque: bool = False,
    ) -> None:
        """Adds a route from code that exists, with its own backward and with no change to it.

        It gets a copy of any tensor that it would overwrite. The compiler traces it if it can, and
        else calls it as it is. A package then takes the next route.

        Args:
            function: a `torch.autograd.Function` or a custom op, which is passed the op's arguments
                in order, or any function that takes them by name.
            differentiable: False if it serves only inference. By default it is True, except of a
                `Function` or a `custom_op` that has no backward.
            opaque: keeps the compiler from even trying it on fake tensors, as code needs that
                keeps tensors in a cache of its own.
        """
        entry = self._entry
        who, requirements = parts.checked_options(entry, name, requires, priority)
        forward, has_backward = parts.adapted(entry, who, function)
        takes = parts.arguments_taken(who, forward, entry)
        has_backward = has_backward if differentiable is None else differentiable
        backward: Any = "autograd" if has_backward and not entry.mutates else None
        requirements += (obstacles.packageable(entry, name),)
        own = name, forward, takes, requirements, priority, backward
        self._add(who, Kernel(*own, is_wrapped=True, is_opaque=opaque))

    def _add(self, who: str, kernel: Kernel) -> None:
        entry = self._entry
        for old in (k for k in entry.kernels if k.name == kernel.name):
            signatures.require_same_origin(who, old.forward, kernel.forward)
        every = [kernel, *(k for k in entry.kernels if k.name != kernel.name)]
        entry.kernels = tuple(sorted(every, key=lambda k: -k.priority))
        for declared in OPS.values():  # Another op's reference may call this one.
            declared._revise()

    def shard(
        self,
        axis: str,
        dims: Mapping[str, int],
        *,
        outputs: int | Literal["sum"] | Sequence[int | Literal["sum"]] = (),
        count: str | None = None,
        local: Function | None = None,
    ) -> None:
        """Declares an axis along which ranks may divide the work, for `DTensor`s.

        Args:
            axis: its name, such as `"heads"`.
            dims: where each tensor has it. Every rank gets the whole of the others.
            outputs: where each output has it, or `"sum"` if the ranks' results add up. One value
                stands for all outputs.
            count: an integer argument that is its size, and so is divided too.
            local: takes `rank` and `ranks`, then that rank's arguments by name, and returns a dict
                of those that must change further, such as indices into the axis.
        """
        entry = self._entry
        own = parts.checked_axis(entry, axis, dims, outputs, count, local)
        entry.axes = (*(other for other in entry.axes if other.name != axis), own)
        self._revise()

    def shard_as_reference(self) -> None:
        """Has sharded `DTensor`s take the reference, whose own ops then divide the work."""
        self._entry.shards_as_reference = True
        self._revise()

    def fake(self, function: F) -> F:
        """Sets the function that checks shapes and dtypes and returns empty outputs."""
        return self._set("fake", function)

    def bounds(self, function: F) -> F:
        """Sets the generator of an `opsreg.Bound` for each range that ids or counts must keep to.

        They are checked where `opsreg.checked` applies, and by the loader of any package whose
        inputs reach the op.
        """
        return self._set("bounds", function)

    def ends(self, function: F) -> F:
        """Sets the function that limits offsets whose rows are those of no argument.

        It gives, by the offsets' names, the most at which each may end and what that is.
        """
        return self._set("ends", function)

    def check_values(self, function: F) -> F:
        """Sets the function for other checks of values, where `opsreg.checked` applies."""
        return self._set("check_values", function)

    def samples(self, function: F) -> F:
        """Sets the generator of small, awkward arguments for `opsreg.testing`.

        It is given an `opsreg.testing.Maker`, and yields tuples or dicts of arguments.
        """
        signatures.require_takes(f"{self.name}'s samples", function, "make")
        self._entry.samples = function
        return function

    def workloads(self, function: F) -> F:
        """Like `samples`, at full size. `opsreg tune` and `bench` time them."""
        signatures.require_takes(f"{self.name}'s workloads", function, "make")
        self._entry.workloads = function
        return function

    def spelling(self, function: F) -> F:
        """Adds another way to write the reference, which `opsreg.rewriting` also looks for.

        It takes arguments by name. An optional one that it does not take is at its default.
        """
        takes = parts.arguments_taken(f"a spelling of {self.name}", function, self._entry)
        self._entry.spellings += (Spelling(function, takes),)
        return function

    def flops(self, function: F) -> F:
        """Sets a forward call's FLOPs, from its arguments' shapes, for `FlopCounterMode` and us.

        Without one the reference's operations are counted.
        """
        return self._set("flops", function)

    def _set(self, slot: str, function: F) -> F:
        who = f"{self.name}'s {slot}"
        signatures.require_takes(who, function, names=self._entry.defaults)
        setattr(self._entry, slot, function)
        self._revise()
        return function

    def _revise(self) -> None:
        self._entry.prepared.clear()
        self._revision = str(next(_revisions))  # Dynamo would make an int dynamic.


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
