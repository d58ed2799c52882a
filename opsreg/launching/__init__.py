"""The one way to launch a kernel, and the three readings of a launch.

Eager code makes it (`launches`), or records its launcher and replays that (`recording`, `replay`).
The compiler is handed a stand-in that builds the real kernel (`carrier`).
"""

from opsreg.launching.ahead import build_ahead
from opsreg.launching.groups import group, grouped
from opsreg.launching.launches import launch
from opsreg.launching.source import kernel_from_source

__all__ = ["build_ahead", "group", "grouped", "kernel_from_source", "launch"]
