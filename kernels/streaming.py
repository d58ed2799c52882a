"""The tiles of a kernel that streams a matrix through once, each program taking whole rows."""

from typing import Any

from torch import Tensor

from opsreg import targets
from opsreg.kernels.launch import power_of_two
from opsreg.kernels.tables import Config, Tunable

_SPACE = {"BLOCK_SIZE": (1024, 2048, 4096, 8192, 16384), "num_warps": (1, 2, 4, 8)}
_WIDEST_TILE, _MOST_ROWS = 512, 256


def _default(target: targets.Target, bytes: int, width: int) -> Config:
    return {"BLOCK_SIZE": 4096, "num_warps": 4}


def _worth_trying(c: Config, bytes: int, width: int) -> bool:
    per_thread = c["BLOCK_SIZE"] * bytes // (32 * c["num_warps"])
    return 32 <= per_thread <= 256 and c["BLOCK_SIZE"] <= _MOST_ROWS * width


class Streaming:
    def __init__(self, name: str, kernel: Any) -> None:
        self._tunable = Tunable(name, kernel, ("bytes", "width"), _SPACE, _default, _worth_trying)

    def tile(self, x: Tensor) -> dict[str, int]:
        """The launch's constants for the matrix `x`."""
        width = int(x.shape[1])
        columns = min(power_of_two(width), _WIDEST_TILE)
        c = self._tunable.choose(targets.of(x.device), bytes=x.element_size(), width=columns)
        rows = min(c["BLOCK_SIZE"] // columns, _MOST_ROWS)
        return {"WIDTH": width, "BLOCK_R": rows, "BLOCK_C": columns, "num_warps": c["num_warps"]}
