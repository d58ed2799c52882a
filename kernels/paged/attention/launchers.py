"""Picks the tiles of paged attention, and launches it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from opsreg import targets
from opsreg.kernels.launch import is_describable, power_of_two, uses_tf32
from opsreg.kernels.paged.attention.kernels import attention_kernel
from opsreg.kernels.paged.attention.problem import Problem
from opsreg.kernels.paged.attention.tiles import count_tiles
from opsreg.kernels.paged.pages import cache_of, scales_of, table_of
from opsreg.kernels.pieces import may_split
from opsreg.kernels.splitting import join, split_keys
from opsreg.kernels.tables import Config, Tunable
from opsreg.launching import launch
from opsreg.targets import Target

WIDEST, WIDEST_LATENT, WIDEST_ROPE = 256, 512, 64
_LONG_PAGE = 64
"""Pages of a multiple of this hold whole tiles, which TMA can load."""


def _default(target: Target, bytes: int, width: int, few: bool, long_pages: bool) -> Config:
    block_n = min(max(16384 // (max(bytes, 2) * width), 16), 32 if bytes == 4 else 64)
    block_m = 16 if few else block_n if bytes == 4 or width > 256 else 64
    cramped = width == 256 and target.shared_memory < 2**17
    stages = 1 if bytes * width > 1024 else 2 if cramped else 3
    tile = {"BLOCK_M": block_m, "BLOCK_N": block_n, "num_warps": 4, "num_stages": stages}
    return tile | {"programs_per_sm": 4 if few else 2, "PEEL": 0, "TMA": 0}


def _worth_trying(c: Config, bytes: int, width: int, few: bool, long_pages: bool) -> bool:
    if few:
        tile = c["BLOCK_N"] * width * bytes // 1024
        plain = c["BLOCK_M"] == 16 and c["num_warps"] == 4 and not (c["PEEL"] or c["TMA"])
        return plain and 8 <= tile <= 32 and c["programs_per_sm"] >= 2 and c["num_stages"] == 3
    registers = c["BLOCK_M"] * (width + c["BLOCK_N"]) // (32 * c["num_warps"])
    large = c["BLOCK_M"] >= min(16 * c["num_warps"], 64) and c["BLOCK_N"] >= 32
    fits = large and 32 <= registers <= 192
    loads = c["num_stages"] in ((2, 3) if width == 256 else (3, 4)) and (long_pages or not c["TMA"])
    return fits and loads and c["PEEL"] == 1 and c["programs_per_sm"] == 2


def _worth_trying_for_mla(c: Config, bytes: int, width: int, few: bool, long_pages: bool) -> bool:
    """It has only the loop that masks."""
    if few:
        return _worth_trying(c, bytes, width, few, long_pages)
    plain = not (c["PEEL"] or c["TMA"]) and c["programs_per_sm"] == 2 and c["num_stages"] in (2, 3)
    registers = c["BLOCK_M"] * width // (32 * c["num_warps"])
    return plain and registers in (64, 128) and c["BLOCK_N"] <= 64


_SPACE = {
    "BLOCK_M": (16, 32, 64, 128),
    "BLOCK_N": (16, 32, 64, 128),
    "num_warps": (4, 8),
    "num_stages": (1, 2, 3, 4, 5),
    "programs_per_sm": (1, 2, 4, 8),
    "PEEL": (0, 1),
    "TMA": (0, 1),
}
_SEARCH = attention_kernel, ("bytes", "width", "few", "long_pages"), _SPACE, _default
_ATTENTION = Tunable("paged_attention", *_SEARCH, _worth_trying)
_MLA = Tunable("paged_mla", *_SEARCH, _worth_trying_for_mla)


def _has_plain_tiles(keys: Tensor, values: Tensor) -> bool:
    """Whether one shape of TMA descriptor can load both."""
    if (width := int(keys.shape[3])) != int(values.shape[3]):
        return False
    return width == power_of_two(width, 16) and is_describable(keys) and is_describable(values)


def _register_cap(c: Config, key: Mapping[str, int]) -> int | None:
    """Decode would take up to 146 registers, and then only three of four programs would fit."""
    is_four = (c["programs_per_sm"], c["num_warps"], c["BLOCK_M"]) == (4, 4, 16)
    return 128 if is_four and key["bytes"] * key["width"] == 256 else None


def attend(p: Problem) -> Tensor:
    out, keys, values = p.new_result(), p.keys, p.values
    tokens, batch, page, key_heads = p.q.shape[0], p.lengths.shape[0], *map(int, keys.shape[1:3])
    target, tunable = targets.of(out.device), _MLA if values is None else _ATTENTION
    width, few = power_of_two(max(int(p.q.shape[2]), int(out.shape[2])), 16), p.has_few_rows
    key = {"bytes": 4 if out.element_size() == 4 else keys.element_size(), "width": width}
    key |= {"few": few, "long_pages": page % _LONG_PAGE == 0}
    c, other = tunable.choose(target, **key), tunable.look_up(target, **key | {"few": not few})

    def constants(c: Config) -> dict[str, Any]:
        peel = bool(c["PEEL"]) and values is not None and not p.skip_missing_pages
        tma = c["TMA"] and peel and page % c["BLOCK_N"] == 0 and _has_plain_tiles(keys, values)
        tile = {"BLOCK_M": c["BLOCK_M"], "BLOCK_N": c["BLOCK_N"], "PEEL": peel, "TMA": bool(tma)}
        options = {"num_warps": c["num_warps"], "num_stages": c["num_stages"]}
        return tile | options | {"maxnreg": _register_cap(c, key)}

    busy = torch.sym_max(tokens * p.group // c["BLOCK_M"], batch) * key_heads
    splits = split_keys(out, busy, p.capacity, c["programs_per_sm"], softmax=True)
    tiles = count_tiles(tokens, batch, p.group, c["BLOCK_M"])
    launch(
        attention_kernel, (tiles * splits.programs * key_heads,),
        *p.queries(), *map(cache_of, (keys, values, p.ropes)), scales_of(p.k_scale, p.v_scale),
        p.batch(), table_of(p.table, keys), p.window, p.scoring(), out, splits,
        KEY_HEADS=key_heads, GROUP=p.group, HOLES=p.skip_missing_pages, TF32=uses_tf32(out),
        SPLIT=may_split(target) and values is not None, BLOCK_V=power_of_two(out.shape[2], 16),
        **constants(c), ahead=[constants(other)], writes=["out", "splits.parts", "splits.log_sums"],
    )
    return join(splits, out, p.limited)
