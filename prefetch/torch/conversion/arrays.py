"""torchvision's datasets that are arrays, such as CIFAR. Their images are so small that Python's cost for each would
outweigh that of its pixels, so a batch of them is made as a whole, without `__getitem__`."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from prefetch.system.arrays import Array

_CLASSES = ("CIFAR10", "CIFAR100", "MNIST", "FashionMNIST", "KMNIST")


def leaves_of(dataset: Any) -> list[Any]:
    """The datasets within any Subsets and ConcatDatasets."""
    if type(dataset) is Subset:
        return leaves_of(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return [leaf for part in dataset.datasets for leaf in leaves_of(part)]
    return [dataset]


def located(dataset: Any, index: int) -> tuple[Any, int]:
    """The leaf that holds a sample, and its index there."""
    while type(dataset) in (Subset, ConcatDataset):
        if type(dataset) is Subset:
            index, dataset = int(dataset.indices[index]), dataset.dataset
        else:
            part = bisect_right(dataset.cumulative_sizes, index := index + len(dataset) * (index < 0))
            dataset, index = dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0)
    return dataset, index


def is_array_dataset(leaf: Any) -> bool:
    """Not if the script has replaced its `__getitem__`, as some do to get each sample's index."""
    home = getattr(type(leaf).__getitem__, "__globals__", {}).get("__name__", "")
    return (
        home.startswith("torchvision.")
        and type(leaf).__module__.startswith("torchvision.")
        and type(leaf).__name__ in _CLASSES
    )


def shared_transform(dataset: Any) -> Any:
    """The transform of a dataset that is nothing but such arrays and that one transform. Otherwise None."""
    leaves = leaves_of(dataset)
    are_plain = all(is_array_dataset(leaf) and leaf.target_transform is None for leaf in leaves)
    return leaves[0].transform if are_plain and len({id(leaf.transform) for leaf in leaves}) == 1 else None


def rows_of(dataset: Any, indices: Sequence[Any]) -> tuple[Array, Array]:
    """The images, (N, H, W, C), and their labels. Raises ValueError unless they are uint8 and whole numbers."""
    places = [located(dataset, int(index)) for index in indices]
    if len({id(leaf) for leaf, _ in places}) == 1:
        leaf, rows = places[0][0], [row for _, row in places]
        images = np.asarray(leaf.data)[rows]  # not `take`, which would copy all of CIFAR's transposed array
        labels = (
            leaf.targets[rows].tolist()
            if isinstance(leaf.targets, torch.Tensor)
            else [leaf.targets[row] for row in rows]
        )
    else:
        images = np.array([np.asarray(leaf.data[row]) for leaf, row in places])
        labels = [
            leaf.targets[row].item() if isinstance(leaf.targets, torch.Tensor) else leaf.targets[row]
            for leaf, row in places
        ]
    is_tensor_of_cifar = any(
        isinstance(leaf.targets, torch.Tensor) and "CIFAR" in type(leaf).__name__ for leaf in leaves_of(dataset)
    )
    if images.dtype != np.uint8 or is_tensor_of_cifar or not {type(label) for label in labels} <= {int, np.int64}:
        raise ValueError("they are not as torchvision stores them")
    return np.ascontiguousarray(images).reshape(*images.shape[:3], -1), np.array(labels, np.int64)
