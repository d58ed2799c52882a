"""Torch's private APIs for watching a model run on fake tensors, under Dynamo and under export."""

from contextlib import suppress
from typing import Any

import torch

from opsreg._torch.graphs import FakeTensorMode, TorchDispatchMode, named_arguments, tensors_in
from opsreg._torch.patches import NOT_IN_GRAPHS

# Inductor turns these into code, or libtorch has them.
_STOCK = {"aten", "prims", "inductor", "inductor_prims", "mkl", "mkldnn", "onednn", "quantized"}
# A pass turns these into Inductor's own generator before anything is lowered.
_REPLACED = {"aten::rand", "aten::randn", "aten::randint"}
# These have lowerings that fall back, by the device and the size or by default.
_ONLY_ON_GPUS = {
    f"aten::{name}" for name in ("cumsum", "cumprod", "logcumsumexp", "cummax", "cummin", "sort")
}
_LONGEST_SORT = 512
_SELECTIONS = {f"aten::{name}" for name in ("median", "mode", "kthvalue", "topk")}

sequence_number = torch.autograd._get_sequence_nr


def fake_mode() -> FakeTensorMode:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(
        allow_non_fake_inputs=True,
        allow_fallback_kernels=False,
        shape_env=ShapeEnv(),
        static_shapes=True,
    )


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    return getattr(model, "_orig_mod", model)


def running_backward() -> int | None:
    """The sequence number of the forward operation whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def lacks_fake(error: Exception) -> bool:
    from torch._subclasses.fake_tensor import UnsupportedOperatorException

    return isinstance(error, UnsupportedOperatorException) or "no fake impl" in str(error)


def compares_values(error: Exception) -> bool:
    from torch._subclasses.fake_tensor import DataDependentOutputException

    return isinstance(error, DataDependentOutputException)


def forget_unbacked(mode: FakeTensorMode) -> None:
    """Of sizes that depend on data, and that have been given values."""
    mode.shape_env.pending_fresh_unbacked_symbols.clear()  # type: ignore[union-attr]
    mode.epoch += 1


def is_opaque(operator: Any) -> bool:
    """Whether the compiler must call out for it, having neither code nor a way to look inside."""
    from torch._library.custom_ops import OPDEFS
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    if operator.namespace in _STOCK or operator._can_decompose():
        return False
    definition = OPDEFS.get(operator.name())  # A `triton_op` opens up under functionalization.
    return definition is None or FunctionalTensorMode not in definition._torch_dispatch_fns


def waits_inside(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    """Whether a call on a GPU waits though it gives the host nothing, as a copy to it does."""
    name, tensors = operator._schema.name, tensors_in((args, result))
    if not any(x.is_cuda and x.numel() for x in tensors):
        return False
    if name in ("aten::_to_copy", "aten::copy_"):
        is_blocking = not named_arguments(operator, args, kwargs)["non_blocking"]
        return is_blocking and any(x.is_cpu for x in tensors)
    if name == "aten::_grouped_mm":  # Its fallback reads the offsets.
        return args[0].dtype != torch.bfloat16
    if name.startswith("aten::index"):
        return any(x.is_cpu and x.ndim for x in tensors)
    return name in ("aten::lift_fresh", "aten::_linalg_check_errors")


def flops(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
    """Of a product or a convolution, and None for any other operator."""
    from torch.utils.flop_counter import flop_registry, sdpa_flop_count

    if "scaled_dot_product" in operator.name() and "backward" not in operator.name():
        return sdpa_flop_count(*(x.shape for x in args[:3]))
    formula = flop_registry.get(operator.overloadpacket)
    return formula and formula(*args, **kwargs, out_val=result)


def inductors_fallbacks(operator: Any, args: Any, kwargs: dict[str, Any], on_gpu: bool) -> set[str]:
    """What, of this call's decomposition, Inductor has no code for and leaves to ATen."""
    from torch._inductor import lowering
    from torch._inductor.decomposition import select_decomp_table
    from torch._library.utils import is_impure

    table, found = select_decomp_table(), set()

    class Decomposing(TorchDispatchMode):
        def __torch_dispatch__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs, name = kwargs or {}, f._schema.name
            if f.namespace in NOT_IN_GRAPHS:
                return f(*args, **kwargs)
            if f._schema.is_mutable and name.endswith("_"):
                functional = getattr(torch.ops.aten, name[6:-1], None)
                f = getattr(functional, f._overloadname, f)
            if f in table:
                with self:
                    if (result := table[f](*args, **kwargs)) is not NotImplemented:
                        return result
            if f._can_decompose():
                with self:
                    return f.decompose(*args, **kwargs)
            lowered = not getattr(
                lowering.lowerings.get(f), "_is_fallback_handler", f not in lowering.lowerings
            )
            lowered &= name not in _SELECTIONS
            if name in _ONLY_ON_GPUS:
                along = (
                    args[0].shape[named_arguments(f, args, kwargs)["dim"]] if args[0].ndim else 1
                )
                lowered = on_gpu and (name != "aten::sort" or along <= _LONGEST_SORT)
            is_dead = not (f._schema.returns or is_impure(f))
            free = f.is_view or name in _REPLACED or is_dead
            if not (lowered or free or "_assert" in name or "empty" in name):
                found.add(f._schema.name)
            return f(*args, **kwargs)

    # A result that depends on data ends the call, and what was found by then stands.
    with suppress(RuntimeError), torch.no_grad(), Decomposing():
        operator(*args, **kwargs)
    return found
