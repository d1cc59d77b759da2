"""Runs collate functions: on the items of a dataset that gives no `Sample`s, or on a Batch for a DataLoader."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from prefetch.ipc.serialize import LARGE, Memory
from prefetch.shard.contents import Shard
from prefetch.shard.legend import Legend
from prefetch.shard.sample import Sample
from prefetch.system.arrays import Array
from prefetch.workers.assembly.offloading import Offloader
from prefetch.workers.faults import SampleFailure, UserCodeError
from prefetch.workers.pixels.picture_cache import PictureCache
from prefetch.workers.pixels.writer import PixelWriter
from prefetch.workers.reading.dataset_reader import DatasetReader
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.inherited import Collation


class DatasetJob(NamedTuple):
    """One batch of a converted DataLoader, and what there is to make it with."""

    run_dataset: Callable[[], Shard]  # as it is written, and then its collate function
    keys: list[Any]
    seed: int  # of its first sample
    seed_globals: Callable[[int], None]
    recorder: Recorder
    pictures: PictureCache
    memory: Memory
    offloader_for: Callable[[PixelWriter], Offloader] | None


def collate_items(reader: DatasetReader, indices: Array, seeds: Array, memory: Memory) -> Shard:
    dataset, keys, item_seeds = reader.dataset, indices.tolist(), seeds.tolist()
    if not keys:
        return Shard(None, 0)
    if dataset.get_many:
        dataset.seed(item_seeds[0])
        items = dataset.get_many(keys)
    else:
        items = [reader.item(key, seed) for key, seed in zip(keys, item_seeds, strict=True)]
        for key, item in zip(keys, items, strict=True) if not dataset.collate else ():
            if isinstance(item, Sample):
                problem = "it is a prefetch.Sample, and the dataset's first is not"
                raise SampleFailure(reader.sample(key), UserCodeError(problem))
    with reader.recorder.working_on("write"):
        dataset.seed(item_seeds[0] ^ 1)
        return Shard(collated(items, dataset.collate, memory), len(keys))


def collate_batch(shard: Shard, collation: Collation, legend: Legend, memory: Memory) -> Shard:
    if not shard.samples:
        return Shard(None, 0)
    batch = shard.unpack()
    batch._set_legend(legend)
    return Shard(collation.collate(batch, memory), shard.samples)


def collated(samples: list[Any], collate: Callable[[list[Any]], Any] | None, memory: Memory) -> Any:
    if collate is None:
        return _stacked(samples, memory)
    torch_collate = sys.modules.get("torch.utils.data._utils.collate")
    if torch_collate and collate is torch_collate.default_collate:
        by_type = {sys.modules["torch"].Tensor: lambda tensors, collate_fn_map: _stacked_tensors(tensors, memory)}
        return torch_collate.collate(samples, collate_fn_map=torch_collate.default_collate_fn_map | by_type)
    return collate(samples)


def _place(memory: Memory, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    large = math.prod(shape) * dtype.itemsize >= LARGE and not dtype.hasobject
    return memory.empty(shape, dtype) if large else np.empty(shape, dtype)


def _stacked_tensors(tensors: Sequence[Any], memory: Memory) -> Any:
    torch = sys.modules["torch"]
    first = tensors[0]
    alike = all(type(tensor) is torch.Tensor and tensor.dtype == first.dtype for tensor in tensors)
    try:
        dtype = first.numpy().dtype if alike else None
    except (TypeError, RuntimeError):  # NumPy lacks the dtype, or the tensor needs a gradient
        dtype = None
    out = None if dtype is None else torch.from_numpy(_place(memory, (len(tensors), *first.shape), dtype))
    return torch.stack(list(tensors), out=out)


def _stacked(samples: Sequence[Any], memory: Memory) -> Any:
    first, torch = samples[0], sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(first, torch.Tensor)
    if is_tensor or isinstance(first, np.ndarray):
        if len(shapes := {tuple(sample.shape) for sample in samples}) > 1:
            raise ValueError(f"arrays of the shapes {sorted(shapes)[:2]} cannot be stacked. Give the source a collate")
        if is_tensor:
            return _stacked_tensors(samples, memory)
        dtype = np.result_type(*{sample.dtype for sample in samples})
        return np.stack(samples, out=_place(memory, (len(samples), *first.shape), dtype))
    if isinstance(first, Number | np.bool_):
        return np.array(samples)
    if isinstance(first, Mapping):
        return {key: _stacked([sample[key] for sample in samples], memory) for key in first}
    if isinstance(first, tuple | list):
        if len(lengths := set(map(len, samples))) > 1:
            raise ValueError(f"lists of the lengths {sorted(lengths)[:2]} cannot be stacked. Give the source a collate")
        columns = [_stacked(column, memory) for column in zip(*samples, strict=True)]
        return getattr(first, "_make", type(first))(columns)
    return list(samples)
