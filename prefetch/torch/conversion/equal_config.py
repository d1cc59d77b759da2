"""`write_config`: the config that does what a loader of one of torchvision's datasets does."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch.utils.data
import yaml

from prefetch import transforms as ours
from prefetch.errors import ConfigError
from prefetch.system.settings import stated
from prefetch.torch.conversion import arrays
from prefetch.torch.conversion.composes import flattened, name_of
from prefetch.torch.conversion.library_transforms import NoEqualError, need
from prefetch.torch.conversion.steps import Kind, Ours, Table, library_of
from prefetch.torch.conversion.translation import Form, Limits, Translation

_AS_PILLOW = {"exif": "ignore", "alpha": "ignore"}


def _iou_crop(step: Any, kind: Kind) -> Ours:
    need(list(step.options) == [0, 0.1, 0.3, 0.5, 0.7, 0.9, 1])
    return [ours.IouCrop((step.min_scale, step.max_scale), (step.min_aspect_ratio, step.max_aspect_ratio))]


_OF_BOXES: Table = {
    "RandomIoUCrop": _iou_crop,
    "SanitizeBoundingBoxes": lambda step, kind: [
        ours.FilterBoxes(max(step.min_size - 1e-4, 0), max(step.min_area - 1e-4, 0))
    ],
    "ClampBoundingBoxes": lambda step, kind: [],
}


def _require(condition: object, unnamed: str) -> None:
    if not condition:
        raise ConfigError(f"There is no equal config, since a config cannot name {unnamed}. Leave out write_config.")


def write_equal_config(file: Path, loader: Any) -> None:
    """Where no source can name the dataset's own files, it also writes a file of the samples beside the config."""
    dataset, sampler, leaves = loader.dataset, loader.sampler, arrays.leaves_of(loader.dataset)
    kinds = torch.utils.data.RandomSampler, torch.utils.data.SequentialSampler, torch.utils.data.DistributedSampler
    _require(type(sampler) in kinds and loader.batch_size and not getattr(sampler, "replacement", False), "the sampler")
    kind = _kind(leaves[0])
    _require(kind and all(_kind(leaf) == kind for leaf in leaves), "the dataset")
    transform = leaves[0].transforms if kind == "coco" else leaves[0].transform
    _require(all((one.transforms if kind == "coco" else one.transform) is transform for one in leaves), "the dataset")
    _require(not any(leaf.target_transform for leaf in leaves), "target_transform")
    is_grey = kind == "arrays" and np.ndim(leaves[0].data) == 3
    transforms, output = _steps(transform, Form("pillow", 1 if is_grey else 3), _OF_BOXES if kind == "coco" else None)
    shuffles = type(sampler) is torch.utils.data.RandomSampler or getattr(sampler, "shuffle", False)
    stream = {
        "source": {"files": _files, "arrays": _arrays, "coco": _coco}[kind](dataset, str(file.with_suffix(""))),
        "batch_size": loader.batch_size * getattr(sampler, "num_replicas", 1),
        "order": {"type": "shuffle" if shuffles else "sequential"},
        "tail": "drop" if loader.drop_last else "short",
        "transforms": transforms,
        "output": output,
    }
    config = {"runtime": {"workers": loader.num_workers}, "streams": {"train": stream}}
    _write(file, yaml.safe_dump(config, sort_keys=False, default_flow_style=None, width=120, allow_unicode=True))


def _write(file: str | Path, text: str) -> None:
    Path(file).write_text(text, encoding="utf-8")


def _utf8(path: Any) -> str:
    text = str(Path(path).absolute())
    _require(text == text.encode(errors="replace").decode(), f"{text!a}, which is not UTF-8")
    return text


def _kind(leaf: Any) -> str:
    if arrays.is_array_dataset(leaf):
        return "arrays"
    if type(leaf).__module__.startswith("torchvision.") and type(leaf).__name__ == "ImageFolder":
        has_classes = all(isinstance(label, int | np.integer) and label >= 0 for _, label in leaf.samples)
        return "files" if has_classes and leaf.loader.__module__.startswith("torchvision.datasets.folder") else ""
    is_coco = type(leaf).__name__ == "WrappedCocoDetection" and type(leaf._dataset).__module__.startswith(
        "torchvision."
    )
    return "coco" if is_coco and not leaf.transform else ""


def _steps(transform: Any, form: Form, more: Table | None) -> tuple[Any, Any]:
    """The config's transforms and output."""
    steps = list(flattened([] if transform is None else [transform]))
    if len(steps) == 1 and (pipeline := _albumentations_within(steps[0])):
        steps, form = list(flattened([pipeline])), Form("array", 3)
    translation = Translation.of(steps, form, Limits(), more)
    for step in steps[len(translation.outcomes) :]:
        _require(False, name_of(step))
    try:
        return stated(translation.transforms), stated(translation.output)
    except NoEqualError:
        unnamed = [
            name_of(step) for step, outcome in zip(steps, translation.outcomes, strict=True) if "prefetchd" in outcome
        ]
        raise ConfigError(f"There is no equal config, since a config cannot name {unnamed[0]}.") from None


def _albumentations_within(function: Any) -> Any:
    """The pipeline that a function merely calls, as `lambda image: pipeline(image=np.array(image))["image"]` does."""
    code, cells = getattr(function, "__code__", None), getattr(function, "__closure__", None) or ()
    held = (
        [cell.cell_contents for cell in cells] + [function.__globals__.get(name) for name in code.co_names]
        if code
        else []
    )
    found = [one for one in held if library_of(one) == "albumentations"]
    others = {name for name in code.co_names if not library_of(function.__globals__.get(name))} if code else set()
    is_only_a_call = (
        code and others <= {"np", "numpy", "array", "asarray"} and set(code.co_consts) <= {None, "image", ("image",)}
    )
    return found[0] if len(found) == 1 and is_only_a_call else None


def _samples(dataset: Any) -> list[tuple[Any, int]]:
    return [arrays.located(dataset, index) for index in range(len(dataset))]


def _files(dataset: Any, stem: str) -> dict[str, Any]:
    if type(dataset).__name__ == "ImageFolder":
        is_valid = None if dataset.extensions else bool
        if dataset.samples == dataset.make_dataset(
            dataset.root, dataset.class_to_idx, dataset.extensions or None, is_valid
        ):
            return {"type": "folder", "path": _utf8(dataset.root), "class_names": True, **_AS_PILLOW}
    samples = [leaf.samples[row] for leaf, row in _samples(dataset)]
    _write(file := _utf8(f"{stem}.txt"), "".join(f'"{_utf8(path)}" {label}\n' for path, label in samples))
    return {"type": "list", "path": file, **_AS_PILLOW}


def _arrays(dataset: Any, stem: str) -> dict[str, Any]:
    try:
        images, labels = arrays.rows_of(dataset, range(len(dataset)))
    except ValueError:
        _require(False, "the dataset")
    np.savez(file := _utf8(f"{stem}.npz"), images=images, labels=labels)
    return {"type": "npz", "path": file, "labels": "labels", "layout": "NHWC"}


def _coco(dataset: Any, stem: str) -> dict[str, Any]:
    first = arrays.leaves_of(dataset)[0]
    content: dict[str, Any] = {"images": [], "annotations": [], "categories": first.coco.dataset["categories"]}
    for leaf, row in _samples(dataset):
        image = leaf.coco.imgs[leaf.ids[row]]
        content["images"].append(image | {"file_name": _utf8(Path(leaf.root, image["file_name"]))})
        content["annotations"] += leaf.coco.imgToAnns[image["id"]]
    _write(file := _utf8(f"{stem}.json"), json.dumps(content))
    has_masks = first._target_keys == "all" or "masks" in (first._target_keys or ())
    return {
        "type": "coco",
        "images": "/",
        "annotations": file,
        "targets": ["boxes", "masks"][: 1 + has_masks],
        **_AS_PILLOW,
    }
