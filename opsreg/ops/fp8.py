"""What the ops on FP8 share."""

import torch
from torch import Tensor

from opsreg.ops.expect import KERNEL_FLOATS
from opsreg.registry.call import Call
from opsreg.registry.requirements import Requirement, dtypes

FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max


def _is_supported(call: Call) -> bool:
    has_fp8 = any(x.dtype == FP8 for x in call.tensors.values())
    return not has_fp8 or call.target.interpreted or call.target.arch >= 89


HAS_FP8 = Requirement(_is_supported, "FP8 needs sm89 or newer")
FLOATS_OR_FP8 = [dtypes(*KERNEL_FLOATS, FP8), HAS_FP8]


def to_fp8(x: Tensor) -> Tensor:
    """The nearest, with ties to even. What is past ±448 becomes that, and NaN stays."""
    return x.clamp(-LARGEST, LARGEST).to(FP8)
