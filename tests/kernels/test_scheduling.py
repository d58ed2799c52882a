import itertools

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import example, given, settings
from hypothesis import strategies as st

from opsreg.kernels.scheduling import (
    BLOCK,
    jagged_tile_count,
    jagged_tiles,
    persistent_tiles,
    swizzled,
)
from opsreg.testing import simulation


@pytest.fixture(scope="module")
def running(device):
    return simulation.recorded if device == "cuda" else simulation.interpreted


@triton.jit
def order_kernel(out, rows, columns, SWIZZLE: tl.constexpr, ALONG_ROWS: tl.constexpr):
    start, stop, step = persistent_tiles(rows * columns)
    for tile in range(start, stop, step):
        row, column = swizzled(tile, rows, columns, SWIZZLE, ALONG_ROWS)
        tl.store(out + 2 * tile, row)
        tl.store(out + 2 * tile + 1, column)


def order(running, device, rows, columns, swizzle, along_rows, programs):
    out = torch.full((rows * columns, 2), -1, device=device)
    with running():
        order_kernel[(programs,)](out, rows, columns, swizzle, along_rows)
    return [tuple(tile) for tile in out.tolist()]


def test_panels_go_down_and_up(running, device):
    snake = [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2), (0, 2)]
    assert order(running, device, 2, 3, 2, True, 4) == snake
    assert order(running, device, 3, 2, 2, False, 6) == [tile[::-1] for tile in snake]


@settings(max_examples=20)
@given(*[st.integers(2, 7)] * 2, st.sampled_from([1, 3, 8]), st.booleans(), st.integers(1, 9))
def test_every_tile_is_taken_once(running, device, rows, columns, swizzle, along_rows, programs):
    tiles = order(running, device, rows, columns, swizzle, along_rows, programs)
    assert sorted(tiles) == list(itertools.product(range(rows), range(columns)))


@triton.jit(do_not_specialize=["batch", "rows"])
def list_kernel(offsets, out, batch, rows, LAST_FIRST: tl.constexpr):
    sequence, first = jagged_tiles(offsets, batch, rows, 4, LAST_FIRST)
    at = out + 2 * (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    tl.store(at, sequence)
    tl.store(at + 1, first)


def listed(running, device, lengths, before=0, after=0, last_first=False):
    offsets = torch.tensor([*itertools.accumulate(lengths, initial=before)], device=device)
    rows = before + sum(lengths) + after
    tiles, programs = jagged_tile_count(rows, len(lengths), 4)
    out = offsets.new_zeros(programs * BLOCK.value, 2)
    with running():
        list_kernel[(programs,)](offsets, out, len(lengths), rows, last_first)
    return [(sequence, first) for sequence, first in out[:tiles].tolist() if first >= 0]


@settings(max_examples=25)
@given(st.lists(st.integers(0, 90), max_size=9), st.integers(0, 9), st.integers(0, 9))
@example([1] * 510, 1, 1)
@example([5] * 511, 63, 1)
@example([7, 0, 13] * 350, 5, 6)
def test_jagged_tiles_cover_every_row_once(running, device, lengths, before, after):
    sizes = enumerate([before, *lengths, after], start=-1)
    expected = [(sequence, first) for sequence, size in sizes for first in range(0, size, 4)]
    assert sorted(listed(running, device, lengths, before, after)) == expected


def test_long_sequences_and_last_tiles_can_go_first(running, device):
    tiles = listed(running, device, [3, 8, 16], last_first=True)
    assert tiles == [(2, 12), (2, 8), (2, 4), (2, 0), (1, 4), (1, 0), (0, 0)]
