"""Runs a saved program's graph and guards, calling nothing but operators and arithmetic."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from opsreg import _torch
from opsreg._torch import saved

_OPERATORS = (
    "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs", "lshift",
    "rshift", "and_", "or_", "eq", "ne", "lt", "le", "gt", "ge",
)  # fmt: skip
_SYMBOLIC = "int", "float", "not", "ite", "max", "min", "sqrt", "sum"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _OPERATORS},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in _SYMBOLIC},
    **{f"math.{name}": getattr(math, name) for name in ("floor", "ceil", "trunc")},
    "torch._sym_sqrt": torch.sym_sqrt,  # type: ignore[attr-defined]
    "max": torch.sym_max,
    "min": torch.sym_min,
    "abs": abs,
    "round": round,
}
_SYNTAX: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.USub: operator.neg,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge, ast.And: operator.and_, ast.Or: operator.or_,
    ast.Not: torch.sym_not, ast.Pow: lambda base, power: base ** min(power, 64),
}  # fmt: skip
_REGIONS = {
    f"torch.ops.higher_order.{name}": name
    for name in ("wrap_with_autocast", "wrap_with_set_grad_enabled", "cond", "while_loop")
}


def obstacles(graph: Graph) -> Iterator[str]:
    """What `Interpreter` cannot run."""
    for node in graph.nodes:
        target: Any = node.target
        if isinstance(target, saved.Uncalled) and target.name not in _FUNCTIONS | _REGIONS:
            yield f"a call of {target.name.removeprefix('torch.ops.')}"
        for x in _torch.pytree.tree_leaves((node.args, node.kwargs, node.meta.get("val"))):
            if isinstance(x, saved.Unread):
                yield f"an argument of kind {x.kind.removeprefix('as_')}"
            elif isinstance(x, Graph):
                yield from obstacles(x)


class Interpreter:
    def __init__(self, place: Callable[[str], torch.device]) -> None:
        self._place = place

    def run(self, graph: Graph, *inputs: Any) -> tuple[Any, ...]:
        values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        last_user = {source: node for node in graph.nodes for source in node.all_input_nodes}
        for node in graph.nodes:
            if node.op == "call_function":
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = self._call(node, args, kwargs)
                for source in node.all_input_nodes:
                    if last_user[source] is node:
                        del values[source]
        results: Any = graph.output_node().args[0]
        return tuple(torch.fx.map_arg(results, values.__getitem__))

    def _call(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        target: Any = node.target
        if not isinstance(target, saved.Uncalled):
            return target(*args, **kwargs)
        if target.name in _FUNCTIONS:
            return _FUNCTIONS[target.name](*args)
        results = self._region(_REGIONS[target.name], *args)
        return results[0] if node.meta["one_result"] else results

    def _region(self, name: str, *args: Any) -> Sequence[Any]:
        if name == "wrap_with_set_grad_enabled":
            with torch.set_grad_enabled(args[0]):
                return self.run(*args[1:])
        if name == "wrap_with_autocast":
            with torch.autocast(self._place(args[0]).type, *args[1:4]):
                return self.run(*args[4:])
        first, second = (functools.partial(self.run, x) for x in args if isinstance(x, Graph))
        if name == "cond":
            return torch.ops.higher_order.cond(args[0], first, second, tuple(args[3]))
        carried, others = map(tuple, args[2:])
        return torch.ops.higher_order.while_loop(lambda *x: first(*x)[0], second, carried, others)


def guard(code: str, inputs: Mapping[str, Any]) -> Any:
    """The value of a guard such as `L['x'].size()[0] % 2 == 0`, where `inputs` is `L`."""

    def value(tree: ast.expr) -> Any:
        match tree:
            case ast.Constant(constant):
                return constant
            case ast.Name("L"):
                return inputs
            case ast.Subscript(whole, index):
                return value(whole)[value(index)]
            case ast.Call(function, args) if ast.unparse(function) in _FUNCTIONS:
                return _FUNCTIONS[ast.unparse(function)](*map(value, args))
            case ast.Call(ast.Attribute(x, "size" | "stride" | "storage_offset" as method), []):
                return getattr(value(x), method)()
            case ast.UnaryOp(op, x):
                return _SYNTAX[type(op)](value(x))
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]):
                return _SYNTAX[type(op)](value(a), value(b))
            case ast.BoolOp(op, operands):
                return functools.reduce(_SYNTAX[type(op)], map(value, operands))
        raise ValueError(f"its guard {code!r} cannot be read")

    return value(ast.parse(code, mode="eval").body)
