"""Picks the tiles of paged attention, and launches it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from opsreg import launching, targets
from opsreg.kernels.launch import (
    hint,
    is_describable,
    packed,
    power_of_two,
    unit_stride,
    uses_tf32,
    varying,
)
from opsreg.kernels.paged.attention.arguments import Queries, Scoring
from opsreg.kernels.paged.attention.kernels import attention_kernel
from opsreg.kernels.paged.attention.schedule import schedule_tiles
from opsreg.kernels.paged.pages import cache_of, table_of
from opsreg.kernels.pieces import may_split
from opsreg.kernels.splitting import join, split_keys
from opsreg.kernels.tables import Config, Tunable
from opsreg.launching import launch
from opsreg.targets import Target

WIDEST, WIDEST_LATENT, WIDEST_ROPE = 256, 512, 64
UNBOUNDED = 2**30
"""A side of a window that is no limit. No sequence may have more keys."""
_FEW_ROWS = 32
"""With no more in the mean sequence, the time is that of reading the cache."""
_LONG_PAGE = 64
"""Pages of a multiple of this hold whole tiles, which TMA can load."""


def _default(target: Target, bytes: int, width: int, few: bool, long_pages: bool) -> Config:
    block_n = min(max(16384 // (bytes * width), 16), 64 if bytes == 2 else 32)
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


def _queries(x: Tensor | None) -> Queries | None:
    return None if x is None else launching.group(Queries, x, *x.stride()[:2], int(x.shape[2]))


def attend(
    q: Tensor, keys: Tensor, values: Any, offsets: Tensor, lengths: Tensor, table: Tensor, *,
    scale: float, window: tuple[int, int], softcap: float = 0.0, slopes: Tensor | None = None,
    q_rope: Any = None, ropes: Any = None,
) -> Tensor:
    """Caches are [pages, P, heads, width]. Without `values`, the keys are the values."""
    q, keys = unit_stride(q), unit_stride(keys)
    values, q_rope, ropes = (x if x is None else unit_stride(x) for x in (values, q_rope, ropes))
    tokens, batch, (heads, width) = q.shape[0], lengths.shape[0], map(int, q.shape[1:])
    page, key_heads = map(int, keys.shape[1:3])
    group, value_width = heads // key_heads, width if values is None else int(values.shape[3])
    target, tunable = targets.of(q.device), _MLA if values is None else _ATTENTION
    few = hint(tokens) * group <= _FEW_ROWS * hint(batch)
    key = {"bytes": q.element_size(), "width": power_of_two(max(width, value_width), 16)}
    key |= {"few": few, "long_pages": page % _LONG_PAGE == 0}
    c, other = tunable.choose(target, **key), tunable.look_up(target, **key | {"few": not few})

    def constants(c: Config) -> dict[str, Any]:
        peel = bool(c["PEEL"]) and values is not None
        tma = c["TMA"] and peel and page % c["BLOCK_N"] == 0 and _has_plain_tiles(keys, values)
        tile = {"BLOCK_M": c["BLOCK_M"], "BLOCK_N": c["BLOCK_N"], "PEEL": peel, "TMA": bool(tma)}
        options = {"num_warps": c["num_warps"], "num_stages": c["num_stages"]}
        return tile | options | {"maxnreg": _register_cap(c, key)}

    out, capacity = q.new_empty(tokens, heads, value_width), table.shape[1] * page
    schedule = schedule_tiles(offsets, lengths, tokens, capacity, c["BLOCK_M"], group)
    tiles = torch.sym_max(tokens * group // c["BLOCK_M"], batch) * key_heads
    splits = split_keys(out, tiles, capacity, c["programs_per_sm"], softmax=True)
    scoring = launching.group(
        Scoring, varying(scale), float(softcap), packed(slopes), bool(softcap > 0), bool(scale > 0)
    )
    launch(
        attention_kernel, (schedule.shape[0] * splits.programs * key_heads,),
        _queries(q), _queries(q_rope), *map(cache_of, (keys, values, ropes)), schedule,
        table_of(table, keys), window, scoring, out, splits, KEY_HEADS=key_heads, GROUP=group,
        TF32=uses_tf32(q), SPLIT=may_split(target) and values is not None,
        BLOCK_V=power_of_two(value_width, 16), **constants(c), ahead=[constants(other)],
    )
    return join(splits, out)
