"""Every small mask at once. tests/ops/hstu/test_attention.py holds `sees` against the formula."""

import pytest
import torch
import triton
import triton.language as tl

from opsreg.kernels.hstu.attention.mask import is_seen, sees, walk_keys, walk_queries
from opsreg.testing import simulation

LONGEST, LOG_STEP = 16, 1
SEQUENCES = torch.cartesian_prod(
    *map(torch.tensor, ([1, 2, 5, 11, 16], [0, 1, 2, 5, 9, 16], [0, 1, 2, 5], [0, 1, 3, 8])),
    torch.tensor([0, 1, 4, 9]),
).int()
LENGTH = SEQUENCES[:, 0, None, None]
POSITION = torch.arange(LONGEST)


@triton.jit
def mask_kernel(sequences, masks, walks, count, held, GROUP: tl.constexpr):
    s = tl.arange(0, 2048)[:, None, None]
    at = sequences + 5 * tl.minimum(s, count - 1)
    sequence = tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4)
    i, j = tl.arange(0, 16)[None, :, None], tl.arange(0, 16)[None, None, :]
    tl.store(masks + (s * 16 + i) * 16 + j, sees(i, j, sequence, GROUP))
    tl.store(masks + ((2048 + s) * 16 + i) * 16 + j, is_seen(j, i, sequence, GROUP))
    both = walk_keys(i, i + held - 1, sequence, 1, GROUP)
    both += walk_queries(i, i + held - 1, sequence, sequence[0], 1, GROUP)
    for n in tl.static_range(12):
        tl.store(walks + (n * 2048 + s) * 16 + i, both[n])


def computed(group, held):
    """The mask [sequence, query, key] from either side, and the walks from each position."""
    count = len(SEQUENCES)
    masks = torch.zeros(2, 2048, LONGEST, LONGEST, dtype=torch.bool)
    walks = torch.zeros(2, 6, 2048, LONGEST, dtype=torch.int32)
    with simulation.interpreted():
        mask_kernel[(1,)](SEQUENCES, masks, walks, count, held, group)
    inside = (POSITION[:, None] < LENGTH) & (POSITION < LENGTH)
    return masks[:, :count] & inside, walks[:, :, :count]


@pytest.mark.parametrize("group", [0, 1, 2, 3])
def test_keys_and_queries_agree_on_the_mask(group):
    (by_query, by_key), _ = computed(group, 1)
    assert by_query.any()
    assert SEQUENCES[(by_query != by_key).any((1, 2))][:5].tolist() == []


@pytest.mark.parametrize("held", [2, 8])
@pytest.mark.parametrize("group", [0, 1, 2, 3])
@pytest.mark.parametrize("of_keys", [False, True])
def test_a_walk_misses_nothing_and_its_clear_tiles_need_no_mask(of_keys, group, held):
    (mask, _), walks = computed(group, held)
    mask, tile = mask.mT if of_keys else mask, POSITION >> LOG_STEP
    for start in range(LONGEST):
        first, clear, clears, gap, gaps, masked = walks[int(of_keys), :, :, start, None]
        is_clear = (clear <= tile) & (tile < clear + clears)
        in_gap = (gap <= tile) & (tile < gap + gaps)
        walked = (first <= tile) & (tile < first + clears + gaps + masked) & ~in_gap
        rows, absent = mask[:, start : start + held], POSITION[start : start + held, None] >= LENGTH
        wrong = (rows.any(1) & ~walked) | (is_clear & (in_gap | ~(rows | absent).all(1)))
        assert SEQUENCES[wrong.any(1) & (start < SEQUENCES[:, 0])][:5].tolist() == [], start
