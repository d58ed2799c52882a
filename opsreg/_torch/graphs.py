"""Torch's private APIs for reading graphs and the ATen calls behind them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["FakeTensor", "FakeTensorMode", "TorchDispatchMode"]

_ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
_EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast

no_torch_function = torch._C.DisableTorchFunction


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [x for x in torch.utils._pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def fake_mode_of(graph: torch.fx.Graph) -> FakeTensorMode | None:
    tensors = (x for node in graph.nodes for x in tensors_in(value(node)))
    return next((x.fake_mode for x in tensors if isinstance(x, FakeTensor)), None)


def value(node: torch.fx.Node) -> Any:
    """The fake result of a node of Dynamo's or of export's."""
    return node.meta.get("example_value", node.meta.get("val"))


def storage(x: torch.Tensor) -> int:
    while torch._C._functorch.is_functorch_wrapped_tensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    return x.untyped_storage()._cdata if x.layout == torch.strided else id(x)


def named_arguments(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of an operator, with its defaults."""
    return {
        a.name: args[n] if n < len(args) else kwargs.get(a.name, a.default_value)
        for n, a in enumerate(function._schema.arguments)
    }


def written(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator writes to."""
    if not function._schema.is_mutable:
        return []
    given = named_arguments(function, args, kwargs)
    found = [given[a.name] for a in function._schema.arguments if a.is_write]
    return [x for x in torch.utils._pytree.tree_leaves(found) if x is not None]


def written_storages(graph: torch.fx.Graph) -> set[int]:
    """Of the fake tensors that the graph or its subgraphs write to."""
    found: set[int] = set()
    for node in graph.nodes:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value)
        if isinstance(node.target, torch._ops.OpOverload):
            found |= set(map(storage, written(node.target, args, kwargs)))
        for at, inner in subgraphs(node).items():
            inside, owns = written_storages(inner), inner.find_nodes(op="placeholder")
            operands = torch.utils._pytree.tree_leaves(args[at + 1 :])
            for outer, own in zip(operands[::-1], map(value, owns[::-1]), strict=False):
                if torch.is_tensor(outer) and torch.is_tensor(own) and storage(own) in inside:
                    found.add(storage(outer))
            found |= inside
    return found


def subgraphs(node: torch.fx.Node) -> dict[int, torch.fx.Graph]:
    """By their place among the node's arguments."""
    found: dict[int, torch.fx.Graph] = {}
    for at, x in enumerate(node.args):
        if isinstance(x, torch.fx.Node) and x.op == "get_attr":
            x = getattr(getattr(node.graph.owning_module, str(x.target), None), "graph", None)
        if isinstance(x, torch.fx.Graph):
            found[at] = x
    return found


def bare_name(function: Any) -> str:
    """`aten::add`, for any of its overloads."""
    return function._schema.name


def output_count(function: Any) -> int:
    return len(function._schema.returns)


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def namespace(target: Any) -> str | None:
    """An operator's, and None for any other function."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return target._qualified_op_name.partition("::")[0]
    return target.namespace if isinstance(target, torch._ops.OpOverload) else None


def without_guards(mode: FakeTensorMode) -> AbstractContextManager[Any]:
    return mode.shape_env.suppress_guards() if mode.shape_env else nullcontext()


def with_symbolic_composites() -> AbstractContextManager[Any]:
    """Without it, torch 2.11's `linear` refuses symbolic sizes in more than two axes."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


@functools.lru_cache(maxsize=4096)
def cancelled(expression: Any) -> Any:
    """With exact divisions made. Torch leaves N² // N where it unflattens a square."""
    import sympy
    from torch.utils._sympy.functions import FloorDiv

    if not expression.has(FloorDiv):
        return expression
    parts = [cancelled(part) for part in expression.args]
    if isinstance(expression, FloorDiv):
        quotient = sympy.cancel(parts[0] / parts[1])
        if sympy.denom(sympy.together(quotient)) == 1:
            return quotient
    return expression.func(*parts)


def divisors(expression: Any) -> set[Any]:
    """What computing that size divides by."""
    from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod

    return {part.args[1] for part in expression.atoms(FloorDiv, Mod, PythonMod)}


@contextmanager
def uncached_casts() -> Iterator[None]:
    """Autocast would keep its casts of parameters, and make them with gradients on."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


@contextmanager
def following_modes() -> Iterator[Callable[[torch.fx.Node], bool]]:
    """Gives a function that obeys a node if it switches autocast or gradients, and says so."""
    entered: dict[Any, Any] = {}

    def obey(node: torch.fx.Node) -> bool:
        if node.target is _ENTER_AUTOCAST:
            entered[node] = _ENTER_AUTOCAST(*node.args[:3], False)
        elif node.target is _EXIT_AUTOCAST and node.args[0] in entered:
            _EXIT_AUTOCAST(entered.pop(node.args[0]))
        elif node.target is torch._C._set_grad_enabled:
            torch.set_grad_enabled(bool(node.args[0]))
        else:
            return False
        return True

    with torch.set_grad_enabled(torch.is_grad_enabled()):
        try:
            yield obey
        finally:
            for mode in reversed(entered.values()):
                _EXIT_AUTOCAST(mode)


class _Passes:
    def __init__(self, passes: list[Callable[[torch.fx.Graph], None]]) -> None:
        self._passes = passes

    def __call__(self, graph: torch.fx.Graph) -> None:
        for graph_pass in self._passes:
            graph_pass(graph)

    def __reduce__(self) -> tuple[Any, ...]:
        """Torch 2.11 pickles it into cache keys, which already hold the graph that it left."""
        return str, ("opsreg's rewriting",)

    def __deepcopy__(self, memo: Any) -> "_Passes":
        return self


def with_pre_grad_pass(
    options: dict[str, Any], graph_pass: Callable[[torch.fx.Graph], None]
) -> dict[str, Any]:
    """Inductor's options, with `graph_pass` after the user's own and before any cache is read."""
    from torch._inductor import config

    users = options.get("pre_grad_custom_pass", config.pre_grad_custom_pass)

    passes = [*(users if isinstance(users, Sequence) else [users] if users else []), graph_pass]
    early = {"pre_grad_pass_timing": "early"} if hasattr(config, "pre_grad_pass_timing") else {}
    return options | early | {"pre_grad_custom_pass": _Passes(passes)}


def makes_new_values(operator: Any) -> bool:
    """Whether its results are in memory of their own, and computed."""
    is_aliased = any(x.alias_info is not None for x in operator._schema.returns)
    is_copy = any(word in operator.name() for word in ("empty", "zeros", "ones", "full", "clone"))
    return not (is_aliased or is_copy or "_unsafe_view" in operator.name())


def where_it_runs(function: Any, arguments: dict[str, Any]) -> Callable[[list[Any]], bool]:
    """A test of other sizes, under which `function` goes the same way as it does on these.

    It takes each tensor's sizes and each number, in order.
    """
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    shape_env, symbols = ShapeEnv(duck_shape=False), list[Any]()

    def symbolic(x: Any, create: Any = shape_env.create_unspecified_symbol) -> Any:
        if isinstance(x, torch.Tensor):
            sizes = [symbolic(size, shape_env.create_symbol) for size in x.shape]
            return torch.empty(sizes, dtype=x.dtype, device="meta")
        if type(x) not in (int, float):
            return x
        source = ConstantSource(f"size{len(symbols)}")
        wrap: Any = shape_env.create_symintnode if type(x) is int else shape_env.create_symfloatnode
        symbols.append(wrap(create(x, source, DimDynamic.DYNAMIC), hint=x, source=source))
        return symbols[-1]

    try:
        with FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True), torch.no_grad():
            function({name: symbolic(x) for name, x in arguments.items()})
        code = shape_env.produce_guards_expression(symbols, ignore_static=False) or "True"
    except Exception:  # It needs plain numbers.
        code = "False"
    return lambda sizes: shape_env.evaluate_guards_expression(code, sizes)
