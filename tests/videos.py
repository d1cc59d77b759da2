"""Writes small videos, and decodes them in the plainest way."""

from fractions import Fraction

import av
import numpy as np


def scene(number, width, height, seed=0):
    """A texture that moves, so that frames refer to one another and no two are alike."""
    texture = np.random.default_rng(seed).integers(0, 256, (height // 4, width // 4, 3), np.uint8)
    frame = np.roll(texture.repeat(4, axis=0).repeat(4, axis=1), number, axis=1)
    frame[:8, :8] = number * 5 % 256
    return frame


def write_video(path, count=40, size=(64, 48), codec="libx264", options=None, times=None, frames=None, seed=0, **more):
    """`times` are in milliseconds. `more` has the container's options, a `rotation`, or settings of the encoder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=more.pop("container", {})) as container:
        stream = container.add_stream(codec, 25, options={"g": "12", "bf": "3"} if options is None else options)
        stream.width, stream.height, stream.codec_context.thread_count = *size, 1
        if "rotation" in more:
            stream.set_display_rotation(*more.pop("rotation"))
        if times is not None:
            stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        for name, value in ({"pix_fmt": "yuv420p"} | more).items():
            setattr(stream.codec_context, name, value)
        for number, pixels in enumerate(frames or (scene(number, *size, seed) for number in range(count))):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24") if isinstance(pixels, np.ndarray) else pixels
            if times is not None:
                frame.pts, frame.time_base = int(times[number]), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def plain_decode(path):
    """(frames, H, W, 3), upright."""
    with av.open(str(path)) as container:
        frames = container.decode(container.streams.best("video"))
        return np.array([np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90) for frame in frames])


def class_folders(folder, count=9):
    """A folder source of short videos in two classes."""
    for number in range(count):
        write_video(
            folder / "ab"[number % 2] / f"{number}.mp4", 14 + 3 * number, (64, 48 + number % 2 * 16), seed=number
        )
    return {"type": "folder", "path": str(folder)}
