"""Runs collate functions: on the items of a plain dataset, or on a Batch for a DataLoader."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from prefetch.ipc.serialize import LARGE, Memory
from prefetch.shard.contents import Shard
from prefetch.shard.legend import Legend
from prefetch.system.arrays import Array
from prefetch.workers.sources.dataloader_stream import Collation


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
