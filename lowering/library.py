"""Registers an entry with torch's dispatcher.

The op is composite: `torch.export` keeps it as one node, while the compiler runs its body and so
sees either the reference's operations or the kernel's launches, never an opaque call.
"""

from typing import Any

import torch

from opsreg import _torch
from opsreg.errors import DeclarationError
from opsreg.lowering import dispatch
from opsreg.registry import pins
from opsreg.registry.entry import Entry, Function

PINS_ARGUMENT = "opsreg_pins"

_libraries: dict[str, torch.library.Library] = {}


def read_signature(reference: Function, mutates: tuple[str, ...]) -> tuple[dict[str, str], int]:
    """The type of each argument, and the number of outputs."""
    schema = _torch.parse_schema("op" + _infer_schema(reference, mutates))
    types = {argument.name: str(argument.real_type) for argument in schema.arguments}
    if "Tensor" not in types.values():
        raise DeclarationError(f"{reference.__name__} must take at least one Tensor")
    if any("List" in kind and "Tensor" in kind for kind in types.values()):
        raise DeclarationError(f"{reference.__name__} takes a list of tensors; name each instead")
    if any(str(output.type) != "Tensor" for output in schema.returns):
        raise DeclarationError(
            f"{reference.__name__} must return a Tensor, a fixed tuple of Tensors or None"
        )
    return types, len(schema.returns)


def register(entry: Entry) -> Any:
    """Defines `torch.ops.<namespace>.<name>`, in place of any earlier definition of ours."""
    namespace, name = entry.name.split("::")
    head, returns = _infer_schema(entry.reference, entry.mutates).rsplit(") -> ", 1)
    star = "" if len(entry.positional) < len(entry.defaults) else "*, "

    def body(*args: Any, **kwargs: Any) -> Any:
        with pins.added(kwargs.pop(PINS_ARGUMENT, "")):
            return dispatch.run(entry, entry.bind(args, kwargs))

    if entry.name in _libraries:
        _torch.unregister(_libraries.pop(entry.name))
    library = torch.library.Library(namespace, "FRAGMENT")
    try:
        library.define(
            f'{name}{head}, {star}str {PINS_ARGUMENT}="") -> {returns}',
            tags=(torch.Tag.pt2_compliant_tag,),
        )
    except RuntimeError as error:
        raise DeclarationError(f"torch cannot define {entry.name}: {error}") from error
    library.impl(name, body, "CompositeImplicitAutograd")
    _libraries[entry.name] = library
    return getattr(getattr(torch.ops, namespace), name).default


def _infer_schema(reference: Function, mutates: tuple[str, ...]) -> str:
    try:
        return torch.library.infer_schema(reference, mutates_args=mutates)
    except ValueError as error:
        raise DeclarationError(f"{reference.__name__} cannot be an op: {error}") from error
