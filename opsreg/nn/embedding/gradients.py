"""Keeps the gradients of the rows that were read, from a backward until the tables' step.

A dense gradient would be as large as the table, and the compiler takes no sparse one. So the
backward hands them to an op of its own, whose result is the gradient of a scalar that stands in
for the table. That op is only ever in a backward, and so never in a package.
"""

import itertools
import warnings
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsreg import _torch
from opsreg.errors import ArgumentError
from opsreg.kernels.embedding.gather import bags_of
from opsreg.ops import embedding_gather

_SUSPICIOUSLY_MANY = 1024

_numbers = itertools.count()
_by_name: weakref.WeakValueDictionary[str, "Gradients"] = weakref.WeakValueDictionary()


class Batch(NamedTuple):
    ids: Tensor
    tables: Tensor | None
    grads: Tensor
    sources: Tensor | None
    """Each id's row of `grads`, if they are pooled."""


class Gradients:
    def __init__(self, device: torch.device) -> None:
        self.name = str(next(_numbers))
        self.move(device)
        self._kept: list[tuple[Batch, int]] = []
        _by_name[self.name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Gradients, (self.stand_in.device,)  # As with a parameter, a copy has none.

    def move(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.stand_in = torch.zeros((), device=device, requires_grad=True)

    def gathered(
        self, weight: Tensor, slots: Tensor, offsets: Tensor | None, ids: Tensor, tables: Any
    ) -> Tensor:
        """`embedding_gather`, whose backward keeps the gradients here."""
        return _Gather.apply(self.stand_in, weight, slots, offsets, ids, tables, self.name)

    def add(self, batch: Batch) -> None:
        self._kept.append((batch, _torch.writes_to(batch.grads)))
        if len(self._kept) == _SUSPICIOUSLY_MANY:
            warnings.warn(
                "a dynamic table's gradients are piling up; call its step()", stacklevel=1
            )

    def clear(self) -> None:
        self._kept = []

    def take(self) -> Batch | None:
        if any(_torch.writes_to(batch.grads) != writes for batch, writes in self._kept):
            raise ArgumentError(
                "a gradient that was given to backward() changed before step(); give it a copy"
            )
        batches, self._kept = [batch for batch, _ in self._kept], []
        if len(batches) < 2:
            return batches[0] if batches else None
        starts = itertools.accumulate((len(batch.grads) for batch in batches), initial=0)
        shifted = (
            b if b.sources is None else b._replace(sources=b.sources + n * (b.sources >= 0))
            for b, n in zip(batches, starts, strict=False)
        )
        columns = zip(*shifted, strict=True)
        return Batch(*(None if xs[0] is None else torch.cat(xs) for xs in columns))  # type: ignore[arg-type]


def _keep(
    stand_in: Tensor, slots: Tensor, ids: Tensor, tables: Any, offsets: Any, grads: Tensor,
    name: str, is_compiled: bool,
) -> Tensor:  # fmt: skip
    """Compiled code reuses its buffers, and a caller may reuse those of its ids.

    `slots` tells two lookups of the same ids apart, whose calls the compiler would otherwise merge.
    """
    sources = None
    if offsets is not None:
        bags = bags_of(offsets, len(ids))
        sources = torch.where(bags < len(grads), bags, -1)
    if (gradients := _by_name.get(name)) is not None:
        tables = None if tables is None else tables.clone()
        gradients.add(Batch(ids.clone(), tables, grads.clone() if is_compiled else grads, sources))
    return torch.zeros_like(stand_in)


_library = torch.library.Library("opsreg_private", "FRAGMENT")
_library.define(
    "keep(Tensor stand_in, Tensor slots, Tensor ids, Tensor? tables, Tensor? offsets, "
    "Tensor grads, str name, bool is_compiled) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)
_library.impl("keep", _keep, "CompositeExplicitAutograd")
torch.library.register_fake("opsreg_private::keep", lambda x, *_: torch.zeros_like(x))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stand_in: Tensor, weight: Tensor, slots: Tensor, offsets: Tensor | None,
        ids: Tensor, tables: Tensor | None, name: str,
    ) -> Tensor:  # fmt: skip
        ctx.save_for_backward(stand_in, slots, ids, tables, offsets)
        ctx.facts = name, torch.compiler.is_compiling()
        return embedding_gather(weight, slots, offsets)

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> Any:
        kept = torch.ops.opsreg_private.keep(*ctx.saved_tensors, grads.detach(), *ctx.facts)
        return kept, None, None, None, None, None, None
