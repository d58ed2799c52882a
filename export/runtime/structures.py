"""Inputs with parts of their own: a `KeyedJaggedTensor`, and a nested tensor of jagged layout."""

from typing import Any

import torch
from torch import Tensor

from opsreg import _torch
from opsreg.errors import ArgumentError
from opsreg.nn.embedding.collection import is_keyed, require_one_batch_size


def is_nested(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_nested


def has_parts(x: Any) -> bool:
    return is_keyed(x) or is_nested(x)


def plain(args: Any) -> Any:
    """With those inputs in one form, whatever they have cached."""
    return _torch.pytree.tree_map(_plain, args, is_leaf=is_keyed)


def _plain(x: Any) -> Any:
    if is_keyed(x):
        require_one_batch_size(x)
        parts = {"values": x.values(), "weights": x.weights_or_none(), "lengths": x.lengths()}
        kind: Any = type(x)
        return kind(keys=list(x.keys()), **parts)
    if not is_nested(x):
        return x
    if x.layout != torch.jagged or not x.is_contiguous():
        raise ArgumentError("a nested tensor must be contiguous, and have the layout torch.jagged")
    return {"values": x.values(), "offsets": x.offsets()}
