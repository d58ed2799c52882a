"""Reads the functions of a declaration, and says which line of one is wrong."""

import ast
import inspect
import linecache
import typing
from collections.abc import Callable, Collection, Iterable, Sequence
from difflib import get_close_matches
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import Tensor

from opsreg.errors import DeclarationError

Function = Callable[..., Any]

TENSOR, OPTIONAL, LIST = "Tensor", "Tensor?", "Tensor[]"
_TYPES = "Tensor, int, float, bool, str, torch.dtype, torch.device, list[Tensor] or list[int]"
_RETURNS = "Tensor, Tensor | None, list[Tensor], a fixed tuple of those, or None"


def fault(function: Any, message: str, parameter: str | None = None) -> DeclarationError:
    """An error that ends with the line of the function's `def`, or of one of its parameters."""
    function = inspect.unwrap(getattr(function, "func", function))
    if (code := getattr(function, "__code__", None)) is None:
        return DeclarationError(message)
    line = _line_of(code, parameter)
    text = linecache.getline(code.co_filename, line).strip()
    return DeclarationError(f'{message}\n  File "{code.co_filename}", line {line}\n    {text}')


def _line_of(code: Any, parameter: str | None) -> int:
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(code.co_filename))))
    except SyntaxError:  # The file has been edited since.
        return code.co_firstlineno
    for node in (node for node in nodes if isinstance(node, ast.FunctionDef)):
        if min([node.lineno, *(x.lineno for x in node.decorator_list)]) == code.co_firstlineno:
            parts = {x.arg: x for x in ast.walk(node.args) if isinstance(x, ast.arg)}
            wanted = node.returns if parameter == "return" else parts.get(parameter or "")
            return getattr(wanted, "lineno", node.lineno)
    return code.co_firstlineno


def schema_of(reference: Function, mutates: Collection[str]) -> tuple[str, tuple[str, ...]]:
    """The arguments as torch's schema spells them, and the kind of each output."""
    if not inspect.isfunction(inspect.unwrap(reference)):
        raise DeclarationError(
            f"an op's reference is {reference!r}, but must be a function in plain PyTorch; "
            "declare that first, and add this to it with op.wrap"
        )
    try:
        signature = inspect.signature(reference, eval_str=True)
    except NameError as error:
        raise fault(reference, f"an annotation cannot be read: {error}; import it") from None
    require_known("mutates", mutates, signature.parameters)
    for name, parameter in signature.parameters.items():
        if problem := _problem_of(parameter, name in mutates):
            raise fault(reference, f"{reference.__name__}'s argument {name!r} {problem}", name)
    returns = signature.return_annotation
    members = typing.get_args(returns) if typing.get_origin(returns) is tuple else ()
    kinds = () if returns is None else tuple(map(_kind, members if members[1:] else [returns]))
    if "" in kinds:
        message = f"{reference.__name__} must be annotated as returning {_RETURNS}"
        raise fault(reference, message, "return")
    return _spelt(signature.parameters.values(), mutates), kinds


def _problem_of(parameter: Parameter, is_written: bool) -> str:
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        return "must be one that can be passed by name; for many tensors take a list[Tensor]"
    if parameter.annotation is parameter.empty:
        return f"must have a type annotation, such as `{parameter.name}: Tensor`"
    trials = [
        (parameter.empty, False, f"must be a {_TYPES}; all but list[Tensor] may add `| None`"),
        (parameter.empty, is_written, "is in mutates, so must be a Tensor or a list of them"),
        (parameter.default, is_written, "must have a number, string, dtype or None as default"),
    ]
    for default, writes, problem in trials:
        try:
            _spelt([parameter.replace(default=default)], [parameter.name] * writes)
        except ValueError:
            return problem
    return ""


def _spelt(parameters: Iterable[Parameter], mutates: Collection[str]) -> str:
    """Torch would refuse to infer some of the outputs that its schemas can hold."""

    def prototype() -> None: ...

    prototype.__signature__ = Signature(list(parameters), return_annotation=None)  # type: ignore[attr-defined]
    return torch.library.infer_schema(prototype, mutates_args=mutates).rpartition(" -> ")[0]


def _kind(annotation: Any) -> str:
    members = set(typing.get_args(annotation))
    if typing.get_origin(annotation) in (list, Sequence):
        return LIST if members == {Tensor} else ""
    return TENSOR if annotation is Tensor else OPTIONAL if members == {Tensor, type(None)} else ""


def names_taken(function: Function, skip: int, rest: Iterable[str]) -> tuple[str, ...]:
    """The names that `function` takes after its first `skip`, with `rest` for a `**` parameter."""
    names: list[str] = []
    for parameter in list(inspect.signature(function).parameters.values())[skip:]:
        names += rest if parameter.kind is parameter.VAR_KEYWORD else [parameter.name]
    return tuple(dict.fromkeys(names))


def require_function(who: str, function: Any) -> None:
    if not callable(function):
        raise DeclarationError(f"{who} is {function!r}, but must be a function")


def require_takes(who: str, function: Function, *args: str, names: Iterable[str] = ()) -> None:
    """That it can be called with these arguments by position, and with those by name."""
    require_function(who, function)
    try:
        inspect.signature(function).bind(*args, **dict.fromkeys(names))
    except TypeError as error:
        form = ", ".join([*args, *names])
        raise fault(function, f"{who} must take ({form}), but {error}") from None


def require_known(
    who: str, names: Iterable[str], known: Collection[str], function: Function | None = None
) -> None:
    """`function` is the one whose parameters the names are."""
    for name in names:
        if name not in known:
            close = get_close_matches(str(name), known, 1)
            hint = f"; write {close[0]!r}" if close else ""
            message = f"{who} names {name!r}, which is not among {', '.join(known)}{hint}"
            raise fault(function, message, name)


def require_same_origin(who: str, old: Function, new: Function) -> None:
    """Running a module or a notebook cell again may replace what it declared. Nothing else may."""
    before, now = (
        (getattr(f, "__module__", ""), getattr(f, "__qualname__", "")) for f in (old, new)
    )
    if before != now:
        raise fault(old, f"{who} is already declared by {'.'.join(before)}; pick another name")
