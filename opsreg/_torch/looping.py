"""Torch's private API for a loop inside a graph, which the public one offers only under Dynamo."""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor

from opsreg import _torch


def repeat(count: Tensor, body: Callable[..., Any], carried: Any, given: Any) -> Any:
    """`carried = body(step, carried, given)` for each step below `count`.

    Both are pytrees, and `body` may use no other tensors. It has no gradient.
    """
    if not _torch.tracer_active():
        for step in torch.arange(int(count), device=count.device):
            carried = body(step, carried, given)
        return carried
    if not _torch.tracer_records():  # One step shows the shapes, and all that the loop does.
        return body(torch.zeros_like(count), carried, given)
    first, carried_spec = pytree.tree_flatten(carried)
    leaves, given_spec = pytree.tree_flatten(given)
    tensors = [x.detach() for x in leaves if isinstance(x, Tensor)]
    symbols = _symbols([*first, *leaves])
    # Torch 2.11 loses a bare symbol that it has merged with another, but finds it in a shape.
    as_sizes = [count.new_empty(n, 0) for n in symbols if _torch.is_known(n >= 0)]

    def step_once(step: Tensor, *rest: Any) -> tuple[Any, ...]:
        own = iter(rest[len(first) + 1 :])
        inputs = [next(own) if isinstance(x, Tensor) else x for x in leaves]
        state = pytree.tree_unflatten(rest[: len(first)], carried_spec)
        state = body(step, state, pytree.tree_unflatten(inputs, given_spec))
        return step + 1, *pytree.tree_leaves(state)

    _, *last = torch.ops.higher_order.while_loop(
        lambda step, *rest: step < rest[len(first)],
        step_once,
        (torch.zeros_like(count), *first),
        (count, *tensors, *symbols, *as_sizes),
    )
    return pytree.tree_unflatten(last, carried_spec)


def _symbols(values: list[Any]) -> list[Any]:
    """The symbols in their sizes. A loop's body has to be handed each."""
    sizes = (n for x in values for n in ((*x.shape, *x.stride()) if torch.is_tensor(x) else (x,)))
    nodes: list[Any] = [n.node for n in sizes if isinstance(n, torch.SymInt)]
    found = {}
    for node in nodes:
        for symbol in node.expr.free_symbols:
            hint = node.shape_env.backed_var_to_val.get(symbol)
            hint = None if hint is None else int(hint)
            found[str(symbol)] = node.shape_env.create_symintnode(symbol, hint=hint)
    return [found[name] for name in sorted(found)]
