"""Runs programs fast. It decodes only what shows, and its last step writes straight into the output."""

from collections.abc import Callable

import numpy as np

from prefetch.shard.geometry import NEAREST
from prefetch.system.arrays import Array
from prefetch.workers.pixels import small, tones
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.pixels.program import Blank, Paste, Picture, Place, Plane, Program, Step, Tone, places, within
from prefetch.workers.pixels.resample import flipped, resized
from prefetch.workers.pixels.scratch import Scratch
from prefetch.workers.pixels.writer import PixelWriter

# `Picture.pixels`, after the sample's place in the source. The caller passes it in, to time it and to name the sample.
Decode = Callable[[int, Picture, int, int | None], Array]


class Renderer:
    """Wherever a method takes `name`, it renders the map of that name or, for None, the image."""

    def __init__(self, decode: Decode, writer: PixelWriter) -> None:
        self._decode, self._writer, self._scratch = decode, writer, Scratch()

    def run(self, program: Program, name: str | None = None) -> Array:
        """(H, W, C). Never write to it, since it may be the source's own memory."""
        plane, steps = program.plane(name), program.steps
        if not steps:
            return self._decode(program.sample, plane.picture, 1, None).view()
        earlier, step = program._replace(steps=steps[:-1]), steps[-1]
        if isinstance(step, Place):
            return self._canvas(earlier, name, step.for_plane(plane))
        return self._changed(self.run(earlier, name), step, plane, name)

    def _input(self, program: Program, name: str | None, place: Place) -> tuple[Array, int]:
        """The result of `program` as far as `place` needs it, and by how much it is reduced."""
        if program.steps:
            return self.run(program, name), 1
        picture = program.plane(name).picture
        reduction = place.reduction(picture)
        return self._decode(program.sample, picture, reduction, place.crop[3]).view(), reduction

    def _canvas(self, program: Program, name: str | None, place: Place) -> Array:
        pixels, reduction = self._input(program, name, place)
        if not place.is_blank:
            pixels = flipped(resized(pixels, reduction, place, self._scratch), place.flip)
        if place.visible == [0, 0, *place.size]:
            return pixels
        canvas = np.empty((place.size[1], place.size[0], pixels.shape[2]), pixels.dtype)
        _fill(canvas, place, lambda level: level)
        if not place.is_blank:
            within(canvas, place.visible)[...] = pixels
        return canvas

    def _changed(self, pixels: Array, step: Step, plane: Plane, name: str | None) -> Array:
        match step:
            case Tone(function, values) if plane.kind == "image":
                pixels = getattr(tones, function)(pixels, *values)
            case Blank(rectangle) if plane.kind == "image":
                pixels = _writable(pixels, self._writer.blank)
                within(pixels, rectangle)[...] = self._writer.blank
            case Paste(other, rectangle):
                patch = self.run(other, name)
                pixels = _writable(pixels, patch)
                within(pixels, rectangle)[...] = patch
        return pixels

    def write_images(self, draft: Draft, name: str | None, images: Array) -> None:
        """Fills every byte of `images`, an (N, H, W, C) view."""
        if name is None and small.can_gather(draft):
            stack = small.gathered(self._stack(draft), draft.geometry, self._scratch)
            small.write_stack(stack, self._writer, images, self._scratch)
        elif small.are_small_and_alike(draft.geometry):
            canvases = [self._canvas(draft.program(row), name, one) for row, one in enumerate(places(draft.geometry))]
            small.write_stack(small.stacked(canvases), self._writer, images, self._scratch)
        else:
            for row, place in enumerate(places(draft.geometry)):
                self._write_image(draft.program(row), name, place, images[row])
        for image, erased in zip(images, draft.erased, strict=True) if any(draft.erased) else ():
            for blank in erased:
                within(image, blank.rectangle)[...] = 0

    def _stack(self, draft: Draft) -> Array:
        if isinstance(draft.pictures, np.ndarray):
            return draft.pictures
        return small.stacked([self.run(draft.program(row)) for row in range(len(draft))])

    def _write_image(self, program: Program, name: str | None, place: Place, image: Array) -> None:
        writer, (width, height) = self._writer, place.size
        pixels, reduction = self._input(program, name, place)
        _fill(image[:height, :width], place, writer.levels.__getitem__)
        _around(image, [0, 0, width, height], 0)
        if writer.is_float_planes and _only_enlarges(place):
            writer.write_enlarged(within(pixels, place.crop), place.flip, within(image, place.visible))
        elif not place.is_blank:
            writer.write(resized(pixels, reduction, place, self._scratch), place.flip, within(image, place.visible))

    def write_map(self, draft: Draft, name: str, maps: Array) -> None:
        """Fills every byte of `maps`, (N, H, W), with labels or values."""
        for row, place in enumerate(places(draft.geometry)):
            plane, (width, height) = draft.maps[row][name], place.size
            maps[row, :height, :width] = self._canvas(draft.program(row), name, place.for_plane(plane))[..., 0]
            _around(maps[row], [0, 0, width, height], plane.fill)


def _only_enlarges(place: Place) -> bool:
    """Small canvases are left out, so that they round the same alone as in a stack."""
    (width, height), (crop_width, crop_height) = place.extent, place.crop_size
    grows = width > crop_width and height > crop_height and place.size[0] * place.size[1] > small.LARGEST
    return grows and place.interpolation != NEAREST and place.shown == [0, 0, width, height]


def _writable(pixels: Array, other: Array) -> Array:
    """`pixels` in memory of the renderer's own, with the channels and the dtype that `other` needs too."""
    channels, dtype = max(pixels.shape[2], other.shape[-1]), np.result_type(pixels, other)
    if pixels.flags.owndata and (channels, dtype) == (pixels.shape[2], pixels.dtype):
        return pixels
    return np.array(np.broadcast_to(pixels, (*pixels.shape[:2], channels)), dtype, order="C")


def _fill(canvas: Array, place: Place, value_of: Callable[[int], Array | int]) -> None:
    """Paints all that the picture will not cover."""
    _around(canvas, place.visible, value_of(place.fill))
    for *rectangle, level in place.frames:
        within(canvas, rectangle)[...] = value_of(level)


def _around(image: Array, rectangle: list[int], value: Array | int) -> None:
    x1, y1, x2, y2 = rectangle
    for strip in (image[:y1], image[y2:], image[y1:y2, :x1], image[y1:y2, x2:]):
        if strip.size:
            strip[...] = value
