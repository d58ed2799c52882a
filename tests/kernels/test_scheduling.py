import itertools

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import example, given, settings
from hypothesis import strategies as st

from opsreg.kernels.scheduling import persistent_tiles, swizzled
from opsreg.kernels.tiling import jagged_tiles, new_schedule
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
def list_kernel(offsets, out, batch, rows, HEADS: tl.constexpr):
    start, stop = jagged_tiles(offsets, tl.program_id(0).to(tl.int64) - 1, batch, rows, 2, HEADS)
    tl.store(out + 2 * tl.program_id(0), start)
    tl.store(out + 2 * tl.program_id(0) + 1, stop)


def numbers(running, device, offsets, rows, heads=1):
    """Each sequence's tiles of 4 rows, which must be numbered without a gap or an overlap."""
    batch, offsets = len(offsets) - 1, torch.tensor(offsets, device=device)
    out = torch.zeros(batch + 2, 2, dtype=torch.int64, device=device)
    with running():
        list_kernel[(batch + 2,)](offsets, out, batch, rows, heads)
    ranges = [range(*ends) for ends in out.tolist()]
    count = len(new_schedule(offsets, rows * heads, 4, 1))
    assert sorted(itertools.chain(*ranges)) == list(range(count))
    return ranges


@settings(max_examples=25)
@given(st.lists(st.integers(0, 90), max_size=9), *[st.integers(0, 9)] * 2, st.sampled_from([1, 3]))
@example([5] * 511, 63, 1, 1)
@example([7, 0, 13] * 175, 5, 6, 3)
def test_jagged_tiles_have_room_for_every_row(running, device, lengths, before, after, heads):
    offsets = list(itertools.accumulate(lengths, initial=before))
    ranges = numbers(running, device, offsets, offsets[-1] + after, heads)
    for tiles, length in zip(ranges, [before, *lengths, after], strict=True):
        assert len(tiles) - -(-length * heads // 4) in (0, 1)


@settings(max_examples=15)
@given(st.lists(st.integers(-50, 150), min_size=1, max_size=9))
@example([0] * 500 + [9000] * 500 + [7] * 560)
def test_bad_offsets_still_give_each_tile_one_owner(running, device, offsets):
    assert len(numbers(running, device, offsets, 100 * max(len(offsets) // 16, 1))) > 1


def test_long_sequences_go_first(running, device):
    ranges = numbers(running, device, [0, 4, 12, 28], 28)
    assert ranges[1:4] == [range(8, 10), range(5, 8), range(5)]
