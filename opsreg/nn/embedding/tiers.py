"""Rows in pinned host memory, with the recently used ones cached on the GPU.

Kernels read and write each row wherever it lies. So what the cache holds changes only the time.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from opsreg import ops
from opsreg.kernels.embedding.promote import KEPT_FOR
from opsreg.nn.embedding import pinned
from opsreg.nn.embedding.batches import parts_of
from opsreg.ops.ranges import wide

_MOST_PREFETCHED = 4


class Tiers:
    """A row in the cache is out of date in host memory, until `write_back`."""

    def __init__(self, rows: int, dim: int, state_width: int, lines: int, like: Tensor) -> None:
        self.weight = pinned.zeros((rows, dim), like.dtype, like.device)
        self.state = None
        if state_width:
            self.state = pinned.zeros((rows, state_width), wide(like.dtype), like.device)
        self._line_count, self._device = lines, like.device
        self._cache: dict[str, Any] = {}
        """As `embedding_promote` takes it. It is made at its first use, so growth never has two."""
        self._prefetched = 0
        """So many coming lookups need not bring their rows in."""
        self._lock = threading.RLock()
        self._last_stream: Any = None
        self._side_stream = torch.cuda.Stream(like.device, priority=-1) if like.is_cuda else None

    @contextmanager
    def turn(self) -> Iterator[dict[str, Any]]:
        """Gives what ops take of the cache, once all other streams are done with the rows."""
        with self._lock:
            if self._side_stream is not None:
                stream = torch.cuda.current_stream(self._device)
                if self._last_stream not in (None, stream):
                    stream.wait_stream(self._last_stream)
                self._last_stream = stream
            yield {name: self._cache.get(name) for name in ("cache", "cache_state", "lines")}

    def gather(
        self, rows: Tensor, offsets: Tensor | None, seeds: Tensor | None, bound: float
    ) -> Tensor:
        with self.turn():
            if self._prefetched:
                self._prefetched -= 1
            else:
                self._promote(rows)
            if len(rows) <= self._line_count:
                return self.read(rows, offsets, seeds=seeds, bound=bound)
            # Many rows have no line. Each is fetched once, and in order, which spares the TLB.
            in_order = (rows := rows.int()).sort().values
            is_first = in_order.diff(prepend=in_order[:1] - 1) != 0
            fetched = self.read(in_order.where(is_first, -1))
        sources = torch.where(rows < 0, rows, torch.searchsorted(in_order, rows))
        return ops.embedding_gather(fetched, sources, offsets, seeds=seeds, bound=bound)

    def read(self, rows: Tensor, offsets: Tensor | None = None, **options: Any) -> Tensor:
        """It leaves the cache as it is."""
        with self.turn() as cached:
            weight, cache, lines = self.weight.on_device, cached["cache"], cached["lines"]
            if cache is None:
                return ops.embedding_gather(weight, rows, offsets, **options)
            return ops.embedding_gather_cached(weight, cache, lines, rows, offsets, **options)

    def prefetch(self, rows: Tensor) -> None:
        with self._lock:
            if not self._cache:
                with self.turn():
                    self._make_cache()
            self._prefetched = min(self._prefetched + 1, _MOST_PREFETCHED)
            if (side := self._side_stream) is not None:
                side.wait_stream(torch.cuda.current_stream(self._device))
                rows.record_stream(side)
            with nullcontext() if side is None else torch.cuda.stream(side), self.turn():
                self._promote(rows)

    def write_back(self) -> None:
        """Brings host memory up to date."""
        with self.turn():
            if self._cache:
                self._copy((self._cache["lines"] >= 0).nonzero()[:, 0], is_homeward=True)
            if self._side_stream is not None:
                self._last_stream.synchronize()

    @contextmanager
    def editing(self, rows: Tensor) -> Iterator[None]:
        """In the block these rows are read and written in host memory."""
        with self.turn():
            cached = rows[self._cache["lines"][rows] >= 0] if self._cache else rows[:0]
            self._copy(cached, is_homeward=True)
            yield
            self._copy(cached, is_homeward=False)

    def drop_cache(self) -> None:
        """What was not written back is lost."""
        with self.turn():
            self._cache = {}

    def _copy(self, rows: Tensor, *, is_homeward: bool) -> None:
        for home, name in (self.weight, "cache"), (self.state, "cache_state"):
            for part in parts_of(rows, home.on_host) if home and len(rows) else ():
                assert home is not None
                cache, lines = self._cache[name], self._cache["lines"][part]
                if is_homeward:
                    home.on_device[part] = cache[lines]
                else:
                    cache[lines] = home.on_device[part]

    def _promote(self, rows: Tensor) -> None:
        self._make_cache()
        if self._cache:
            state = self.state and self.state.on_device
            ops.embedding_promote(self.weight.on_device, slots=rows, state=state, **self._cache)

    def _make_cache(self) -> None:
        if self._cache or not (count := self._line_count):
            return
        weight, state = self.weight.on_device, self.state and self.state.on_device
        with torch.inference_mode(False):
            lines = torch.arange(len(weight), dtype=torch.int32, device=self._device)
            lines[count:] = -1
            self._cache = {
                "cache": weight[:count].clone(),
                "cache_state": None if state is None else state[:count].clone(),
                "lines": lines,
                "stamps": lines.new_zeros(count, dtype=torch.int64),
                "clock": lines.new_tensor([KEPT_FOR + 1, 0], dtype=torch.int64),
            }
        for x in self._cache.values() if self._side_stream else ():
            if x is not None:
                x.record_stream(self._side_stream)
