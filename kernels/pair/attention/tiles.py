"""The tiles of attention with a shared bias. `shared` says that there are rows enough to group."""

from typing import Any

from torch import Tensor

from opsreg import targets
from opsreg.kernels.launch import hint, power_of_two
from opsreg.kernels.pair.attention import backward, forward
from opsreg.kernels.tables import Config, Tunable
from opsreg.targets import Target

_FEWEST_SHARING = 16
_SPACE = {
    "BLOCK_M": (16, 32, 64, 128),
    "BLOCK_N": (16, 32, 64, 128),
    "GROUP": (1, 2, 4),
    "num_warps": (4, 8),
    "num_stages": (2, 3),
}


def _tunable(name: str, kernel: Any, sums: int) -> Tunable:
    """A program keeps this many sums for each of the queries, or keys, that it owns."""
    of_keys, of_bias = kernel is backward.grad_kv_kernel, kernel is backward.grad_bias_kernel
    sides = ("BLOCK_N", "BLOCK_M") if of_keys else ("BLOCK_M", "BLOCK_N")
    space = {setting: x for setting, x in _SPACE.items() if setting != "GROUP" or not of_bias}

    def default(target: Target, bytes: int, width: int, shared: bool) -> Config:
        owned = 64 if bytes == 2 or width <= 32 else 32 if width == 64 else 16
        group = 2 if bytes == 2 and shared and width <= 32 else 1
        stages = 3 if bytes == 2 and width <= 64 else 2
        c = dict(zip(sides, (owned, min(owned, 32)), strict=True), num_warps=4, num_stages=stages)
        return c if of_bias else c | {"GROUP": group}

    def worth_trying(c: Config, bytes: int, width: int, shared: bool) -> bool:
        rows, step, group = c[sides[0]] // (16 * c["num_warps"]), c[sides[1]], c.get("GROUP", 1)
        registers = rows * ((0 if of_bias else group * width * sums) + step * (sums + 1)) // 2
        grouped = shared if group > 1 else not shared or width > 32 or of_keys or of_bias
        return rows in (1, 2) and step >= 32 and grouped and registers <= 160

    key = "bytes", "width", "shared"
    return Tunable(f"pair_attention.{name}", kernel, key, space, default, worth_trying)


FORWARD = _tunable("forward", forward.forward_kernel, sums=1)
GRAD_Q = _tunable("grad_q", backward.grad_q_kernel, sums=1)
GRAD_KV = _tunable("grad_kv", backward.grad_kv_kernel, sums=2)
GRAD_BIAS = _tunable("grad_bias", backward.grad_bias_kernel, sums=3)


def of(tunable: Tunable, q: Tensor) -> Config:
    return tunable.choose(
        targets.of(q.device), bytes=q.element_size(), width=power_of_two(q.shape[4], 16),
        shared=hint(q.shape[1]) >= _FEWEST_SHARING,
    )
