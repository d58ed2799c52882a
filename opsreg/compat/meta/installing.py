"""Puts our ops behind the functions of Meta's own package."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from opsreg.compat.meta import dense, functions, jagged
from opsreg.compat.meta.hammer import is_pytorch
from opsreg.compat.meta.modules import run_stu
from opsreg.errors import OpsregError
from opsreg.nn import HSTUConfig
from opsreg.nn.layer import run_layer
from opsreg.ops.expect import one_of

_PACKAGE = "generative_recommenders"
_OURS = {
    "hstu_attention": functions,
    "hstu_compute": functions,
    "position": functions,
    "jagged_tensors": jagged,
    "layer_norm": dense,
    "mm": dense,
}
"""For each module of Meta's ops, the one that has our functions of the same names."""


@functools.cache
def install() -> None:
    """Makes `generative_recommenders` run on our ops, wherever it would run on its own kernels.

    `HammerKernel.PYTORCH` still gets Meta's PyTorch code. Call it before or after building a model.
    """
    try:
        modules = {name: importlib.import_module(f"{_PACKAGE}.ops.{name}") for name in _OURS}
        layer = importlib.import_module(f"{_PACKAGE}.modules.stu").STULayer
        common = importlib.import_module(f"{_PACKAGE}.common")
    except ImportError as error:
        raise OpsregError(f"this needs Meta's {_PACKAGE} on the path ({error})") from error
    replacements = {
        theirs: _by_kernel(theirs, getattr(_OURS[place], name))
        for place, module in modules.items()
        for name, theirs in inspect.getmembers(module, inspect.isfunction)
        if theirs.__module__ == module.__name__ and hasattr(_OURS[place], name)
    }
    replacements[common.fx_infer_max_len] = _longest
    for place, module in list(sys.modules.items()):
        if place.startswith(f"{_PACKAGE}."):
            for name, value in inspect.getmembers(module, inspect.isfunction):
                setattr(module, name, replacements.get(value, value))
    layer.forward = _as_one_op(layer.forward)
    with suppress(ImportError):  # It needs TorchRec, and takes `int` of its count of candidates.
        vars(importlib.import_module(f"{_PACKAGE}.modules.dlrm_hstu"))["int"] = torch.sym_int


def _longest(lengths: Tensor) -> Any:
    """Meta's own takes `int` of it, which no tracer can follow."""
    longest = lengths.max().item()
    if torch.compiler.is_compiling():
        torch._check(longest >= 0)
    return longest


def _by_kernel(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(theirs).parameters
    names, default = list(parameters), parameters["kernel"].default

    @functools.wraps(theirs)
    def function(*args: Any, **kwargs: Any) -> Any:
        given = {"kernel": default, **dict(zip(names, args, strict=False)), **kwargs}
        return theirs(*args, **kwargs) if is_pytorch(given["kernel"]) else ours(**given)

    return function


def _as_one_op(by_stages: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The stages remain for a call that fills the cache."""

    @functools.wraps(by_stages)
    def forward(
        self: Any, x: Tensor, x_lengths: Tensor, x_offsets: Tensor, max_seq_len: int,
        num_targets: Tensor | None, max_kv_caching_len: int = 0,
        kv_caching_lengths: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        if is_pytorch(self.hammer_kernel()) or kv_caching_lengths is not None:
            caching = max_kv_caching_len, kv_caching_lengths
            return by_stages(self, x, x_lengths, x_offsets, max_seq_len, num_targets, *caching)
        one_of("causal", self._causal, [True])
        config = HSTUConfig.meta_production(
            width=self._embedding_dim, heads=self._num_heads, qk_width=self._attention_dim,
            v_width=self._hidden_dim, divisor=1, alpha=self._attn_alpha,
            group_norm=self._use_group_norm, dropout=self._output_dropout_ratio,
            context=self._contextual_seq_len, window=self._max_attn_len,
            recompute=self._recompute_uvqk,
        )  # fmt: skip
        bounds = {"max_len": max_seq_len, "divisor": max_seq_len}
        return run_stu(run_layer, self, config, x, x_offsets, num_targets, **bounds)

    return forward
