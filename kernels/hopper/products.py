"""A warpgroup's products, of 64 rows each.

The ptxas of Triton 3.6 builds two kinds of code wrongly, and says nothing. Where two branches or
two loops multiply the same tile of shared memory, it may make that tile's descriptor in only one.
And it may reuse the registers of a left factor that a loop keeps, if no wait is handed them. A test
looks for both in each kernel's machine code.
"""

from opsreg._triton import gl, gluon, hopper

ROWS = gl.constexpr(64)


@gluon.constexpr_function
def sums_layout(columns):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def operand_layout(columns):
    """Of the left factor, in registers, of a product with this many columns."""
    return gl.DotOperandLayout(0, sums_layout(columns), 2)


@gluon.jit
def zeros(COLUMNS: gl.constexpr):
    return gl.full([ROWS, COLUMNS], 0, gl.float32, sums_layout(COLUMNS))


@gluon.jit
def as_operand(x, dtype: gl.constexpr, COLUMNS: gl.constexpr):
    """Sums as the left factor of the next product, which moves no data."""
    return gl.convert_layout(x.to(dtype), operand_layout(COLUMNS), assert_trivial=True)


@gluon.jit
def start(a, b, acc=None):
    """Starts `acc + a @ b`. Registers that hold `a` must be handed to the wait that ends it."""
    if acc is None:
        return hopper.warpgroup_mma(a, b, zeros(b.shape[1]), use_acc=False, is_async=True)
    else:
        return hopper.warpgroup_mma(a, b, acc, is_async=True)


@gluon.jit
def product(a, b, acc=None):
    """`acc + a @ b`, where `a` is in registers."""
    return hopper.warpgroup_mma_wait(0, (start(a, b, acc), a))[0]


@gluon.jit
def load_columns(pointer, COLUMNS: gl.constexpr):
    """A value for each column of the sums."""
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, sums_layout(COLUMNS)))
    return gl.load(pointer + column)[None, :].to(gl.float32)
