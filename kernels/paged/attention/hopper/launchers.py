"""Launches the Gluon kernels, or the Triton one on the batches where that is the faster."""

import math

import torch
from torch import Tensor

from opsreg.kernels.hopper.attention import TILE
from opsreg.kernels.hopper.products import ROWS
from opsreg.kernels.jagged.rows import Rows
from opsreg.kernels.jagged.spoil import spoil
from opsreg.kernels.launch import ceil_div, describable, hint, multiprocessors, power_of_two
from opsreg.kernels.paged.attention import launchers as portable
from opsreg.kernels.paged.attention.hopper import decode, prefill
from opsreg.kernels.paged.attention.hopper.pages import can_gather, pages_of, rows_of
from opsreg.kernels.paged.attention.problem import Problem
from opsreg.kernels.paged.attention.tiles import count_tiles
from opsreg.kernels.paged.pages import scales_of
from opsreg.kernels.splitting import join, split_keys
from opsreg.launching import group, launch
from opsreg.launching.ahead import either

_FEW_ITEMS = 64
"""With fewer, it pays to split their keys among programs, as the Triton kernel does."""
_CHUNKS = 28
"""Of decode, that fit in shared memory."""


def attend(p: Problem, *, always: bool) -> Tensor:
    if not can_gather(p.keys, p.second_cache):
        return portable.attend(p)
    if p.values is None or p.keys.dtype != p.q.dtype:
        gluon, pays = _decode, p.has_few_rows
    else:
        is_large = hint(p.q.shape[0]) * int(p.q.shape[1]) >= _FEW_ITEMS * TILE
        gluon, pays = _prefill, is_large and not p.has_few_rows
    return (gluon if always else either(pays, gluon, portable.attend, p))(p)


def _prefill(p: Problem) -> Tensor:
    out, q, (heads, width) = p.new_result(), describable(p.q), map(int, p.q.shape[1:])
    pack, block = math.gcd(p.group, 8), power_of_two(width, 64)
    items = count_tiles(q.shape[0], p.lengths.shape[0], pack, TILE) * (heads // pack)
    work = group(
        prefill.Work, p.batch(), q.new_zeros(1, dtype=torch.int32), items, p.window, heads, p.group,
        pack, width, block, p.is_windowed,
    )
    launch(
        prefill.prefill_kernel, (torch.sym_min(items, multiprocessors(q.device)),), work,
        pages_of(p.table, p.keys, 128 if block <= 128 else 64), p.scoring(),
        Rows(q, *q.stride()[:2]), rows_of(p.keys), rows_of(p.values),
        Rows(out, heads * width, width), writes=["work.counter", "out.start"],
    )
    spoil([out], p.limited)
    return out


def _decode(p: Problem) -> Tensor:
    out, second, size = p.new_result(), p.second_cache, p.keys.element_size()
    tokens, batch, key_heads = p.q.shape[0], p.lengths.shape[0], int(p.keys.shape[2])
    widths, tile = (int(p.keys.shape[3]), int(second.shape[3])), min(power_of_two(p.group, 8), 32)
    chunks = sum(ceil_div(width * size, 128) for width in widths)
    per_sm = 4 if chunks * tile <= 16 else 2 if chunks * tile <= 80 and chunks <= 5 else 1
    room = _CHUNKS // per_sm - ceil_div((2 // size * chunks + 1) * tile, ROWS.value)
    busy = torch.sym_max(tokens * p.group // tile, batch) * key_heads
    splits = split_keys(out, busy, p.capacity, per_sm, softmax=True)
    items = count_tiles(tokens, batch, p.group, tile) * splits.programs * key_heads
    work = group(
        decode.Work, p.batch(), items, p.window, key_heads, p.group, tile, *widths,
        p.values is None, 2 // size, min(room // chunks, 5), p.is_windowed,
    )
    # The card deals out the busy items. Those after them are mostly idle, and are passed over.
    programs = torch.sym_max(busy * splits.programs, multiprocessors(out.device) * per_sm)
    launch(
        decode.decode_kernel, (torch.sym_min(programs, items),), work,
        pages_of(p.table, p.keys, ROWS.value), p.scoring(), splits,
        decode.Given(*p.queries(), scales_of(p.k_scale, p.v_scale)), rows_of(p.keys),
        rows_of(second), out, writes=["out", "splits.parts", "splits.log_sums"],
        maxnreg=min(256 // per_sm, 144),
    )
    return join(splits, out, p.limited)
