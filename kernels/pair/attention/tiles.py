"""The tiles of attention with a shared bias. `shared` says that there are rows enough to group."""

from typing import Any

from torch import Tensor

from opsreg import targets
from opsreg.kernels.launch import hint, power_of_two
from opsreg.kernels.pair.attention import backward, forward
from opsreg.kernels.tables import Config, Tunable
from opsreg.targets import Target

_FEWEST_SHARING = 16


def _default(target: Target, bytes: int, width: int, shared: bool) -> Config:
    if bytes == 4:
        held = 64 if width <= 32 else 32 if width == 64 else 16
        return {"held": held, "step": min(held, 32), "group": 1, "warps": 4, "stages": 2}
    group = 2 if shared and width <= 32 else 1
    return {"held": 64, "step": 32, "group": group, "warps": 4, "stages": 2 if width > 64 else 3}


def _fits(c: Config, width: int, shared: bool, sums: int) -> bool:
    rows = c["held"] // (16 * c["warps"])
    registers = rows * (c["group"] * width * sums + c["step"] * (sums + 1)) // 2
    grouped = c["group"] == 1 if not shared else c["group"] > 1 or width > 32
    return rows in (1, 2) and c["step"] >= 32 and grouped and registers <= 160


def _worth_trying(c: Config, bytes: int, width: int, shared: bool) -> bool:
    return _fits(c, width, shared, 1)


def _worth_trying_for_kv(c: Config, bytes: int, width: int, shared: bool) -> bool:
    return _fits(c, width, shared, 2) or _fits(c, width, False, 2)


def _worth_trying_for_bias(c: Config, bytes: int, width: int, shared: bool) -> bool:
    return _fits({**c, "group": 1}, 0, False, 3)


def _default_for_bias(target: Target, **key: Any) -> Config:
    return {name: x for name, x in _default(target, **key).items() if name != "group"}


_SPACE = {
    "held": (16, 32, 64, 128),
    "step": (16, 32, 64, 128),
    "group": (1, 2, 4),
    "warps": (4, 8),
    "stages": (2, 3),
}
_SEARCH = ("bytes", "width", "shared"), _SPACE, _default
FORWARD = Tunable("pair_attention.forward", forward.forward_kernel, *_SEARCH, _worth_trying)
GRAD_Q = Tunable("pair_attention.grad_q", backward.grad_q_kernel, *_SEARCH, _worth_trying)
GRAD_KV = Tunable(
    "pair_attention.grad_kv", backward.grad_kv_kernel, *_SEARCH, _worth_trying_for_kv
)
GRAD_BIAS = Tunable(
    "pair_attention.grad_bias", backward.grad_bias_kernel, _SEARCH[0],
    {name: values for name, values in _SPACE.items() if name != "group"},
    _default_for_bias, _worth_trying_for_bias,
)


def of(tunable: Tunable, q: Tensor) -> dict[str, Any]:
    c = tunable.choose(
        targets.of(q.device), bytes=q.element_size(), width=power_of_two(q.shape[4], 16),
        shared=hint(q.shape[1]) >= _FEWEST_SHARING,
    )
    held, step = ("BLOCK_K", "BLOCK_Q") if tunable is GRAD_KV else ("BLOCK_Q", "BLOCK_K")
    names = {"held": held, "step": step, "group": "GROUP"}
    return {names.get(setting, f"num_{setting}"): value for setting, value in c.items()}
