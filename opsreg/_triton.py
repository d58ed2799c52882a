"""Triton, or a stand-in that lets the kernel files be imported without it."""

from typing import Any

__all__ = ["INSTALLED", "INTERPRETING", "gl", "gluon", "hopper", "tl", "triton"]


class _Absent:
    """Absorbs `@triton.jit` and `tl.constexpr`. Routing never lets such a kernel launch."""

    def __getattr__(self, name: str) -> "_Absent":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "_Absent":
        return self


try:
    import triton
    import triton.language as tl
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia import hopper
except ImportError:
    triton = tl = gluon = gl = hopper = _Absent()

INSTALLED: bool = not isinstance(triton, _Absent)
INTERPRETING: bool = INSTALLED and bool(triton.knobs.runtime.interpret)
