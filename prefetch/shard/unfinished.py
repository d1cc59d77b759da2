"""Images that the trainer's device has yet to paint.

An image is painted by its layers, from the first up. A layer covers a rectangle with a colour or a resampled tile.
There are two tracks, which are blended at the end, so that MixUp can mix two pictures that each have several layers.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from prefetch.errors import ConfigError
from prefetch.system.arrays import Array

Offload = Literal["normalize", "resize", "decode"]

NOTHING, COLOUR, RESIZED, WARPED = range(4)  # kinds of layer. Around a warped tile lies its colour.
POINT, TRIANGLE, BICUBIC = range(3)  # kernels
BOTH_TRACKS = 3
ZERO = -1.0  # the level of what is 0 after normalising: padding, and erased rectangles
TIE = 2e-4  # pixels. A centre that lies between two pixels takes the second, whatever float32 makes of it.


def checked_offload(offload: object) -> Offload | None:
    if offload is not None and offload not in get_args(Offload):
        raise ConfigError(f"offload is {offload!r}. The choices are: None, {', '.join(get_args(Offload))}.")
    return offload  # type: ignore[return-value]


class Layer(NamedTuple):
    """One row of the table. The kernel reads the fields by their places."""

    kind: float = NOTHING
    tracks: float = BOTH_TRACKS  # 1 and 2 are the two alone
    x1: float = 0
    y1: float = 0
    x2: float = 0
    y2: float = 0
    red: float = 0
    green: float = 0
    blue: float = 0
    start: float = 0  # of the tile among the bytes
    width: float = 1
    height: float = 1
    pixel_stride: float = 3
    row_stride: float = 0
    channel_stride: float = 1
    kernel: float = POINT
    radius_x: float = 1  # of the kernel, in pixels of the tile
    radius_y: float = 1
    # The homography from the image's coordinates to the tile's.
    xx: float = 1
    xy: float = 0
    x: float = 0
    yx: float = 0
    yy: float = 1
    y: float = 0
    wx: float = 0
    wy: float = 0
    w: float = 1


@dataclass
class Tiles:
    """The pixels of a shard. Its JPEGs follow `pixels` once they are decoded, each as three planes."""

    pixels: Array  # uint8: interleaved RGB, one tile after the other
    jpegs: Array  # uint8: one file after the other
    ends: list[int]  # of each file
    sizes: list[tuple[int, int]]  # the width and height of each file's image


@dataclass
class Unfinished:
    tiles: Tiles
    layers: Array  # (N, L, fields of a Layer) float64
    shares: Array  # (N,) of the second track
    shape: tuple[int, ...]  # of the finished images
    dtype: str
    layout: str
    channels: str
    mean: list[float]
    deviation: list[float]
    # Only in a shard that is checked: the images as the workers finish them, and each one's size without padding.
    reference: Array | None = None
    sizes: Array | None = None  # (N, 2) width and height
    has_layers: bool = True  # if not, the device could not paint these images, and takes them from `reference`
