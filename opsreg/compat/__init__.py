"""Other libraries' names, signatures and checkpoints, as thin adapters."""

from opsreg.compat import cuequivariance, fbgemm, meta, nvidia, transformers

__all__ = ["cuequivariance", "fbgemm", "meta", "nvidia", "transformers"]
