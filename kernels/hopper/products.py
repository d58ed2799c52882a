"""A warpgroup's products, of 64 rows each.

The ptxas of Triton 3.6 builds two kinds of code wrongly, and says nothing. Where two branches or
two loops multiply the same tile of shared memory, it may make that tile's descriptor in only one.
And it may reuse the registers of a left factor that a loop keeps, if no wait is handed them. A test
looks for both in each kernel's machine code.
"""

from opsreg._triton import gl, gluon, hopper

ROWS = gl.constexpr(64)


@gluon.constexpr_function
def sums_layout(columns, bits=16):
    """Of a product of factors with this many bits."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.constexpr_function
def operand_layout(columns):
    """Of the left factor, in registers, of a product with this many columns."""
    return gl.DotOperandLayout(0, sums_layout(columns), 2)


@gluon.jit
def zeros(COLUMNS: gl.constexpr, BITS: gl.constexpr = 16):
    return gl.full([ROWS, COLUMNS], 0, gl.float32, sums_layout(COLUMNS, BITS))


@gluon.jit
def as_operand(x, dtype: gl.constexpr, COLUMNS: gl.constexpr):
    """Sums as the left factor of the next product, which moves no data."""
    return gl.convert_layout(x.to(dtype), operand_layout(COLUMNS), assert_trivial=True)


@gluon.jit
def start(a, b, acc=None):
    """Starts `acc + a @ b`. Registers that hold `a` must be handed to the wait that ends it."""
    if acc is None:
        acc = zeros(b.shape[1], b.dtype.primitive_bitwidth)
        return hopper.warpgroup_mma(a, b, acc, use_acc=False, is_async=True)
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


@gluon.jit
def along(x, tile, AXIS: gl.constexpr):
    """A value for each index of that axis of the tile, in its layout. It moves no data."""
    return gl.convert_layout(x, gl.SliceLayout(1 - AXIS, tile.type.layout), assert_trivial=True)


@gluon.jit
def halves(sums):
    """Their left and right columns, which moves no data."""
    HALF: gl.constexpr = sums.shape[1] // 2
    both = sums.reshape([ROWS, 2, HALF]).permute(0, 2, 1).split()
    return [gl.convert_layout(x, sums_layout(HALF), assert_trivial=True) for x in both]


@gluon.jit
def computed(x):
    """Float32 that is made here, and not put off until it is needed."""
    return gl.inline_asm_elementwise("", "=f,0", [x], dtype=gl.float32, is_pure=False, pack=1)
