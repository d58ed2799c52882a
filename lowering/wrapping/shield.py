"""Keeps wrapped code from overwriting its arguments, its gradients or what it has saved.

Many kernels do so to spare memory, which is wrong wherever anything else reads those tensors.
Traced code is given copies of all of them, and the compiler drops those that nothing writes. Eager
code is stopped before such a write, and started again with a copy of that tensor.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from opsreg import _torch, _triton
from opsreg._torch import graphs, patches
from opsreg.launching import carrier
from opsreg.launching.launches import Launch
from opsreg.lowering.wrapping.tape import Tape, TapedCall, mapped
from opsreg.registry.call import Arguments, tensors_among
from opsreg.registry.signatures import fault


class _WouldWrite(BaseException):
    """Not an `Exception`, which the wrapped code might catch."""


class _TorchsWrites(graphs.TorchDispatchMode):
    def __init__(self, check: Callable[[list[Any]], None]) -> None:
        super().__init__()
        self._check = check

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Else any `torch.compile` in the wrapped code would give up for good."""
        return True

    def __torch_dispatch__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.inplace_view not in f.tags:
            self._check(graphs.written(f, args, kwargs or {}))
        return f(*args, **(kwargs or {}))


class _Shield:
    """Of one pass. It watches every launch, and torch's operations at each layout's first call."""

    def __init__(self, copy: Callable[[Tensor], Tensor]) -> None:
        self._copy, self._copied, self._layouts = copy, set[Any](), set[Any]()

    def run(
        self, function: Callable[[dict[Any, Tensor]], Any], tensors: Mapping[Any, Tensor]
    ) -> Any:
        """`function` takes the copies."""
        layout = tuple(x.is_contiguous() for x in tensors.values())
        while True:
            copies = {key: self._copy(x) for key, x in tensors.items() if key in self._copied}
            own = {key: graphs.storage(x) for key, x in tensors.items() if key not in copies}
            try:
                with _watching({*own.values()}, operations=layout not in self._layouts):
                    results = function(copies)
            except _WouldWrite as stop:
                self._copied |= {key for key, storage in own.items() if storage in stop.args}
            else:
                self._layouts.add(layout)
                return results


def _watching(storages: Collection[int], *, operations: bool) -> ExitStack:
    def check(written: list[Any]) -> None:
        if found := [key for key in map(graphs.storage, written) if key in storages]:
            raise _WouldWrite(*found)

    def run(original: Any, kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if not warmup:
            check(carrier.written_by(Launch(kernel, grid, args, kwargs)))
        with _torch.on_real_tensors() if operations else nullcontext():  # The interpreter copies.
            return original(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    stack = ExitStack()
    if _triton.INSTALLED:
        stack.enter_context(patches.watching_launches(run))
    if operations:
        stack.enter_context(_TorchsWrites(check))
    return stack


class ShieldedCall(TapedCall):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._shields = _Shield(self._copy_argument), _Shield(_with_same_strides)

    def _copy_argument(self, x: Tensor) -> Tensor:
        if self.entry.mutates and not self._traced:  # To start again would repeat its writes.
            raise fault(
                self.kernel.forward,
                f"{self} writes to a tensor other than {', '.join(self.entry.mutates)}; "
                "pass it a clone of that, or add that to the op's mutates",
            )
        with torch.set_grad_enabled(bool(self.needs_grad)):
            return x.clone()

    def _forward(self, arguments: Arguments, fresh: Any = ()) -> tuple[Any, ...]:
        written = {*map(graphs.storage, self.entry.written(arguments).values())}
        given = {
            k: x for k, x in tensors_among(arguments).items() if graphs.storage(x) not in written
        }
        forward = super()._forward

        def run(copies: dict[str, Tensor]) -> tuple[Any, ...]:
            return forward({**arguments, **copies}, [*copies])

        if self._traced:
            return run({key: self._copy_argument(x) for key, x in given.items()})
        *outputs, tape, saved = self._shields[0].run(run, given)
        inputs = {*written, *map(graphs.storage, given.values())}

        def apart(x: Tensor) -> Tensor:
            return x.clone() if graphs.storage(x) in inputs else x

        return *mapped(apart, outputs), tape, saved

    def gradients(self, tape: Tape, grads: list[Any], saved: list[Tensor]) -> Any:
        every, gradients = [*grads, *saved], super().gradients
        given = {n: x for n, x in enumerate(every) if x is not None}

        def run(copies: dict[int, Tensor]) -> Any:
            own = [copies.get(n, x) for n, x in enumerate(every)]
            return gradients(tape, own[: len(grads)], own[len(grads) :])

        if self._traced:
            return run({n: _with_same_strides(x) for n, x in given.items()})
        return self._shields[1].run(run, given)

    def _launching(self, given: Arguments, *call: Any) -> Any:  # type: ignore[override]
        return super()._launching({}, *call)  # Its tensors are copies, which it may write.


def _with_same_strides(x: Tensor) -> Tensor:
    """A backward may have noted them in the forward."""
    copy, is_known = x.clone(), _torch.is_known
    axes = [
        a for a in zip(x.shape, x.stride(), copy.stride(), strict=True) if not is_known(a[0] < 2)
    ]
    if all(is_known(old == new) for _, old, new in axes) or any(is_known(a[1] == 0) for a in axes):
        return copy
    return x.new_empty_strided(x.shape, x.stride()).copy_(x)
