"""What tracing assumed of the sizes beyond their ranges, as when a model compares two of them.

Torch leaves such guards out of the compiled code, which would then take the example's branch.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from opsreg.errors import PackageError

Tree = Any
"""A number, a dynamic size's name, or a list of an operation and its operands."""

_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "*": operator.mul, "/": operator.truediv, "//": operator.floordiv,
    "%": operator.mod, "**": math.pow, "==": operator.eq, "!=": operator.ne, "<": operator.lt,
    "<=": operator.le, ">": operator.gt, ">=": operator.ge, "min": min, "max": max,
    "and": lambda a, b: a and b, "or": lambda a, b: a or b,
}  # fmt: skip
_UNARY: dict[str, Callable[[Any], Any]] = {
    "not": operator.not_, "abs": abs, "floor": math.floor, "ceil": math.ceil, "trunc": math.trunc,
}  # fmt: skip
_OF_SYMPY = {
    "Add": "+", "Mul": "*", "IntTrueDiv": "/", "FloatTrueDiv": "/", "FloorDiv": "//",
    "CleanDiv": "//", "Mod": "%", "PythonMod": "%", "Pow": "**", "PowByNatural": "**",
    "FloatPow": "**", "Equality": "==", "Unequality": "!=", "StrictLessThan": "<", "LessThan": "<=",
    "StrictGreaterThan": ">", "GreaterThan": ">=", "Min": "min", "Max": "max", "And": "and",
    "Or": "or", "Not": "not", "Abs": "abs", "floor": "floor", "FloorToInt": "floor",
    "ceiling": "ceil", "CeilToInt": "ceil", "TruncToInt": "trunc", "TruncToFloat": "trunc",
}  # fmt: skip


@dataclass(frozen=True)
class Condition:
    text: str
    tree: Tree

    @classmethod
    def of(cls, guard: Any, names: Mapping[str, str]) -> Self:
        try:
            tree = _tree(guard, names)
        except KeyError as error:
            raise PackageError(
                f"the model is traced only for sizes where {guard}, which a package cannot check; "
                "make those sizes static"
            ) from error
        return cls(_spelled(tree, is_inner=False), tree)


def breach(conditions: Iterable[Condition], sizes: Mapping[str, int]) -> str | None:
    for condition in conditions:
        try:
            if _value(condition.tree, sizes):
                continue
        except (ArithmeticError, ValueError):
            pass
        given = ", ".join(f"{name} = {size}" for name, size in sorted(sizes.items()))
        return f"the model was traced for {condition.text}, but {given}"
    return None


def _tree(expression: Any, names: Mapping[str, str]) -> Tree:
    if expression.is_Symbol:
        return names[str(expression)]
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    operands, kind = [_tree(x, names) for x in expression.args], type(expression).__name__
    return operands[0] if kind == "ToFloat" else [_OF_SYMPY[kind], *operands]


def _value(tree: Tree, sizes: Mapping[str, int]) -> Any:
    if not isinstance(tree, list):
        return sizes[tree] if isinstance(tree, str) else tree
    name, operands = tree[0], (_value(x, sizes) for x in tree[1:])
    return _UNARY[name](*operands) if name in _UNARY else functools.reduce(_BINARY[name], operands)


def _spelled(tree: Tree, is_inner: bool = True) -> str:
    if not isinstance(tree, list):
        return str(tree)
    name, *operands = tree
    if name in (*_UNARY, "min", "max"):
        return f"{name}({', '.join(_spelled(x, is_inner=False) for x in operands)})"
    text = f" {name} ".join(map(_spelled, operands))
    return f"({text})" if is_inner else text
