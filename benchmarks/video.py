"""Clips for training, and every frame of a video for a detector."""

import itertools
import multiprocessing
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from benchmarks.contenders import Batches, Mapped, dataloader, prefetchd
from benchmarks.data import DEVIATION, MEAN, public, shuffled_batches
from benchmarks.race import WORKERS, Referee
from benchmarks.report import OURS, at_least, standings, table

_FRAMES, _STRIDE, _SIZE, _BATCH = 16, 4, 224, 1
_DETECTOR_SIZE, _DETECTOR_BATCH = 640, 32
_LOOP = "a VideoCapture loop in each process"


def _enlarged(file: Path, size: tuple[int, int], keyframes: int = 250) -> Path:
    """The public clips, one after the other, with x264's defaults and some grain in place of the missing detail."""
    import av

    grain = np.random.default_rng(0).integers(0, 10, (size[1] + 64, size[0] + 64, 3), np.uint8)
    file.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(public("video/test.mp4"))) as given, av.open(str(file), "w") as made:
        stream = made.add_stream("libx264", 30, options={"preset": "veryfast", "g": str(keyframes)})
        stream.width, stream.height = size
        for number, frame in enumerate(given.decode(video=0)):
            pixels = cv2.resize(frame.to_ndarray(format="rgb24"), size, interpolation=cv2.INTER_CUBIC)
            pixels = cv2.add(pixels, grain[number % 64 :, number % 64 :][: size[1], : size[0]])
            made.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        made.mux(stream.encode(None))
    return file


def _links(folder: Path, files: list[Path], count: int) -> list[str]:
    folder.mkdir(parents=True)
    for number, file in zip(range(count), itertools.cycle(files)):
        (folder / f"{number}.mp4").symlink_to(file)
    return sorted(map(str, folder.iterdir()))


def _numbers(count: int) -> list[int]:
    span = (_FRAMES - 1) * _STRIDE + 1
    return list(range(first := random.randrange(count - span + 1), first + span, _STRIDE))


def _with_decord(path: str) -> Any:
    import decord
    import torch

    video = decord.VideoReader(path, num_threads=1)
    return torch.from_numpy(video.get_batch(_numbers(len(video))).asnumpy()).permute(0, 3, 1, 2)


def _with_torchcodec(path: str) -> Any:
    """`approximate` saves a scan of the file, and these files' headers are right."""
    from torchcodec.decoders import VideoDecoder

    video = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1)
    return video.get_frames_at(_numbers(len(video))).data


def _under_dataloader(read: Callable[[str], Any], paths: list[str]) -> Batches:
    import torch
    from torchvision.transforms import v2

    crop = [v2.RandomResizedCrop(_SIZE, scale=(0.3, 1)), v2.RandomHorizontalFlip()]
    chain = v2.Compose([*crop, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, DEVIATION, inplace=True)])
    return dataloader(Mapped(lambda path: (chain(read(path)), 0), paths), shuffled_batches(len(paths), _BATCH))


def clips(referee: Referee, folder: Path) -> None:
    """16 frames at stride 4 from H.264, a random resized crop to 224, flipped and normalised, one clip a batch."""
    sets = {
        "340x256": [public("video/test.mp4"), public("video/demo.mp4")],
        "720p": [_enlarged(folder / "720.mp4", (1280, 720))],
    }
    rows = []
    for name, files in sets.items():
        paths = _links(folder / name, files, 64)
        crop = {"type": "random_resized_crop", "size": _SIZE, "scale": [0.3, 1], "interpolation": "antialias"}
        stream = {
            "source": {"type": "folder", "path": str(folder / name), "video": {"frames": _FRAMES, "stride": _STRIDE}},
            "batch_size": _BATCH,
            "order": {"type": "shuffle"},
            "transforms": [crop, {"type": "flip"}],
            "output": {"normalize": "imagenet"},
        }
        peers = {"decord": _with_decord, "torchcodec": _with_torchcodec}
        contenders = {peer: partial(_under_dataloader, read, paths) for peer, read in peers.items()}
        rates = referee.race({OURS: partial(prefetchd, stream), **contenders})
        ratio = rates[OURS] / max(map(rates.__getitem__, peers))
        rows.append([name, *(f"{rate:.1f}" for rate in rates.values()), f"{ratio:.2f}x", at_least(ratio, 1.7, "x")])
    table(["Clips/s", OURS, *peers, "Ratio to the faster", "Target"], rows)


def _captured(paths: list[str]) -> Iterator[np.ndarray]:
    for path in itertools.cycle(paths):
        capture = cv2.VideoCapture(path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
        while (result := capture.read())[0]:
            yield result[1]
        capture.release()


def _capture_loop(paths: list[str], orders: Any, results: Any) -> None:
    """It makes the same batches as we do, but hands them to nobody."""
    cv2.setNumThreads(0)
    frames, batch = _captured(paths), np.empty((_DETECTOR_BATCH, 3, _DETECTOR_SIZE, _DETECTOR_SIZE), np.uint8)
    while orders.get():
        for image, frame in zip(batch, frames, strict=False):
            height = frame.shape[0] * _DETECTOR_SIZE // frame.shape[1]
            top = (_DETECTOR_SIZE - height) // 2
            image[:, :top] = image[:, top + height :] = 114
            cv2.split(cv2.resize(frame, (_DETECTOR_SIZE, height)), list(image[::-1, top : top + height]))
        results.put(len(batch))


def _capture_loops(paths: list[str]) -> Batches:
    orders, results = multiprocessing.SimpleQueue(), multiprocessing.SimpleQueue()
    for number in range(WORKERS):
        multiprocessing.Process(
            target=_capture_loop, args=(paths[number::WORKERS], orders, results), daemon=True
        ).start()
    for _ in range(2 * WORKERS):
        orders.put(True)
    while True:
        yield range(results.get())
        orders.put(True)


def every_frame(referee: Referee, folder: Path) -> None:
    """Every frame of 1080p H.264, letterboxed to 640 as uint8, in batches of 32."""
    referee = replace(referee, seconds=15 * referee.seconds, run_up_steps=24)  # our batches come in runs of 9
    for keyframes in (30, 250):
        paths = _links(folder / str(keyframes), [_enlarged(folder / f"{keyframes}.mp4", (1920, 1080), keyframes)], 8)
        stream = {
            "source": {"type": "folder", "path": str(folder / str(keyframes)), "video": {"frames": 1, "start": "all"}},
            "batch_size": _DETECTOR_BATCH,
            "transforms": [{"type": "letterbox", "size": _DETECTOR_SIZE}],
            "output": {"dtype": "uint8"},
        }
        print(f"With a keyframe every {keyframes} frames:\n")
        standings(referee.race({OURS: partial(prefetchd, stream), _LOOP: partial(_capture_loops, paths)}), {_LOOP: 1.5})
