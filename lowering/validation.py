"""Refuses bad arguments before any route sees them."""

import math
import numbers
import operator
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import Parameter
from typing import Any

import numpy
import torch

from opsreg import _torch
from opsreg._torch import dynamic
from opsreg.errors import ArgumentError
from opsreg.registry import lists
from opsreg.registry.call import Arguments, dtype_name, tensors_among
from opsreg.registry.entry import Bound, Entry, Kernel
from opsreg.registry.signatures import LIST, OPTIONAL, TENSOR, Function, fault

_PYTHON_TYPES: dict[str, Any] = {
    "Tensor": torch.Tensor,
    "int": (numbers.Integral, torch.SymInt),
    "float": (numbers.Real, torch.SymFloat, torch.SymInt),
    "bool": (bool, torch.SymBool),
    "number": (numbers.Number, torch.SymInt, torch.SymFloat, torch.SymBool),
    "str": str,
    "ScalarType": torch.dtype,
    "Device": (torch.device, str),
}
_OUTPUTS = {TENSOR: "Tensor", OPTIONAL: "Optional[Tensor]", LIST: "List[Tensor]"}

_FROM_ENVIRONMENT = {"1": True, "0": False}.get(os.environ.get("OPSREG_CHECK", ""))
_local = threading.local()  # Not a subclass: Dynamo does not guard class attributes on 2.11.


@contextmanager
def checked(enabled: bool = True) -> Iterator[None]:
    """Makes eager and compiled calls check the values of offsets and counts, which waits.

    By default only eager calls on CPU tensors are checked. `OPSREG_CHECK=1` or `0` sets this for a
    whole process.
    """
    before, _local.checked = getattr(_local, "checked", _FROM_ENVIRONMENT), enabled
    try:
        yield
    finally:
        _local.checked = before


def plain_numbers(entry: Entry, arguments: Arguments) -> dict[str, Any]:
    """Python's numbers, for the arguments that have NumPy's or a tensor of one element."""

    def plain(x: Any, name: str) -> Any:
        if isinstance(x, list | tuple):
            items = [plain(item, name) for item in x]
            return x if all(map(operator.is_, items, x)) else items
        if not isinstance(x, torch.Tensor | numpy.generic | numpy.ndarray):
            return x
        if math.prod(x.shape) != 1 or getattr(x, "requires_grad", False):
            raise ArgumentError(
                f"{entry.name}: {name} has several elements or needs a gradient, "
                f"but must be {entry.types[name]}"
            )
        return x.item()

    given = {name: plain(arguments[name], name) for name in entry.numbers}
    return {name: x for name, x in given.items() if x is not arguments[name]}


def check_types(entry: Entry, arguments: Arguments) -> None:
    for name, kind in entry.types.items():
        value = lists.value(arguments, name)
        if value is Parameter.empty:
            raise TypeError(f"{entry.name}: missing a required argument: {name!r}")
        if not _is_of_kind(value, kind):
            got = type(value).__name__
            raise ArgumentError(f"{entry.name}: {name} is of type {got}, but must be {kind}")


def _is_of_kind(value: Any, kind: str) -> bool:
    outer, _, inner = kind.removesuffix("]").partition("[")
    if outer == "Optional":
        return value is None or _is_of_kind(value, inner)
    if outer == "List":
        return isinstance(value, list | tuple) and all(_is_of_kind(x, inner) for x in value)
    return isinstance(value, _PYTHON_TYPES.get(kind, object))


def common_device(entry: Entry, arguments: Arguments) -> torch.device:
    tensors = tensors_among(arguments)
    if (first := next(iter(tensors), None)) is None:
        raise ArgumentError(f"{entry.name}: {', '.join(entry.tensors)} must hold some tensor")
    device = tensors[first].device
    for name, x in tensors.items():
        if x.layout != torch.strided or x.is_nested:
            raise ArgumentError(f"{entry.name}: {name} is sparse or nested, but must be dense")
        if x.device != device:
            raise ArgumentError(
                f"{entry.name}: {name} is on {x.device} and {first} on {device}, "
                "but all tensors must be on one device"
            )
    return device


def fake_outputs(entry: Entry, arguments: Arguments) -> tuple[Any, ...]:
    """Checks shapes and dtypes by the op's fake, or without one by its reference on no data."""
    with torch.no_grad():
        if entry.fake is not None:
            with _naming(entry):
                return outputs_of(entry, entry.call(entry.fake, arguments))
        try:
            try:
                return outputs_of(entry, entry.call(entry.reference, stand_ins(arguments, "meta")))
            except (RuntimeError, NotImplementedError):  # A size may depend on data.
                if _torch.tracer_active():
                    raise
                with dynamic.symbolic_sizes():
                    return outputs_of(entry, entry.call(entry.reference, stand_ins(arguments)))
        except (RuntimeError, IndexError) as error:
            if dynamic.needs_values(error):
                raise
            tensors = tensors_among(arguments)
            given = ", ".join(f"{name} {_summary(x)}" for name, x in tensors.items())
            raise ArgumentError(f"{entry.name}: the reference refuses {given}: {error}") from error


def stand_ins(arguments: Arguments, device: str | torch.device | None = None) -> Arguments:
    """The arguments, with an empty tensor of the same layout for each tensor."""
    empty = {
        name: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device or x.device)
        for name, x in tensors_among(arguments).items()
    }
    return {**arguments, **empty}


def check_kinds(entry: Entry, who: str, function: Function, results: Any) -> None:
    """That they are what the op's annotation says."""
    outputs, kinds = outputs_of(entry, results), entry.returns
    if len(outputs) != len(kinds) or not all(map(_is_of_kind, outputs, map(_OUTPUTS.get, kinds))):  # type: ignore[arg-type]
        got = ", ".join(type(x).__name__ for x in outputs)
        due = ", ".join(_OUTPUTS[kind] for kind in kinds)
        raise fault(function, f"{who} returned ({got}), but the op's annotation says ({due})")


def check_results(entry: Entry, arguments: Arguments, kernel: Kernel, results: Any) -> None:
    """That a kernel gave the shapes and dtypes of the fake, where those do not depend on data."""
    who = f"{entry.name}'s kernel {kernel.name!r}"
    check_kinds(entry, who, kernel.forward, results)
    outputs, expected = outputs_of(entry, results), fake_outputs(entry, arguments)
    if entry.fake:
        check_kinds(entry, f"{entry.name}'s fake", entry.fake, as_result(entry, expected))
    if all(map(_is_like, outputs, expected)):
        return
    for index, pair in enumerate(zip(outputs, symbolic_outputs(entry, arguments), strict=True)):
        if not _is_like(*pair):
            got, due = map(_summary, pair)
            message = f"{who} returned {got} as output {index}, but the op gives {due}"
            raise fault(kernel.forward, message)


def symbolic_outputs(entry: Entry, arguments: Arguments) -> tuple[Any, ...]:
    """The fake's for real tensors, with a symbol for each size that depends on data."""
    with dynamic.symbolic_sizes():
        return fake_outputs(entry, stand_ins(arguments))


def _is_like(x: Any, due: Any) -> bool:
    if isinstance(x, list | tuple):
        return len(x) == len(due) and all(map(_is_like, x, due))
    if x is None or due is None:
        return x is due
    pairs = zip(x.shape, due.shape, strict=False)
    same = all(_torch.is_symbolic(wanted) or size == wanted for size, wanted in pairs)
    return same and (x.ndim, x.dtype) == (due.ndim, due.dtype)


def wants_values_checked(on_cpu: bool) -> bool:
    wanted = getattr(_local, "checked", _FROM_ENVIRONMENT)
    return on_cpu if wanted is None else wanted


def check_values(entry: Entry, arguments: Arguments) -> None:
    with _naming(entry):
        for name, limits in entry.offsets_in(arguments).items():
            _check_offsets(name, arguments[name], limits)
        for bound in entry.call(entry.bounds, arguments) if entry.bounds else ():
            check_bound(bound)
        if entry.check_values is not None:
            entry.call(entry.check_values, arguments)


def check_bound(bound: Bound) -> None:
    """Reads the values, so on a GPU it waits."""
    name, values, most, what, least = bound
    if values is not None and (outside := (values < least) | (values > most)).any():
        at = tuple(outside.nonzero()[0].tolist())
        most = int(most.expand_as(outside)[at]) if isinstance(most, torch.Tensor) else most
        need = f"{what}, {most}" if least == most != 0 else f"{least} to {what}, {most}"
        raise ArgumentError(f"{name}{list(at) or ''} is {int(values[at])}, but must be {need}")


def as_tuple(results: Any) -> tuple[Any, ...]:
    if isinstance(results, (tuple, list)):  # Unlike a union, this is not built on each call.
        return tuple(results)
    return () if results is None else (results,)


def outputs_of(entry: Entry, results: Any) -> tuple[Any, ...]:
    """One for each of the op's outputs, be that a tensor, None or a list."""
    is_whole = entry.outputs == 1 and entry.returns[0] != TENSOR
    return (results,) if is_whole else as_tuple(results)


def as_result(entry: Entry, outputs: tuple[Any, ...]) -> Any:
    return outputs[0] if entry.outputs == 1 == len(outputs) else outputs or None


def _check_offsets(name: str, offsets: torch.Tensor, limits: list[tuple[Any, str]]) -> None:
    falls = torch.diff(offsets, prepend=offsets.new_zeros(1)) < 0
    if falls.any():
        at = int(falls.nonzero()[0])
        raise ArgumentError(
            f"{name}[{at}] is {int(offsets[at])}, but offsets must not be negative or fall"
        )
    for most, what in limits if len(offsets) else ():
        if (end := int(offsets[-1])) > most:
            raise ArgumentError(f"{name} ends at {end}, but must end within {what}, {most}")


def _summary(x: Any) -> str:
    if isinstance(x, list | tuple):
        return f"[{', '.join(map(_summary, x))}]"
    return "None" if x is None else f"{dtype_name(x.dtype)}{list(x.shape)}"


@contextmanager
def _naming(entry: Entry) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        error.args = (f"{entry.name}: {error}",)
        raise
