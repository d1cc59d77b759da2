"""Paints a batch of unfinished images with torch's own operations, each of which treats the whole batch."""

import math
from itertools import product
from typing import Any

import torch
from torch import Tensor

from prefetch.shard.unfinished import BICUBIC, COLOUR, NOTHING, POINT, TIE, WARPED, ZERO, Layer

_START = Layer._fields.index("start")


def _level(values: Tensor) -> Tensor:
    return (values + 0.5).floor_().clamp_(0, 255)


def _weight(distance: Tensor, kernel: Tensor) -> Tensor:
    x = distance.abs()
    cubic = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((2.5 - 0.5 * x) * x - 4) * x + 2) * (x < 2))
    return torch.where(kernel == POINT, 1, torch.where(kernel == BICUBIC, cubic, (1 - x).clamp_(min=0)))


def _fields(table: Tensor, device: torch.device) -> Any:
    """A Layer whose fields are (n, 1, 1, 1), so that they combine with (n, C, H, W)."""
    return Layer(*table.float().to(device, non_blocking=True).T[..., None, None, None])._replace(
        start=table[:, _START, None, None, None].long().to(device, non_blocking=True)  # type: ignore[arg-type]
    )


def _sampled(pixels: Tensor, table: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """(n, 3, H, W): each layer's tile under the centres `x` and `y`."""
    layer, host = _fields(table, pixels.device), _fields(table, torch.device("cpu"))
    if host.xy.any() or host.yx.any() or host.wx.any() or host.wy.any():
        depth = (layer.wx * x + layer.wy * y + layer.w).clamp_(min=1e-6)
        u, v = (layer.xx * x + layer.xy * y + layer.x) / depth, (layer.yx * x + layer.yy * y + layer.y) / depth
    else:  # then the columns depend on x alone, and the rows on y
        u, v = (layer.xx * x + layer.x) / layer.w, (layer.yy * y + layer.y) / layer.w
    is_warped, is_point = layer.kind == WARPED, layer.kernel == POINT

    def taps(centres: Tensor, radius: Tensor, size: Tensor, stride: Tensor, most: Tensor) -> list[tuple[Tensor, ...]]:
        """Along one axis, each tap's offset in the tile, its weight, and its weight if it lies on the tile."""
        centres, found = centres.clamp(-9, 1e6), list[tuple[Tensor, ...]]()
        first = (centres - torch.where(is_point, 0.5 - TIE, layer.kernel * radius) + 0.5).floor_()
        for step in range(max(math.ceil(2 * float((host.kernel * most).max())), 1)):
            place = first + step
            weight = _weight((place + 0.5 - centres) / radius, layer.kernel) * (~is_point if step else 1)
            on_it = weight * ((place >= 0) & (place < size) | (is_point & ~is_warped))
            found.append((torch.minimum(place.clamp(min=0), size - 1).long() * stride.long(), weight, on_it))
        return found

    columns = taps(u, layer.radius_x, layer.width, layer.pixel_stride, host.radius_x)
    rows = taps(v, layer.radius_y, layer.height, layer.row_stride, host.radius_y)
    starts = layer.start + layer.channel_stride.long() * torch.arange(3, device=pixels.device)[:, None, None]
    total: Any = 0
    for (row, _, down), (column, _, across) in product(rows, columns):
        total = total + pixels.take((starts + row + column).clamp_(0, len(pixels) - 1)) * (down * across)
    on_it = sum(tap[2] for tap in rows) * sum(tap[2] for tap in columns)
    fill = torch.cat([layer.red, layer.green, layer.blue], dim=1)
    return _level(torch.where(is_warped, total + (1 - on_it) * fill, total / torch.as_tensor(on_it).clamp(min=1e-6)))


def paint(pixels: Tensor, layers: Tensor, shares: Tensor, finish: Tensor, out: Tensor) -> None:
    """Fills `out`, an (N, C, H, W) view. `layers`, `shares` and `finish` are on the host.

    `finish` has a row for each channel: its shares of red, green and blue, its gain and its bias.
    """
    device, (count, _, height, width) = out.device, out.shape
    x, y = torch.arange(width, device=device) + 0.5, torch.arange(height, device=device)[:, None] + 0.5
    tracks = torch.full((1 + bool((layers[..., 1] == 2).any()), count, 3, height, width), ZERO, device=device)
    for table in layers.unbind(1):
        for rows in (table[:, 0] == COLOUR, (table[:, 0] != COLOUR) & (table[:, 0] != NOTHING)):
            if not rows.any():
                continue
            layer, samples = _fields(table[rows], device), rows.nonzero()[:, 0].to(device, non_blocking=True)
            is_colour = table[rows][0, 0] == COLOUR
            levels = torch.cat(layer[6:9], dim=1) if is_colour else _sampled(pixels, table[rows], x, y)
            inside = ((layer.x1 < x) & (x < layer.x2)) & ((layer.y1 < y) & (y < layer.y2))
            for number, track in enumerate(tracks):
                track[samples] = torch.where(inside & (layer.tracks != 2 - number), levels, track[samples])
    levels, is_zero = tracks[0], tracks[0, :, :1] < 0
    if len(tracks) > 1:
        levels = _level(torch.lerp(levels, tracks[1], shares.to(device, non_blocking=True)[:, None, None, None]))
    for channel, (*mixture, gain, bias) in enumerate(finish.tolist()):
        parts = [share * levels[:, band] for band, share in enumerate(mixture) if share]
        level = parts[0] if len(parts) == 1 else _level(parts[0] + parts[1] + parts[2])
        out[:, channel] = level.mul_(gain).add_(bias).masked_fill_(is_zero[:, 0], 0)
