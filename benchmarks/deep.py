"""Images of more than 8 bits or three bands, against a DataLoader that reads them at full depth too."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tifffile

from benchmarks.contenders import Batches, Mapped, dataloader, from_second_epoch, prefetchd
from benchmarks.data import public, shuffled_batches
from benchmarks.race import Referee
from benchmarks.report import CACHED, OURS, standings

_TORCHVISION, _ALBUMENTATIONS = "DataLoader + torchvision", "DataLoader + Albumentations"
_FLIPS = {"type": "flip", "vertical": 0.5}
_WHITE = 65535

Read = Callable[[str], np.ndarray]


def _stream(folder: Path, batch: int, steps: list[Any], channels: str, mean: list[float], std: list[float]) -> Any:
    return {
        "source": {"type": "folder", "path": str(folder)},
        "batch_size": batch,
        "order": {"type": "shuffle"},
        "transforms": steps,
        "output": {"channels": channels, "normalize": {"mean": mean, "std": std}},
    }


def _with_torchvision(read: Read, paths: list[str], batch: int, crop: int, mean: Any, std: Any) -> Batches:
    """It cannot flip uint16, so it converts after the crop. The scaling is folded into the normalisation."""
    import torch
    from torchvision.transforms import v2

    cropped = v2.RandomCrop(crop) if crop else lambda image: image
    normalize = v2.Normalize(np.multiply(mean, _WHITE).tolist(), np.multiply(std, _WHITE).tolist(), inplace=True)
    chain = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomVerticalFlip(), normalize])

    def sample(path: str) -> Any:
        image = cropped(torch.from_numpy(np.atleast_3d(read(path))).permute(2, 0, 1))
        return chain(image.to(torch.float32, memory_format=torch.contiguous_format)), 0

    return dataloader(Mapped(sample, paths), shuffled_batches(len(paths), batch))


def _with_albumentations(read: Read, paths: list[str], batch: int, crop: int, mean: Any, std: Any) -> Batches:
    import albumentations as library

    steps = [library.HorizontalFlip(), library.VerticalFlip(), library.Normalize(mean, std, max_pixel_value=_WHITE)]
    chain = library.Compose([*([library.RandomCrop(crop, crop)] if crop else []), *steps, library.ToTensorV2()])
    dataset = Mapped(lambda path: (chain(image=read(path))["image"], 0), paths)
    return dataloader(dataset, shuffled_batches(len(paths), batch))


def _peers(*arguments: Any) -> dict[str, Any]:
    return {
        _TORCHVISION: partial(_with_torchvision, *arguments),
        _ALBUMENTATIONS: partial(_with_albumentations, *arguments),
    }


def _faster_peer(rates: dict[str, float]) -> str:
    return max((_TORCHVISION, _ALBUMENTATIONS), key=rates.__getitem__)


def multispectral(referee: Referee, folder: Path) -> None:
    """EuroSAT's TIFFs of 64x64 with 13 bands of 16 bits, flipped both ways and normalised, in batches of 64."""
    originals, paths = sorted(public("deep/eurosat").glob("*/*.tif")), []
    (folder := folder / "eurosat").mkdir()
    for number in range(2048):
        (path := folder / f"{number}.tif").write_bytes(originals[number % len(originals)].read_bytes())
        paths.append(str(path))
    pixels = np.concatenate([tifffile.imread(path) for path in originals]) / _WHITE
    mean, std = pixels.mean(axis=(0, 1)).tolist(), pixels.std(axis=(0, 1)).tolist()
    ours = partial(prefetchd, _stream(folder, 64, [_FLIPS], "all", mean, std))
    rates = referee.race({OURS: ours} | _peers(tifffile.imread, paths, 64, 0, mean, std))
    standings(rates, {_faster_peer(rates): 3})


def _read_png(path: str) -> np.ndarray:
    return cv2.imread(path, cv2.IMREAD_UNCHANGED)


def deep_png(referee: Referee, folder: Path) -> None:
    """Grey PNGs of 1024x1024 with 12 of 16 bits in use, cropped to 512, flipped and normalised, in batches of 8."""
    photo, random, paths = (
        cv2.imread(str(public("photos/jolla.jpg")), cv2.IMREAD_GRAYSCALE),
        np.random.default_rng(0),
        [],
    )
    (folder := folder / "scans").mkdir()
    for number in range(64):  # parts of a photo, with a sensor's noise
        top, left = random.integers(np.subtract(photo.shape, 1024))
        counts = photo[top : top + 1024, left : left + 1024] * 15.0 + random.normal(100, 8, (1024, 1024))
        paths.append(str(folder / f"{number}.png"))
        cv2.imwrite(paths[-1], counts.astype(np.uint16), [cv2.IMWRITE_PNG_COMPRESSION, 6])
    mean, std = [0.03], [0.01]
    stream = _stream(folder, 8, [{"type": "random_crop", "size": 512}, _FLIPS], "gray", mean, std)
    ours = {OURS: partial(prefetchd, stream), CACHED: partial(from_second_epoch, stream)}
    rates = referee.race(ours | _peers(_read_png, paths, 8, 512, mean, std))
    standings(rates, {_faster_peer(rates): 1.5})
    standings(rates, {_faster_peer(rates): 5}, CACHED)
