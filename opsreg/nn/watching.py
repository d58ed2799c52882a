"""Notices when a module's weights change."""

from typing import Any

import torch
from torch import Tensor, nn

from opsreg import _torch

_SAMPLED = 16


class Watcher:
    """Each call gives a value that differs from the last if the weights do.

    Torch counts most writes, but not a fused optimizer's, nor those through `.data` or in inference
    mode. The first few elements of each weight give those away.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._counts: list[tuple[int, int]] = []
        self._samples: list[Tensor] = []

    def __call__(self) -> Any:
        weights = list(self._module.parameters())
        held = (*weights, *self._module.buffers())
        counts = [(x.data_ptr(), _torch.writes_to(x)) for x in held]
        if counts != self._counts:
            rows = (torch.atleast_1d(x.detach())[(0,) * (x.ndim - 1)] for x in weights if x.numel())
            self._counts, self._samples = counts, [row[:_SAMPLED] for row in rows]
        return counts, torch.cat(self._samples).view(torch.uint8).cpu().numpy().tobytes()
