"""The presets of common recipes, each against the loader that its users run."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import yaml

import prefetch
from benchmarks import recipe_peers as peers
from benchmarks.contenders import config_of, prefetchd
from benchmarks.data import coco_photos, coco_source, photos_with_polygons, yolo_source
from benchmarks.race import Contender, Referee
from benchmarks.report import OURS, at_least, table, under

Results = dict[str, tuple[float, str, float]]  # for each recipe: our rate, the peer, and its rate

_TORCHVISION = "torchvision v2"
_COPIES = 30  # of the 100 photos, so that no loader's buffer holds much of an epoch


def preset(name: str, source: dict[str, Any], batch_size: int, **changes: Any) -> dict[str, Any]:
    stream = yaml.safe_load((Path(__file__).parent.parent / f"config/{name}.yaml").read_text())["streams"]["train"]
    return stream | {"source": source, "batch_size": batch_size, **changes}


def _labelled(folder: Path) -> dict[str, Any]:
    (file := folder / "labelled.txt").write_text(
        "".join(f"{photo.path} {n % peers.CLASSES}\n" for n, photo in enumerate(coco_photos() * _COPIES))
    )
    return {"type": "list", "path": str(file)}


def _worker(stream: dict[str, Any]) -> list[str]:
    with prefetch.Loader(config_of(stream)) as loader:
        sum(map(len, loader.steps(30)))
        report = loader.stats()
        has_torch = any(
            "libtorch" in one.path
            for worker in report["workers"]
            for one in psutil.Process(worker["pid"]).memory_maps()
        )
    private, figures = max(worker["private_mb"] for worker in report["workers"]), report["streams"]["train"]
    return [
        f"{private:.0f}, {under(private, 100)}",
        "yes" if has_torch else "no",
        f"{figures['decodes'] / figures['images']:.2f}",
    ]


def _compared(
    referee: Referee, ours: Mapping[str, tuple[dict[str, Any], float]], theirs: Mapping[str, Contender]
) -> Results:
    """`ours` has each recipe's stream and target. The fastest of `theirs` counts."""
    rates = referee.race({name: partial(prefetchd, stream) for name, (stream, _) in ours.items()} | dict(theirs))
    peer = max(theirs, key=rates.__getitem__)
    rows = [[name, f"{rates[name]:,.0f}", "", "", "", "", ""] for name in theirs]
    for name, (stream, target) in ours.items():
        ratio = rates[name] / rates[peer]
        rows.append(
            [f"{OURS}: {name}", f"{rates[name]:,.0f}", f"{ratio:.2f}x", at_least(ratio, target, "x"), *_worker(stream)]
        )
    table(["Loader", "Images/s", "Ratio", "Target", "Private MB a worker", "Torch loaded", "Decodes a sample"], rows)
    return {name: (rates[name], peer, rates[peer]) for name in ours}


def imagenet(referee: Referee, folder: Path) -> Results:
    """Crop, flip, RandAugment, erase, and MixUp or CutMix, in batches of 32; and with 3 repeats, in batches of 33."""
    stream, photos = preset("imagenet", _labelled(folder), 32), coco_photos()
    in_torchvisions_style = [
        {"type": "rand_augment"} if one["type"] == "rand_augment" else one for one in stream["transforms"]
    ]
    ours = {
        "ImageNet": (stream, 2),
        "ImageNet, torchvision's RandAugment": (stream | {"transforms": in_torchvisions_style}, 2),
        "ImageNet, 3 repeats": (stream | {"order": {"type": "shuffle", "repeats": 3}, "batch_size": 33}, 2.5),
    }
    theirs = {
        _TORCHVISION: partial(peers.imagenet_with_torchvision, photos, 32),
        "timm": partial(peers.imagenet_with_timm, photos, 32),
    }
    return _compared(referee, ours, theirs)


def dino(referee: Referee, folder: Path) -> Results:
    """Two crops of 224 and eight of 96, with jitter, grey, blur and solarize, in batches of 16."""
    ours = {"DINO": (preset("dino", _labelled(folder), 16), 3.5)}
    return _compared(referee, ours, {_TORCHVISION: partial(peers.dino, coco_photos(), 16)})


def yolo(referee: Referee, folder: Path) -> Results:
    """Mosaic, affine, HSV and flip, and then with masks, copy-paste and mixup: uint8 batches of 16, as theirs are."""
    results = {}
    for name, title, has_masks in (("yolo", "YOLO", False), ("yolo_masks", "YOLO with masks", True)):
        source = yolo_source(folder / name, photos_with_polygons() * _COPIES, has_masks)
        theirs = {"Ultralytics": partial(peers.ultralytics, Path(source["path"]), 16, has_masks)}
        results |= _compared(referee, {title: (preset(name, source, 16, output={"dtype": "uint8"}), 1.6)}, theirs)
    return results


def rtdetr(referee: Referee, folder: Path) -> Results:
    """Colour, zoom out, IoU crop and flip, with a size from 480 to 800 for each batch of 8."""
    photos = photos_with_polygons()
    stream = preset("rtdetr", coco_source(folder / "rtdetr.json", photos * _COPIES), 8)
    sides = stream["transforms"][-1]["short_edge"]
    theirs = {
        _TORCHVISION + " on Pillow" * pillow: partial(peers.rtdetr, photos, 8, sides, pillow)
        for pillow in (False, True)
    }
    return _compared(referee, {"RT-DETR": (stream, 2)}, theirs)


def copy_paste(referee: Referee, folder: Path) -> Results:
    """Large-scale jitter to 1024 with masks and copy-paste, in batches of 2."""
    photos = photos_with_polygons()
    stream = preset("copy_paste", coco_source(folder / "copy_paste.json", photos * _COPIES, has_masks=True), 2)
    return _compared(
        referee,
        {"Large-scale jitter with copy-paste": (stream, 2.5)},
        {_TORCHVISION: partial(peers.copy_paste, photos, 2)},
    )
