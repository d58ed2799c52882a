"""Hugging Face's models on our attention and experts. Only `register` imports `transformers`."""

from opsreg.errors import OpsregError

__all__ = ["register"]


def register() -> None:
    """Makes `"opsreg"` a value of `attn_implementation` and of `experts_implementation`."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
        from transformers.integrations.moe import ExpertsInterface
    except ImportError as error:
        raise OpsregError(
            f"this needs transformers 5.17 or newer ({error}); pip install 'opsreg[transformers]'"
        ) from error
    from opsreg.compat.transformers import attention, experts

    AttentionInterface.register("opsreg", attention.forward)
    AttentionMaskInterface.register("opsreg", attention.make_mask)
    ExpertsInterface.register("opsreg", experts.forward)
