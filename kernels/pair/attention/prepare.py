"""Puts the bias and the keys' masks into the forms that attention's loops read fastest.

The **packed bias** is float32, in base 2, and in blocks of 16 queries by 8 keys. Within a block it
has the order in which a warp holds the scores, so a tile goes to its registers with no shuffle, at
any N and whatever the caller's strides. Keys past the end are -∞, and there is a block of those.

A row's **key bias** is added to the scores of its keys, and -∞ hides a key. Its **extent** says
where the key bias is first not zero, where the last key that is not hidden ends, and whether the
row is *blank*: masked whole, so that all its keys score alike.
"""

from typing import Any

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range
from opsreg.kernels.launch import ceil_div, packed
from opsreg.kernels.softmax import LOG2_E
from opsreg.launching import launch

LOW_BIAS = -100.0
"""A query's greatest bias is taken off if under this, or its scores would be rounded away."""


@triton.jit
def _bias_blocks(queries, keys):
    return tl.cdiv(queries, 16), tl.cdiv(keys, 8) + 1


@triton.jit(do_not_specialize=["batch_stride", "head_stride", "query_stride", "queries", "keys"])
def _pack_bias_kernel(
    bias, batch_stride, head_stride, query_stride, key_stride, packed, lifts, queries, keys,
    HEADS: tl.constexpr, LOW: tl.constexpr, BLOCK: tl.constexpr,
):
    down, across = _bias_blocks(queries, keys)
    matrix, block = tl.program_id(0).to(tl.int64) // down, tl.program_id(0) % down
    query = block_range(block * 16, 16)[:, None]
    bias += matrix // HEADS * batch_stride + matrix % HEADS * head_stride + query * query_stride
    row_max = tl.full((16, BLOCK), -float("inf"), tl.float32)
    for start in range(0, keys, BLOCK):
        key = block_range(start, BLOCK)[None, :]
        tile = tl.load(bias + key * key_stride, (query < queries) & (key < keys), -float("inf"))
        row_max = tl.where(tile > row_max, tile.to(tl.float32), row_max)
    greatest = tl.max(row_max, 1)[:, None]
    lift = tl.where((greatest < LOW) & (greatest > -float("inf")), greatest, 0.0)
    if lifts is not None:
        tl.store(lifts + matrix * queries + query, lift, query < queries)
    for start in range(0, across * 8, BLOCK):
        key = block_range(start, BLOCK)[None, :]
        tile = tl.load(bias + key * key_stride, (query < queries) & (key < keys), -float("inf"))
        blocks = tl.reshape((tile.to(tl.float32) - lift) * LOG2_E, (2, 8, BLOCK // 8, 4, 2))
        blocks = tl.reshape(tl.permute(blocks, (2, 1, 3, 0, 4)), (BLOCK // 8, 128))
        column = block_range(start // 8, BLOCK // 8)[:, None]
        at = ((matrix * across + column) * down + block) * 128 + tl.arange(0, 128)[None, :]
        tl.store(packed + at, blocks, column < across)


@triton.jit
def bias_tile(
    packed, matrix, first_query, first_key, queries, keys, QUERIES: tl.constexpr, KEYS: tl.constexpr
):
    down, across = _bias_blocks(queries, keys)
    column = tl.minimum(first_key // 8 + tl.arange(0, KEYS // 8), across - 1)[:, None]
    element = tl.arange(0, QUERIES * 8)[None, :]
    block = tl.minimum(first_query // 16 + element // 128, down - 1)
    blocks = tl.load(packed + ((matrix * across + column) * down + block) * 128 + element % 128)
    blocks = tl.reshape(blocks, (KEYS // 8, QUERIES // 16, 8, 4, 2, 2))
    return tl.reshape(tl.permute(blocks, (1, 4, 2, 0, 3, 5)), (QUERIES, KEYS))


def pack_bias(bias: Tensor, *, with_lifts: bool) -> tuple[Tensor, Any]:
    """Of [batch, heads, queries, keys]. The lifts are what each query had taken off."""
    batch, heads, queries, keys = bias.shape
    blocks = batch * heads * ceil_div(queries, 16)
    out = bias.new_empty(blocks * (ceil_div(keys, 8) + 1) * 128, dtype=torch.float32)
    lifts = bias.new_empty(batch, heads, queries, dtype=torch.float32) if with_lifts else None
    launch(
        _pack_bias_kernel, (blocks,), bias, *bias.stride(), out, lifts, queries, keys,
        HEADS=int(heads), LOW=LOW_BIAS, BLOCK=256,
    )
    return out, lifts


@triton.jit
def _key_bias_of(mask, lengths, added, row, key, keys):
    if mask is not None:
        valid = tl.load(mask + row * keys + key, key < keys, other=0) != 0
        bias = tl.where(valid, 0.0, -float("inf"))
    elif lengths is not None:
        bias = tl.where((key < tl.load(lengths + row)) & (key < keys), 0.0, -float("inf"))
    else:
        bias = tl.load(added + row * keys + key, key < keys, other=-float("inf")) * LOG2_E
    return bias


@triton.jit(do_not_specialize=["keys"])
def _key_masks_kernel(mask, lengths, added, key_bias, extents, keys, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    plain, stop = tl.full((BLOCK,), 2**30, tl.int32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, keys, BLOCK):
        key = tl.cast(start, tl.int32) + tl.arange(0, BLOCK)
        bias = _key_bias_of(mask, lengths, added, row, key, keys)
        plain = tl.where((bias != 0) & (key < keys), tl.minimum(plain, key), plain)
        stop = tl.where(bias != -float("inf"), key + 1, stop)
    end = tl.max(stop)
    blank = (end == 0) & (mask is not None)
    tl.store(extents + row * 3, tl.min(plain))
    tl.store(extents + row * 3 + 1, tl.where(blank, keys, end))
    tl.store(extents + row * 3 + 2, blank.to(tl.int32))
    length = tl.cdiv(keys, 16) * 16
    for start in range(0, keys, BLOCK):
        key = tl.cast(start, tl.int32) + tl.arange(0, BLOCK)
        bias = _key_bias_of(mask, lengths, added, row, key, keys)
        bias = tl.where(blank & (key < keys), 0.0, bias)
        tl.store(key_bias + row * length + key, bias, key < length)


@triton.jit
def row_extent(extents, row):
    at = extents + row * 3
    return tl.load(at), tl.load(at + 1), tl.load(at + 2) != 0


@triton.jit
def key_bias_of(key_bias, row, key, keys):
    length = tl.cdiv(keys, 16) * 16
    return tl.load(key_bias + row * length + key, key < length, other=-float("inf"))


def key_masks(
    rows: Any, keys: Any, *, mask: Any = None, lengths: Any = None, added: Any = None
) -> tuple[Any, Any]:
    """The key bias and the extents, from whichever is given."""
    given = next((x for x in (mask, lengths, added) if x is not None), None)
    if given is None:
        return None, None
    key_bias = given.new_empty(rows, ceil_div(keys, 16) * 16, dtype=torch.float32)
    extents = given.new_empty(rows, 3, dtype=torch.int32)
    sources = map(packed, (mask, lengths, added))
    launch(_key_masks_kernel, (rows,), *sources, key_bias, extents, keys, BLOCK=512)
    return key_bias, extents
