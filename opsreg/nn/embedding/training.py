"""What tables keep from a training lookup until their step.

A lookup changes nothing, since a new id's row follows from the id. So it may be recomputed, or run
in compiled code. Its ids are inserted at the step, or sooner if somebody looks at the table.

A dense gradient would be as large as the table, and the compiler takes no sparse one. So the
backward hands the rows' gradients to an op of its own, whose result is the gradient of a scalar
parameter that stands in for the rows. That op is only ever in a backward, so never in a package.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from opsreg import _torch
from opsreg._torch import loops
from opsreg.errors import ArgumentError
from opsreg.kernels.embedding.gather import bags_of
from opsreg.nn.embedding.batches import Batch, Lookup, moved
from opsreg.nn.embedding.row_gradient import RowGradient
from opsreg.nn.embedding.store import Store
from opsreg.ops import embedding_gather
from opsreg.ops.expect import at_least

_MOST_LOOKUPS = 16

_numbers = itertools.count()
TRAINERS: weakref.WeakValueDictionary[str, "Trainer"] = weakref.WeakValueDictionary()


class Trainer(nn.Module):
    """Optimizers find `stand_in`. DDP, FSDP2 and `state_dict`, which ask each module, do not."""

    store: Store

    def __init__(self, store: Store) -> None:
        super().__init__()
        with torch.inference_mode(False):
            self.stand_in = nn.Parameter(store.weight.new_zeros(()))
        self.attach(store)
        self._enlist()

    def attach(self, store: Store) -> None:
        vars(self)["store"] = store  # It is the tables' submodule, not this one's.
        self.forget()

    def forget(self) -> None:
        self._lookups: list[Lookup] = []
        self._previewed, self._may_recompute = 0, False
        self._arriving: dict[int, list[tuple[RowGradient, Batch, Lookup | None]]] = {}

    def read(self, lookup: Lookup, offsets: Tensor | None) -> Tensor:
        """A training lookup. One that is compiled or recomputed counts only with its backward."""
        is_eager = not torch.compiler.is_compiling() and type(lookup.ids) in _torch.PLAIN_TENSORS
        learns = torch.is_grad_enabled() and self.stand_in.requires_grad
        is_counted = is_eager and learns and not loops.in_backward()
        if is_eager and self.stand_in.requires_grad:
            self._may_recompute |= loops.may_be_recomputed()
        if is_counted:
            if len(self._lookups) - self._previewed >= _MOST_LOOKUPS:
                self.settle()
            self._lookups.append(lookup := _copied(lookup))
        if not learns:
            return self.rows(lookup.ids, lookup.tables, offsets, with_first_rows=True)
        found: tuple[Any, ...] = None, None, None
        if not self.store.is_read_in_python:
            found = self.store.locate(lookup.ids, lookup.tables, with_first_rows=True)
        facts = self.store.settings.bound, self.store.settings.dim, self.name, is_counted
        return _Gather.apply(self.stand_in, *found, offsets, *lookup, *facts)

    def rows(
        self, ids: Tensor, tables: Tensor | None, offsets: Tensor | None, *, with_first_rows: bool
    ) -> Tensor:
        """A lookup that teaches nothing."""
        store, s = self.store, self.store.settings
        if store.is_read_in_python:
            is_traced = torch.compiler.is_dynamo_compiling()
            if _torch.is_strict_export() if is_traced else torch.compiler.is_exporting():
                raise ArgumentError(
                    "torch.export cannot hold a table that is over its gpu_budget; "
                    "use opsreg.export.package, or `opsreg export --portable`"
                )
            like = self.stand_in.detach()
            return _GATHER(like, ids, tables, offsets, self.name, s.dim, with_first_rows)
        weight, rows, seeds = store.locate(ids, tables, with_first_rows=with_first_rows)
        bound = s.bound if with_first_rows else 0.0
        return embedding_gather(weight, rows, offsets, seeds=seeds, bound=bound)

    def settle(self) -> None:
        """Inserts the ids that have come, but evicts none that a backward may look up again."""
        if not self._may_recompute:
            self.insert()
        for lookup in self._lookups[self._previewed :]:
            self.store.preview(lookup)
        self._previewed = len(self._lookups)

    def insert(self) -> Tensor | None:
        """Gives the rows of the last lookup."""
        rows = None
        while self._lookups:
            with torch.no_grad():
                rows = self.store.insert(self._lookups[0])
            del self._lookups[0]
        self._previewed = 0
        return rows

    def gradient(self) -> RowGradient:
        """Whatever else is in `grad` says that somebody has zeroed it."""
        found = self.stand_in.grad
        return (
            found if isinstance(found, RowGradient) else RowGradient.of(self.stand_in, self.store)
        )

    def step(self, gradient: RowGradient) -> None:
        at_least("lr", self.store.lr, 0)
        batch, last = gradient.batch(), self._lookups[-1].ids if self._lookups else None
        if has_gradients := self.store.total(gradient.is_pending):
            self.store.require_one_owner()
        rows = self.insert()
        if has_gradients:
            is_skipped = None if gradient.found_inf is None else gradient.found_inf.any()
            with torch.no_grad():
                self.store.update(batch, rows if batch.ids is last else None, is_skipped)
        gradient.clear()
        self._may_recompute = False

    def step_alone(self) -> None:
        """Outside an optimizer's step."""
        gradient = self.gradient()
        if gradient.is_scaled:
            raise ArgumentError(
                "GradScaler has not unscaled this table's gradients; "
                "give the table's parameters() to the optimizer that it steps"
            )
        is_alone = gradient.was_stepped_alone or (
            gradient.is_pending and gradient.found_inf is None
        )
        self.step(gradient)
        gradient.was_stepped_alone = is_alone

    def receive(self, batch: Batch, uncounted: Lookup | None, is_compiled: bool) -> None:
        """It counts once the stand-in's gradient is accumulated, so not in `autograd.grad`."""
        self._may_recompute |= is_compiled  # Compiled code cannot tell if a checkpoint holds it.
        if not loops.has_accumulation_hook(self.stand_in, _accumulate):
            self.stand_in.register_post_accumulate_grad_hook(_accumulate)
        if (task := loops.backward_number()) not in self._arriving:
            loops.after_backward(lambda: self._arriving.pop(task, None))
        self._arriving.setdefault(task, []).append((self.gradient(), batch, uncounted))

    def accumulate(self) -> None:
        arrivals = self._arriving.pop(loops.backward_number(), [])[::-1]
        if arrivals and not isinstance(self.stand_in.grad, RowGradient):
            self.stand_in.grad = arrivals[0][0]
        for _, batch, uncounted in arrivals:
            self._lookups += [] if uncounted is None else [uncounted]
            self.gradient().accumulate(batch)

    def named_parameters(self, *_: Any, **__: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return iter(())

    def _enlist(self) -> None:
        self.name = str(next(_numbers))
        TRAINERS[self.name] = self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        gradient, self.stand_in.grad = self.stand_in.grad, None
        super()._apply(fn, recurse)
        self.stand_in.detach().zero_()  # `to_empty` leaves it undefined.
        self._lookups = [moved(lookup, self.stand_in.device) for lookup in self._lookups]
        if isinstance(gradient, RowGradient):
            self.stand_in.grad = gradient.moved_to(self.stand_in, self.store)
        return self

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        self._enlist()

    def _save_to_state_dict(self, *_: Any) -> None:
        pass

    def _load_from_state_dict(self, *_: Any) -> None:
        pass


def _copied(lookup: Lookup) -> Lookup:
    """A caller may reuse the buffers of its ids, and compiled code reuses all of its own."""
    return Lookup(*(None if x is None else x.clone() for x in lookup))  # type: ignore[arg-type]


def _accumulate(stand_in: Tensor) -> None:
    for trainer in [x for x in TRAINERS.values() if x.stand_in is stand_in]:
        trainer.accumulate()


def _keep(
    offsets: Any, ids: Tensor, tables: Any, scores: Any,
    grads: Tensor, name: str, is_counted: bool, is_compiled: bool, number: int,
) -> Tensor:  # fmt: skip
    """`number` tells two lookups of the same ids apart, whose calls the compiler would merge."""
    lookup, sources = Lookup(ids, tables, scores), None
    lookup = lookup if is_counted else _copied(lookup)
    if offsets is not None:
        bags = bags_of(offsets, len(ids))
        sources = torch.where(bags < len(grads), bags, -1)
    if (trainer := TRAINERS.get(name)) is not None:
        batch = Batch(*lookup[:2], grads.clone() if is_compiled else grads, sources)
        trainer.receive(batch, None if is_counted else lookup, is_compiled)
    return grads.new_zeros(())


_library = torch.library.Library("opsreg_private", "FRAGMENT")
_library.define(
    "keep(Tensor? offsets, Tensor ids, Tensor? tables, Tensor? scores, "
    "Tensor grads, str name, bool is_counted, bool is_compiled, int number) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)
_library.impl("keep", _keep, "CompositeExplicitAutograd")
torch.library.register_fake("opsreg_private::keep", lambda *given: given[4].new_zeros(()))


def _gather(
    like: Tensor, ids: Tensor, tables: Any, offsets: Any, name: str, dim: int, with_first_rows: bool
) -> Tensor:
    """A lookup that takes turns with other streams, which compiled code could not do."""
    return TRAINERS[name].store.gather(ids, tables, offsets, with_first_rows=with_first_rows)


def _fake_gather(like: Tensor, ids: Tensor, tables: Any, offsets: Any, *facts: Any) -> Tensor:
    return like.new_empty(ids.shape[0] if offsets is None else offsets.shape[0] - 1, facts[1])


_library.define(
    "gather(Tensor like, Tensor ids, Tensor? tables, Tensor? offsets, str name, int dim, "
    "bool with_first_rows) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)
_library.impl("gather", _gather, "CompositeExplicitAutograd")
torch.library.register_fake("opsreg_private::gather", _fake_gather)
_GATHER = torch.ops.opsreg_private.gather.default


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stand_in: Tensor, weight: Tensor | None, slots: Tensor, seeds: Tensor | None,
        offsets: Tensor | None, ids: Tensor, tables: Tensor | None, scores: Tensor | None,
        bound: float, dim: int, name: str, is_counted: bool,
    ) -> Tensor:  # fmt: skip
        ctx.save_for_backward(offsets, ids, tables, scores)
        ctx.facts = name, is_counted, torch.compiler.is_compiling(), loops.call_site_number()
        if weight is None:
            return _GATHER(stand_in.detach(), ids, tables, offsets, name, dim, True)
        return embedding_gather(weight, slots, offsets, seeds=seeds, bound=bound)

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> Any:
        kept = torch.ops.opsreg_private.keep(*ctx.saved_tensors, grads.detach(), *ctx.facts)
        return kept, *[None] * 11
