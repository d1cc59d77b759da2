"""Draws a batch as one sheet, with its boxes, masks, keypoints, maps and names."""

import colorsys
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from prefetch.errors import ConfigError
from prefetch.shard.legend import Legend
from prefetch.system.arrays import Array
from prefetch.system.terminal import printable

_SHEET_WIDTH, _NARROWEST_TILE, _CAPTION, _GAP = 1600, 96, 20, 6
_MOST_LABELS = 255  # higher and negative labels of a map are left clear, as the usual `ignore` is
_STRETCH = (1, 99)  # the percentiles of a deep band that become black and white
_SENTINEL_BANDS = (10, 12, 13)  # so many are taken for Sentinel-2's, which start with blue or just before it


def sheet(batch: Any, legend: Legend, bands: Sequence[int] | None = None) -> Image.Image:
    """`batch` has arrays or tensors. Labels are laid over their picture, and other maps and views lie beside it.

    `bands` are the channels of the batch that are drawn: one as grey, or three as red, green and blue.
    """
    bands = _shown_bands(legend, bands)
    beside = [name for name, values in batch.maps.items() if not _has_labels(_array(values[:1]))]
    views = [view for copies in batch.views.values() for view in copies] or [batch]
    if batch.images.ndim == 5:
        return _strips(views, legend, bands)
    panels = [(view, i, name) for i in range(len(batch)) for view in views for name in (None, *beside)]
    each = len(panels) // len(batch)
    columns = min(len(batch), math.ceil(math.sqrt(2 * len(batch) / each))) * each
    longest = min(max(_SHEET_WIDTH // columns, _NARROWEST_TILE), _SHEET_WIDTH // 2)
    sides = slice(2, 4) if legend.output.layout == "CHW" else slice(1, 3)
    scale = longest / max(side for view in views for side in view.images.shape[sides])
    tiles = [_tile(view, i, name, legend, bands, scale) for view, i, name in panels]
    return _arranged(tiles, columns)


def _strips(views: list[Any], legend: Legend, bands: list[int]) -> Image.Image:
    """Each clip is one row, with its frames side by side and their numbers on them."""
    axis = 3 if legend.output.layout == "CHW" else 2  # of the width in one clip
    length, widest = views[0].images.shape[1], max(view.images.shape[axis + 1] for view in views)
    scale, tiles = min(max(_SHEET_WIDTH // length, _NARROWEST_TILE), _SHEET_WIDTH // 4) / widest, []
    for i, view in ((i, view) for i in range(len(views[0])) for view in views):
        clip = _array(view.images[i])
        strip = _tile(view, i, None, legend, bands, scale, np.concatenate(list(clip), axis=axis - 1))
        pen, font = ImageDraw.Draw(strip), ImageFont.load_default(11)
        for place, number in enumerate(_array(view.extras["frames"][i]).tolist()):
            corner = place * clip.shape[axis] * scale + 2, 1
            pen.text(corner, str(number), "white", font, stroke_width=1, stroke_fill="black")
        tiles.append(strip)
    return _arranged(tiles, max(_SHEET_WIDTH // max(tile.width for tile in tiles), 1))


def _arranged(tiles: list[Image.Image], columns: int) -> Image.Image:
    across, down = (max(tile.size[axis] for tile in tiles) + _GAP for axis in (0, 1))
    image = Image.new("RGB", (columns * across + _GAP, math.ceil(len(tiles) / columns) * down + _GAP), "white")
    for i, tile in enumerate(tiles):
        image.paste(tile, (_GAP + i % columns * across, _GAP + i // columns * down))
    return image


def _array(values: Any) -> Array:
    return np.asarray(values.cpu() if hasattr(values, "cpu") else values)


def _has_labels(maps: Array) -> bool:
    return maps.ndim == 3 and maps.dtype.kind in "iu"


def _colour(label: int) -> tuple[int, ...]:
    return tuple(int(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.65, 1))


def _shown_bands(legend: Legend, wanted: Sequence[int] | None) -> list[int]:
    count = legend.output.channel_count
    if wanted is not None:
        if len(wanted) not in (1, 3) or not all(0 <= band < count for band in wanted):
            raise ConfigError(f"bands is {list(wanted)}. Give one or three of the batch's {count} channels, from 0.")
        return list(wanted)
    if count in _SENTINEL_BANDS and legend.output.channels == tuple(range(count)):
        return [2, 1, 0] if count == 10 else [3, 2, 1]
    return [2, 1, 0] if legend.output.channels == "BGR" else [0] if count == 1 else [0, 1, min(count - 1, 2)]


def _stretched(values: Array) -> Array:
    """Each band of (H, W, C) by itself. What is exactly 0 is mostly padding or missing, and does not count."""
    levels = np.zeros(values.shape)
    for band, out in zip(values.transpose(2, 0, 1).astype(float), levels.transpose(2, 0, 1), strict=True):
        if (is_there := np.isfinite(band) & (band != 0)).any():
            low, high = np.percentile(band[is_there], _STRETCH)
            low, high = (low, high) if low < high else (min(band[is_there].min(), 0), max(band[is_there].max(), 0))
            out[is_there] = (band[is_there] - low) * (255 / (high - low))
    return levels.clip(0, 255)


def _levels(values: Array, legend: Legend, bands: list[int]) -> Array:
    """(H, W, 3) from 0 to 255, of an image or of a map of values."""
    if values.ndim == 2:
        finite = np.nan_to_num(values, posinf=0, neginf=0)
        return np.repeat((finite - finite.min())[..., None] * (255 / (np.ptp(finite) or 1)), 3, axis=2)
    values = values.transpose(1, 2, 0) if legend.output.layout == "CHW" else values
    mean, deviation = map(np.array, legend.normalization)
    levels = _stretched(values[..., bands]) if legend.is_deep else ((values * deviation + mean) * 255)[..., bands]
    return np.broadcast_to(np.nan_to_num(levels), (*values.shape[:2], 3)).copy()


def _overlay(levels: Array, batch: Any, i: int, target: dict[str, Array]) -> None:
    for labels in (_array(maps[i : i + 1]) for maps in batch.maps.values()):
        if _has_labels(labels):
            known = (labels[0] >= 0) & (labels[0] < _MOST_LABELS)
            levels[known] = (levels[known] + np.array([*map(_colour, range(_MOST_LABELS))])[labels[0][known]]) / 2
    for mask, label in zip(target.get("masks", ()), target.get("labels", ()), strict=False):
        rows, columns = mask.nonzero()
        levels[rows, columns] = (levels[rows, columns] + _colour(label)) / 2


def _tile(
    batch: Any, i: int, map_name: str | None, legend: Legend, bands: list[int], scale: float, strip: Array | None = None
) -> Image.Image:
    target = {} if map_name else {name: _array(column) for name, column in batch.targets[i].items()}
    values = _array(batch.maps[map_name][i] if map_name else batch.images[i]) if strip is None else strip
    levels = _levels(values, legend, bands)
    if not map_name:
        _overlay(levels, batch, i, target)
    picture, names = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8)), dict(enumerate(legend.classes))
    width, height = (max(round(side * scale), 1) for side in picture.size)
    tile = Image.new("RGB", (width, height + _CAPTION), "white")
    tile.paste(picture.resize((width, height), Image.Resampling.NEAREST if scale > 2 else Image.Resampling.BILINEAR))
    pen, font = ImageDraw.Draw(tile), ImageFont.load_default(13)
    for row, (box, label) in enumerate(zip(target.get("boxes", ()), target.get("labels", ()), strict=True)):
        corners, name = (box * scale).tolist(), printable(names.get(label, label))
        if "corners" in target:
            points = target["corners"][row] * scale
            pen.line(points[[0, 1, 2, 3, 0]].ravel().tolist(), _colour(label), width=2)
            corners = np.maximum(points[points[:, 1].argmin()], 0).tolist()
        else:
            pen.rectangle(corners, outline=_colour(label), width=2)
        place = corners[0] + 1, max(corners[1] - 16, 0)
        left, _, right, _ = pen.textbbox(place, name, font)
        pen.rectangle((left - 1, place[1], right + 2, place[1] + 16), _colour(label))
        pen.text(place, name, "black", font)
    for x, y, seen in np.reshape(target.get("keypoints", ()), (-1, 3)):
        if seen:
            pen.circle((x * scale, y * scale), 2.5, "white", "black")
    row_labels = np.empty(0) if batch.labels is None else _array(batch.labels[i : i + 1])[0]
    caption = [
        f"{names.get(label, label)}:"
        for label in (np.flatnonzero(np.nan_to_num(row_labels)) if row_labels.ndim else row_labels[None]).tolist()
    ]
    if batch.soft_labels is not None:
        shares = _array(batch.soft_labels[i])
        caption = [
            f"{shares[k]:.0%} {names.get(k, k)}," for k in np.argsort(-shares)[:2].tolist() if shares[k] > shares.min()
        ] or caption
    caption += ["(filler)"] * (not batch.valid[i]) + ["(substitute)"] * bool(batch.substituted[i]) + [batch.names[i]]
    pen.text((0, height + 2), printable(map_name or " ".join(caption)), "black", font)
    return tile
