"""A picture of exactly one shard."""

import re
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from prefetch.commands.options import ConfigFile, OneStream, Overrides, Ranks, load_alone
from prefetch.commands.screen import say
from prefetch.errors import ConfigError
from prefetch.ipc.protocol import ShardRequest
from prefetch.shard.batch import Batch
from prefetch.shard.drawing import sheet
from prefetch.trainer import ranks
from prefetch.trainer.feed import open_feed


def preview(
    file: ConfigFile,
    stream: OneStream = None,
    epoch: Annotated[int, typer.Option(min=0, help="From 0.")] = 0,
    step: Annotated[int, typer.Option(min=0, help="Within the epoch, from 0.")] = 0,
    rank: Annotated[int, typer.Option(min=0, help="From 0.")] = 0,
    world_size: Ranks = 1,
    out: Annotated[Path, typer.Option(help="The picture to write.")] = Path("preview.png"),
    bands: Annotated[str, typer.Option(help="The channels to draw, such as 3,2,1, or one for grey.")] = "",
    overrides: Overrides = None,
) -> None:
    """Draw one rank's batch of one step, with its boxes, masks, maps and names."""
    if out.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise ConfigError(f"--out is {out}. Give a name that ends in .png, .jpg or .webp.")
    if bands and not re.fullmatch(r"\d{1,5}(, ?\d{1,5})*", bands):
        raise ConfigError(f"--bands is {bands}. Give numbers from 0 with commas between them, such as 3,2,1.")
    config = load_alone(file, overrides, workers=0)
    with closing(open_feed(config, stream, *ranks.Ranks(rank, world_size).place)) as feed:
        steps = feed.info.schedule(world_size).steps(epoch)
        if step >= steps:
            raise ConfigError(f"--step is {step}, and epoch {epoch} has {steps} steps, counted from 0.")
        batch = next(feed.shards([ShardRequest(epoch, step)])).unpack()
    if not isinstance(batch, Batch) or not len(batch):
        raise ConfigError("There is nothing to draw: this shard is empty, or its dataset gives no prefetch.Samples.")
    options = {"bands": list(map(int, bands.split(",")))} if bands else {}
    sheet(batch, feed.info.legend(), **options).save(out)
    say(f"Wrote {out}: {len(batch)} samples of epoch {epoch}, step {step}, rank {rank} of {world_size}.")
