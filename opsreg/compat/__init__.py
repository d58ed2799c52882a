"""Other libraries' names, signatures and checkpoints, as thin adapters."""

from opsreg.compat import fbgemm, meta, nvidia

__all__ = ["fbgemm", "meta", "nvidia"]
