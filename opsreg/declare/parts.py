"""Checks each part that is added to an op, where it is declared."""

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from opsreg import _torch
from opsreg.errors import DeclarationError
from opsreg.lowering.autograd import NEEDS_GRAD, TRAITS
from opsreg.registry.entry import REFERENCE, Axis, Entry
from opsreg.registry.requirements import Requirement
from opsreg.registry.signatures import (
    Function,
    fault,
    names_taken,
    require_function,
    require_known,
    require_takes,
)


def checked_options(
    entry: Entry, name: Any, requires: Any, priority: Any
) -> tuple[str, tuple[Requirement, ...]]:
    """How errors name the kernel, and its requirements."""
    if callable(name):
        raise fault(name, f'a kernel of {entry.name} needs a name first, such as "triton"')
    who = f"{entry.name}'s kernel {name!r}"
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name) or name == REFERENCE:
        raise DeclarationError(f"{who} needs a one-word name other than {REFERENCE!r}")
    requirements = tuple(requires) if isinstance(requires, Iterable) else (None,)
    if not all(isinstance(requirement, Requirement) for requirement in requirements):
        raise DeclarationError(
            f"{who}: requires must be a list of Requirements, such as [opsreg.gpu()]"
        )
    for requirement in requirements:
        require_known(f"a requirement of {who}", requirement.names, entry.defaults)
    if type(priority) is not int:
        raise DeclarationError(f"{who}: priority is {priority!r}, but must be an int")
    return who, requirements


def check_backward(entry: Entry, who: str, backward: Any, saved: Any, replay: bool) -> None:
    if _is_function_class(backward):
        raise DeclarationError(f"{who}: backward is a torch.autograd.Function; add it with op.wrap")
    if not (backward in (None, "autograd") or callable(backward)):
        raise DeclarationError(f"{who}: backward must be a function, 'autograd' or None")
    if clashes := set(saved) & {*entry.defaults, NEEDS_GRAD}:
        raise DeclarationError(f"{who} saves {clashes.pop()!r}, but that name is taken")
    if callable(backward) and entry.mutates:
        raise DeclarationError(f"{who} cannot have a backward, since the op works in place")
    if replay and backward == "autograd":
        raise DeclarationError(f"{who} cannot be replayed, since autograd has to see it run")


def arguments_taken(who: str, function: Any, entry: Entry, *more: str) -> tuple[str, ...]:
    if _is_function_class(function):
        raise DeclarationError(f"{who} is a torch.autograd.Function; add it with op.wrap")
    if hasattr(function, "arg_names"):
        raise DeclarationError(
            f"{who} is a Triton kernel, but must be a function that allocates the outputs, "
            "launches that and returns them"
        )
    require_function(who, function)
    takes = names_taken(function, 0, entry.defaults)
    require_known(who, takes, [*entry.defaults, *more], function)
    for argument, default in entry.defaults.items():
        if argument not in takes and default is inspect.Parameter.empty:
            raise fault(function, f"{who} must take the op's argument {argument!r}")
    return takes


def kept_for(
    entry: Entry, who: str, backward: Function, takes: Sequence[str], saved: Sequence[str]
) -> tuple[str, ...]:
    """What a backward takes after the gradients."""
    who, parameters = f"the backward of {who}", [*inspect.signature(backward).parameters.values()]
    gradients = [p for p in parameters[: entry.outputs] if p.kind < p.VAR_POSITIONAL]
    if len(gradients) < entry.outputs or {p.name for p in gradients} & {*saved, "ctx"}:
        form = ", ".join(f"grad_{n}" for n in range(entry.outputs))
        message = f"{who} must take one gradient for each output first; write ({form}, ...)"
        raise fault(backward, message)
    keeps = names_taken(backward, entry.outputs, [*takes, *saved])
    single = (tensor for tensor in entry.tensors if tensor not in entry.lists)
    traits = [f"{tensor}_{trait}" for tensor in single for trait in TRAITS]
    require_known(who, keeps, [*entry.defaults, *saved, *traits, NEEDS_GRAD], backward)
    return keeps


def adapted(entry: Entry, who: str, function: Any) -> tuple[Function, bool]:
    """A function that takes the op's arguments by name, and whether it may have a backward."""
    if _is_function_class(function):
        call, own, names = function.apply, function.forward, entry.defaults
        takes_context = function.setup_context is torch.autograd.Function.setup_context
        require_takes(
            f"{who}, which is passed the op's arguments in order,",
            own,
            *["ctx"] * takes_context,
            *names,
        )
        has_backward = function.backward is not torch.autograd.Function.backward
        by_position = len(names)
    elif found := _torch.custom_op(function):
        call, (own, by_position, has_backward) = function, found
    else:
        return function, True

    def forward(**arguments: Any) -> Any:
        named = [*arguments.items()]
        return call(*(x for _, x in named[:by_position]), **dict(named[by_position:]))

    forward.__module__, forward.__qualname__ = (
        own.__module__,
        getattr(own, "__qualname__", str(own)),
    )
    forward.__signature__, forward.__wrapped__ = inspect.signature(forward), own  # type: ignore[attr-defined]
    return forward, has_backward


def _is_function_class(x: Any) -> bool:
    return isinstance(x, type) and issubclass(x, torch.autograd.Function)


def checked_axis(
    entry: Entry, name: str, dims: Any, outputs: Any, count: str | None, local: Function | None
) -> Axis:
    who = f"{entry.name}'s axis {name!r}"
    if not (isinstance(dims, Mapping) and all(type(dim) is int for dim in dims.values())):
        raise DeclarationError(f"{who}: dims is {dims!r}, but must be like {{'q': 1, 'k': 1}}")
    require_known(who, dims, entry.tensors)
    integers = [argument for argument, kind in entry.types.items() if kind == "int"]
    require_known(who, [count] if count else [], integers)
    every: Any = (outputs,) * entry.outputs if isinstance(outputs, int | str) else tuple(outputs)
    if len(every) != entry.outputs or not all(type(x) is int or x == "sum" for x in every):
        raise DeclarationError(
            f"{who}: outputs is {outputs!r}, but must be a dim or 'sum', "
            f"for all of the op's {entry.outputs} outputs or for each"
        )
    if not (dims or count):
        raise DeclarationError(f"{who} must name a tensor in dims, or an integer in count")
    if local is not None:
        require_takes(f"local of {who}", local, "rank", "ranks", names=entry.defaults)
    return Axis(name, dict(dims), every, count, local)
