"""Has Triton's interpreter work out each type and shape once. It would for each value."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from opsreg._triton import tl

_known: dict[Any, Any] = {}


@contextmanager
def interned() -> Iterator[None]:
    from triton.runtime import interpreter

    semantic, numpy_dtype = interpreter.interpreter_semantic, interpreter._get_np_dtype
    make_type, make_tensor = tl.block_type.__init__, tl.tensor.__init__
    broadcast = semantic.broadcast_impl_value

    def block_type(self: Any, element_ty: Any, shape: Any) -> None:
        key = element_ty.name, *map(int, getattr(shape, "values", shape))
        if key not in _known:
            make_type(self, element_ty, shape)
            _known[key] = vars(self).copy()
        vars(self).update(_known[key])

    def tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in _known:
            make_tensor(self, None, type)
            _known[type.name] = vars(self).copy()
        vars(self).update(_known[type.name], handle=handle, type=type)

    def dtype(kind: Any) -> Any:
        if (key := (kind.scalar.name,)) not in _known:
            _known[key] = numpy_dtype(kind)
        return _known[key]

    def broadcast_unless_alike(a: Any, b: Any) -> Any:
        are_blocks = a.type.is_block() and b.type.is_block()
        return (a, b) if are_blocks and [*a.type.shape] == [*b.type.shape] else broadcast(a, b)

    with (
        patch.object(tl.block_type, "__init__", block_type),
        patch.object(tl.tensor, "__init__", tensor),
        patch.object(interpreter, "_get_np_dtype", dtype),
        patch.object(semantic, "broadcast_impl_value", broadcast_unless_alike),
    ):
        yield
