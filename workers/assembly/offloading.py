"""Prepares a shard's images for the trainer's device, in place of painting them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, count, groupby
from typing import Any, NamedTuple

import numpy as np

from prefetch.ipc.serialize import Memory
from prefetch.shard.unfinished import BOTH_TRACKS, RESIZED, WARPED, ZERO, Layer, Offload, Tiles, Unfinished
from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError
from prefetch.workers.pixels import small
from prefetch.workers.pixels.decode import Encoded
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.pixels.jpeg import PlainJpeg
from prefetch.workers.pixels.program import Program, places
from prefetch.workers.pixels.render import Renderer
from prefetch.workers.pixels.sketching import Sketch, Sketcher, coloured
from prefetch.workers.pixels.writer import PixelWriter
from prefetch.workers.recorder import Recorder
from prefetch.workers.storage.checked_jpegs import CheckedJpegs

_START, _PIXEL_STRIDE = map(Layer._fields.index, ("start", "pixel_stride"))


class ImageStack(NamedTuple):
    """One array of images that the device is to make."""

    draft: Draft
    name: str | None  # of a map, or None for the images themselves
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Offloader:
    level: Offload
    writer: PixelWriter  # the stream's, whose work the device takes over
    checked_jpegs: CheckedJpegs
    recorder: Recorder
    adds_reference: bool = False  # whether the worker also finishes the images, to check the device

    def _jpeg_of(self, program: Program) -> bytes | None:
        """A GPU's decoder does not notice damage. So a worker decodes each file once, at the smallest size."""
        image, sample = getattr(program.picture, "encoded", program.picture), program.sample  # `convert` wraps it
        if (
            not (isinstance(image, Encoded) and image.plain and image.plain.is_usual)
            or image.header.orientation != 1  # torchcodec applies it, even where the stream does not
        ):
            return None
        if not self.checked_jpegs.has(image.data):
            times_warned, is_whole = self.recorder.times_warned, False
            with self.recorder.working_on("decode", sample), suppress(BadSampleError):
                is_whole = image.decoded(8) is not None
            if not is_whole or self.recorder.times_warned > times_warned:
                return None  # decoders differ on a doubtful file, so the worker deals with it
            self.checked_jpegs.add(image.data)
        return image.data

    def prepare(
        self, wanted: Sequence[ImageStack], renderer: Renderer, at_once: int, memory: Memory
    ) -> list[Unfinished]:
        """So many rows `at_once` share the images that are kept for views and partners."""
        has_band_numbers = not isinstance(self.writer.output.channels, str)
        if has_band_numbers or any(stack.draft.has_deep_images(stack.name) for stack in wanted):
            return [self._finished(stack, renderer, at_once, memory) for stack in wanted]
        unfinished = self._unfinished(wanted, renderer.writing_with(self.writer.of_plain_levels), at_once, memory)
        if self.adds_reference:
            for images, stack in zip(unfinished, wanted, strict=True):
                images.reference = self._reference(stack, renderer, at_once, memory)
                images.sizes = np.array(stack.draft.geometry.size)
        return unfinished

    def _finished(self, stack: ImageStack, renderer: Renderer, at_once: int, memory: Memory) -> Unfinished:
        """The device paints only RGB of 8 bits. Of other images it gets the result, to put into the trainer's form."""
        counts, nothing = self.recorder.counts, np.empty(0, np.uint8)
        counts[f"offload.{self.level}"] = counts["kept.deep images and band numbers"] = len(stack.draft)
        images = self._images(
            Tiles(nothing, nothing, [], []), self._table(stack.draft.sliced(slice(0)), []), stack.shape
        )
        images.reference = self._reference(stack, renderer, at_once, memory)
        images.sizes, images.has_layers = np.array(stack.draft.geometry.size), False
        return images

    def _images(self, tiles: Tiles, table: tuple[Array, Array], shape: tuple[int, ...]) -> Unfinished:
        output, (mean, deviation) = self.writer.output, self.writer.normalization
        return Unfinished(tiles, *table, shape, output.dtype, output.layout, str(output.channels), mean, deviation)

    def _reference(self, stack: ImageStack, renderer: Renderer, at_once: int, memory: Memory) -> Array:
        """What the stream gives without `offload`."""
        images = memory.empty(stack.shape, self.writer.output.dtype)
        interleaved = images.transpose(0, 2, 3, 1) if self.writer.output.layout == "CHW" else images
        for first in range(0, len(images), at_once):
            rows = slice(first, first + at_once)
            renderer.write_images(stack.draft.sliced(rows), stack.name, interleaved[rows])
            renderer.forget_memoized()
        return images

    def _unfinished(
        self, wanted: Sequence[ImageStack], renderer: Renderer, at_once: int, memory: Memory
    ) -> list[Unfinished]:
        level = self.level
        sketcher = Sketcher(renderer, self.writer.blank.tolist(), self._jpeg_of if level == "decode" else None)
        stacks: list[tuple[Draft, str | None, int]] = []
        tables = []
        for draft, name, _ in wanted:
            if level == "normalize" or small.are_small_and_alike(draft.geometry):
                stacks.append((draft, name, sketcher.tile_bytes))
                tables.append(self._table(draft, self._stacked(draft, sketcher)))
            else:
                tables.append(self._table(draft, self._sketched(draft, name, sketcher)))

        pixels = memory.empty((sketcher.tile_bytes,), np.uint8)
        jobs = {
            group: list(group_jobs)
            for group, group_jobs in groupby(sorted(sketcher.jobs), lambda job: job.row // at_once)
        }
        for first in range(0, len(wanted[0][0]), at_once):
            for draft, name, start in stacks:
                width, height = draft.geometry.size.max(axis=0).tolist()
                stack = pixels[start : start + len(draft) * height * width * 3].reshape(-1, height, width, 3)
                rows = slice(first, first + at_once)
                renderer.write_images(draft.sliced(rows), name, stack[rows])
            for _, start, (width, height), make in jobs.get(first // at_once, ()):
                pixels[start : start + 3 * width * height].reshape(height, width, 3)[...] = make()
            renderer.forget_memoized()

        ends = list(accumulate(len(data) for _, data in sketcher.jpegs))
        jpegs = memory.empty((ends[-1] if ends else 0,), np.uint8)
        for (_, data), end in zip(sketcher.jpegs, ends, strict=True):
            jpegs.data[end - len(data) : end] = data
        tiles = Tiles(pixels, jpegs, ends, [_size_of(data) for _, data in sketcher.jpegs])
        for layers, _ in tables:
            layers[..., _START] += len(pixels) * (layers[..., _PIXEL_STRIDE] == 1)
        self._count(sketcher, level, Layer(*np.concatenate([layers for layers, _ in tables], axis=1).T))
        return [self._images(tiles, table, shape) for table, (_, _, shape) in zip(tables, wanted, strict=True)]

    def _sketched(self, draft: Draft, name: str | None, sketcher: Sketcher) -> list[Sketch]:
        sketches = []
        for row, place in enumerate(places(draft.geometry)):
            sketcher.row = row
            sketches.append(sketcher.placed(draft.program(row), place, name))
        return sketches

    def _stacked(self, draft: Draft, sketcher: Sketcher) -> list[Sketch]:
        """The worker paints the whole canvases, as one padded stack."""
        sizes = draft.geometry.size
        (width, height), start = sizes.max(axis=0, initial=0).tolist(), sketcher.tile_bytes
        sketcher.tile_bytes += len(draft) * height * width * 3
        return [
            Sketch([Layer(RESIZED, BOTH_TRACKS, 0, 0, *size, 0, 0, 0, at, *size, 3, 3 * width)])  # type: ignore[call-arg]
            for at, size in zip(count(start, height * width * 3), sizes.tolist())
        ]

    def _table(self, draft: Draft, sketches: list[Sketch]) -> tuple[Array, Array]:
        erased = [0 if self.writer.output.dtype == "uint8" else ZERO]
        rows = [
            [
                *(one for one in sketch.layers if one.x1 < one.x2 and one.y1 < one.y2),
                *(coloured(b.rectangle, erased) for b in blanks),
            ]
            for sketch, blanks in zip(sketches, draft.erased, strict=True)
        ]
        most = max([1, *map(len, rows)])
        values = (value for row in rows for layer in (*row, *[Layer()] * (most - len(row))) for value in layer)
        layers = np.fromiter(values, np.float64).reshape(len(rows), most, len(Layer._fields))
        return layers, np.array([sketch.share or 0 for sketch in sketches], np.float32)

    def _count(self, sketcher: Sketcher, level: Offload, layers: Any) -> None:
        """Each field of `layers` has a row for each layer, and a column for each sample."""
        counts, samples = self.recorder.counts, layers.kind.shape[1]
        is_resampled = (layers.kind == WARPED) | (abs(layers.xx) != 1) | (abs(layers.yy) != 1)
        counts.update({f"offload.{level}": samples, "device.normalize": samples})
        counts["device.resize"] = int(is_resampled.any(axis=0).sum())
        counts["device.decode"] = int((layers.pixel_stride == 1).any(axis=0).sum())
        counts.update({f"kept.{what}": number for what, number in sketcher.kept.items()})


def _size_of(data: bytes) -> tuple[int, int]:
    jpeg = PlainJpeg.of(data)
    assert jpeg
    return jpeg.size
