"""Builds the saved index ahead of training."""

from typing import Annotated

import typer

from prefetch.commands.options import ConfigFile, EveryStream, Overrides, load_alone
from prefetch.commands.screen import say
from prefetch.commands.sweep import chosen_streams
from prefetch.system.inputs import Surroundings
from prefetch.system.listing_bar import ListingBar


def index(
    file: ConfigFile,
    stream: EveryStream = None,
    beside_data: Annotated[bool, typer.Option("--beside-data", help="Store it there too, for other machines.")] = False,
    overrides: Overrides = None,
) -> None:
    """List the samples ahead of training, so that every later start is quick."""
    from prefetch.workers.indexing.build import scan_stream
    from prefetch.workers.recorder import Recorder

    config = load_alone(file, overrides)
    for name in chosen_streams(config, stream):
        with ListingBar() as bar:
            scan = scan_stream(name, config.streams[name], Surroundings.here(), Recorder(bar.show), beside_data)
        places = " and ".join(map(str, scan.scan_log.stored))
        outcome = f"The index is in {places}" if places else "No index is saved for it."
        say(f"{name}: {scan.table.used_count:,} samples. {outcome}")
