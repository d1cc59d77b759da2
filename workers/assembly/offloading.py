"""Prepares a shard's images for the trainer's device, in place of painting them."""

import os
from collections.abc import Sequence
from itertools import accumulate, count, groupby
from typing import Any

import numpy as np

from prefetch.config.sections import Output
from prefetch.ipc.serialize import Memory
from prefetch.shard.unfinished import BOTH_TRACKS, RESIZED, WARPED, ZERO, Layer, Offload, Tiles, Unfinished
from prefetch.system.arrays import Array, crc32
from prefetch.workers.assembly.drafting import Drafter
from prefetch.workers.assembly.reading import TableReader
from prefetch.workers.pixels import small
from prefetch.workers.pixels.decode import Encoded
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.pixels.program import Program, places
from prefetch.workers.pixels.sketching import Sketch, Sketcher, coloured
from prefetch.workers.pixels.writer import PixelWriter

_START, _PIXEL_STRIDE = map(Layer._fields.index, ("start", "pixel_stride"))


class Offloader:
    def __init__(
        self,
        output: Output,
        normalization: tuple[list[float], list[float]],
        drafter: Drafter,
        reader: TableReader,
        sound_files: memoryview,
        key: int,
    ) -> None:
        """`sound_files` has a mark for each JPEG that a worker has decoded without fault. `key` is the stream's."""
        self._output, self._normalization, self._drafter, self._reader = output, normalization, drafter, reader
        self._sound_files, self._key, self._recorder = sound_files.cast("I"), key, reader.recorder
        self._blank = PixelWriter(output, *normalization).blank
        levels = PixelWriter(Output("uint8", "HWC"), [0] * 3, [1 / 255] * 3)
        levels.blank = self._blank
        self._renderer = drafter.renderer.writing_with(levels)

    def _jpeg_of(self, program: Program) -> bytes | None:
        """A GPU's decoder does not notice damage. So a worker decodes each file once, at the smallest size."""
        picture = program.picture
        if not (isinstance(picture, Encoded) and picture.plain and picture.plain.is_usual):
            return None
        entry = (self._key + program.sample) % len(self._sound_files)
        mark = crc32(picture.data, program.sample) | 1
        if self._sound_files[entry] != mark:
            self._reader.at("decode", program.sample)
            picture.pixels(8)
            self._recorder.at("write", "")
            if any(note.startswith(self._reader.describe(program.sample)) for note in self._recorder.notes):
                return None  # decoders differ on a doubtful file
            self._sound_files[entry] = mark
        return picture.data

    def unfinished(
        self, wanted: Sequence[tuple[Draft, str | None, tuple[int, ...]]], level: Offload, at_once: int, memory: Memory
    ) -> list[Unfinished]:
        """For each draft, the name of a map or None, and the shape of the result. `at_once` rows share kept results."""
        sketcher = Sketcher(self._renderer, self._blank.tolist(), self._jpeg_of if level == "decode" else None)
        stacks: list[tuple[Draft, str | None, int]] = []
        tables = []
        for draft, name, _ in wanted:
            if level == "normalize" or small.are_small_and_alike(draft.geometry):
                stacks.append((draft, name, sketcher.tile_bytes))
                tables.append(self._table(draft, self._stacked(draft, sketcher)))
            else:
                tables.append(self._table(draft, self._sketched(draft, name, sketcher)))

        pixels = memory.empty((sketcher.tile_bytes,), np.uint8)
        jobs = {group: list(own) for group, own in groupby(sorted(sketcher.jobs), lambda job: job.row // at_once)}
        for first in range(0, len(wanted[0][0]), at_once):
            for draft, name, start in stacks:
                width, height = draft.geometry.size.max(axis=0).tolist()
                stack = pixels[start : start + len(draft) * height * width * 3].reshape(-1, height, width, 3)
                rows = slice(first, first + at_once)
                self._renderer.write_images(
                    draft if at_once >= len(draft) else draft[np.arange(len(draft))[rows]], name, stack[rows]
                )
            for _, start, (width, height), make in jobs.get(first // at_once, ()):
                pixels[start : start + 3 * width * height].reshape(height, width, 3)[...] = make()
            self._renderer.kept.clear()

        ends = list(accumulate(len(data) for _, data in sketcher.jpegs))
        jpegs = memory.empty((ends[-1] if ends else 0,), np.uint8)
        for (_, data), end in zip(sketcher.jpegs, ends, strict=True):
            jpegs.data[end - len(data) : end] = data
        names = [os.path.basename(self._reader.describe(sample)) for sample, _ in sketcher.jpegs]  # as on any machine
        tiles = Tiles(pixels, jpegs, ends, names)
        for layers, _ in tables:
            layers[..., _START] += len(pixels) * (layers[..., _PIXEL_STRIDE] == 1)
        self._count(sketcher, level, Layer(*np.concatenate([layers for layers, _ in tables], axis=1).T))
        form = self._output.dtype, self._output.layout, self._output.channels
        return [
            Unfinished(tiles, *table, shape, *form, *self._normalization)
            for table, (_, _, shape) in zip(tables, wanted, strict=True)
        ]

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
        erased = [0 if self._output.dtype == "uint8" else ZERO]
        rows = [
            [
                *(one for one in sketch.layers if one.x1 < one.x2 and one.y1 < one.y2),
                *(coloured(b.rectangle, erased) for b in blanks),
            ]
            for sketch, blanks in zip(sketches, draft.erased, strict=True)
        ]
        most = max([1, *map(len, rows)])
        values = (value for own in rows for layer in (*own, *[Layer()] * (most - len(own))) for value in layer)
        layers = np.fromiter(values, np.float64).reshape(len(rows), most, len(Layer._fields))
        return layers, np.array([sketch.share or 0 for sketch in sketches], np.float32)

    def _count(self, sketcher: Sketcher, level: Offload, layers: Any) -> None:
        """Each field of `layers` has a row for each layer, and a column for each sample."""
        counts, samples = self._recorder.counts, layers.kind.shape[1]
        is_resampled = (layers.kind == WARPED) | (abs(layers.xx) != 1) | (abs(layers.yy) != 1)
        counts.update({f"offload.{level}": samples, "device.normalize": samples})
        counts["device.resize"] = int(is_resampled.any(axis=0).sum())
        counts["device.decode"] = int((layers.pixel_stride == 1).any(axis=0).sum())
        counts.update({f"kept.{what}": number for what, number in sketcher.kept.items()})
