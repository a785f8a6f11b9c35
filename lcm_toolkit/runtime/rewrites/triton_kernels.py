"""Triton kernels for the memory-bound steps between a U-Net's matrix products.

Tensors are rows of channels, as channels-last images are. All arithmetic is in fp32.
`fused_ops.py` launches them.
"""

# A kernel's annotations belong to Triton: only compile-time arguments have one.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

# A group norm's table has these rows for each sample, and a column for each channel.
SCALE, OFFSET, CENTRE, INVERSE_STD, TOTAL = (tl.constexpr(row) for row in range(5))
TABLE_ROWS = tl.constexpr(5)
# Its gradient's table: dx = scale * dz + slope * x + constant, and the small inputs' gradients.
SLOPE, CONSTANT, WEIGHT_GRADIENT, BIAS_GRADIENT, SHIFT_GRADIENT = (
    tl.constexpr(row) for row in range(5)
)
TILE = tl.constexpr(64)
SPLITS_AT_ONCE = tl.constexpr(32)


@triton.jit
def _place(channels):
    """This program's number down the rows, and its columns. A grid's second axis is the sample."""
    across = tl.cdiv(channels, TILE)
    return tl.program_id(0) // across, tl.program_id(0) % across * TILE + tl.arange(0, TILE)


@triton.jit
def _tile(rows, channels, split_rows, offset):
    """Where this program's tile is, and which of it lies inside the sample."""
    down, column = _place(channels)
    row = down * split_rows + offset + tl.arange(0, TILE)
    start = (tl.program_id(1).to(tl.int64) * rows + row[:, None]) * channels
    return start + column[None, :], (row[:, None] < rows) & (column[None, :] < channels)


@triton.jit
def _per_channel(table, row, channels):
    _, column = _place(channels)
    at = (tl.program_id(1) * TABLE_ROWS + row) * channels + column
    return tl.load(table + at, column < channels, 0.0)[None, :]


@triton.jit
def _before_silu(gradient, x, table, channels):
    z = x * _per_channel(table, SCALE, channels) + _per_channel(table, OFFSET, channels)
    gate = tl.sigmoid(z)
    return gradient * gate * (1 + z * (1 - gate))


@triton.jit(do_not_specialize=["rows", "split_rows"])
def channel_sums(
    inputs, gradients, table, sums, rows, channels, split_rows,
    BACKWARD: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    """Over one split of the rows: the sums of x and x * x or, going backward, of dz and dz * x."""
    plain, weighted = tl.zeros((TILE, TILE), tl.float32), tl.zeros((TILE, TILE), tl.float32)
    for offset in range(0, split_rows, TILE):
        at, inside = _tile(rows, channels, split_rows, offset)
        x = tl.load(inputs + at, inside, 0.0).to(tl.float32)
        summed = x
        if BACKWARD:
            summed = tl.load(gradients + at, inside, 0.0).to(tl.float32)
            if SILU:
                summed = _before_silu(summed, x, table, channels)
        plain += summed
        weighted += summed * x
    split, column = _place(channels)
    out = sums + (tl.program_id(1) * tl.cdiv(rows, split_rows) + split) * 2 * channels + column
    tl.store(out, tl.sum(plain, 0), column < channels)
    tl.store(out + channels, tl.sum(weighted, 0), column < channels)


@triton.jit
def _group_sums(sums, splits, channels, width, WIDTH: tl.constexpr):
    """Add up the splits, for the channels of this program's group."""
    column, inside = tl.program_id(0) * width + tl.arange(0, WIDTH), tl.arange(0, WIDTH) < width
    plain, weighted = tl.zeros((WIDTH,), tl.float32), tl.zeros((WIDTH,), tl.float32)
    for first in range(0, splits, SPLITS_AT_ONCE):
        split = first + tl.arange(0, SPLITS_AT_ONCE)[:, None]
        at = sums + (tl.program_id(1) * splits + split) * 2 * channels + column[None, :]
        wanted = (split < splits) & inside[None, :]
        plain += tl.sum(tl.load(at, wanted, 0.0), 0)
        weighted += tl.sum(tl.load(at + channels, wanted, 0.0), 0)
    return column, inside, plain, weighted


@triton.jit(do_not_specialize=["rows", "splits", "width", "shift_stride"])
def group_statistics(
    sums, weight, bias, shifts, table, rows, channels, splits, width, shift_stride, epsilon,
    WIDTH: tl.constexpr,
):  # fmt: skip
    """Fill the table, so that z = scale * x + offset is the group norm of x + shift."""
    column, inside, total, squares = _group_sums(sums, splits, channels, width, WIDTH)
    shift = 0.0 * total
    if shifts is not None:
        shift += tl.load(shifts + tl.program_id(1) * shift_stride + column, inside, 0.0)
    own_mean = total / rows
    centre = shift - tl.sum(own_mean + shift, 0) / width
    off_centre = tl.where(inside, own_mean + centre, 0.0)
    variance = tl.maximum(squares / rows - own_mean * own_mean, 0.0) + off_centre * off_centre
    inverse_std = tl.rsqrt(tl.sum(variance, 0) / width + epsilon)
    scale = tl.load(weight + column, inside, 0.0) * inverse_std
    out = table + tl.program_id(1) * TABLE_ROWS * channels + column
    tl.store(out + SCALE * channels, scale, inside)
    tl.store(out + OFFSET * channels, tl.load(bias + column, inside, 0.0) + scale * centre, inside)
    tl.store(out + CENTRE * channels, centre, inside)
    tl.store(out + INVERSE_STD * channels, inverse_std, inside)
    tl.store(out + TOTAL * channels, total, inside)


@triton.jit(do_not_specialize=["rows", "splits", "width"])
def group_gradients(sums, table, results, rows, channels, splits, width, WIDTH: tl.constexpr):
    column, inside, total, weighted = _group_sums(sums, splits, channels, width, WIDTH)
    at = tl.program_id(1) * TABLE_ROWS * channels + column
    scale = tl.load(table + at + SCALE * channels, inside, 0.0)
    centre = tl.load(table + at + CENTRE * channels, inside, 0.0)
    inverse_std = tl.load(table + at + INVERSE_STD * channels, inside, 0.0)
    weight_gradient = inverse_std * (weighted + centre * total)
    slope = -inverse_std * tl.sum(scale * weight_gradient, 0) / rows / width
    constant = slope * centre - tl.sum(scale * total, 0) / rows / width
    inputs_total = tl.load(table + at + TOTAL * channels, inside, 0.0)
    shift_gradient = scale * total + slope * inputs_total + constant * rows
    tl.store(results + at + SLOPE * channels, slope, inside)
    tl.store(results + at + CONSTANT * channels, constant, inside)
    tl.store(results + at + WEIGHT_GRADIENT * channels, weight_gradient, inside)
    tl.store(results + at + BIAS_GRADIENT * channels, total, inside)
    tl.store(results + at + SHIFT_GRADIENT * channels, shift_gradient, inside)


@triton.jit(do_not_specialize=["rows"])
def group_norm(inputs, table, outputs, rows, channels, SILU: tl.constexpr):
    at, inside = _tile(rows, channels, TILE, 0)
    x = tl.load(inputs + at, inside, 0.0).to(tl.float32)
    z = x * _per_channel(table, SCALE, channels) + _per_channel(table, OFFSET, channels)
    if SILU:
        z *= tl.sigmoid(z)
    tl.store(outputs + at, z, inside)


@triton.jit(do_not_specialize=["rows"])
def group_norm_backward(
    inputs, gradients, table, results, outputs, rows, channels, SILU: tl.constexpr
):
    at, inside = _tile(rows, channels, TILE, 0)
    x = tl.load(inputs + at, inside, 0.0).to(tl.float32)
    dz = tl.load(gradients + at, inside, 0.0).to(tl.float32)
    if SILU:
        dz = _before_silu(dz, x, table, channels)
    dx = dz * _per_channel(table, SCALE, channels) + x * _per_channel(results, SLOPE, channels)
    tl.store(outputs + at, dx + _per_channel(results, CONSTANT, channels), inside)


@triton.jit(do_not_specialize=["rows"])
def biased_sum(first, second, bias, outputs, rows, channels):
    at, inside = _tile(rows, channels, TILE, 0)
    _, column = _place(channels)
    total = tl.load(first + at, inside, 0.0).to(tl.float32) + tl.load(second + at, inside, 0.0)
    tl.store(outputs + at, total + tl.load(bias + column, column < channels, 0.0)[None, :], inside)


@triton.jit
def gated_gelu(inputs, gradients, outputs, channels, BLOCK: tl.constexpr):
    """Each row is values, then gates. Given `gradients`, write those of the inputs."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wide, narrow, inside = 2 * row * channels + column, row * channels + column, column < channels
    value = tl.load(inputs + wide, inside, 0.0).to(tl.float32)
    gate = tl.load(inputs + wide + channels, inside, 0.0).to(tl.float32)
    below = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    if gradients is None:
        tl.store(outputs + narrow, value * gate * below, inside)
    else:
        gradient = tl.load(gradients + narrow, inside, 0.0).to(tl.float32)
        density = 0.3989422804014327 * tl.exp(-0.5 * gate * gate)
        tl.store(outputs + wide, gradient * gate * below, inside)
        tl.store(outputs + wide + channels, gradient * value * (below + gate * density), inside)


@triton.jit(do_not_specialize=["rows"])
def layer_norm(
    inputs, gradients, addends, sums, weight, bias, outputs, rows, channels, epsilon,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Of inputs + addends, which go to `sums`. Given `gradients`, write the inputs' + addends."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    at, inside = row * channels + column, (row < rows) & (column < channels)
    x = tl.load(inputs + at, inside, 0.0).to(tl.float32)
    if sums is not None:
        x += tl.load(addends + at, inside, 0.0)
        tl.store(sums + at, x, inside)
    centred = tl.where(inside, x - tl.sum(x, 1)[:, None] / channels, 0.0)
    inverse_std = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / channels + epsilon)
    normal, scale = centred * inverse_std, tl.load(weight + column, column < channels, 0.0)
    if gradients is None:
        result = normal * scale + tl.load(bias + column, column < channels, 0.0)
    else:
        scaled = tl.load(gradients + at, inside, 0.0).to(tl.float32) * scale
        explained = tl.sum(scaled, 1)[:, None] + normal * tl.sum(scaled * normal, 1)[:, None]
        result = (scaled - explained / channels) * inverse_std
        if addends is not None:
            result += tl.load(addends + at, inside, 0.0)
    tl.store(outputs + at, result, inside)
