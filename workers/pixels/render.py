"""Runs programs fast. It decodes only what shows, and its last step writes straight into the output."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, Protocol

import cv2
import numpy as np

from prefetch.shard.geometry import ANTIALIAS, LINEAR, Homography, ScaleShift
from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError, SampleFailure, SampleRef
from prefetch.workers.pixels import colour_ops, deep_ops, small
from prefetch.workers.pixels.decode import MAX_PIXELS, Encoded
from prefetch.workers.pixels.draft import Draft, RenderedSample
from prefetch.workers.pixels.program import (
    Blank,
    Blend,
    ColourOp,
    Decoded,
    Memoize,
    Paste,
    Picture,
    Placement,
    Plane,
    Program,
    Rectangle,
    Step,
    Warp,
    no_data_of,
    places,
    within,
)
from prefetch.workers.pixels.resample import ExactResize, flipped, resized, warped, with_pillow
from prefetch.workers.pixels.writer import PixelWriter
from prefetch.workers.recorder import Recorder


class RecentImages(Protocol):
    """Samples' images at a `Memoize` with a position, which other shards of the epoch need too."""

    def get(self, keep: Memoize, index: int) -> Array | None: ...

    def put(self, keep: Memoize, index: int, pixels: Array) -> None: ...


class Renderer:
    """For one shard. Wherever a method takes `name`, it renders the map of that name or, for None, the image."""

    def __init__(
        self, writer: PixelWriter, recorder: Recorder, recent: RecentImages | None = None, has_copies: bool = False
    ) -> None:
        """With `has_copies`, a sample may come again within a row or two, and is then decoded only once."""
        self.recorder, self._writer, self._scratch = recorder, writer, writer.scratch
        self._recent, self._has_copies = recent, has_copies
        self.resize_exactly: ExactResize = with_pillow  # `convert` has torch, and with it a faster one
        self._memoized: dict[tuple[Memoize, str | None], Array] = {}
        self._decoded: deque[tuple[Picture, int, Array]] = deque(maxlen=2)

    def writing_with(self, writer: PixelWriter) -> "Renderer":
        return Renderer(writer, self.recorder, self._recent, self._has_copies)

    def forget_memoized(self) -> None:
        """Frees the images that views and partners have shared so far."""
        self._memoized.clear()

    def render_samples(self, draft: Draft) -> Iterator[RenderedSample]:
        draft = draft.flattened()
        for row in range(len(draft)):
            program = draft.program(row)
            yield RenderedSample(
                ref=program.sample,
                name=draft.names[row],
                id=draft.ids[row],
                image=np.ascontiguousarray(self.run(program)),
                maps={
                    name: one._replace(picture=Decoded(self.run(program, name), no_data_of(one.picture)))
                    for name, one in program.maps.items()
                },
                objects=draft.objects[row],
                label=draft.labels[row],
                extras=draft.extras[row],
                original_size=draft.original_sizes[row],
                history=draft.history[row],
                no_data=no_data_of(program.picture),
            )

    def run(self, program: Program, name: str | None = None) -> Array:
        """(H, W, C). Never write to it, since it may be the source's own memory."""
        plane, steps = program.plane(name), program.steps
        if not steps:
            return self._decode(program.sample, plane.picture, 1, None).view()
        earlier, step = program._replace(steps=steps[:-1]), steps[-1]
        if isinstance(step, Placement):
            return self._canvas(earlier, name, step.for_plane(plane))
        if isinstance(step, Memoize):
            return self._run_once(earlier, name, step).view()
        return self._changed(self.run(earlier, name), step, plane, name)

    def _run_once(self, program: Program, name: str | None, keep: Memoize) -> Array:
        if keep.position is None:
            if (keep, name) not in self._memoized:
                self._memoized[keep, name] = self.run(program, name)
            return self._memoized[keep, name]
        if name is not None or self._recent is None:
            return self.run(program, name)
        pixels = self._recent.get(keep, program.sample.index)
        if pixels is None:
            pixels = self.run(program)
            self._recent.put(keep, program.sample.index, pixels)
        return pixels

    def _decode(self, sample: SampleRef, picture: Picture, reduction: int, needed: Rectangle | None) -> Array:
        if isinstance(picture, Decoded):
            return picture.array
        for earlier, its_reduction, pixels in self._decoded:
            if earlier is picture and its_reduction == reduction:
                return pixels
        with self.recorder.working_on("decode", sample):
            pixels = picture.pixels(reduction, None if self._has_copies else needed)
        if self._has_copies:
            self._decoded.append((picture, reduction, pixels))
        return pixels

    def _input(self, program: Program, name: str | None, place: Placement) -> tuple[Array, int]:
        """The result of `program` as far as `place` needs it, and by how much it is reduced."""
        if name is None and (pixels := self._unchanged_tile(program, place)) is not None:
            return pixels.view(), 1
        if program.steps:
            return self.run(program, name), 1
        picture = program.plane(name).picture
        reduction = place.reduction(picture)
        return self._decode(program.sample, picture, reduction, place.needed).view(), reduction

    def _unchanged_tile(self, program: Program, place: Placement) -> Array | None:
        """A mosaic's tile that is its whole picture need not be among the recent ones, if the picture cache has it."""
        match program.steps, program.picture:
            case (Placement() as first, Memoize(position=int())), Encoded() as image if first.changes_nothing(
                image.size
            ):
                with self.recorder.working_on("decode", program.sample):
                    return image.cached(place.needed)
        return None

    def _canvas(self, program: Program, name: str | None, place: Placement) -> Array:
        program, place = with_one_resampling(program, place)
        pixels, reduction = self._input(program, name, place)
        require_within_limit(place.size, program.sample)
        return self._placed(pixels, reduction, place)

    def _placed(self, pixels: Array, reduction: int, place: Placement) -> Array:
        if not place.is_blank:
            pixels = flipped(resized(pixels, reduction, place, self._scratch, self.resize_exactly), place.flip)
        if place.visible == [0, 0, *place.size]:
            return pixels
        canvas = np.empty_like(pixels, shape=(place.size[1], place.size[0], pixels.shape[2]), order=_order(pixels))
        _fill(canvas, place, lambda level: level)
        if not place.is_blank:
            within(canvas, place.visible)[...] = pixels
        return canvas

    def _changed(self, pixels: Array, step: Step, plane: Plane, name: str | None) -> Array:
        match step:
            case ColourOp(function, values) if plane.kind == "image":
                pixels = _recoloured(pixels, function, values)
            case Blank(rectangle) if plane.kind == "image":
                blank = self._writer.blank if pixels.dtype == np.uint8 else self._writer.deep_blank
                pixels = _writable(pixels, blank)
                within(pixels, rectangle)[...] = blank
            case Warp():
                pixels = warped(pixels, step.for_plane(plane))
            case Paste(other, rectangle, mask):
                patch = self.run(other, name)
                pixels = _writable(pixels, patch)
                if mask is None:
                    within(pixels, rectangle)[...] = patch
                elif pixels.dtype == np.float32:
                    np.copyto(within(pixels, rectangle), patch, where=mask[..., None] != 0)
                else:
                    cv2.copyTo(_alike(patch, pixels), mask, within(pixels, rectangle))
            case Blend(other, share) if plane.kind == "image":
                pixels = _blended(pixels, self.run(other, name), share)
            case Blend(other, share) if share > 0.5:
                pixels = self.run(other, name)
        return pixels

    def write_images(self, draft: Draft, name: str | None, images: Array) -> None:
        """Fills every byte of `images`, an (N, H, W, C) view."""
        is_deep = draft.has_deep_images(name)
        if name is None and (not is_deep or isinstance(draft.pictures, np.ndarray)) and small.can_gather(draft):
            stack = small.gathered(self._stack(draft), draft.geometry, self._scratch)
            small.write_stack(stack, self._writer, images, self._scratch)
        elif not is_deep and small.are_small_and_alike(draft.geometry):
            canvases = [self._canvas(draft.program(row), name, one) for row, one in enumerate(places(draft.geometry))]
            small.write_stack(small.stacked(canvases), self._writer, images, self._scratch)
        else:
            for row, place in enumerate(places(draft.geometry)):
                program = draft.program(row)
                with self.recorder.working_on("write", program.sample):
                    self._write_image(program, name, place, images[row])
        for image, erased in zip(images, draft.erased, strict=True) if any(draft.erased) else ():
            for blank in erased:
                within(image, blank.rectangle)[...] = 0

    def _stack(self, draft: Draft) -> Array:
        if isinstance(draft.pictures, np.ndarray):
            return draft.pictures
        return small.stacked([self.run(draft.program(row)) for row in range(len(draft))])

    def _write_image(self, program: Program, name: str | None, place: Placement, image: Array) -> None:
        writer, (width, height) = self._writer, place.size
        program, place = with_one_resampling(program, place)
        pixels, reduction = self._input(program, name, place)
        _around(image, [0, 0, width, height], 0)
        if pixels.dtype != np.uint8:
            no_data = no_data_of(program.plane(name).picture)
            writer.write_deep(self._placed(pixels, reduction, place), image[:height, :width], no_data)
            return
        _fill(image[:height, :width], place, writer.levels.__getitem__)
        if writer.is_float_planes and _only_enlarges(place):
            writer.write_enlarged(within(pixels, place.crop), place.flip, within(image, place.visible))
        elif not place.is_blank:
            pixels = resized(pixels, reduction, place, self._scratch, self.resize_exactly)
            writer.write(pixels, place.flip, within(image, place.visible))

    def write_map(self, draft: Draft, name: str, maps: Array) -> None:
        """Fills every byte of `maps`, (N, H, W), with labels or values."""
        for row, place in enumerate(places(draft.geometry)):
            plane, (width, height) = draft.maps[row][name], place.size
            maps[row, :height, :width] = self._canvas(draft.program(row), name, place.for_plane(plane))[..., 0]
            _around(maps[row], [0, 0, width, height], plane.fill)


def require_within_limit(size: Sequence[int], sample: SampleRef, frames: int = 1) -> None:
    width, height = size
    if frames > 1 and frames * width * height > MAX_PIXELS:
        problem = (
            f"its {frames} frames of {width:,}x{height:,} are past the limit of {MAX_PIXELS:,} pixels a clip "
            "(resize it, or lower video.frames)"
        )
        raise SampleFailure(sample, BadSampleError(problem))
    if width * height > MAX_PIXELS:
        problem = (
            f"the transforms make it {width:,} wide and {height:,} high, past the limit of {MAX_PIXELS:,} pixels "
            "(resize has the key max_size)"
        )
        raise SampleFailure(sample, BadSampleError(problem))


def _only_enlarges(place: Placement) -> bool:
    """Small canvases are left out, so that they round the same alone as in a stack."""
    (width, height), (crop_width, crop_height) = place.extent, place.crop_size
    grows = width > crop_width and height > crop_height and place.size[0] * place.size[1] > small.LARGEST
    return grows and place.interpolation in (LINEAR, ANTIALIAS) and place.shown == [0, 0, width, height]


def with_one_resampling(program: Program, place: Placement) -> tuple[Program, Placement]:
    """Folds a linear crop and resize into a linear warp just before it, which then makes only what shows."""
    warp = program.steps[-1] if program.steps else None
    if not (isinstance(warp, Warp) and warp.interpolation == place.interpolation == LINEAR) or place.is_blank:
        return program, place
    (x1, y1, x2, y2), scale = place.shown, np.divide(place.extent, place.crop_size)
    if scale.max() > 1 and Homography(warp.matrix).stretch_range[0] < 1:  # it would show what the warp has lost
        return program, place
    matrix = ScaleShift(scale, -scale * place.crop[:2] - (x1, y1)).matrices() @ warp.matrix
    size = [x2 - x1, y2 - y1]
    steps = (*program.steps[:-1], warp._replace(matrix=matrix, size=size))
    return program._replace(steps=steps), place._replace(crop=[0, 0, *size], extent=size, offset=place.visible[:2])


def _order(pixels: Array) -> Literal["C", "K"]:
    """OpenCV needs 8 bits interleaved, and deep images keep their bands apart."""
    return "K" if pixels.dtype == np.float32 else "C"


def _recoloured(pixels: Array, function: str, values: Sequence[float]) -> Array:
    if pixels.dtype == np.uint8:
        return np.asarray(getattr(colour_ops, function)(pixels, *values))
    if (result := deep_ops.colour_op(pixels, function, list(values))) is None:
        raise BadSampleError(f"it is no grey or RGB image of 8 bits, which a transform needs for its step {function}")
    return result


def _blended(ours: Array, theirs: Array, share: float) -> Array:
    if ours.dtype == theirs.dtype == np.uint8:
        return np.atleast_3d(cv2.addWeighted(_alike(ours, theirs), 1 - share, _alike(theirs, ours), share, 0))
    return np.asarray(ours * np.float32(1 - share) + theirs * np.float32(share))


def _alike(pixels: Array, other: Array) -> Array:
    """`pixels` with the channels and the dtype that `other` needs too."""
    channels, dtype = max(pixels.shape[2], other.shape[-1]), np.result_type(pixels, other)
    if (channels, dtype) == (pixels.shape[2], pixels.dtype):
        return pixels
    return np.array(np.broadcast_to(pixels, (*pixels.shape[:2], channels)), dtype, order="C")


def _writable(pixels: Array, other: Array) -> Array:
    """The same, in memory of the renderer's own."""
    pixels = _alike(pixels, other)
    return pixels if pixels.flags.owndata else pixels.copy(_order(pixels))


def _fill(canvas: Array, place: Placement, value_of: Callable[[int], Array | int]) -> None:
    """Paints all that the picture will not cover."""
    _around(canvas, place.visible, value_of(place.fill))
    for *rectangle, level in place.frames:
        within(canvas, rectangle)[...] = value_of(level)


def _around(image: Array, rectangle: list[int], value: Array | int) -> None:
    x1, y1, x2, y2 = rectangle
    for strip in (image[:y1], image[y2:], image[y1:y2, :x1], image[y1:y2, x2:]):
        if strip.size:
            strip[...] = value
