"""What a DataLoader asks of its feed: it turns each of the sampler's batches into a request for a stream."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from prefetch.config.sections import PictureCacheGb
from prefetch.config.streams import Config, Stream
from prefetch.ipc import serialize
from prefetch.ipc.protocol import ShardRequest
from prefetch.sampling.draws import Draws, Topic
from prefetch.shard.contents import Shard
from prefetch.system.inputs import Surroundings
from prefetch.system.listing_bar import ListingBar
from prefetch.system.user_code import globals_kept
from prefetch.torch.epoch import SampledKeys
from prefetch.trainer.data_warnings import DataWarnings
from prefetch.workers.assembly.plain_datasets import DatasetTask
from prefetch.workers.indexing.build import StreamIndex
from prefetch.workers.indexing.prepare import prepare
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.dataloader_stream import Collation, DataLoaderSource, key_number
from prefetch.workers.sources.python import UserDataset


@dataclass(frozen=True)
class SampledStream:
    """A stream that is indexed in the trainer, and the way to ask it for the samples that a sampler names."""

    stream: Stream
    index: StreamIndex
    warnings: DataWarnings = field(default_factory=DataWarnings)
    collation: Collation | None = None
    training_epoch: Callable[[], int] | None = None  # by default, the epoch as the DataLoader counts it
    run_dataset: Callable[[DatasetTask], Shard] | None = None
    picture_cache_gb: PictureCacheGb = 0

    @classmethod
    def for_stream(cls, config: Config, name: str, warnings: DataWarnings) -> "SampledStream":
        with globals_kept(), ListingBar() as bar:
            index = prepare(config, Surroundings.here(), Recorder(bar.show), [name])[name]
        for note in index.info.notes:
            warnings.warn(note)
        return cls(config.streams[name], index, warnings, picture_cache_gb=config.runtime.picture_cache_gb)

    @classmethod
    def for_dataset(cls, dataset: UserDataset, name: str) -> "SampledStream":
        """For a dataset that runs as it is."""
        stream = Stream(DataLoaderSource(name, given=dataset), batch_size=1)
        plain = cls.for_stream(Config({"data": stream}, reference=None), "data", DataWarnings())
        info = replace(plain.index.info, samples=max(dataset.count, 1), data_hash=f"{name} {dataset.count}")
        return replace(plain, index=replace(plain.index, info=info), picture_cache_gb=0)

    def requests(self, tasks: Iterable[SampledKeys], loader_epoch: int) -> Iterator[ShardRequest]:
        if isinstance(self.stream.source, DataLoaderSource):  # whose keys may be of any type
            for step, keys in tasks:
                yield ShardRequest(loader_epoch, step, [serialize.dump(keys).tobytes()])
            return
        epoch = self.training_epoch() if self.training_epoch else loader_epoch
        epoch_draws, count = Draws.keyed(0, loader_epoch, Topic.TRANSFORMS), self.index.info.samples
        for step, keys in tasks:
            indices = [int(key) % count if key < 0 else int(key) for key in keys]
            # The seed that the batch's first sample has in a dataset that runs as it is. Checkpoints rely on it.
            seed = epoch_draws.child(step).child(0).child(key_number(keys[0]) if keys else 0).keys[0]
            yield ShardRequest(epoch, step, indices, seed=int(seed))

    def reported(self, shard: Shard) -> Shard:
        """The same shard, once its warnings have been given."""
        self.warnings.report(shard, self.index.info.error_budget)
        return shard
