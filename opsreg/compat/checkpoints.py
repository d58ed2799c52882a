"""Loads a peer's checkpoint whole or not at all."""

from collections.abc import Mapping

from torch import Tensor, nn

from opsreg.errors import ArgumentError


def load_exactly(module: nn.Module, state_dict: Mapping[str, Tensor]) -> None:
    """Unlike `load_state_dict`, this changes nothing unless every entry fits."""
    expected = module.state_dict()
    require_keys(state_dict, expected)
    for key, tensor in expected.items():
        require_shape(key, state_dict[key], tensor)
    module.load_state_dict(state_dict)


def require_keys(state_dict: Mapping[str, Tensor], expected: Mapping[str, object]) -> None:
    problems = [f"lacks {key}" for key in expected if key not in state_dict]
    problems += [f"has {key}, which the model has not" for key in state_dict if key not in expected]
    if problems:
        more = f", and {len(problems) - 3} more mismatches" if len(problems) > 3 else ""
        raise ArgumentError(f"state_dict {'; '.join(problems[:3])}{more}")


def require_shape(key: str, given: Tensor, expected: Tensor) -> None:
    if not isinstance(given, Tensor) or given.shape != expected.shape:
        came = f"has shape {list(given.shape)}" if isinstance(given, Tensor) else "is no tensor"
        raise ArgumentError(f"{key} {came}, but the model needs {list(expected.shape)}")
