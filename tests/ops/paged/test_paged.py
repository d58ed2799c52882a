"""The paged ops, against attention over whole sequences."""

import re

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch._inductor.utils import run_and_get_code

import opsreg
from opsreg import ops

routes = pytest.mark.parametrize("route", ["reference", "triton"])
OPTIONS = {"max_len": 600, "alpha": 0.25, "divisor": 8}


def written_then_attended(pairs, caches, table, window=0):
    """Writes each (cached, new) sequence's start to its pages. Gives the result, and what is due."""
    cached, new = table.new_tensor(pairs).unbind(1)
    position = torch.cat([torch.arange(a + b) for a, b in pairs]).to(table.device)
    user = torch.repeat_interleave(cached + new)
    q, k, v = torch.randn(3, len(user), *caches[0].shape[2:], device=table.device).to(caches[0])
    is_new, size = position >= cached[user], caches[0].shape[1]
    pages = table[user, (position // size).clamp(max=table.shape[1] - 1)].long()
    ops.paged_write(*caches, k, v, torch.where(is_new, -1, pages * size + position % size))
    rows = q[is_new], k[is_new], v[is_new], ops.jagged_offsets(new)
    got = ops.hstu_paged_attention(*rows, *caches, table, cached, window=window, **OPTIONS)
    with opsreg.pin("reference"):
        whole = q.double(), k.double(), v.double(), ops.jagged_offsets(cached + new)
        return got.double(), ops.hstu_attention(*whole, window=window, **OPTIONS)[is_new]


@routes
@settings(max_examples=12)
@given(
    pairs=st.lists(st.tuples(st.integers(0, 150), st.integers(0, 40)), min_size=1, max_size=4),
    size=st.sampled_from([1, 5, 16, 64]),
    window=st.sampled_from([0, 0, 90]),
)
@example(pairs=[(70, 110), (64, 70), (0, 70), (5, 70)], size=64, window=0)  # Whole new tiles.
@example(pairs=[(130, 330)], size=16, window=120)  # Split among programs.
def test_what_unused_slots_hold_is_never_seen(routed, device, route, pairs, size, window):
    columns = 150 // size + 1
    table = torch.randperm(len(pairs) * columns, device=device).view(-1, columns)
    caches = torch.full((2, table.numel(), size, 2, 16), torch.nan, device=device).unbind()
    with routed(route):
        got, expected = written_then_attended(pairs, caches, table, window)
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-5)


@routes
def test_pages_past_2_to_the_31_elements(routed, device, route):
    pages = 2**31 // (16 * 16) + 3  # Only the pages in use are ever touched.
    caches = [torch.empty(pages, 16, 1, 16, dtype=torch.float16, device=device) for _ in "kv"]
    table = torch.tensor([[pages - 1, 0, pages - 2]], dtype=torch.int32, device=device)
    with routed(route):
        got, expected = written_then_attended([(40, 3)], caches, table)
    torch.testing.assert_close(got, expected, atol=2e-3, rtol=0)


@routes
def test_a_slot_outside_the_cache_is_named_or_skipped(routed, device, route):
    around = torch.zeros(2, 3, 2, 4, 8, device=device)
    rows, slots = torch.ones(4, 8, device=device), torch.tensor([8, -2, 5, 2**40], device=device)
    arguments = around[0, 1], around[1, 1], rows, rows, slots
    with opsreg.checked(), pytest.raises(opsreg.ArgumentError, match=r"slots\[0\] is 8, but"):
        ops.paged_write(*arguments)
    assert not around.any()
    with opsreg.checked(False), routed(route):
        ops.paged_write(*arguments)
    assert around.sum(-1).nonzero().tolist() == [[0, 1, 1, 1], [1, 1, 1, 1]]


@routes
@pytest.mark.parametrize(
    ("pages", "length", "message"),
    [
        ([0, 2], 8, r"page_table\[0, 1\] is 2, but must be -1 to the last page, 1"),
        ([0, 2**62], 8, rf"page_table\[0, 1\] is {2**62}, but"),
        ([0, -1], 5, r"cached_lengths\[0\] is 5, which needs that page"),
        ([0, 1], 9, r"cached_lengths\[0\] is 9, but must be 0 to what page_table can list, 8"),
        ([0, 1], -1, r"cached_lengths\[0\] is -1, but must be 0 to"),
    ],
)
def test_a_bad_table_is_named_or_stays_in_the_cache(routed, device, route, pages, length, message):
    around = torch.full((3, 2, 4, 1, 16), torch.nan, device=device)
    cache, row = around[1].normal_(), torch.randn(1, 1, 16, device=device)
    offsets, table, lengths = (torch.tensor(x, device=device) for x in ([0, 1], [pages], [length]))
    arguments = row, row, row, offsets, cache, cache, table, lengths
    with opsreg.checked(), pytest.raises(opsreg.ArgumentError, match=message):
        ops.hstu_paged_attention(*arguments, **OPTIONS)
    with opsreg.checked(False), routed(route):
        got = ops.hstu_paged_attention(*arguments, **OPTIONS)
        table[table > 1] = -1
        assert torch.equal(got, ops.hstu_paged_attention(*arguments, **OPTIONS))
    assert got.isfinite().all()


@pytest.mark.full
def test_a_compiled_write_copies_no_cache(device):
    keys, values = (torch.zeros(1000, 4, 8, device=device) for _ in "kv")
    rows, slots = torch.ones(2, 8, device=device), torch.tensor([5, -1], device=device)

    def allocated(function):
        compiled = torch.compile(function, fullgraph=True)
        _, (code,) = run_and_get_code(compiled, keys, values, rows, rows, slots)
        return len(re.findall(r"empty_strided_\w+\(\((?:1000|4000|32000),", code))

    assert allocated(lambda *x: ops.paged_write(*x)) == 0
    assert keys.sum(-1).nonzero().tolist() == [[1, 1]]
    assert allocated(lambda *x: (ops.paged_write(*x), x[0] * 2)) == 1
