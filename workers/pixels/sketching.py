"""Turns the last steps of programs into layers, for the trainer's device to paint.

It goes back from a program's end for as long as the device can run the steps. The renderer makes all before them into a
tile. Of a resize it sends the smaller side, so the worker shrinks and the device enlarges.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from prefetch.shard.geometry import CUBIC, FILTERED, NEAREST, PILLOWS_CUBIC
from prefetch.shard.unfinished import BICUBIC, BOTH_TRACKS, COLOUR, POINT, RESIZED, TRIANGLE, WARPED, Layer
from prefetch.system.arrays import Array
from prefetch.workers.faults import SampleRef
from prefetch.workers.pixels.program import Blank, Blend, ColourOp, Memoize, Paste, Placement, Program, Rectangle, Warp
from prefetch.workers.pixels.render import Renderer, with_one_resampling

# A sample's whole JPEG file, if the device may decode it.
JpegOf = Callable[[Program], bytes | None]

_WIDEST_FILTER = 4  # pixels. Beyond it, a decode at a reduced size in the worker is cheap.
_KERNELS = {NEAREST: POINT, CUBIC: BICUBIC, PILLOWS_CUBIC: BICUBIC}


class Sketch(NamedTuple):
    layers: list[Layer]
    share: float | None = None  # of the second track, if two are blended


class Job(NamedTuple):
    """A tile that the renderer has yet to make."""

    row: int
    start: int
    size: Sequence[int]
    make: Callable[[], Array]


def size_of(program: Program) -> Sequence[int]:
    sized = (step.size for step in reversed(program.steps) if isinstance(step, Placement | Warp))
    return next(sized, None) or program.picture.size


def coloured(rectangle: Rectangle, colour: Sequence[float]) -> Layer:
    return Layer(COLOUR, BOTH_TRACKS, *rectangle, *[*colour] * (3 // len(colour)))


def _moved(layer: Layer, flip: Sequence[bool], shift: Sequence[int], window: Rectangle) -> Layer:
    """Each point p goes to `shift` + p or, if it is flipped, to `shift` - p. What leaves `window` is cut."""
    (dx, dy), (sx, sy) = shift, (-1 if flipped else 1 for flipped in flip)
    (x1, x2), (y1, y2) = (
        sorted((dx + sx * layer.x1, dx + sx * layer.x2)),
        sorted((dy + sy * layer.y1, dy + sy * layer.y2)),
    )
    rows = layer[-9:-6], layer[-6:-3], layer[-3:]
    matrix = [value for a, b, c in rows for value in (a * sx, b * sy, c - a * sx * dx - b * sy * dy)]
    corners = max(x1, window[0]), max(y1, window[1]), min(x2, window[2]), min(y2, window[3])
    return Layer(*layer[:2], *corners, *layer[6:-9], *matrix)


def _fill(place: Placement) -> list[Layer]:
    if place.visible == [0, 0, *place.size]:
        return []
    return [coloured(frame[:4], frame[4:]) for frame in ([0, 0, *place.size, place.fill], *place.frames)]


class Sketcher:
    """For one shard. Wherever a method takes `name`, it sketches the map of that name or, for None, the image."""

    def __init__(self, renderer: Renderer, blank: Sequence[int], jpeg_of: JpegOf | None) -> None:
        self.row = 0  # that is being sketched
        self.jobs: list[Job] = []
        self.tile_bytes = 0
        self.jpegs: list[tuple[SampleRef, bytes]] = []
        self.kept: Counter[str] = Counter()  # the steps at which the device had to stop
        self._renderer, self._blank, self._jpeg_of = renderer, blank, jpeg_of
        self._jpeg_starts: dict[int, int | None] = {}  # by the identity of the picture
        self._decoded_bytes = 0
        self._shared: dict[tuple[Memoize, str | None], Sketch] = {}

    def sketch(self, program: Program, name: str | None) -> Sketch:
        if not program.steps:
            return self._whole(program, name)
        earlier, step = Program(*program[:3], program.steps[:-1]), program.steps[-1]
        match step:
            case Placement():
                return self.placed(earlier, step, name)
            case Memoize(position=None):
                if (step, name) not in self._shared:
                    is_opaque = bool(earlier.steps) and isinstance(earlier.steps[-1], ColourOp)
                    self._shared[step, name] = self._whole(program, name) if is_opaque else self.sketch(earlier, name)
                return self._shared[step, name]
            case Blank(rectangle):
                layers, share = self.sketch(earlier, name)
                return Sketch([*layers, coloured(rectangle, self._blank)], share)
            case Paste(other, rectangle, None) if not _blends(other):
                layers, share = self.sketch(earlier, name)
                pasted = self.sketch(other, name).layers
                return Sketch(
                    [*layers, *(_moved(one, (False, False), rectangle[:2], rectangle) for one in pasted)], share
                )
            case Blend(other, share):
                first, second = (
                    self._whole(one, name) if _blends(one) else self.sketch(one, name) for one in (earlier, other)
                )
                tracks = [
                    one._replace(tracks=track) for track, half in enumerate((first, second), 1) for one in half.layers
                ]
                return Sketch(tracks, share)
            case Warp() if layer := self._warped(earlier, step, name):
                return Sketch([layer])
        return self._whole(program, name)

    def _whole(self, program: Program, name: str | None) -> Sketch:
        """All of it as one tile."""
        canvas = [0, 0, *size_of(program)]
        return Sketch([Layer(RESIZED, BOTH_TRACKS, *canvas, 0, 0, 0, *self._tile(program, name, canvas))])  # type: ignore[call-arg]

    def placed(self, program: Program, place: Placement, name: str | None) -> Sketch:
        program, place = with_one_resampling(program, place)
        if place.is_blank:
            return Sketch(_fill(place))
        (left, top, right, bottom), extent, crop_size = place.crop, place.extent, place.crop_size
        (x, y), (flips_x, flips_y) = place.offset, place.flip
        if crop_size == extent and program.steps:
            layers, share = self.sketch(program, name)
            shift = x + right if flips_x else x - left, y + bottom if flips_y else y - top
            return Sketch([*_fill(place), *(_moved(one, place.flip, shift, place.visible) for one in layers)], share)

        scale_x, scale_y = crop_size[0] / extent[0], crop_size[1] / extent[1]
        radii = (max(scale_x, 1), max(scale_y, 1)) if place.interpolation in FILTERED else (1, 1)
        kernel = POINT if crop_size == extent else _KERNELS.get(place.interpolation, TRIANGLE)
        x1, y1, x2, y2 = place.shown
        if max(radii) > _WIDEST_FILTER or (scale_x * scale_y > 1 and self._jpeg(program, name) is None):
            size = [x2 - x1, y2 - y1]
            shrunk = Placement(
                place.crop, extent, [False, False], [-x1, -y1], [0, 0, *size], size, place.interpolation, 0, []
            )
            tile = self._rendered(
                partial(self._renderer.run, program._replace(steps=(*program.steps, shrunk)), name), size
            )
            self._note_kept(program)
            scale_x, scale_y, radii, kernel, start_x, start_y = 1, 1, (1, 1), POINT, x1, y1
        else:
            reach_x, reach_y = (0, 0) if kernel == POINT else (2 * radii[0] + 1, 2 * radii[1] + 1)
            start_x, start_y = max(int(x1 * scale_x - reach_x), 0), max(int(y1 * scale_y - reach_y), 0)
            stop = (
                min(left + math.ceil(x2 * scale_x + reach_x), right),
                min(top + math.ceil(y2 * scale_y + reach_y), bottom),
            )
            tile = self._tile(program, name, [left + start_x, top + start_y, *stop])
        across = (-scale_x, 0, (x + extent[0]) * scale_x - start_x) if flips_x else (scale_x, 0, -x * scale_x - start_x)
        down = (0, -scale_y, (y + extent[1]) * scale_y - start_y) if flips_y else (0, scale_y, -y * scale_y - start_y)
        layer = Layer(RESIZED, BOTH_TRACKS, *place.visible, 0, 0, 0, *tile, kernel, *radii, *across, *down)  # type: ignore[call-arg]
        return Sketch([*_fill(place), layer])

    def _warped(self, program: Program, warp: Warp, name: str | None) -> Layer | None:
        left, top, right, bottom = warp.crop
        area = (right - left) * (bottom - top)
        if area <= 0 or (area > math.prod(warp.size) and self._jpeg(program, name) is None):
            return None
        back = np.array([[1, 0, -left], [0, 1, -top], [0, 0, 1]]) @ np.linalg.inv(warp.matrix)
        tile, kernel = self._tile(program, name, warp.crop), _KERNELS.get(warp.interpolation, TRIANGLE)
        return Layer(WARPED, *coloured([0, 0, *warp.size], warp.fill)[1:9], *tile, kernel, 1, 1, *back.ravel().tolist())  # type: ignore[call-arg]

    # Tiles. Each method gives the fields of a Layer from `start` to `channel_stride`.

    def _tile(self, program: Program, name: str | None, rectangle: Rectangle) -> tuple[int, ...]:
        x1, y1, x2, y2 = rectangle
        if (start := self._jpeg(program, name)) is not None:
            width, height = program.picture.size
            return start + y1 * width + x1, x2 - x1, y2 - y1, 1, width, width * height
        self._note_kept(program)
        cropped = program._replace(steps=(*program.steps, Placement.cropping(list(rectangle))))
        return self._rendered(partial(self._renderer.run, cropped, name), [x2 - x1, y2 - y1])

    def _rendered(self, make: Callable[[], Array], size: Sequence[int]) -> tuple[int, ...]:
        self.jobs.append(Job(self.row, self.tile_bytes, size, make))
        self.tile_bytes += 3 * size[0] * size[1]
        return self.jobs[-1].start, *size, 3, 3 * size[0], 1

    def _jpeg(self, program: Program, name: str | None) -> int | None:
        """Where the program's result starts among the decoded JPEGs, if it is one."""
        if not self._jpeg_of or name or not all(isinstance(s, Memoize) and s.position is None for s in program.steps):
            return None
        if (key := id(program.picture)) not in self._jpeg_starts:
            data = self._jpeg_of(program)
            self._jpeg_starts[key] = None if data is None else self._decoded_bytes
            if data is not None:
                self.jpegs.append((program.sample, data))
                self._decoded_bytes += 3 * math.prod(program.picture.size)
        return self._jpeg_starts[key]

    def _note_kept(self, program: Program) -> None:
        if step := next((step for step in reversed(program.steps) if not isinstance(step, Memoize)), None):
            names = {
                Placement: "an earlier crop or resize",
                Warp: "a warp",
                Paste: "pasting",
                Blend: "mixup",
                Blank: "erase",
            }
            self.kept["colour changes and filters" if isinstance(step, ColourOp) else names[type(step)]] += 1


def _blends(program: Program) -> bool:
    return any(isinstance(step, Blend) for step in program.steps)
