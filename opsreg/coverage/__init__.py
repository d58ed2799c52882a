"""What each op call in a model runs on, and why."""

from opsreg.coverage.routes import OpCall, Report, report

__all__ = ["OpCall", "Report", "report"]
