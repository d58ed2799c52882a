"""Rounds requests up to a few sizes, and replays a CUDA graph for each."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opsreg.errors import ArgumentError, PackageError
from opsreg.export.manifest import Manifest, conditions
from opsreg.export.runtime import agreement, padding

MOST_GRAPHS = 64

Run = Callable[[list[Tensor]], list[Any]]


@dataclass
class _Bucket:
    inputs: list[Tensor | None]
    """None for one that is written, which the graph uses where it lies."""
    graph: Any = None
    results: Sequence[Any] = ()
    padded_requests: int = 0
    least: dict[str, int] = field(default_factory=dict)
    """Of each size, among the requests that were compared with their unpadded runs."""
    is_wrong: bool = False

    def is_due(self, sizes: Mapping[str, int]) -> bool:
        """Each smallest request is compared, and the 1st, 2nd, 4th, ..., as some are blanks."""
        self.padded_requests += 1
        is_smallest = any(size < self.least.get(symbol, size + 1) for symbol, size in sizes.items())
        return is_smallest or self.padded_requests.bit_count() == 1


class Buckets:
    """For one thread at a time."""

    def __init__(self, manifest: Manifest, steps: Mapping[str, Sequence[int]], run: Run) -> None:
        check(manifest, steps)
        self._manifest, self._run = manifest, run
        self._steps = {symbol: sorted(sizes) for symbol, sizes in steps.items()}
        self._fillers = [padding.filler(manifest, item) for item in manifest.tensors]
        self._written = [n for n, item in enumerate(manifest.tensors) if item.written]
        self._buckets: dict[tuple[int, ...], _Bucket] = {}
        self._tolerance = agreement.tolerance_of(_epsilon(manifest))
        self._pool: Any = None
        self._stream: Any = None

    def __call__(
        self, tensors: list[Tensor], sizes: Mapping[str, int], check: Callable[[], None]
    ) -> list[Any]:
        """`check` waits for the GPU, so the copies go first: then only a replay follows it."""
        rounded = self._rounded(sizes)
        written = (tensors[n].data_ptr() for n in self._written)
        key = (*(rounded or sizes).values(), *written)
        bucket = None if rounded is None else self._buckets.get(key)
        if rounded is None or (bucket.is_wrong if bucket else len(self._buckets) == MOST_GRAPHS):
            check()
            return self._run(tensors)
        bucket = bucket or self._bucket(tensors, rounded)
        self._fill(bucket, tensors)
        check()
        self._buckets[key] = bucket
        if rounded != sizes and bucket.is_due(named := {s: sizes[s] for s in self._steps}):
            results = self._compared(bucket, tensors, sizes)
            bucket.least = {s: min(size, bucket.least.get(s, size)) for s, size in named.items()}
            return results
        return self._padded_run(bucket, tensors, sizes)

    def _padded_run(
        self, bucket: _Bucket, tensors: list[Tensor], sizes: Mapping[str, int]
    ) -> list[Any]:
        if bucket.graph is not None:
            bucket.graph.replay()
            return padding.cut(self._manifest, bucket.results, sizes)
        padded = [x if own is None else own for own, x in zip(bucket.inputs, tensors, strict=True)]
        # This run loads the kernels, which a capture may not. The capture itself runs nothing.
        results = padding.cut(self._manifest, self._run(padded), sizes)
        if self._manifest.gpu:
            graph, self._pool = torch.cuda.CUDAGraph(), self._pool or torch.cuda.graph_pool_handle()
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                bucket.results = self._run(padded)
            bucket.graph = graph
        return results

    def _compared(
        self, bucket: _Bucket, tensors: list[Tensor], sizes: Mapping[str, int]
    ) -> list[Any]:
        """If the bucket's results are not the unpadded run's, it gives those, and retires."""
        before = {} if self._manifest.repeatable else {n: tensors[n].clone() for n in self._written}
        padded = self._padded_run(bucket, tensors, sizes)
        after = {f"input {n}": tensors[n].clone() for n in before}
        for n, x in before.items():
            tensors[n].copy_(x)
        results = self._run(tensors)
        expected = _numbered(results) | {f"input {n}": tensors[n] for n in before}
        if agreement.difference(_numbered(padded) | after, expected, self._tolerance):
            bucket.is_wrong = True
        return results if bucket.is_wrong else padded

    def doubt(self) -> None:
        """Other weights may let the padding show, so the comparisons start again."""
        for bucket in self._buckets.values():
            bucket.padded_requests = 0

    def clear(self) -> None:
        self._buckets.clear()
        self._pool = None

    def _rounded(self, sizes: Mapping[str, int]) -> dict[str, int] | None:
        rounded = dict(sizes)
        for symbol, steps in self._steps.items():
            if (at := bisect.bisect_left(steps, sizes[symbol])) == len(steps):
                return None
            rounded[symbol] = steps[at]
        if not all(sizes.values()) or conditions.breach(self._manifest.conditions, rounded):
            return None
        return rounded

    def _bucket(self, tensors: list[Tensor], sizes: Mapping[str, int]) -> _Bucket:
        with torch.inference_mode(False):
            given = zip(self._manifest.tensors, tensors, strict=True)
            shapes = ((item, x, padding.shape_at(item.shape, sizes)) for item, x in given)
            return _Bucket([None if item.written else x.new_empty(s) for item, x, s in shapes])

    def _fill(self, bucket: _Bucket, tensors: list[Tensor]) -> None:
        self._follow_last_stream()
        given = zip(bucket.inputs, tensors, self._fillers, strict=True)
        padding.pad([(room, x, fill) for room, x, fill in given if room is not None])

    def _follow_last_stream(self) -> None:
        """All graphs share their memory, which another thread's stream may still be using."""
        if self._manifest.gpu:
            stream: Any = torch.cuda.current_stream()
            if self._stream not in (None, stream):
                stream.wait_stream(self._stream)
            self._stream = stream


def _numbered(results: Sequence[Any]) -> dict[str, Any]:
    return {f"output {n}": x for n, x in enumerate(results)}


def _epsilon(manifest: Manifest) -> float:
    """A manifest may lack it."""
    named: list[Any] = [*manifest.tensors, *manifest.outputs, *manifest.weights]
    dtypes = [getattr(torch, x.dtype) for x in named if x.dtype]
    steps = (torch.finfo(x).eps for x in dtypes if x.is_floating_point)
    return manifest.epsilon or max(steps, default=0.0)


def check(manifest: Manifest, steps: Mapping[str, Sequence[int]]) -> None:
    if not isinstance(steps, Mapping):
        raise ArgumentError(f"buckets is {steps!r}, but must be like {{'tokens': [512, 1024]}}")
    if not manifest.capturable:
        raise PackageError(
            "the package cannot use buckets: it reads a number or a size from a tensor's "
            "data, or has an input or output that is not on its GPU"
        )
    for symbol, sizes in steps.items():
        if symbol not in manifest.ranges:
            known = ", ".join(manifest.ranges) or "none"
            raise ArgumentError(f"buckets names {symbol!r}, but the dynamic sizes are {known}")
        if symbol not in manifest.paddable:
            raise ArgumentError(
                f"buckets names {symbol!r}, but packaging did not find that padding it leaves the "
                f"results alone; it did for {', '.join(manifest.paddable) or 'no size'}"
            )
        low, high = manifest.ranges[symbol]
        is_list = isinstance(sizes, Sequence) and len(sizes) > 0
        if not is_list or not all(type(n) is int and low <= n <= (high or n) for n in sizes):
            raise ArgumentError(
                f"the buckets of {symbol} are {sizes!r}, but must be sizes from {low} to {high}"
            )
