"""Refuses bad arguments before any route sees them."""

import numbers
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import Parameter
from typing import Any

import torch

from opsreg.errors import ArgumentError, DeclarationError
from opsreg.registry.call import Arguments, dtype_name, tensors_among
from opsreg.registry.entry import Bound, Entry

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


class _State(threading.local):
    checked: bool | None = {"1": True, "0": False}.get(os.environ.get("OPSREG_CHECK", ""))


_state = _State()


@contextmanager
def checked(enabled: bool = True) -> Iterator[None]:
    """Makes eager calls check the values of offsets and counts, which waits for the GPU.

    By default only calls on CPU tensors are checked. `OPSREG_CHECK=1` or `0` sets this for a
    whole process.
    """
    before, _state.checked = _state.checked, enabled
    try:
        yield
    finally:
        _state.checked = before


def check_types(entry: Entry, arguments: Arguments) -> None:
    for name, kind in entry.types.items():
        value = arguments[name]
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
    first = next(iter(tensors))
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


def fake_outputs(entry: Entry, arguments: Arguments) -> tuple[torch.Tensor, ...]:
    """Checks shapes and dtypes by the op's fake, or without one by its reference on no data."""
    with torch.no_grad():
        if entry.fake is not None:
            with _naming(entry):
                return as_tuple(entry.fake(**arguments))
        try:
            return as_tuple(entry.reference(**stand_ins(arguments, "meta")))
        except (RuntimeError, IndexError) as error:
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


def check_results(who: str, results: Any, expected: list[tuple[torch.Size, torch.dtype]]) -> None:
    for index, (x, (shape, dtype)) in enumerate(zip(as_tuple(results), expected, strict=True)):
        if x.shape != shape or x.dtype != dtype:
            raise DeclarationError(
                f"{who} returned {_summary(x)} as output {index}, "
                f"but the op gives {dtype_name(dtype)}{list(shape)}"
            )


def wants_values_checked(on_cpu: bool) -> bool:
    return on_cpu if _state.checked is None else _state.checked


def check_values(entry: Entry, arguments: Arguments) -> None:
    with _naming(entry):
        for name, owners in entry.jagged.items():
            if arguments[name] is not None:
                _check_offsets(name, arguments, owners)
        for bound in entry.bounds(**arguments) if entry.bounds else ():
            check_bound(bound)
        if entry.check_values is not None:
            entry.check_values(**arguments)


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


def _check_offsets(name: str, arguments: Arguments, owners: tuple[str, ...]) -> None:
    offsets = arguments[name]
    falls = torch.diff(offsets, prepend=offsets.new_zeros(1)) < 0
    if falls.any():
        at = int(falls.nonzero()[0])
        raise ArgumentError(
            f"{name}[{at}] is {int(offsets[at])}, but offsets must not be negative or fall"
        )
    end = int(offsets[-1])
    for owner in owners:
        rows = arguments[owner]
        if rows is not None and rows.ndim > 0 and end > rows.shape[0]:
            raise ArgumentError(f"{name} ends at {end}, but {owner} has {rows.shape[0]} rows")


def _summary(x: torch.Tensor) -> str:
    return f"{dtype_name(x.dtype)}{list(x.shape)}"


@contextmanager
def _naming(entry: Entry) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        error.args = (f"{entry.name}: {error}",)
        raise
