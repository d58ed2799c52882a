"""A matrix product with one matrix for each sequence."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from opsreg.declare import op
from opsreg.kernels.jagged import bmm as kernel
from opsreg.ops.expect import FLOATS, KERNEL_FLOATS, Shapes, at_least
from opsreg.ops.jagged.rows import pad, room_for, spoil, unpad
from opsreg.registry.entry import Bound
from opsreg.registry.requirements import dtypes, gpu


@op("opsreg::jagged_bmm", autocast="lower", jagged={"offsets": "values"})
def jagged_bmm(
    values: Tensor, offsets: Tensor, weight: Tensor, bias: Tensor | None = None, *, max_len: int
) -> Tensor:
    """Each row r of sequence b becomes r @ weight[b] + bias[b].

    `values` is [T, K], `weight` [B, K, M], `bias` [B, M] and the result [T, M]. `max_len` bounds
    the lengths, and does not change the result.
    """
    out = pad(values, offsets, room_for(max_len)) @ weight
    if bias is not None:
        out = out + bias[:, None]
    return spoil(unpad(out, offsets, values.shape[0]), offsets, offsets.diff() <= max_len)


@jagged_bmm.fake
def _(values: Tensor, offsets: Tensor, weight: Tensor, bias: Tensor | None, max_len: int) -> Tensor:
    shapes = Shapes()
    shapes.expect("values", values, "tokens K", FLOATS)
    shapes.expect_offsets("offsets", offsets)
    shapes.expect("weight", weight, "batch K M", "values")
    shapes.expect("bias", bias, "batch M", "values")
    at_least("max_len", max_len, 0)
    return values.new_empty(shapes["tokens"], shapes["M"])


@jagged_bmm.bounds
def _(offsets: Tensor, max_len: int, **_: Any) -> Iterator[Bound]:
    yield Bound("the length of sequence", offsets.diff(), max_len, "max_len")


jagged_bmm.kernel(
    "triton", requires=[gpu(), dtypes(*KERNEL_FLOATS)], backward=kernel.backward, replay=True
)(kernel.forward)


@jagged_bmm.samples
def _(make: Any) -> Iterator[Any]:
    def sample(rows: int, offsets: Tensor, k: int, m: int, bias: bool = True) -> dict[str, Any]:
        batch = len(offsets) - 1
        tensors = {"values": make(rows, k), "offsets": offsets, "weight": make(batch, k, m)}
        return {**tensors, "bias": make(batch, m) if bias else None, "max_len": 80}

    yield sample(14, make.offsets(5, 0, 9, 0), 25, 50)
    yield sample(110, make.offsets(70, 1, 33, start=3).int(), 96, 136, bias=False)
    yield sample(0, make.offsets(0, 0), 8, 8)
    yield sample(2, make.offsets(), 8, 8)


@jagged_bmm.workloads
def _(make: Any) -> Iterator[Any]:
    for width, batch, longest in ((128, 1000, 600), (256, 600, 300), (512, 100, 1500)):
        offsets = make.random_offsets(batch, longest)
        matrices = {"weight": make(batch, width, width), "bias": make(batch, width)}
        values = make(int(offsets[-1]), width)
        yield {"values": values, "offsets": offsets, "max_len": longest, **matrices}


@jagged_bmm.flops
def _(values: Tensor, weight: Tensor, **_: Any) -> float:
    return 2 * values.numel() * weight.shape[2]
