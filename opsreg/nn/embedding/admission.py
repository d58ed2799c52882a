"""Counts the ids that have no row yet, in a hash table of a fixed size.

A full bucket forgets the id that it has not seen for longest. So a count can be too low, but never
too high.
"""

import torch
from torch import Tensor

from opsreg import ops
from opsreg.nn.embedding.storage import Storage
from opsreg.ops.paged.rows import put

_COUNT_BITS = 32
"""A score has the count in these, and above them the number of the last lookup."""


def buckets_of(store: Storage, keys: Tensor) -> Tensor:
    return ops.hash_buckets(
        keys, torch.arange(2, device=keys.device) * store.settings.counting_buckets
    )


def count(store: Storage, keys: Tensor, buckets: Tensor) -> Tensor:
    """Counts each entry whose bucket is not -1, and gives those whose id has earned a row."""
    ids, tags, scores = store.waiting_ids, store.waiting_tags, store.waiting_scores
    slots, _ = ops.hash_insert(ids, tags, scores, scores.new_zeros(len(ids), 2), keys, buckets)
    counts = scores.view(-1)[slots] & (2**_COUNT_BITS - 1)
    put(scores, slots, (store.lookups << _COUNT_BITS) + counts)
    has_earned = (slots >= 0) & (counts >= store.settings.admit_after)
    forget(store, keys, buckets.where(has_earned, -1))
    return has_earned


def forget(store: Storage, keys: Tensor, buckets: Tensor) -> Tensor:
    """Gives the entries that were being counted."""
    slots = ops.hash_erase(store.waiting_ids, store.waiting_tags, keys, buckets)
    put(store.waiting_scores, slots, torch.zeros_like(slots))
    return slots >= 0
