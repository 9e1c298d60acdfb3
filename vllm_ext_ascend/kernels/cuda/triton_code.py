# mypy: disable-error-code="no-untyped-def"
"""The Triton kernels. Codes are decoded by integer operations, since sm_80 cannot convert FP8.

GROUP is the group of symmetric int4, or 0 for one scale a row. Such a weight is int8 if its tensor
is signed, and else FP8.
"""

import triton
import triton.language as tl


@triton.jit
def _byte_tile(weight, row, start, COLUMNS: tl.constexpr, WIDTH: tl.constexpr, DTYPE: tl.constexpr):
    """Return the codes' values, over 256 for FP8: its bits move into place, subnormals too."""
    column = start + tl.arange(0, WIDTH)[None, :]
    code = _load(weight + row[:, None] * COLUMNS, column, COLUMNS, WIDTH)
    if code.dtype == tl.int8:
        tile = code.to(DTYPE)
    else:
        even, odd = code.to(tl.uint32).reshape(row.shape[0], WIDTH // 2, 2).split()
        pair = even | (odd << 16)
        signs = pair & 0x800080
        if tl.bfloat16 == DTYPE:
            tile = _halves(pair * 16 + signs * (256 - 16), DTYPE) * tl.full((), 2.0**112, DTYPE)
        else:
            tile = _halves((pair + signs) * 128, tl.float16).to(DTYPE)
    return tile.reshape(row.shape[0], WIDTH)


@triton.jit
def _row_factor(weight, scale, row):
    """Return what turns a tile of `_byte_tile` into weights."""
    unit = 1 if weight.dtype.element_ty == tl.int8 else 256
    return unit * tl.load(scale + row).to(tl.float32)[:, None]


@triton.jit
def _int4_tile(
    weight,
    scale,
    row,
    start,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    GROUP: tl.constexpr,
):
    """Return the weights. A nibble ORed into a power of two is a float, with no conversion."""
    byte = start // 2 + tl.arange(0, WIDTH // 2)[None, :]
    group = start // GROUP + tl.arange(0, WIDTH // GROUP)[None, :]
    packed = _load(weight + row[:, None] * (COLUMNS // 2), byte, COLUMNS // 2, WIDTH // 2)
    step = _load(scale + row[:, None] * (COLUMNS // GROUP), group, COLUMNS // GROUP, WIDTH // GROUP)
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
    # The bits and the value of 128 + 8, or of 1024 + 8. XOR with 8 makes a nibble unsigned.
    BITS: tl.constexpr = 0x4308 if tl.bfloat16 == DTYPE else 0x6408
    VALUE: tl.constexpr = 136.0 if tl.bfloat16 == DTYPE else 1032.0
    pair = ((packed.to(tl.uint32) * 0x1001) & 0xF000F) ^ (BITS * 0x10001)
    code = _halves(pair, HALF) - tl.full((), VALUE, HALF)
    code = code.reshape(row.shape[0], WIDTH // GROUP, GROUP)
    return (code.to(DTYPE) * step.to(DTYPE)[:, :, None]).reshape(row.shape[0], WIDTH)


@triton.jit
def _halves(pair, HALF: tl.constexpr):
    """Read 32 bits as two floats. Decoding two at a time halves the integer work."""
    return tl.join(pair.to(tl.uint16), (pair >> 16).to(tl.uint16)).to(HALF, bitcast=True)


@triton.jit
def _load(rows, column, COLUMNS: tl.constexpr, WIDTH: tl.constexpr):
    if COLUMNS % WIDTH == 0:
        return tl.load(rows + column)
    else:
        return tl.load(rows + column, mask=column < COLUMNS, other=0.0)


@triton.jit
def _follow(EARLY: tl.constexpr):
    """From sm_90, a kernel may be launched while the one before it runs, and wait for it here."""
    if EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit(do_not_specialize=["tokens"])
def matmul(
    x,
    weight,
    scale,
    bias,
    out,
    tokens,
    rows,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
    SPAN: tl.constexpr,
    EARLY: tl.constexpr,
):
    """Write one tile of `out[part]`: the sum over that part's SPAN columns.

    A step takes WIDTH columns. With several SLICES, each warp sums its own share of them.
    """
    _follow(EARLY)
    token_tiles = tl.cdiv(tokens, TOKENS)
    token = (tl.program_id(0) % token_tiles).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    row = (tl.program_id(0) // token_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    part = tl.program_id(1)
    # Beyond the edge, read the last row again. The store drops the result.
    read = tl.minimum(row, rows - 1)
    DTYPE: tl.constexpr = x.dtype.element_ty
    total = tl.zeros((SLICES, ROWS, TOKENS) if SLICES > 1 else (ROWS, TOKENS), tl.float32)
    for step in range(tl.cdiv(tl.minimum(SPAN, COLUMNS - part * SPAN), WIDTH)):
        start = part * SPAN + step * WIDTH
        if GROUP > 0:
            tile = _int4_tile(weight, scale, read, start, COLUMNS, WIDTH, DTYPE, GROUP)
        else:
            tile = _byte_tile(weight, read, start, COLUMNS, WIDTH, DTYPE)
        column = start + tl.arange(0, WIDTH)[:, None]
        present = (token < tokens)[None, :]
        if COLUMNS % WIDTH:
            present &= column < COLUMNS
        inputs = tl.load(x + token[None, :] * COLUMNS + column, mask=present, other=0.0)
        if SLICES > 1:
            tile = tile.reshape(ROWS, SLICES, WIDTH // SLICES).permute(1, 0, 2)
            inputs = inputs.reshape(SLICES, WIDTH // SLICES, TOKENS)
        # The weights go first: tensor cores can take that operand from registers.
        total = tl.dot(tile, inputs, total)
    if SLICES > 1:
        total = tl.sum(total, 0)
    if GROUP == 0:
        total *= _row_factor(weight, scale, read)
    if bias is not None:
        total += tl.where(part == 0, tl.load(bias + read).to(tl.float32), 0.0)[:, None]
    target = out + (part * tokens + token)[None, :] * rows + row[:, None]
    tl.store(target, total, mask=(token < tokens)[None, :] & (row < rows)[:, None])


@triton.jit(do_not_specialize=["size"])
def add_parts(parts, out, size, PARTS: tl.constexpr, WIDTH: tl.constexpr, EARLY: tl.constexpr):
    """Add in a fixed order, which atomics would not: a request gives the same bits each time."""
    _follow(EARLY)
    index = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    source = parts + index
    total = tl.zeros((WIDTH,), tl.float32)
    for _ in tl.static_range(PARTS):
        total += tl.load(source, mask=index < size)
        source += size
    tl.store(out + index, total, mask=index < size)


@triton.jit
def expand(
    weight,
    scale,
    out,
    rows,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Write one tile of the decoded matrix."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(1) * WIDTH
    read = tl.minimum(row, rows - 1)
    if GROUP > 0:
        tile = _int4_tile(weight, scale, read, start, COLUMNS, WIDTH, out.dtype.element_ty, GROUP)
    else:
        factor = _row_factor(weight, scale, read)
        tile = _byte_tile(weight, read, start, COLUMNS, WIDTH, tl.float32) * factor
    column = start + tl.arange(0, WIDTH)[None, :]
    inside = (row < rows)[:, None] & (column < COLUMNS)
    tl.store(out + row[:, None] * COLUMNS + column, tile, mask=inside)
