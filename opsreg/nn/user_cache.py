"""Keeps each user's keys and values between a ranker's requests."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, runtime_checkable

import numpy
import torch
from torch import Tensor, nn

from opsreg import _torch
from opsreg.errors import ArgumentError
from opsreg.nn.cached_scorer import CachedScorer, Layout
from opsreg.nn.histories import NO_IDS, NOTHING, History, Ids, Request, read_request
from opsreg.nn.pages import PagePool
from opsreg.nn.ranker import HSTURanker
from opsreg.nn.watching import Watcher
from opsreg.ops.expect import at_least

_PAGE_SIZE = 64
_SPARE = numpy.zeros(1, numpy.int64)


@runtime_checkable
class _Package(Protocol):
    manifest: Mapping[str, Any]
    weights_version: int

    def __call__(self, *args: Any) -> Any: ...


class HSTUUserCache:
    """Gives an `HSTURanker`'s logits, computing only the tokens that it does not hold.

    A request brings each user's whole history. That is compared with the ids and times behind the
    user's pages, so no miss, eviction or edit can change a result. Threads may share a cache.

    Args:
        model: the ranker, or the loaded package of `example()`.
        pages: how many pages each layer has. The least recently seen users lose theirs first.
        page_size: the tokens in a page, by default 64. A package has its own.
    """

    def __init__(
        self, model: HSTURanker | _Package, *, pages: int, page_size: int | None = None
    ) -> None:
        at_least("page_size", page_size, 1)
        self.scorer: Any
        """What runs on the device. For a ranker it is a module, so has `compile`."""
        self._watcher: Watcher | None = None
        self._writes: Callable[[], Any]
        if isinstance(model, HSTURanker):
            self.scorer, self._watcher = CachedScorer(model), Watcher(model)
            self._writes = self._watcher.writes
            self._layout = Layout.of_ranker(model, page_size or _PAGE_SIZE)
        elif isinstance(model, _Package):
            self.scorer, self._writes = model, lambda: model.weights_version
            self._layout = Layout.of_manifest(model.manifest)
        else:
            kind = type(model).__name__
            raise ArgumentError(f"model is of type {kind}, but must be an HSTURanker or a Package")
        if page_size not in (None, own := self._layout.page_size):
            raise ArgumentError(f"page_size is {page_size}, but the package was built for {own}")
        self._pool, self._caches = PagePool(pages, own), self._layout.caches(pages)
        self._times = self._layout.time_cache(pages)
        self._held: dict[Any, History] = {}
        self._lock, self._stream = threading.RLock(), None
        self._version: Any = None
        self.reused_tokens = self.computed_tokens = 0
        """Of all the histories so far, without the candidates."""

    def __call__(
        self,
        user_ids: Tensor,
        item_ids: Tensor,
        action_ids: Tensor,
        lengths: Tensor,
        candidate_ids: Tensor,
        num_candidates: Tensor,
        context_ids: Tensor | None = None,
        context_lengths: Tensor | None = None,
        *,
        timestamps: Tensor | None = None,
        candidate_timestamps: Tensor | None = None,
    ) -> Tensor:
        """`user_ids` [B], then the ranker's arguments. All are read on the host."""
        request = read_request(
            self._layout, user_ids=user_ids, item_ids=item_ids, action_ids=action_ids,
            lengths=lengths, candidate_ids=candidate_ids, num_candidates=num_candidates,
            context_ids=context_ids, context_lengths=context_lengths,
            timestamps=timestamps, candidate_timestamps=candidate_timestamps,
        )  # fmt: skip
        with self._lock, torch.no_grad(), _torch.autocast_disabled():
            self._follow_last_stream()
            while True:  # Once more if another thread changed the weights meanwhile.
                version, contents = self._look(request)
                if version != self._version:
                    self.forget()
                    self._version = version
                logits = self._score(request, contents)
                if self._writes() == version[0]:
                    return logits

    def forget(self, user_id: int | None = None) -> None:
        """Frees the pages of one user, or of all."""
        with self._lock:
            for user in list(self._held) if user_id is None else [int(user_id)]:
                self._held.pop(user, None)
                self._pool.release(user)

    def example(self) -> tuple[nn.Module, tuple[Any, ...], tuple[Any, ...]]:
        """`(model, args, dynamic_shapes)` of the scorer, to report on or to package."""
        if not isinstance(self.scorer, nn.Module):
            raise ArgumentError("this cache runs a package, but example() needs the ranker")
        return self.scorer, *self._layout.example()

    def _look(self, request: Request) -> tuple[Any, list[History]]:
        """The weights' version, and histories that differ wherever the embeddings of theirs do."""
        if self._watcher is None:
            return (self._writes(),), request.histories
        version, items, contexts = self._watcher.look(*request.ids())
        return version, request.histories_of(items, contexts)

    def _score(self, request: Request, histories: list[History]) -> Tensor:
        layout = self._layout
        # Of a user who comes twice, only the last history is read from pages or written to them.
        last = {user: b for b, user in enumerate(request.users)}
        for user in self._pool.reserve({user: histories[b].tokens for user, b in last.items()}):
            self._held.pop(user, None)
        table = numpy.full((len(histories), layout.columns), -1)
        cached, fitting = [NOTHING] * len(histories), {}
        for user, b in last.items():
            pages, held = self._pool.pages_of(user), self._held.pop(user, NOTHING)
            if pages:
                table[b, : len(pages)] = pages
                # The pages hold this much whether or not the scorer finishes.
                cached[b] = self._held[user] = held.shared_with(histories[b], layout.limits.context)
                if len(pages) * layout.page_size >= histories[b].tokens:
                    fitting[user] = histories[b]

        inputs: list[Any] = _on_device([table, *self._new_tokens(request, cached)], layout.device)
        if layout.is_timed:
            no_context = [] if layout.limits.contexts else [None] * 3
            inputs = [*inputs[:-2], *no_context, *inputs[-2:], self._times]
        logits = self.scorer(tuple(layout.limits), *self._caches, *inputs)
        self._held |= {user: whole.copy() for user, whole in fitting.items()}
        reused = sum(history.tokens for history in cached)
        self.reused_tokens += reused
        self.computed_tokens += sum(history.tokens for history in histories) - reused
        return logits

    def _new_tokens(self, request: Request, cached: list[History]) -> list[Ids]:
        """The scorer's arguments after the page table."""
        pairs = list(zip(request.histories, cached, strict=True))
        events, tokens = _joined([whole.events[len(old.events) :] for whole, old in pairs])
        inputs = [_counts(old.tokens for old in cached), events[::2], events[1::2]]
        inputs += tokens // 2, request.candidate_ids, request.num_candidates
        if self._layout.limits.contexts:
            inputs += _joined([whole.context[len(old.context) :] for whole, old in pairs])
            inputs.append(_counts(len(whole.context) for whole, _ in pairs))
        if self._layout.is_timed:
            inputs.append(_joined([whole.times[len(old.times) :] for whole, old in pairs])[0])
            inputs.append(request.candidate_timestamps)
        return inputs

    def _follow_last_stream(self) -> None:
        """Another thread's stream may still be writing pages."""
        if self._layout.device.type == "cuda":
            stream: Any = torch.cuda.current_stream(self._caches[0][0].device)
            if self._stream not in (None, stream):
                stream.wait_stream(self._stream)
            self._stream = stream


def _counts(numbers: Iterable[int]) -> Ids:
    return numpy.fromiter(numbers, numpy.int64)


def _joined(parts: list[Ids]) -> tuple[Ids, Ids]:
    return numpy.concatenate([NO_IDS, *parts]), _counts(map(len, parts))


def _on_device(arrays: list[Ids], device: torch.device) -> list[Tensor]:
    """In one copy, with each at a multiple of 16 bytes, as compiled code needs."""
    parts = [part for x in arrays for part in (x.ravel(), _SPARE[: x.size % 2])]
    # The driver has read pageable memory by the time that the call returns.
    moved = torch.from_numpy(numpy.concatenate(parts)).to(device, non_blocking=True)
    pieces = moved.split_with_sizes([part.size for part in parts])[::2]
    # Detached, or the compiler would guard on the size of the whole.
    return [
        (y if x.ndim == 1 else y.view(x.shape)).detach()
        for x, y in zip(arrays, pieces, strict=True)
    ]
