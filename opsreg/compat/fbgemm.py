"""FBGEMM's jagged operations, for one jagged dimension."""

from opsreg.ops.jagged.fbgemm import (
    asynchronous_complete_cumsum,
    dense_to_jagged,
    jagged_to_padded_dense,
)

__all__ = ["asynchronous_complete_cumsum", "dense_to_jagged", "jagged_to_padded_dense"]
