"""Any op's arguments as tensors, sizes and a text, which one private operator can take."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opsreg.registry.call import dtype_name
from opsreg.registry.lists import Members


def pack(arguments: Mapping[str, Any]) -> tuple[list[torch.Tensor], list[Any], str]:
    """A symbolic float is fixed to its value."""
    tensors, sizes = list[Any](), list[Any]()

    def tagged(x: Any) -> Any:
        if isinstance(x, torch.SymFloat | torch.SymBool):
            return float(x) if isinstance(x, torch.SymFloat) else bool(x)
        if isinstance(x, torch.Tensor | torch.SymInt):
            is_tensor = isinstance(x, torch.Tensor)
            (own := tensors if is_tensor else sizes).append(x)
            return {"": ["tensor" if is_tensor else "size", len(own) - 1]}
        if isinstance(x, torch.dtype):
            return {"": ["dtype", dtype_name(x)]}
        return {"": ["members", x.count] if isinstance(x, Members) else ["device", str(x)]}

    return tensors, sizes, json.dumps(arguments, default=tagged)


def unpack(tensors: Sequence[torch.Tensor], sizes: Sequence[Any], text: str) -> dict[str, Any]:
    makers: dict[str, Any] = {"tensor": tensors.__getitem__, "size": sizes.__getitem__}
    makers |= {"dtype": lambda x: getattr(torch, x), "members": Members, "device": torch.device}
    return json.loads(text, object_hook=lambda x: makers[x[""][0]](x[""][1]) if "" in x else x)
