"""Lists of tensors among a call's arguments.

Inside opsreg each tensor has a key of its own, such as `factors[0]`, so that no code but this has
to look into lists. An author's functions are given the lists again.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Members:
    """In place of a list, whose members follow under their own keys."""

    count: int

    def keys(self, name: str) -> list[str]:
        return [f"{name}[{n}]" for n in range(self.count)]


def flattened(arguments: Mapping[str, Any], lists: Iterable[str]) -> dict[str, Any]:
    flat = {}
    for name, x in arguments.items():
        flat[name] = x
        if name in lists and isinstance(x, list | tuple):
            flat[name] = members = Members(len(x))
            flat.update(zip(members.keys(name), x, strict=True))
    return flat


def nested(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value(arguments, name) for name in arguments if name == owner(name)}


def value(arguments: Mapping[str, Any], name: str) -> Any:
    x = arguments[name]
    return [arguments[key] for key in x.keys(name)] if isinstance(x, Members) else x


def owner(key: str) -> str:
    """The name of the argument."""
    return key.partition("[")[0]
