"""Paints a batch of unfinished images with one Triton kernel. `plain.py` does the same with torch's own operations."""

import torch
import triton
import triton.language as tl

from prefetch.shard import unfinished
from prefetch.shard.unfinished import Layer

_COLOUR, _WARPED = tl.constexpr(unfinished.COLOUR), tl.constexpr(unfinished.WARPED)
_POINT, _BICUBIC = tl.constexpr(unfinished.POINT), tl.constexpr(unfinished.BICUBIC)
_ZERO, _TIE = tl.constexpr(unfinished.ZERO), tl.constexpr(unfinished.TIE)
_FIELDS = tl.constexpr(len(Layer._fields))
# Where each group of a layer's fields starts.
_TRACKS, _CORNERS, _RED, _START, _SIZE, _STRIDES, _KERNEL, _RADII, _MATRIX = (
    tl.constexpr(Layer._fields.index(name))
    for name in ("tracks", "x1", "red", "start", "width", "pixel_stride", "kernel", "radius_x", "xx")
)
_TILE = 16  # pixels along each side of a program's share of an image


@triton.jit
def _number(place: tl.tensor) -> tl.tensor:
    return tl.load(place).to(tl.float32)


@triton.jit
def _whole(place: tl.tensor) -> tl.tensor:
    return tl.load(place).to(tl.int32)


@triton.jit
def _row_of_the_matrix(place: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return _number(place) * (x + 0.5) + _number(place + 1) * (y + 0.5) + _number(place + 2)


@triton.jit
def _weight(distance: tl.tensor, kernel: tl.tensor) -> tl.tensor:
    x = tl.abs(distance)
    cubic = tl.where(x < 1, (1.5 * x - 2.5) * x * x + 1, tl.where(x < 2, ((2.5 - 0.5 * x) * x - 4) * x + 2, 0.0))
    return tl.where(kernel == _POINT, 1.0, tl.where(kernel == _BICUBIC, cubic, tl.maximum(1 - x, 0.0)))


@triton.jit
def _level(value: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.floor(value + 0.5), 0.0), 255.0)


@triton.jit
def _sampled(
    pixels: tl.tensor, count: tl.tensor, layer: tl.tensor, x: tl.tensor, y: tl.tensor, inside: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The red, green and blue of a layer's tile under those pixels of the image."""
    depth = tl.maximum(_row_of_the_matrix(layer + _MATRIX + 6, x, y), 1e-6)
    u = tl.minimum(tl.maximum(_row_of_the_matrix(layer + _MATRIX, x, y) / depth, -9.0), 1e6)
    v = tl.minimum(tl.maximum(_row_of_the_matrix(layer + _MATRIX + 3, x, y) / depth, -9.0), 1e6)
    kernel, is_warped = _whole(layer + _KERNEL), _whole(layer) == _WARPED
    radius_x, radius_y = _number(layer + _RADII), _number(layer + _RADII + 1)
    width, height = _whole(layer + _SIZE), _whole(layer + _SIZE + 1)
    pixel_stride, row_stride = _whole(layer + _STRIDES), _whole(layer + _STRIDES + 1)
    channel_stride, start = _whole(layer + _STRIDES + 2), tl.load(layer + _START).to(tl.int64)
    reach_x = tl.where(kernel == _POINT, 0.5 - _TIE, kernel * radius_x)  # a kernel's number is its own reach
    reach_y = tl.where(kernel == _POINT, 0.5 - _TIE, kernel * radius_y)
    first_column, first_row = tl.floor(u - reach_x + 0.5), tl.floor(v - reach_y + 0.5)
    fill_red, fill_green, fill_blue = _number(layer + _RED), _number(layer + _RED + 1), _number(layer + _RED + 2)
    red, green, blue, total = 0 * u, 0 * u, 0 * u, 0 * u
    down = 0
    while down < 2 * reach_y:
        row = first_row + down
        row_weight = _weight((row + 0.5 - v) / radius_y, kernel)
        across = 0
        while across < 2 * reach_x:
            column = first_column + across
            is_on_it = (column >= 0) & (column < width) & (row >= 0) & (row < height)
            counts = is_on_it | is_warped | (kernel == _POINT)
            weight = tl.where(counts, row_weight * _weight((column + 0.5 - u) / radius_x, kernel), 0.0)
            place = start + tl.minimum(tl.maximum(row, 0.0), height - 1.0).to(tl.int64) * row_stride
            place += tl.minimum(tl.maximum(column, 0.0), width - 1.0).to(tl.int64) * pixel_stride
            reads = inside & (place >= 0) & (place + 2 * channel_stride < count)
            is_fill = is_warped & (is_on_it == 0)
            red += weight * tl.where(is_fill, fill_red, tl.load(pixels + place, reads, 0).to(tl.float32))
            place += channel_stride
            green += weight * tl.where(is_fill, fill_green, tl.load(pixels + place, reads, 0).to(tl.float32))
            place += channel_stride
            blue += weight * tl.where(is_fill, fill_blue, tl.load(pixels + place, reads, 0).to(tl.float32))
            total += weight
            across += 1
        down += 1
    total = tl.maximum(total, 1e-6)
    return _level(red / total), _level(green / total), _level(blue / total)


@triton.jit(do_not_specialize=["count", "depth", "height", "width"])  # or each new size might be compiled anew
def _paint(
    pixels: tl.tensor,
    count: tl.tensor,
    layers: tl.tensor,
    depth: tl.tensor,
    shares: tl.tensor,
    finish: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.constexpr,
    is_planar: tl.constexpr,
    side: tl.constexpr,
) -> None:
    image, places = tl.program_id(0).to(tl.int64), tl.arange(0, side * side)
    top, left = tl.program_id(1) * side, tl.program_id(2) * side
    row, column = top + places // side, left + places % side
    x, y = column.to(tl.float32), row.to(tl.float32)
    red, green, blue = 0 * x + _ZERO, 0 * x + _ZERO, 0 * x + _ZERO
    other_red, other_green, other_blue = red, green, blue
    number = 0
    while number < depth:
        layer = layers + (image * depth + number) * _FIELDS
        x1, y1 = _whole(layer + _CORNERS), _whole(layer + _CORNERS + 1)
        x2, y2 = _whole(layer + _CORNERS + 2), _whole(layer + _CORNERS + 3)
        if (x1 < left + side) & (left < x2) & (y1 < top + side) & (top < y2):
            inside = (x1 <= column) & (column < x2) & (y1 <= row) & (row < y2)
            if _whole(layer) == _COLOUR:
                r, g, b = (
                    0 * x + _number(layer + _RED),
                    0 * x + _number(layer + _RED + 1),
                    0 * x + _number(layer + _RED + 2),
                )
            else:
                r, g, b = _sampled(pixels, count, layer, x, y, inside)
            tracks = _whole(layer + _TRACKS)
            first, second = inside & (tracks != 2), inside & (tracks != 1)
            red, green, blue = tl.where(first, r, red), tl.where(first, g, green), tl.where(first, b, blue)
            other_red, other_green = tl.where(second, r, other_red), tl.where(second, g, other_green)
            other_blue = tl.where(second, b, other_blue)
        number += 1

    share, is_zero = tl.load(shares + image), red < 0
    red, green = _level(red + share * (other_red - red)), _level(green + share * (other_green - green))
    blue = _level(blue + share * (other_blue - blue))
    for channel in tl.static_range(channels):
        factors = finish + 5 * channel
        level = _level(tl.load(factors) * red + tl.load(factors + 1) * green + tl.load(factors + 2) * blue)
        value = tl.where(is_zero, 0.0, level * tl.load(factors + 3) + tl.load(factors + 4))
        if is_planar:
            place = ((image * channels + channel) * height + row) * width + column
        else:
            place = ((image * height + row) * width + column) * channels + channel
        tl.store(out + place, value.to(out.dtype.element_ty), (row < height) & (column < width))


def paint(
    pixels: torch.Tensor, layers: torch.Tensor, shares: torch.Tensor, finish: torch.Tensor, out: torch.Tensor
) -> None:
    """See `plain.paint`."""
    count, channels, height, width = out.shape
    side = _TILE if out.is_cuda else 8 * _TILE  # the interpreter pays for each program
    grid = count, triton.cdiv(height, side), triton.cdiv(width, side)
    tables = [table.to(out.device, non_blocking=True) for table in (layers, shares, finish)]
    _paint[grid](
        pixels,
        len(pixels),
        tables[0],
        layers.shape[1],
        *tables[1:],
        out,
        height,
        width,
        channels,
        out.is_contiguous(),
        side,
    )
