"""Registers an entry with torch's dispatcher.

The op is composite: `torch.export` keeps it as one node, while the compiler runs its body and so
sees either the reference's operations or the kernel's launches, never an opaque call.
"""

import re
from typing import Any

import torch

from opsreg import _torch
from opsreg._torch import compiling
from opsreg.errors import DeclarationError
from opsreg.lowering import dispatch
from opsreg.registry import pins
from opsreg.registry.entry import Entry, Function

PINS_ARGUMENT = "opsreg_pins"

_FLOAT = re.compile(r"(?:(?<=\()|(?<=, ))float(?=\?? )")
_libraries: dict[str, tuple[torch.library.Library, ...]] = {}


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


def register(entry: Entry) -> tuple[Any, Any]:
    """Defines `torch.ops.<namespace>.<name>`, in place of any earlier definition of ours.

    Gives it, and a private twin for floats that vary, which torch's `float` would fix.
    """
    namespace, name = entry.name.split("::")
    head, returns = _infer_schema(entry.reference, entry.mutates).rsplit(") -> ", 1)
    star = "" if len(entry.positional) < len(entry.defaults) else "*, "

    def body(*args: Any, **kwargs: Any) -> Any:
        with pins.added(kwargs.pop(PINS_ARGUMENT, "")):
            return dispatch.run(entry, entry.bind(args, kwargs))

    compiling.hide_from_dynamo(body)
    for old in _libraries.pop(entry.name, ()):
        _torch.unregister(old)
    library, private = (torch.library.Library(x, "FRAGMENT") for x in (namespace, "opsreg_private"))
    schema = f'{head}, {star}str {PINS_ARGUMENT}="") -> {returns}'
    twin = f"{namespace}__{name}"
    for owner, own, text in (library, name, schema), (private, twin, _FLOAT.sub("Scalar", schema)):
        try:
            owner.define(own + text, tags=(torch.Tag.pt2_compliant_tag,))
        except RuntimeError as error:
            raise DeclarationError(f"torch cannot define {entry.name}: {error}") from error
        owner.impl(own, body, "CompositeImplicitAutograd")
    _libraries[entry.name] = library, private
    public = getattr(getattr(torch.ops, namespace), name)
    return public.default, getattr(torch.ops.opsreg_private, twin).default


def _infer_schema(reference: Function, mutates: tuple[str, ...]) -> str:
    try:
        return torch.library.infer_schema(reference, mutates_args=mutates)
    except ValueError as error:
        raise DeclarationError(f"{reference.__name__} cannot be an op: {error}") from error
