"""COCO photos to a short edge of 800, flipped, normalised and padded: float32 batches of 4, grouped by aspect."""

import itertools
import random
import statistics
import timeit
from functools import cache, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from benchmarks.contenders import (
    Batches,
    Mapped,
    as_usually_run,
    dataloader,
    floor,
    from_second_epoch,
    kernels_in_threads,
    prefetchd,
    shared_tensor,
)
from benchmarks.data import DEVIATION, MEAN, Photo, batches_by_aspect, coco_photos, coco_source, distinct
from benchmarks.race import WORKERS, Contender, Referee
from benchmarks.report import CACHED, OURS, standings, table, under

BATCH = 4
THREADS = "our kernels in a thread pool"

_GAINS, _BIASES = 1 / (255 * np.array(DEVIATION)), -np.array(MEAN) / DEVIATION


def stream_of(source: dict[str, Any]) -> dict[str, Any]:
    return {
        "source": source,
        "batch_size": BATCH,
        "order": {"type": "shuffle", "group_by_aspect": True},
        "transforms": [{"type": "resize", "short_edge": 800, "max_size": 1333}, {"type": "flip"}],
        "output": {"normalize": "imagenet", "pad_to_multiple": 32},
    }


def detect_stream(folder: Path) -> dict[str, Any]:
    return stream_of(coco_source(folder / "detect.json", coco_photos() * 10))


def _size(photo: Photo) -> tuple[int, int]:
    scale = min(800 / min(photo.width, photo.height), 1333 / max(photo.width, photo.height))
    return int(photo.height * scale + 0.5), int(photo.width * scale + 0.5)


def _boxes(photo: Photo, flip: bool) -> np.ndarray:
    (height, width), boxes = _size(photo), np.array(photo.boxes, np.float32).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    boxes *= (width / photo.width, height / photo.height) * 2
    if flip:
        boxes[:, ::2] = width - boxes[:, 2::-2]
    return boxes


def _padded_shape(sizes: list[Any]) -> tuple[int, ...]:
    return len(sizes), 3, *(max(sides) + -max(sides) % 32 for sides in zip(*sizes, strict=True))


def _pad(image: Any, height: int, width: int) -> Any:
    """Zeroes the padding alone, and gives the rest."""
    image[:, height:] = image[:, :height, width:] = 0
    return image[:, :height, :width]


def _torchvision_sample(photo: Photo) -> tuple[Any, np.ndarray]:
    from torchvision.io import decode_image
    from torchvision.transforms.v2 import functional

    image, flip = decode_image(photo.path, "RGB"), random.random() < 0.5
    return functional.resize(image.flip(-1) if flip else image, list(_size(photo))), _boxes(photo, flip)


def _torchvision_batch(samples: list[Any]) -> tuple[Any, Any]:
    from torchvision.transforms.v2 import functional

    images, boxes = zip(*samples, strict=True)
    batch = shared_tensor(_padded_shape([image.shape[1:] for image in images]))
    for image, out in zip(images, batch, strict=True):
        out = _pad(out, *image.shape[1:]).copy_(image)
        functional.normalize(out, [255 * mean for mean in MEAN], [255 * one for one in DEVIATION], inplace=True)
    return batch, boxes


def _opencv_sample(photo: Photo) -> tuple[np.ndarray, np.ndarray]:
    image, flip = cv2.imread(photo.path, cv2.IMREAD_COLOR_RGB), random.random() < 0.5
    return cv2.resize(cv2.flip(image, 1) if flip else image, _size(photo)[::-1]), _boxes(photo, flip)


def normalise_into(out: np.ndarray, image: np.ndarray) -> None:
    for plane, into, gain, bias in zip(cv2.split(image), out, _GAINS, _BIASES, strict=True):
        cv2.addWeighted(plane, gain, plane, 0, bias, dst=into, dtype=cv2.CV_32F)


def _opencv_batch(samples: list[Any], empty: Any = partial(np.empty, dtype=np.float32)) -> tuple[Any, Any]:  # noqa: B008
    images, boxes = zip(*samples, strict=True)
    batch = empty(_padded_shape([image.shape[:2] for image in images]))
    for image, out in zip(images, np.asarray(batch), strict=True):
        normalise_into(_pad(out, *image.shape[:2]), image)
    return batch, boxes


def _opencv_step(photos: list[Photo]) -> tuple[Any, Any]:
    cv2.setNumThreads(0)
    return _opencv_batch(list(map(_opencv_sample, photos)))


def _numpy_step(photos: list[Photo]) -> tuple[Any, Any]:
    """Normalises and pads as most code does."""
    cv2.setNumThreads(0)
    images, boxes = zip(*map(_opencv_sample, photos), strict=True)
    batch = np.zeros(_padded_shape([image.shape[:2] for image in images]), np.float32)
    for image, out in zip(images, batch, strict=True):
        planes = out[:, : image.shape[0], : image.shape[1]]
        np.multiply(image.transpose(2, 0, 1), _GAINS[:, None, None].astype(np.float32), out=planes)
        planes += _BIASES[:, None, None].astype(np.float32)
    return batch, boxes


@cache
def _photos() -> list[Photo]:
    return coco_photos()


def _steps(photos: list[Photo] | None = None) -> Any:
    photos = photos or _photos()
    return ([photos[index] for index in batch] for batch in batches_by_aspect(photos, BATCH))


def with_torchvision(**options: Any) -> Batches:
    return dataloader(
        Mapped(_torchvision_sample, _photos()), batches_by_aspect(_photos(), BATCH), _torchvision_batch, **options
    )


def with_opencv() -> Batches:
    collate = partial(_opencv_batch, empty=shared_tensor)
    return dataloader(Mapped(_opencv_sample, _photos()), batches_by_aspect(_photos(), BATCH), collate)


def spdl(step: Any, photos: list[Photo] | None = None) -> Batches:
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(_steps(photos)).pipe(step, concurrency=WORKERS)
    pipeline = builder.add_sink(2 * WORKERS).build(num_threads=WORKERS)
    with pipeline.auto_stop():
        for images, _ in pipeline:
            yield images


def grain_with(processes: bool) -> Batches:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    steps = grain.MapDataset.source(list(itertools.islice(_steps(), 250))).repeat().map(_opencv_step)
    if processes:
        options = grain.MultiprocessingOptions(WORKERS, per_worker_buffer_size=2)
        batches = steps.to_iter_dataset(grain.ReadOptions(0, 0)).mp_prefetch(options)
    else:
        batches = steps.to_iter_dataset(grain.ReadOptions(WORKERS, 2 * WORKERS))
    for images, _ in batches:
        yield images


def dali() -> Batches:
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH, num_threads=WORKERS, device_id=None)
    def graph() -> Any:
        files, _ = fn.readers.file(files=[photo.path for step in itertools.islice(_steps(), 250) for photo in step])
        images = fn.decoders.image(files, device="cpu")
        images = fn.resize(images, resize_shorter=800, max_size=1333, antialias=False, interp_type=types.INTERP_LINEAR)
        levels = {"mean": [255 * mean for mean in MEAN], "std": [255 * one for one in DEVIATION]}
        images = fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), output_layout="CHW", **levels)
        return fn.pad(images, axis_names="HW", align=32)

    pipeline = graph()
    while True:
        yield pipeline.run()[0]


def _with_python_step(contender: Contender, loops: int) -> Batches:
    for batch in contender():
        total = 0
        for number in range(loops):
            total += number
        yield batch


def _no_loading() -> Batches:
    while True:
        yield range(BATCH)


def detect(referee: Referee, folder: Path) -> None:
    """The `detect` workload against every peer."""
    stream = detect_stream(folder)
    rates = referee.race(
        {
            "floor": partial(floor, [(photo.path, 3 * int(np.prod(_size(photo)))) for photo in _photos()]),
            OURS: partial(prefetchd, stream),
            "prefetchd, zmq transport": partial(prefetchd, stream, transport="zmq"),
            THREADS: partial(kernels_in_threads, stream),
            "SPDL + OpenCV": partial(spdl, _opencv_step),
            "SPDL + OpenCV, untuned": partial(as_usually_run, partial(spdl, _numpy_step)),
            "Grain + OpenCV, threads": partial(grain_with, processes=False),
            "Grain + OpenCV, processes": partial(grain_with, processes=True),
            "DALI, CPU": dali,
            "DataLoader + OpenCV": with_opencv,
            "DataLoader + torchvision": with_torchvision,
        }
    )
    standings(rates, {"floor": 0.7, THREADS: 1, "SPDL + OpenCV": 2.3, "DataLoader + torchvision": 7})


def detect_cached(referee: Referee, folder: Path) -> None:
    """The same on distinct files, without and with the picture cache, against the fastest peer."""
    photos = distinct(coco_photos(), folder / "photos")
    stream, peer = stream_of(coco_source(folder / "detect.json", photos)), "SPDL + OpenCV"
    ours = {OURS: partial(prefetchd, stream), CACHED: partial(from_second_epoch, stream)}
    standings(referee.race(ours | {peer: partial(spdl, _opencv_step, photos)}), {peer: 1.6}, CACHED)


def python_step(referee: Referee, folder: Path) -> None:
    """What loading `detect` does to a training step of pure Python."""
    stream, trial = detect_stream(folder), _with_python_step(_no_loading, 10**6)
    loops = int(10**6 * 0.03 / statistics.median(timeit.repeat(trial.__next__, number=1, repeat=100)))
    loaders = {"none": _no_loading, OURS: partial(prefetchd, stream), THREADS: partial(kernels_in_threads, stream)}
    rates = referee.patient().race(
        {name: partial(_with_python_step, loader, loops) for name, loader in loaders.items()}
    )
    table(["Loader", "Step, ms"], ([name, f"{1000 * BATCH / rate:.1f}"] for name, rate in rates.items()))


def boxes(referee: Referee, folder: Path) -> None:
    """What boxes and flips add to the cost of `detect`."""
    stream = detect_stream(folder)
    bare = stream | {"source": stream["source"] | {"targets": []}, "transforms": stream["transforms"][:1]}
    rates = referee.patient().race({"with": partial(prefetchd, stream), "without": partial(prefetchd, bare)})
    cost = 100 * (rates["without"] / rates["with"] - 1)
    row = [f"{rates['without']:,.0f}", f"{rates['with']:,.0f}", f"{cost:.1f}%", under(cost, 5, "%")]
    table(["Images/s without", "With boxes and flips", "Cost", "Target"], [row])
