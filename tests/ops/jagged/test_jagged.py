"""The jagged ops on any offsets, against lists of sequences."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from opsreg import ops

lengths = st.integers(0, 5) | st.integers(0, 200)
routes = pytest.mark.parametrize("route", ["reference", "triton"])


def numbered(sizes, device, first=1):
    """Rows that all differ, their offsets by the op, and the sequences."""
    values = first + torch.arange(3.0 * sum(sizes), device=device).view(-1, 3)
    offsets = ops.jagged_offsets(torch.tensor(sizes, dtype=torch.int64, device=device))
    assert offsets.tolist() == [0, *itertools.accumulate(sizes)]
    return values, offsets, values.split(sizes)


@routes
@settings(max_examples=25)
@given(pairs=st.lists(st.tuples(lengths, lengths), min_size=1, max_size=6))
def test_concat_joins_each_sequence_and_split_undoes_it(routed, device, route, pairs):
    with routed(route):
        left, left_offsets, lefts = numbered([a for a, _ in pairs], device)
        right, right_offsets, rights = numbered([b for _, b in pairs], device, first=10**5)
        joined = ops.jagged_concat(left, right, left_offsets, right_offsets)
        parts = ops.jagged_split(joined, left_offsets, right_offsets, len(left))
    assert torch.equal(
        joined, torch.cat([x for pair in zip(lefts, rights, strict=True) for x in pair])
    )
    assert all(map(torch.equal, parts, (left, right)))


@routes
@settings(max_examples=25)
@given(sizes=st.lists(lengths, min_size=1, max_size=6), length=lengths)
def test_padding_cuts_or_fills_and_unpadding_undoes_it(routed, device, route, sizes, length):
    with routed(route):
        values, offsets, sequences = numbered(sizes, device)
        padded = ops.jagged_to_padded(values, offsets, length, fill=-1.0)
        again = ops.jagged_from_padded(padded, offsets, len(values))
    for own, row, back in zip(sequences, padded, again.split(sizes), strict=True):
        assert row.tolist() == [*own.tolist(), *[[-1] * 3] * length][:length]
        assert back.tolist() == [*own[:length].tolist(), *[[0] * 3] * len(own)][: len(own)]


@routes
@settings(max_examples=15)
@given(sizes=st.lists(lengths, min_size=1, max_size=6))
def test_bmm_gives_each_sequence_its_own_matrix(routed, device, route, sizes):
    weight = torch.arange(6.0 * len(sizes), device=device).view(-1, 3, 2)
    with routed(route):
        values, offsets, sequences = numbered(sizes, device)
        out = ops.jagged_bmm(values, offsets, weight, weight[:, 0], max_len=200)
    assert torch.equal(
        out, torch.cat([x @ w + w[0] for x, w in zip(sequences, weight, strict=True)])
    )
