"""Answers several requests at once, each as it would be answered alone."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy
import torch

from opsreg.errors import ArgumentError
from opsreg.export.manifest import Manifest
from opsreg.export.runtime import agreement
from opsreg.export.runtime.checks import Checks
from opsreg.export.runtime.joining import Joiner, Sizes, Tensors
from opsreg.export.runtime.loader import Package
from opsreg.export.server.repository import sent_as
from opsreg.export.server.screening import Screen

_COMPARED_EVERY = 64
_log = logging.getLogger(__name__)


class _Request(NamedTuple):
    number: int
    tensors: Tensors
    sizes: Sizes
    bytes: int


class Batcher:
    """For one thread at a time. Requests and replies are NumPy's arrays, as a client sends them.

    A batch has no more bytes than one request may have, so it needs no more memory than that.
    """

    def __init__(self, package: Package, manifest: Manifest, most_bytes: int) -> None:
        self._package, self._most_bytes = package, most_bytes
        self._kinds = {x.name: (x.device, getattr(torch, x.dtype or "")) for x in manifest.tensors}
        named = ((x.name, sent_as(x.dtype)) for x in manifest.outputs if x.dtype)
        self._sent = {name: getattr(torch, dtype) for name, dtype in named}
        sent = (
            replace(x, device="cpu", dtype=x.dtype and sent_as(x.dtype)) for x in manifest.inputs
        )
        self._checks = Checks(replace(manifest, inputs=tuple(sent)), 0)
        self._screen, self._joiner = Screen(manifest), Joiner(manifest)
        self._tolerance = agreement.tolerance_of(manifest.epsilon or 0.0)
        self.joins, self._batches, self._version = manifest.joinable, 0, package.weights_version
        if not self.joins:
            why = (
                self._joiner.obstacle() or "packaging did not find that joining keeps their results"
            )
            _log.warning("Requests run one at a time, as %s", why)

    def __call__(self, requests: Sequence[Tensors]) -> list[Tensors | Exception]:
        replies: dict[int, Tensors | Exception] = {}
        together, alone = list[_Request](), list[_Request]()
        held = [sum([x.nbytes for x in request.values()]) for request in requests]
        is_small = max(held, default=0) <= self._most_bytes
        screened = self._screen(requests) if is_small else [None] * len(requests)
        for number, (tensors, sizes, size) in enumerate(zip(requests, screened, held, strict=True)):
            try:
                request = _Request(number, tensors, sizes or self._checked(tensors, size), size)
            except ArgumentError as error:
                replies[number] = error
                continue
            is_joinable = self.joins and self._joiner.suits(tensors, request.sizes)
            (together if is_joinable else alone).append(request)
        for batch in (*self._packed(together), *([request] for request in alone)):
            replies |= zip((x.number for x in batch), self._answers(batch), strict=True)
        return [replies[number] for number in range(len(requests))]

    def _checked(self, tensors: Tensors, size: int) -> Sizes:
        if size > self._most_bytes:
            largest = max(tensors, key=lambda name: tensors[name].nbytes)
            raise ArgumentError(
                f"the request has {size:,} bytes, with {tensors[largest].nbytes:,} in {largest}, "
                f"but may have at most {self._most_bytes:,}"
            )
        given = self._checks.tensors(self._checks.by_name(_in_torch(tensors)))
        self._checks.values(given, sizes := self._checks.sizes(given))
        return sizes

    def _packed(self, requests: list[_Request]) -> list[list[_Request]]:
        """Halved until each part can be one request."""
        is_small = sum(request.bytes for request in requests) <= self._most_bytes
        if len(requests) < 2 or (is_small and self._joiner.total([x.sizes for x in requests])):
            return [requests] if requests else []
        requests = sorted(requests, key=lambda x: self._joiner.shared(x.sizes))
        half = len(requests) // 2
        return self._packed(requests[:half]) + self._packed(requests[half:])

    def _answers(self, batch: list[_Request]) -> Sequence[Tensors | Exception]:
        if len(batch) > 1 and self.joins:
            each, version = [request.sizes for request in batch], self._package.weights_version
            with suppress(RuntimeError, ArgumentError):  # Alone, only the guilty one fails.
                joined = self._joiner.join([request.tensors for request in batch], each)
                replies = self._joiner.split(self._run(joined), each)
                if self._is_borne_out(batch, replies, version):
                    return replies
        return [self._alone(request) for request in batch]

    def _alone(self, request: _Request) -> Tensors | Exception:
        try:
            return self._run(request.tensors)
        except (RuntimeError, ArgumentError) as error:
            return error

    def _is_borne_out(self, batch: list[_Request], replies: list[Tensors], version: int) -> bool:
        """One request also runs alone: in the 1st, 2nd, 4th, ... batch of any weights."""
        self._batches, self._version = self._batches * (version == self._version) + 1, version
        if self._batches.bit_count() > 1 and self._batches % _COMPARED_EVERY:
            return True
        at = max(range(1, len(batch)), key=lambda n: abs(batch[n].bytes - batch[0].bytes))
        others = [*replies[:at], self._run(batch[at].tensors), *replies[at + 1 :]]
        # Rounding can swap the ids of a `topk`, but then its scores agree.
        names = [name for name, x in others[at].items() if x.dtype.kind == "f"] or others[at]
        got, expected = (  # Whole, since one reply may be small by chance.
            _in_torch({name: numpy.concatenate([x[name] for x in own]) for name in names})
            for own in (replies, others)
        )
        difference = agreement.difference(got, expected, self._tolerance)
        if difference and version == self._package.weights_version:
            self.joins = False
            _log.warning("Requests now run one at a time, as in a batch %s", difference)
        return not difference

    def _run(self, tensors: Tensors) -> Tensors:
        given = _in_torch(tensors).items()
        moved = {name: x.to(*self._kinds[name], non_blocking=True) for name, x in given}
        results = self._package.run(moved).items()
        return {name: x.cpu().to(self._sent[name]).contiguous().numpy() for name, x in results}


def _in_torch(arrays: Tensors) -> dict[str, torch.Tensor]:
    """A copy where the server's memory is read-only."""
    return {n: torch.from_numpy(x if x.flags.writeable else x.copy()) for n, x in arrays.items()}
