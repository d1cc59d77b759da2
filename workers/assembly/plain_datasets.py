"""A plain dataset gives no `Sample`s. It reads and transforms by itself, so its items only have to be collated."""

from typing import Any, NamedTuple

from prefetch.ipc.serialize import Memory
from prefetch.shard.contents import Shard
from prefetch.shard.sample import Sample
from prefetch.workers.assembly.collating import collated
from prefetch.workers.assembly.offloading import Offloader
from prefetch.workers.faults import SampleFailure, UserCodeError
from prefetch.workers.reading.dataset_reader import DatasetReader


class DatasetTask(NamedTuple):
    """Which items of a plain dataset are wanted, and where they go."""

    reader: DatasetReader
    keys: list[Any]
    seeds: list[int]
    memory: Memory
    offloader: Offloader | None = None


def run_dataset(task: DatasetTask) -> Shard:
    """Runs the dataset as it is written, and then its collate function."""
    reader, dataset, keys = task.reader, task.reader.dataset, task.keys
    if not keys:
        return Shard(None, 0)
    if dataset.get_many:
        dataset.seed(task.seeds[0])
        items = dataset.get_many(keys)
    else:
        items = [reader.item(key, seed) for key, seed in zip(keys, task.seeds, strict=True)]
        for key, item in zip(keys, items, strict=True):
            if isinstance(item, Sample) and not dataset.collate:
                problem = "it is a prefetch.Sample, and the dataset's first is not"
                raise SampleFailure(reader.sample(key), UserCodeError(problem))
    with reader.recorder.working_on("transform" if dataset.collate else "write"):  # the user's code, or ours
        dataset.seed(task.seeds[0] ^ 1)  # another seed than the first item's
        return Shard(collated(items, dataset.collate, task.memory), len(keys))
