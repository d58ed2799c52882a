"""Registers an entry with torch's dispatcher.

The op is composite: `torch.export` keeps it as one node, while the compiler runs its body and so
sees the reference's operations or the kernel's launches.
"""

import re
from typing import Any

import torch

from opsreg import _torch
from opsreg._torch import compiling
from opsreg.errors import DeclarationError
from opsreg.lowering import dispatch
from opsreg.registry import pins
from opsreg.registry.entry import Entry

PINS_ARGUMENT = "opsreg_pins"

_FLOAT = re.compile(r"(?:(?<=\()|(?<=, ))float(?=\?? )")
_libraries: dict[str, tuple[torch.library.Library, ...]] = {}


def register(entry: Entry) -> tuple[Any, Any]:
    """Defines `torch.ops.<namespace>.<name>`, in place of any earlier definition of ours.

    Gives it, and a private twin for floats that vary, which torch's `float` would fix.
    """
    namespace, name = entry.name.split("::")
    star = "" if len(entry.positional) < len(entry.defaults) else "*, "

    def body(*args: Any, **kwargs: Any) -> Any:
        with pins.added(kwargs.pop(PINS_ARGUMENT, "")):
            return dispatch.run(entry, entry.bind(args, kwargs))

    compiling.hide_from_dynamo(body)
    for old in _libraries.pop(entry.name, ()):
        _torch.unregister(old)
    library, private = (torch.library.Library(x, "FRAGMENT") for x in (namespace, "opsreg_private"))
    schema = f'{entry.schema[:-1]}, {star}str {PINS_ARGUMENT}="") -> ({", ".join(entry.returns)})'
    twin = f"{namespace}__{name}"
    for owner, own, text in (library, name, schema), (private, twin, _FLOAT.sub("Scalar", schema)):
        try:
            owner.define(own + text, tags=(torch.Tag.pt2_compliant_tag,))
        except RuntimeError as error:
            raise DeclarationError(f"torch cannot define {entry.name}: {error}") from error
        owner.impl(own, body, "CompositeImplicitAutograd")
    _libraries[entry.name] = library, private
    return entry.operator, getattr(torch.ops.opsreg_private, twin).default
