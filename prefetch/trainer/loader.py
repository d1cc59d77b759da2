"""The Loader: one rank's position in one stream."""

import os
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

from prefetch.config.loading import ConfigLike, load_config
from prefetch.errors import ConfigError, DaemonError
from prefetch.ipc.protocol import ShardRequest
from prefetch.ipc.status import Status
from prefetch.sampling.plan import Position, Schedule
from prefetch.shard.batch import Batch
from prefetch.shard.contents import Shard
from prefetch.shard.stream_info import StreamInfo
from prefetch.shard.unfinished import Offload
from prefetch.system.terminal import printable
from prefetch.system.threads import one_ahead
from prefetch.trainer import checkpoint
from prefetch.trainer.data_warnings import DataWarnings
from prefetch.trainer.feed import Feed, open_feed
from prefetch.trainer.frameworks import preparation_for
from prefetch.trainer.looks import CallSite, is_next_of_iter, look_from
from prefetch.trainer.ranks import RankInfo, Ranks

if TYPE_CHECKING:
    import typing_extensions

    BatchType = typing_extensions.TypeVar("BatchType", default=Batch)
else:
    BatchType = TypeVar("BatchType")

_MANY_MASKS = 64


class _Look(NamedTuple):
    """The latest batch was the only one of its iterator, and no loop took it."""

    sites: frozenset[CallSite]  # of the looks since the last loop
    position: Position  # from before it
    was_resuming: bool


class Loader(Generic[BatchType]):
    """Iterates over one rank's batches of a stream, an epoch for each `for`.

    `config` is a YAML file, a dict, a Config or a Stream, and `stream` defaults to its first. The Loader attaches to
    this machine's daemon for that config, or starts it. `rank` and `world_size` default to those of the process group,
    even one that is made later, or else to the launcher's, or else to 0 and 1.
    """

    def __init__(
        self, config: ConfigLike, stream: str | None = None, *, rank: int | None = None, world_size: int | None = None
    ) -> None:
        self._begin(partial(open_feed, load_config(config), stream), Ranks(rank, world_size))

    def _begin(self, opener: Callable[[int, int], Feed], ranks: Ranks) -> None:
        """`opener` takes a rank and a world size."""
        self._opener, self._ranks = opener, ranks
        self._feed: Feed | None = None
        self._closed = False
        self._is_one_rank = True  # and not one of the ranks of a SplitLoader
        self._position = Position(0, 0)  # of the next batch
        self._resuming = False  # whether a checkpoint has set it
        self._look: _Look | None = None
        self._prepare_framework: Callable[[], None] | None = None  # if one runs the loop, and shards are unequal
        self._ahead: tuple[Position, Generator[Shard, None, None]] | None = None
        self._process = os.getpid()
        self._warnings = DataWarnings()
        self._open()

    def _open(self) -> None:
        place = self._ranks.place
        feed = self._opener(*place)
        try:
            self._info, self._schedule = self._as_delivered(feed.info), feed.info.schedule(place.world_size)
        except ConfigError:
            feed.close()
            raise
        self._use(feed)
        self._place = place
        for note in feed.info.notes:
            self._warnings.warn(note)

    def _use(self, feed: Feed) -> None:
        self._drop_feed()
        self._feed = feed

    def _drop_feed(self) -> None:
        feed, self._feed, self._ahead = self._feed, None, None
        if feed:
            feed.close()

    def _settled(self) -> RankInfo:
        """Follows a process group or a launcher that has appeared since the last use."""
        if not self._closed:
            self._ranks.refresh()
            if self._feed is None or self._ranks.place != self._place:
                self._open()
        return self._place

    def __getstate__(self) -> dict[str, Any]:
        """For launchers that spawn their processes. The copy attaches when it is first used."""
        state = vars(self) | {"_feed": None, "_ahead": None, "_look": None}
        if self._look:
            state |= {"_position": self._look.position, "_resuming": self._look.was_resuming}
        return state

    @property
    def rank(self) -> int:
        return self._settled().rank

    @property
    def world_size(self) -> int:
        return self._settled().world_size

    def _as_delivered(self, info: StreamInfo) -> StreamInfo:
        """The stream as `_shards` gives it. A framework's Loader overrides both."""
        return info

    def _shards(self, feed: Feed, requests: Iterator[ShardRequest]) -> Generator[Shard, None, None]:
        """The feed's shards, unpacked. Many masks are drawn in a thread, a step ahead."""
        return _unpacked(feed.shards(requests))

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        if self._look and self._look.was_resuming and self._position == (self._look.position.epoch + 1, 0):
            return self._look.position.epoch  # the look took its last batch, which will come again
        return self._position.epoch

    @property
    def classes(self) -> list[Any]:
        """What each label stands for: a name, or the number that the dataset stores."""
        return list(self._info.classes)

    @property
    def category_ids(self) -> list[Any]:
        """The dataset's own id for each label."""
        return list(self._info.category_ids)

    @property
    def image_shape(self) -> tuple[int, ...] | None:
        """The shape of one image in the output's layout, or None if it varies."""
        return self._info.image_shape

    @property
    def normalization(self) -> tuple[list[float], list[float]]:
        """Each channel's mean and deviation: a pixel arrives as (level / 255 - mean) / deviation."""
        mean, deviation = self._info.normalization
        return list(mean), list(deviation)

    def __repr__(self) -> str:
        info, (rank, world_size) = self._info, self._place
        output = f"{info.output.dtype} {list(info.image_shape or []) or info.output.layout}"
        return printable(
            f"<Loader {info.name}: {info.samples:,} samples, {self._schedule.steps(self.epoch):,} steps of "
            f"{info.batch_size}, rank {rank} of {world_size}, at epoch {self.epoch} step {self._position.step}; "
            f"{info.summary}{f' -> {output}' * info.gives_batches}>"
        )

    def __len__(self) -> int:
        self._settled()
        return self._schedule.steps(self.epoch)

    def __iter__(self) -> Iterator[BatchType]:
        yield from self._epoch(sys._getframe(1))

    def _epoch(self, caller: FrameType) -> Iterator[BatchType]:
        """`caller` is asking for the first batch."""
        self._settled()
        self._adapt_to_framework(caller)
        site, earlier = look_from(caller), self._look
        del caller  # it may be the frame that holds this generator
        if earlier and site in earlier.sites:  # a program that draws its batches in this way must get new ones
            self._ranks.require_known()
            look: _Look | None = earlier
        elif earlier and site:
            look = earlier._replace(sites=earlier.sites | {site})
            if earlier.was_resuming or not is_next_of_iter(
                site
            ):  # this may be the start of a loop that calls `next` itself
                self._undo_look()
        else:
            self._undo_look()
            look = _Look(frozenset([site]), self._position, self._resuming) if site else None
        if self._position.step and not self._resuming:
            self._position = Position(self.epoch + 1, 0)
        epoch, first = self._position
        steps = self._schedule.steps(epoch)
        if first >= steps:
            self._position, self._resuming = Position(epoch + 1, 0), False
        elif look:  # until a second batch is asked for
            yield self._take_a_look(Position(epoch, first), look)
            self._before_looping_at(Position(epoch, first))
            self._look, first = None, first + 1
        self._ranks.require_known()
        for step in range(first, steps):
            self._before_looping_at(Position(epoch, step))
            yield self._take(Position(epoch, step))

    def _take_a_look(self, position: Position, look: _Look) -> Any:
        batch = self._take(position)
        self._look = look
        return batch

    def _undo_look(self) -> None:
        if self._look:
            self._position, self._resuming, self._look = self._look.position, self._look.was_resuming, None

    def _adapt_to_framework(self, caller: FrameType) -> None:
        schedule = self._schedule
        is_unequal = self._place.world_size > 1 and schedule.tail == "short" and schedule.length % schedule.batch_size
        preparation = preparation_for(caller) if is_unequal and self._is_one_rank else None
        if preparation != self._prepare_framework:
            self._prepare_framework, self._ahead = preparation, None

    def _before_looping_at(self, position: Position) -> None:
        """Not for a look. One rank may take that alone, and all ranks have to make the same collectives."""
        if self._prepare_framework and position.step >= self._schedule.steps(position.epoch) - 2:
            self._prepare_framework()

    def steps(self, count: int) -> Iterator[BatchType]:
        """`count` batches from the current position, across the ends of epochs."""
        self._settled()
        self._adapt_to_framework(sys._getframe(1))
        self._ranks.require_known()
        for _ in range(count):
            position = self._schedule.first_from(self._position)
            self._before_looping_at(position)
            yield self._take(position)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next `for` give this epoch. If a checkpoint was just loaded within it, it resumes from there."""
        if epoch < 0:
            raise ConfigError(f"The epoch is {epoch}, and epochs count from 0.")
        self._undo_look()
        if not (self._resuming and epoch == self.epoch):
            self._position, self._resuming = Position(int(epoch), 0), False

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches consumed so far, as JSON values. It is the same on every rank."""
        return checkpoint.save(self._info, self._position, self.world_size)

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Goes on from a checkpoint. With `strict=False`, also from one of another stream or dataset."""
        self._position, self._resuming = checkpoint.restore(state, self._info, self.world_size, strict), True
        self._look = None

    def stats(self) -> Status:
        """The figures of `prefetchd status --json`."""
        return self._open_feed().stats()

    def close(self) -> None:
        """Batches that you hold stay valid."""
        self._closed = True
        self._drop_feed()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # While Python ends, its modules are half gone. The daemon notices the end of the process anyway.
        if hasattr(self, "_feed") and not is_finalizing():
            self.close()

    def _open_feed(self) -> Feed:
        if self._feed is None:
            self._settled()
        if self._feed is None:
            raise DaemonError("The Loader is closed.")
        return self._feed

    def _take(self, position: Position) -> Any:
        if self._ahead is None or not position.step:
            self._settled()
            if self._is_one_rank and (doubt := self._ranks.doubt):
                self._warnings.warn(doubt)
        ahead, self._ahead = self._ahead, None  # after an exception, prefetching starts afresh
        if ahead is None or ahead[0] != position or self._process != os.getpid():  # a fork has lost its threads
            self._process = os.getpid()
            requests = requests_from(self._schedule, position, spread=bool(self._prepare_framework))
            ahead = position, self._shards(self._open_feed(), requests)
        shard = next(ahead[1])
        try:
            self._warnings.report(shard, self._info.error_budget)
        except BaseException:
            ahead[1].close()  # a thread may be at work on the next shard
            raise
        self._ahead = self._schedule.after(position), ahead[1]
        self._position = self._ahead[0] if self._ahead[0].epoch == position.epoch else Position(position.epoch + 1, 0)
        self._resuming, self._look = False, None
        if isinstance(value := shard.value, Batch):
            value._set_legend(self._info.legend())
        return value


def _unpacked(shards: Generator[Shard, None, None]) -> Generator[Shard, None, None]:
    def has_many_masks(shard: Shard) -> bool:
        return bool(shard.masks) and sum(len(masks.places) for masks in shard.masks.values()) >= _MANY_MASKS

    with closing(shards):
        yield from one_ahead(Shard.unpacked, shards, has_many_masks)


def requests_from(
    schedule: Schedule, position: Position, offload: Offload | None = None, spread: bool = False
) -> Iterator[ShardRequest]:
    while True:
        yield ShardRequest(*position, offload=offload, spread=spread)
        position = schedule.after(position)


def connect(
    name: str, stream: str | None = None, *, rank: int | None = None, world_size: int | None = None, wait: float = 10.0
) -> Loader:
    """A Loader on a running daemon, by its name or process id.

    Whenever there is no such daemon, now or later, it waits `wait` seconds for one and then raises DaemonError.
    """
    from prefetch.trainer.daemon_feed import DaemonFeed

    loader = Loader.__new__(Loader)
    loader._begin(partial(DaemonFeed.for_name, str(name), stream, wait=wait), Ranks(rank, world_size))
    return loader
