"""Sizes and other numbers that note what a function does with them while it is recorded.

Arithmetic becomes a line of the replay, and a comparison a guard. Anything else that reads the
value, such as `int`, `hash` or `range`, becomes a guard on the value itself.
"""

import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch


class Tape(Protocol):
    def compute(self, form: str, function: Callable[..., Any], *operands: Any) -> Any: ...

    def decide(self, form: str, function: Callable[..., Any], *operands: Any) -> bool: ...

    def require(self, name: str, value: Any) -> None: ...


class Number:
    """To `isinstance` it is a plain number. Torch's bindings take it for a symbolic one."""

    def __init__(self, tape: Tape, name: str, value: Any) -> None:
        self.tape, self.name, self.value = tape, name, value
        self.is_fixed = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def fixed(self) -> Any:
        if not self.is_fixed:
            self.tape.require(self.name, self.value)
            self.is_fixed = True
        return self.value

    def __bool__(self) -> bool:
        return self != 0


class Int(Number, torch.SymInt):  # type: ignore[misc]
    def __index__(self) -> int:
        return self.fixed()


class Float(Number, torch.SymFloat):  # type: ignore[misc]
    pass


KINDS: dict[type, type[Number]] = {int: Int, float: Float}


def value_of(x: Any) -> Any:
    return x.value if isinstance(x, Number) else x


def fixed(x: Any) -> Any:
    """The plain value, which the replay then requires."""
    return x.fixed() if isinstance(x, Number) else x


def _binary(verb: str, form: str, function: Any, order: int = 1) -> Any:
    def method(self: Number, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        return getattr(self.tape, verb)(form, function, *(self, other)[::order])

    return method


def _unary(form: str, function: Any) -> Any:
    return lambda self: self.tape.compute(form, function, self)


def _fixing(name: str) -> Any:
    return lambda self, *args: getattr(self.fixed(), name)(*map(fixed, args))


_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"}
_ARITHMETIC |= {"pow": "**", "lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_READS = "int float hash repr str format round trunc floor ceil divmod rdivmod"

for _name, _sign in _ARITHMETIC.items():
    _parts = f"{{}} {_sign} {{}}", getattr(operator, f"__{_name}__")
    setattr(Number, f"__{_name}__", _binary("compute", *_parts))
    setattr(Number, f"__r{_name}__", _binary("compute", *_parts, -1))
for _name, _sign in _COMPARISONS.items():
    setattr(
        Number, f"__{_name}__", _binary("decide", f"{{}} {_sign} {{}}", getattr(operator, _name))
    )
for _name, _form in {"neg": "-{}", "pos": "+{}", "invert": "~{}", "abs": "abs({})"}.items():
    setattr(Number, f"__{_name}__", _unary(_form, getattr(operator, _name)))
for _name in *(f"__{x}__" for x in _READS.split()), "bit_length", "is_integer", "hex":
    setattr(Number, _name, _fixing(_name))
