"""What each part of a model runs on, and what to change."""

from opsreg.coverage.reporting import report
from opsreg.coverage.results import Finding, OpCall, Report, Timing

__all__ = ["Finding", "OpCall", "Report", "Timing", "report"]
