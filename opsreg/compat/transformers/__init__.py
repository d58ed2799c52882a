"""Hugging Face's models on our attention and experts. Only `register` imports `transformers`."""

from opsreg.errors import OpsregError

__all__ = ["register"]


def register() -> None:
    """Makes `"opsreg"` a value of `attn_implementation` and of `experts_implementation`."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
        from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
        from transformers.integrations.moe import ExpertsInterface
    except ImportError as error:
        raise OpsregError(
            f"this needs transformers 5.17 or newer ({error}); pip install 'opsreg[transformers]'"
        ) from error
    from opsreg.compat.transformers import attention, batching, experts, masks

    for name in batching.NAMES:
        AttentionInterface.register(name, attention.forward)
    AttentionMaskInterface.register("opsreg", masks.make)
    ExpertsInterface.register("opsreg", experts.forward)
    FP8ExpertsInterface.register("opsreg", experts.forward_in_fp8)
    batching.admit()
