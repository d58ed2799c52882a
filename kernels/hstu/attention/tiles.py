"""The attention kernels' search spaces, and defaults for what no tuning table has.

A tile has BLOCK_M queries and BLOCK_N keys. A program owns one tile's queries, or for dk and dv its
keys, and walks the other side. With PEEL the tiles that need no mask get a loop of their own.
"""

from typing import Any

from opsreg.kernels.hstu.attention.kernels import attention_key_kernel, attention_query_kernel
from opsreg.kernels.tables import Config, Tunable
from opsreg.targets import Target

WIDTHS = (32, 48, 64, 96, 128, 192, 256)
"""The tables' classes of head width."""
WIDEST = WIDTHS[-1]
MOST_BUCKETS = 1024

_KEY = ("precision", "width", "bias", "long")
_SPACE = {
    "BLOCK_M": (16, 32, 64, 128),
    "BLOCK_N": (16, 32, 64, 128),
    "num_warps": (4, 8),
    "num_stages": (1, 2, 3, 4),
    "PEEL": (0, 1),
}


def _tunable(name: str, kernel: Any, operands: int, sums: int, paged: bool = False) -> Tunable:
    """A program holds this many operands, and this many sums in registers."""
    sides = ("BLOCK_N", "BLOCK_M") if kernel is attention_key_kernel else ("BLOCK_M", "BLOCK_N")

    def default(target: Target, precision: str, width: int, bias: bool, long: bool) -> Config:
        if precision != "16-bit":
            tile = (32, 32, 4, 2) if width <= 64 else (16, 16, 4, 1)
        elif bias or target.shared_memory < 160 * 1024:
            tile = (32, 32, 4, 2) if width <= 128 else (16, 16, 4, 1)
        else:
            tile = (64, 32, 4, 3) if width <= 128 else (64, 32, 4 * sums, 2)
        return dict(zip((*sides, "num_warps", "num_stages"), tile, strict=True), PEEL=int(paged))

    def worth_trying(c: Config, precision: str, width: int, bias: bool, long: bool) -> bool:
        owned, step, warps, stages = c[sides[0]], c[sides[1]], c["num_warps"], c["num_stages"]
        registers = owned * (sums * width + operands * step) / (32 * warps)
        if paged and not c["PEEL"]:  # Then every tile would find each row's page.
            return False
        small = step <= 32 <= owned <= 64 and registers <= 170
        if precision != "16-bit":
            return small and c["PEEL"] == paged and stages == 2
        if bias:
            return small and warps == 4 and stages in (2, 3)
        whole_groups = owned == 16 * warps or (width > 128 and owned == 64)
        deep = stages >= (2 if width * step >= 96 * 64 else 3)
        fits = registers <= 230 and width * (2 * stages * step + operands * owned) <= 227 * 512
        return whole_groups and deep and fits and step in (32, 64)

    return Tunable(name, kernel, _KEY, _SPACE, default, worth_trying)


FORWARD = _tunable("hstu_attention.forward", attention_query_kernel, operands=1, sums=1)
GRAD_Q = _tunable("hstu_attention.grad_q", attention_query_kernel, operands=2, sums=1)
GRAD_KV = _tunable("hstu_attention.grad_kv", attention_key_kernel, operands=2, sums=2)
PAGED = _tunable("hstu_paged_attention", attention_query_kernel, operands=1, sums=1, paged=True)


_COLUMNS_TOGETHER = {FORWARD: 256, GRAD_Q: 192, GRAD_KV: 128}


def heads_together(tunable: Tunable, heads: int, width: int) -> int:
    """How many can share a program's bias before their sums spill."""
    most = min(_COLUMNS_TOGETHER[tunable] // width, 4)
    return max((n for n in range(1, most + 1) if heads % n == 0), default=1)
