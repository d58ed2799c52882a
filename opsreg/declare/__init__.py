"""What an op's author writes."""

from opsreg.declare.declaration import OPS, Op, op
from opsreg.declare.spaces import tunable
from opsreg.declare.steering import pin, rewriting

__all__ = ["OPS", "Op", "op", "pin", "rewriting", "tunable"]
