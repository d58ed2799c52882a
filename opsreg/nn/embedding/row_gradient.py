"""The `grad` of the parameter that stands in for a table's rows.

It has the parameter's shape, but a torch function that is given it works on the gradients of the
rows that were read, summed by id. So any norm, clipping or unscaling is that of an `nn.Embedding`,
and a loop that asks for none pays nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opsreg import _torch
from opsreg._torch import loops, patches
from opsreg.errors import ArgumentError
from opsreg.nn.embedding.batches import Batch, joined, moved, whole_of
from opsreg.nn.embedding.store import Store

_MOST_BATCHES = 64
_OF_THE_PARAMETER = frozenset({
    *("__get__", "__set__", "__hash__", "__repr__", "__format__", "__deepcopy__", "__reduce_ex__"),
    *("size", "dim", "ndimension", "numel", "nelement", "stride", "element_size", "data_ptr"),
    *("storage", "untyped_storage", "storage_offset", "get_device", "has_names", "type"),
    *("requires_grad_", "detach_", "share_memory_", "record_stream"),
})  # fmt: skip
_QUESTIONS = ("is_", "_is_", "_has_", "_typed_", "sym_")
"""Tracers ask these, and must not set off an exchange among the ranks."""


class RowGradient(Tensor):
    store: Store
    arrived: list[tuple[Batch, int]]
    """From backward passes, each with the count of writes to its gradients."""
    summed: Batch | None
    is_pending: bool
    """Whether any backward has given this process a row's gradient."""
    entries: Tensor | None
    """The gradients of `summed` over all processes, unless more have arrived."""
    found_inf: Tensor | None
    """`GradScaler`'s verdict on the step, once it has unscaled them."""
    is_scaled: bool
    """Whether `GradScaler` has stepped an optimizer without them."""
    was_stepped_alone: bool
    """Whether the table's `step()` took them before any `GradScaler` saw them."""

    @classmethod
    def of(cls, like: Tensor, store: Store) -> "RowGradient":
        with torch.inference_mode(False):
            gradient = torch.zeros((), dtype=like.dtype, device=like.device).as_subclass(cls)
        gradient.store = store
        gradient.clear()
        return gradient

    def clear(self) -> None:
        self.arrived, self.summed, self.entries, self.found_inf = [], None, None, None
        self.is_pending = self.is_scaled = self.was_stepped_alone = False

    def accumulate(self, batch: Batch) -> None:
        """Like a dense gradient, it takes no more memory for more backward passes."""
        self.arrived.append((batch, _torch.writes_to(batch.grads)))
        self.entries, self.was_stepped_alone = None, False
        self.is_pending |= len(batch.ids) > 0
        if len(self.arrived) >= _MOST_BATCHES:
            self._summed_values()
            ids, tables, grads, _ = self.batch()
            is_held = tables >= 0  # type: ignore[operator]
            self.summed = Batch(ids[is_held], tables[is_held], grads[is_held], None)  # type: ignore[index]
            self.entries = None

    def batch(self) -> Batch:
        if any(_torch.writes_to(batch.grads) != writes for batch, writes in self.arrived):
            raise ArgumentError(
                "a gradient that was given to backward() changed before step(); give it a copy"
            )
        batches = [self.store.averaged(batch) for batch, _ in self.arrived]
        batches += [] if self.summed is None else [self.summed]
        return joined(batches or [Batch(self.store.ids[0, :0], None, self.store.weight[:0], None)])

    def moved_to(self, like: Tensor, store: Store) -> "RowGradient":
        other = RowGradient.of(like, store)
        other.summed = self.summed and moved(self.summed, like.device)
        other.is_pending = self.is_pending
        for batch, _ in self.arrived:
            other.accumulate(moved(batch, like.device))
        return other

    def _summed_values(self) -> Tensor:
        if self.entries is None:
            with torch.no_grad():
                self.summed, self.entries = self.store.summed(self.batch())
            self.arrived = []
        return self.entries

    def _with_values(self, values: Tensor) -> "RowGradient":
        assert self.entries is not None
        assert self.summed is not None
        other = RowGradient.of(self if values.dtype == self.entries.dtype else values, self.store)
        other.summed, other.entries = self.summed._replace(grads=_local(values)), values
        other.is_pending, other.found_inf = self.is_pending, self.found_inf
        return other

    def _unscale(self, function: Any, found_inf: Tensor, inverse_scale: Tensor) -> None:
        if self.was_stepped_alone:
            raise ArgumentError(
                "a table's step() applied gradients that GradScaler had scaled; "
                "call it after scaler.step(optimizer), or leave it out"
            )
        function([_local(self._summed_values())], found_inf, inverse_scale)
        found_inf.copy_(self.store.summed_over_ranks(found_inf) > 0)
        self.found_inf, self.is_scaled = found_inf, False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "detach" or func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0]
        if name in _OF_THE_PARAMETER or name.startswith(_QUESTIONS):
            with loops.subclasses_disabled():
                return func(*args, **kwargs)
        if name == "zero_":
            args[0].clear()
            return args[0]
        if getattr(func, "__module__", "") == "torch.distributed.distributed_c10d":
            raise ArgumentError(
                f"{name} cannot send a dynamic table's gradient, which a sharded table averages "
                "by itself; leave its parameter out"
            )
        if "_foreach_" in name and any(isinstance(x, cls) for x in args[0]):
            return _for_each(func, args, kwargs)
        return _on_values(func, args, kwargs)


def _on_values(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A result that has an element for each of the values is again a gradient."""
    leaves = _torch.pytree.tree_leaves((args, kwargs))
    gradient = next(x for x in leaves if isinstance(x, RowGradient))
    values = gradient._summed_values()

    def given(x: Tensor) -> Tensor:
        return x._summed_values() if isinstance(x, RowGradient) else whole_of(x)

    def returned(x: Tensor) -> Tensor:
        if x is values:
            return gradient
        return gradient._with_values(x) if x.shape == values.shape else whole_of(x)

    args, kwargs = _torch.pytree.tree_map_only(Tensor, given, (args, kwargs))
    return _torch.pytree.tree_map_only(Tensor, returned, function(*args, **kwargs))


def _for_each(function: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """Other tensors keep their one fused call."""
    count, results = len(args[0]), dict[int, Any]()
    own = [n for n, x in enumerate(args[0]) if isinstance(x, RowGradient)]
    for part in filter(None, [[n for n in range(count) if n not in own], *([n] for n in own)]):
        given = [[x[n] for n in part] if isinstance(x, list | tuple) else x for x in args]
        if part[0] not in own:
            result = function(*given, **kwargs)
        elif function is loops.unscale_each:
            result = given[0][0]._unscale(function, *given[1:], **kwargs)
        elif function is loops.zero_each:
            result = given[0][0].clear()
        else:
            result = _on_values(function, given, kwargs)
        results.update(zip(part, result or (), strict=False))
    return [results[n] for n in range(count)] if len(results) == count else None


def _local(x: Any) -> Tensor:
    return x.to_local() if hasattr(x, "to_local") else x


patches.allow_in_foreach(RowGradient)
