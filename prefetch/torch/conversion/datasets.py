"""The datasets whose samples we can read ourselves. Each is known by its exact class."""

import json
from bisect import bisect_right
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from prefetch.shard.sample import Sample

_ARRAYS = ("CIFAR10", "CIFAR100", "MNIST", "FashionMNIST", "KMNIST")
TARGET_KEYS = {"image_id", "boxes", "labels", "masks"}


class UnknownDatasetError(Exception):
    """The message says why."""


def _need_classes(labels: Any) -> None:
    if isinstance(labels, torch.Tensor | np.ndarray):
        labels = labels.tolist()
    if not all(isinstance(label, int | np.integer) and not isinstance(label, bool) and label >= 0 for label in labels):
        raise UnknownDatasetError("its labels are not class numbers")


def _kind(dataset: Any) -> str:
    name, home = type(dataset).__name__, type(dataset).__module__
    if home.startswith("torchvision.") and name == "ImageFolder":
        if not dataset.loader.__module__.startswith("torchvision.datasets.folder"):
            raise UnknownDatasetError("ImageFolder has a loader of your own")
        _need_classes(label for _, label in dataset.samples)
        return "files"
    if home.startswith("torchvision.") and name in _ARRAYS:
        _need_classes(dataset.targets)
        return "arrays"
    wrapped = vars(dataset).get("_dataset") if hasattr(dataset, "__dict__") else None
    if name == "WrappedCocoDetection" and type(wrapped).__module__.startswith("torchvision."):
        if strangers := _target_keys(dataset) - TARGET_KEYS:
            raise UnknownDatasetError(f"its target_keys have {min(strangers)}")
        return "coco"
    raise UnknownDatasetError(f"{name} is no dataset that convert knows")


def _target_keys(dataset: Any) -> set[str]:
    keys = dataset._target_keys
    return {"all"} if keys == "all" else set(keys or ("image_id", "boxes", "labels"))


def _leaves(dataset: Any) -> list[Any]:
    if type(dataset) is Subset:
        return _leaves(dataset.dataset)
    return (
        [leaf for part in dataset.datasets for leaf in _leaves(part)] if type(dataset) is ConcatDataset else [dataset]
    )


class KnownDataset:
    """A dataset that convert knows, perhaps within Subsets and ConcatDatasets. It gives untransformed Samples."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.leaves = dataset, _leaves(dataset)
        first = self.leaves[0]
        self.kind = _kind(first)
        self.transform = first.transforms if self.kind == "coco" else first.transform
        self.target_transform: Callable[[Any], Any] | None = None if self.kind == "coco" else first.target_transform
        self.target_keys = _target_keys(first) if self.kind == "coco" else set()
        if self.kind == "coco" and (first.transform or first.target_transform):
            raise UnknownDatasetError("CocoDetection has a transform for the image or the target alone")
        for leaf in self.leaves[1:]:
            transforms = (leaf.transforms, None) if self.kind == "coco" else (leaf.transform, leaf.target_transform)
            if _kind(leaf) != self.kind or transforms != (self.transform, self.target_transform):
                raise UnknownDatasetError(
                    "the parts of the ConcatDataset differ in their kind or their transform objects"
                )

    def __len__(self) -> int:
        return len(self.dataset)

    def locate(self, index: int) -> tuple[Any, int]:
        dataset: Any = self.dataset
        while type(dataset) in (Subset, ConcatDataset):
            if type(dataset) is Subset:
                index, dataset = int(dataset.indices[index]), dataset.dataset
            else:
                part = bisect_right(dataset.cumulative_sizes, index := index % len(dataset))
                dataset, index = dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0)
        return dataset, index

    def __getitem__(self, index: int) -> Sample:
        leaf, index = self.locate(index)
        if self.kind == "files":
            return Sample(*leaf.samples[index])
        if self.kind == "arrays":
            return Sample(np.asarray(leaf.data[index]), int(leaf.targets[index]))
        image = leaf.coco.imgs[leaf.ids[index]]
        objects = leaf.coco.imgToAnns[image["id"]]
        shapes = (
            one["segmentation"] if isinstance(one["segmentation"], list) else leaf.coco.annToMask(one)
            for one in objects
        )
        return Sample(
            Path(leaf.root, image["file_name"]),
            boxes=np.reshape([one["bbox"] for one in objects], (-1, 2, 2)).clip(0).cumsum(axis=1).reshape(-1, 4),
            labels=[one["category_id"] for one in objects],
            masks=list(shapes) if "masks" in self.target_keys else None,
            id=image["id"],
        )

    def arrays(self) -> tuple[Any, Any]:
        """All images, (N, H, W, C), and their labels."""
        if self.dataset is self.leaves[0]:
            images, labels = np.asarray(self.dataset.data), np.asarray(torch.as_tensor(self.dataset.targets))
        else:
            samples = list(map(self.__getitem__, range(len(self))))
            images, labels = np.array([one.image for one in samples]), np.array([one.label for one in samples])
        return images.reshape(*images.shape[:3], -1), labels.astype(np.int64)

    def source(self, stem: Path) -> dict[str, Any]:
        """As a config's source. Where none can name the dataset's own files, it is written to a file of this stem."""
        dataset, samples = self.dataset, map(self.__getitem__, range(len(self)))
        name = type(dataset).__name__
        if name == "ImageFolder" and dataset.samples == dataset.make_dataset(
            dataset.root, dataset.class_to_idx, dataset.extensions or None, None if dataset.extensions else bool
        ):
            return {"type": "folder", "path": str(Path(dataset.root).absolute()), "exif": "ignore", "alpha": "ignore"}
        if self.kind == "files":
            Path(file := f"{stem}.txt").write_text(
                "".join(f'"{Path(str(one.image)).absolute()}" {one.label}\n' for one in samples)
            )
            return {"type": "list", "path": file, "exif": "ignore", "alpha": "ignore"}
        if self.kind == "arrays":
            np.savez(file := f"{stem}.npz", **dict(zip(("images", "labels"), self.arrays(), strict=True)))
            return {"type": "npz", "path": file, "labels": "labels", "layout": "NHWC"}
        Path(file := f"{stem}.json").write_text(json.dumps(self._as_coco(range(len(self)))))
        targets = ["boxes", "masks"][: 1 + ("masks" in self.target_keys)]
        return {
            "type": "coco",
            "images": "/",
            "annotations": file,
            "targets": targets,
            "exif": "ignore",
            "alpha": "ignore",
        }

    def _as_coco(self, indices: Sequence[int]) -> dict[str, Any]:
        content: dict[str, Any] = {
            "images": [],
            "annotations": [],
            "categories": self.leaves[0].coco.dataset["categories"],
        }
        for leaf, index in map(self.locate, indices):
            image = leaf.coco.imgs[leaf.ids[index]]
            content["images"].append(image | {"file_name": str(Path(leaf.root, image["file_name"]).absolute())})
            content["annotations"] += leaf.coco.imgToAnns[image["id"]]
        return content
