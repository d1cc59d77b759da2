"""The presets of common recipes, each against the loader that its users run."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import yaml

import prefetch
from benchmarks import recipe_peers as peers
from benchmarks.contenders import config_of, from_second_epoch, prefetchd
from benchmarks.data import Photo, coco_photos, coco_source, distinct, photos_with_polygons, yolo_source
from benchmarks.race import Contender, Referee
from benchmarks.report import CACHED, OURS, standings, table, under

Results = dict[str, tuple[float, float, str, float]]  # our rates without and with the cache, the peer, its rate

_TORCHVISION = "torchvision v2"
_IN_RAM = 'Ultralytics with cache="ram"'


def preset(name: str, source: dict[str, Any], batch_size: int, **changes: Any) -> dict[str, Any]:
    stream = yaml.safe_load((Path(__file__).parent.parent / f"config/{name}.yaml").read_text())["streams"]["train"]
    return stream | {"source": source, "batch_size": batch_size, **changes}


def _labelled(folder: Path, photos: list[Photo]) -> dict[str, Any]:
    (file := folder / "labelled.txt").write_text(
        "".join(f"{photo.path} {number % peers.CLASSES}\n" for number, photo in enumerate(photos))
    )
    return {"type": "list", "path": str(file)}


def _worker(stream: dict[str, Any]) -> list[str]:
    with prefetch.Loader(config_of(stream)) as loader:
        sum(map(len, loader.steps(12)))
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
    referee: Referee, name: str, stream: dict[str, Any], theirs: Mapping[str, Contender], *targets: float
) -> Results:
    """The `targets` are without the picture cache, and with it. The fastest of `theirs` that has no cache counts."""
    ours = {OURS: partial(prefetchd, stream), CACHED: partial(from_second_epoch, stream)}
    rates = referee.race(ours | dict(theirs))
    peer = max((one for one in theirs if one != _IN_RAM), key=rates.__getitem__)
    print(f"{name}:\n")
    standings({one: rates[one] for one in (OURS, *theirs)}, {peer: targets[0]})
    with_cache = dict(zip((peer, _IN_RAM), targets[1:], strict=False))
    standings({one: rates[one] for one in (CACHED, *theirs)}, with_cache, CACHED)
    table(["Private MB a worker", "Torch loaded", "Decodes a sample"], [_worker(stream)])
    return {name: (rates[OURS], rates[CACHED], peer, rates[peer])}


def imagenet(referee: Referee, folder: Path) -> Results:
    """Crop, flip, RandAugment, erase, and MixUp or CutMix, in batches of 32."""
    photos = distinct(coco_photos(), folder / "photos")
    theirs = {
        _TORCHVISION: partial(peers.imagenet_with_torchvision, photos, 32),
        "timm": partial(peers.imagenet_with_timm, photos, 32),
    }
    return _compared(referee, "ImageNet", preset("imagenet", _labelled(folder, photos), 32), theirs, 2.2, 4.5)


def dino(referee: Referee, folder: Path) -> Results:
    """Two crops of 224 and eight of 96, with jitter, grey, blur and solarize, in batches of 16."""
    photos = distinct(coco_photos(), folder / "photos")
    theirs = {_TORCHVISION: partial(peers.dino, photos, 16)}
    return _compared(referee, "DINO", preset("dino", _labelled(folder, photos), 16), theirs, 4.5, 6)


def yolo(referee: Referee, folder: Path) -> Results:
    """Mosaic, affine, HSV and flip: uint8 batches of 16, as theirs are."""
    source = yolo_source(folder / "yolo", distinct(photos_with_polygons(), folder / "photos"), has_masks=False)
    peer = partial(peers.ultralytics, Path(source["path"]), 16, has_masks=False)
    theirs = {"Ultralytics": peer, _IN_RAM: partial(peer, cache="ram")}
    return _compared(referee, "YOLO", preset("yolo", source, 16, output={"dtype": "uint8"}), theirs, 1.6, 2.4, 1.5)


def yolo_masks(referee: Referee, folder: Path) -> Results:
    """The same with masks, copy-paste and mixup."""
    source = yolo_source(folder / "yolo", distinct(photos_with_polygons(), folder / "photos"), has_masks=True)
    theirs = {"Ultralytics": partial(peers.ultralytics, Path(source["path"]), 16, has_masks=True)}
    return _compared(
        referee, "YOLO with masks", preset("yolo_masks", source, 16, output={"dtype": "uint8"}), theirs, 1.6
    )


def rtdetr(referee: Referee, folder: Path) -> Results:
    """Colour, zoom out, IoU crop and flip, with a size from 480 to 800 for each batch of 8."""
    photos = distinct(photos_with_polygons(), folder / "photos")
    stream = preset("rtdetr", coco_source(folder / "rtdetr.json", photos), 8)
    sides = stream["transforms"][-1]["short_edge"]
    theirs = {
        _TORCHVISION + " on Pillow" * pillow: partial(peers.rtdetr, photos, 8, sides, pillow)
        for pillow in (False, True)
    }
    return _compared(referee, "RT-DETR", stream, theirs, 2)


def copy_paste(referee: Referee, folder: Path) -> Results:
    """Large-scale jitter to 1024 with masks and copy-paste, in batches of 2."""
    photos = distinct(photos_with_polygons(), folder / "photos")
    stream = preset("copy_paste", coco_source(folder / "copy_paste.json", photos, has_masks=True), 2)
    theirs = {_TORCHVISION: partial(peers.copy_paste, photos, 2)}
    return _compared(referee, "Large-scale jitter with copy-paste", stream, theirs, 2.5)
