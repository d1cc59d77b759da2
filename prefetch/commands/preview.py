"""A picture of exactly one shard."""

import colorsys
import math
from contextlib import closing
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image, ImageDraw, ImageFont

from prefetch.commands.options import ConfigFile, OneStream, Overrides, Ranks, load_alone
from prefetch.commands.screen import say
from prefetch.errors import ConfigError
from prefetch.ipc.protocol import Want
from prefetch.shard.batch import Batch
from prefetch.shard.stream_info import StreamInfo
from prefetch.system.terminal import printable
from prefetch.trainer import ranks
from prefetch.trainer.feed import open_feed

_SHEET_WIDTH, _NARROWEST_TILE, _CAPTION, _GAP = 1600, 96, 20, 6


def preview(
    file: ConfigFile,
    stream: OneStream = None,
    epoch: Annotated[int, typer.Option(min=0, help="From 0.")] = 0,
    step: Annotated[int, typer.Option(min=0, help="Within the epoch, from 0.")] = 0,
    rank: Annotated[int, typer.Option(min=0, help="From 0.")] = 0,
    world_size: Ranks = 1,
    out: Annotated[Path, typer.Option(help="The picture to write.")] = Path("preview.png"),
    overrides: Overrides = None,
) -> None:
    """Draw one rank's batch of one step, with its boxes, masks and names."""
    if out.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise ConfigError(f"--out is {out}. Give a name that ends in .png, .jpg or .webp.")
    config = load_alone(file, overrides, workers=0)
    with closing(open_feed(config, stream, *ranks.Ranks(rank, world_size).place)) as feed:
        steps = feed.info.schedule(world_size).steps(epoch)
        if step >= steps:
            raise ConfigError(f"--step is {step}, and epoch {epoch} has {steps} steps, counted from 0.")
        batch = next(feed.shards([Want(epoch, step)])).unpack()
    if not isinstance(batch, Batch) or not len(batch):
        raise ConfigError("There is nothing to draw: this shard is empty, or comes from a python source.")
    _sheet(batch, feed.info).save(out)
    say(f"Wrote {out}: {len(batch)} samples of epoch {epoch}, step {step}, rank {rank} of {world_size}.")


def _sheet(batch: Batch, info: StreamInfo) -> Image.Image:
    columns = min(len(batch), math.ceil(math.sqrt(2 * len(batch))))
    width = min(max(_SHEET_WIDTH // columns, _NARROWEST_TILE), _SHEET_WIDTH // 2)
    tiles = [_tile(batch, i, info, width) for i in range(len(batch))]
    across, down = tiles[0].width + _GAP, tiles[0].height + _GAP
    sheet = Image.new("RGB", (columns * across + _GAP, math.ceil(len(tiles) / columns) * down + _GAP), "white")
    for i, tile in enumerate(tiles):
        sheet.paste(tile, (_GAP + i % columns * across, _GAP + i // columns * down))
    return sheet


def _colour(label: int) -> tuple[int, ...]:
    return tuple(int(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.65, 1))


def _picture(batch: Batch, i: int, info: StreamInfo) -> Image.Image:
    """With its padding and its masks."""
    values = batch.images[i].transpose(1, 2, 0) if info.output.layout == "CHW" else batch.images[i]
    mean, deviation = map(np.array, info.normalization)
    levels = np.broadcast_to((values * deviation + mean) * 255, (*values.shape[:2], 3))
    levels = levels[..., :: -1 if info.output.channels == "BGR" else 1].copy()
    target = batch.targets[i]
    for mask, label in zip(target.get("masks", ()), target.get("labels", ()), strict=False):
        rows, columns = mask.nonzero()
        levels[rows, columns] = (levels[rows, columns] + _colour(label)) / 2
    return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))


def _tile(batch: Batch, i: int, info: StreamInfo, longest: int) -> Image.Image:
    picture, target, names = _picture(batch, i, info), batch.targets[i], dict(enumerate(info.classes))
    scale = longest / max(picture.size)
    width, height = (max(round(side * scale), 1) for side in picture.size)
    tile = Image.new("RGB", (width, height + _CAPTION), "white")
    tile.paste(picture.resize((width, height), Image.Resampling.NEAREST if scale > 2 else Image.Resampling.BILINEAR))
    pen, font = ImageDraw.Draw(tile), ImageFont.load_default(13)
    for box, label in zip(target.get("boxes", ()), target.get("labels", ()), strict=True):
        corners, name = (box * scale).tolist(), printable(names[label])
        pen.rectangle(corners, outline=_colour(label), width=2)
        place = corners[0] + 1, max(corners[1] - 16, 0)
        left, _, right, _ = pen.textbbox(place, name, font)
        pen.rectangle((left - 1, place[1], right + 2, place[1] + 16), _colour(label))
        pen.text(place, name, "black", font)
    for x, y, seen in np.reshape(target.get("keypoints", ()), (-1, 3)):
        if seen:
            pen.circle((x * scale, y * scale), 2.5, "white", "black")
    caption = [] if batch.labels is None else [f"{names.get(batch.labels[i], batch.labels[i])}:"]
    caption += ["(filler)"] * (not batch.valid[i]) + ["(stand-in)"] * bool(batch.substituted[i]) + [batch.names[i]]
    pen.text((0, height + 2), printable(" ".join(caption)), "black", font)
    return tile
