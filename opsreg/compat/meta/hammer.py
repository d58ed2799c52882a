"""Meta's switches for choosing a kernel. They choose only where its kernels differ."""

import enum

from torch import Tensor, nn


class HammerKernel(enum.Enum):
    """Each equals Meta's own of the same name."""

    TRITON = "TRITON"
    TLX = "TLX"
    PYTORCH = "PYTORCH"
    CUDA = "CUDA"
    TRITON_CC = "TRITON_CC"
    CUTEDSL = "CUTEDSL"

    def __eq__(self, other: object) -> bool:
        return type(other).__name__ == "HammerKernel" and getattr(other, "name", None) == self.name

    __hash__ = enum.Enum.__hash__


class HammerModule(nn.Module):
    def __init__(self, is_inference: bool) -> None:
        super().__init__()
        self._is_inference = is_inference
        self._hammer_kernel = HammerKernel.TRITON

    @property
    def is_inference(self) -> bool:
        return self._is_inference

    def hammer_kernel(self) -> HammerKernel:
        return self._hammer_kernel

    def recursive_setattr(self, name: str, value: object) -> None:
        for module in self.modules():
            if hasattr(module, name):
                setattr(module, name, value)

    def set_hammer_kernel(self, hammer_kernel: HammerKernel) -> None:
        self.recursive_setattr("_hammer_kernel", hammer_kernel)

    def set_is_inference(self, is_inference: bool) -> None:
        self.recursive_setattr("_is_inference", is_inference)


def time_rows(table: Tensor, kernel: HammerKernel | None) -> Tensor:
    """The rows that Meta reads. Its PyTorch path stops at row D - 1, for a width of D."""
    return table[: table.shape[-1]] if is_pytorch(kernel) else table


def is_pytorch(kernel: HammerKernel | None) -> bool:
    return getattr(kernel, "name", None) == "PYTORCH"
