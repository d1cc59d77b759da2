"""Fills the cache ahead of training."""

from contextlib import closing

from prefetch.commands.options import ConfigFile, EveryStream, Overrides, load_alone
from prefetch.commands.screen import complain, say
from prefetch.commands.sweep import chosen_streams, sweep
from prefetch.errors import ConfigError
from prefetch.trainer.feed import open_feed


def cache(file: ConfigFile, stream: EveryStream = None, overrides: Overrides = None) -> None:
    """Fill the cache ahead of training. An interrupted run goes on where it stopped."""
    config = load_alone(file, overrides)
    folders = {
        name: settings.path for name in chosen_streams(config, stream) if (settings := config.streams[name].cache)
    }
    if not folders:
        raise ConfigError(f"{stream or file} has no cache. Add `cache: {{path: a/folder}}` to a stream.")
    for name, folder in folders.items():
        with closing(open_feed(config, name)) as feed:
            bad = {file: why for shard in sweep(feed, "cache") for file, why in shard.bad_samples.items()}
        for bad_file, why in bad.items():
            complain(f"Warning: {bad_file}: {why}.")
        say(f"{name}: {feed.info.samples - len(bad):,} samples are cached in {folder}")
