"""What the server's Python backend runs. Only that backend can import it.

Tensors cross by DLPack, since the backend's own conversion is built for NumPy 1.
"""

import logging
import os
import threading
from pathlib import Path
from typing import Any

import numpy
import torch
import triton_python_backend_utils as backend
from torch.utils.dlpack import to_dlpack

from opsreg.errors import ArgumentError
from opsreg.export import load, manifest
from opsreg.export.runtime.joining import Tensors
from opsreg.export.server.batching import Batcher
from opsreg.export.server.following import Follower
from opsreg.export.server.repository import sent_as
from opsreg.export.server.settings import PACKAGE, Settings

_POLL_SECONDS = 0.5
_GAUGES = {
    "opsreg_weights_version": "How many deltas the package has taken",
    "opsreg_stuck_deltas": "Deltas that were refused, and may be newer than the weights",
    "opsreg_joins_requests": "1 if requests run in batches, and 0 if one at a time",
}
_log = logging.getLogger("opsreg")


class _ToServer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        (backend.Logger.log_warn if is_warning else backend.Logger.log_info)(self.format(record))


class _Lent:
    """The backend's own `__dlpack__` is slow to refuse the keywords of NumPy 2."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return self._tensor.to_dlpack()


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        _log.addHandler(_ToServer())
        _log.setLevel(logging.INFO)
        folder = Path(args["model_repository"], args["model_version"])
        settings, described = Settings.read(folder), manifest.read(folder / PACKAGE)
        self._package = package = load(
            folder / PACKAGE, check_values=False, buckets=settings.buckets,
            gpu_budget=settings.gpu_budget,
        )  # fmt: skip
        self._batcher = Batcher(package, described, settings.max_request_bytes)
        self._follower = settings.deltas and Follower(package, Path(settings.deltas))
        self._inputs = {x.name: (sent_as(x.dtype or ""), bool(x.shape)) for x in described.tensors}
        self._is_on_gpu = described.gpu is not None
        kind = backend.MetricFamily.GAUGE
        self._families = [backend.MetricFamily(*gauge, kind) for gauge in _GAUGES.items()]
        self._gauges = [x.Metric({"model": args["model_name"]}) for x in self._families]
        self._poll()
        self._stop, self._thread = (
            threading.Event(),
            threading.Thread(target=self._follow, daemon=True),
        )
        self._thread.start()

    def execute(self, requests: list[Any]) -> list[Any]:
        given = [*map(self._tensors_of, requests)]
        replies = iter(self._batcher([x for x in given if isinstance(x, dict)]))
        return [self._response(next(replies) if isinstance(x, dict) else x) for x in given]

    def finalize(self) -> None:
        self._stop.set()
        self._thread.join()
        self._gauges.clear()
        self._families.clear()

    def _tensors_of(self, request: Any) -> Tensors | Exception:
        arrays = {}
        for sent in request.inputs():
            name, sizes = sent.name(), sent.shape()
            if sizes[0] != 1:
                return ArgumentError(f"{name} has shape {sizes}, but its leading axis must be 1")
            dtype, has_axes = self._inputs[name]
            x = numpy.empty(sizes, dtype) if 0 in sizes else numpy.from_dlpack(_Lent(sent))
            arrays[name] = x[0] if has_axes else x.reshape(())
        return arrays

    def _response(self, reply: Tensors | Exception) -> Any:
        if not isinstance(reply, Exception):
            leading = ((name, x.reshape(1, *(x.shape or [1]))) for name, x in reply.items())
            # The backend takes thirty times as long over NumPy's own capsule.
            lent = ((name, to_dlpack(torch.from_numpy(x))) for name, x in leading)
            tensors = [backend.Tensor.from_dlpack(*named) for named in lent]
            return backend.InferenceResponse(tensors)
        errors = backend.TritonError
        if isinstance(reply, ArgumentError):
            return backend.InferenceResponse(error=errors(str(reply), errors.INVALID_ARG))
        self._leave_if_broken()
        return backend.InferenceResponse(error=errors(str(reply), errors.INTERNAL))

    def _leave_if_broken(self) -> None:
        """No call succeeds after an assertion on the GPU. `opsreg serve` then ends too."""
        try:
            if self._is_on_gpu:
                torch.cuda.synchronize()
        except RuntimeError:
            _log.exception("The GPU's context is lost")
            os._exit(1)

    def _follow(self) -> None:
        while not self._stop.wait(_POLL_SECONDS):
            try:
                self._poll()
            except Exception:
                _log.exception("The deltas could not be followed")

    def _poll(self) -> None:
        if self._follower:
            self._follower.poll()
        stuck = self._follower.stuck if self._follower else 0
        values = self._package.weights_version, stuck, self._batcher.joins
        for gauge, value in zip(self._gauges, values, strict=True):
            gauge.set(float(value))
