"""The softmax that the references of both attentions share."""

import torch
from torch import Tensor

from opsreg.kernels.pair.attention.prepare import LOW_BIAS
from opsreg.ops.ranges import roomy, widened


def lift(bias: Tensor) -> Tensor:
    """What to take off a query's bias, lest one that is masked whole round its scores away."""
    top = greatest(widened(bias).nan_to_num(-torch.inf, torch.inf, -torch.inf))
    return top.where((top < LOW_BIAS) & top.isfinite(), 0)


def greatest(x: Tensor) -> Tensor:
    """Of the last axis, which is kept. It is -∞ if that is empty, and has no gradient."""
    return torch.nn.functional.pad(x.detach(), (0, 1), value=-torch.inf).amax(-1, keepdim=True)


def products(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    return widened(roomy(q) @ roomy(k).mT) * (q.shape[-1] ** -0.5 if scale is None else scale)


def weighted_mean(scores: Tensor, v: Tensor) -> Tensor:
    """softmax(scores) @ v, and zero for a query whose scores are all -∞."""
    empty = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0).to(v.dtype) @ v
