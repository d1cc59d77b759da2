"""The last step of every picture: channels, normalisation, dtype and layout, straight into the destination."""

from functools import cached_property

import cv2
import numpy as np

from prefetch.config.sections import Output
from prefetch.errors import ConfigError
from prefetch.system.arrays import Array
from prefetch.workers.pixels import deep_ops
from prefetch.workers.pixels.resample import flipped
from prefetch.workers.pixels.scratch import Scratch

_NARROW = 64  # OpenCV rounds the last bit differently in rows too short for its vector code


class PixelWriter:
    """Writes `level * gain + bias`. Every destination is an (h, w, C) view, whatever the layout in memory."""

    def __init__(self, output: Output, mean: list[float], deviation: list[float]) -> None:
        gain, bias = 1 / (255 * np.array(deviation)), -np.array(mean) / deviation
        output = output.with_band_count(len(mean))
        self.output, self.normalization = output, (mean, deviation)
        self._gain, self._bias, self.scratch = gain.tolist(), bias.tolist(), Scratch()
        with np.errstate(over="ignore"):  # a deep image may never come near white
            self.levels = (np.arange(256)[:, None] * gain + bias).astype(output.dtype)  # (256, C): what each becomes
        for channel in range(len(gain)) if output.dtype == "float32" else ():  # to the last bit what a plane gets
            self._to_float(np.arange(256, dtype=np.uint8)[None], channel, row := np.empty((1, 256), np.float32))
            self.levels[:, channel] = row
        blank = np.rint(-bias / gain).clip(0, 255).astype(np.uint8)
        self.blank = blank[::-1] if output.channels == "BGR" else blank  # the RGB or grey that comes nearest to 0
        self.deep_blank = (-bias / gain).astype(np.float32)[:: -1 if output.channels == "BGR" else 1]
        self._deep_gain, self._deep_bias = gain.astype(np.float32), bias.astype(np.float32)
        self._is_as_stored = output.normalize == "none" and output.dtype != "uint8"
        # OpenCV looks float16 up as the integers of the same bits.
        self._bits = np.uint16 if output.dtype == "float16" else np.dtype(output.dtype)
        self.is_float_planes = output.dtype == "float32" and output.layout == "CHW"

    @cached_property
    def of_plain_levels(self) -> "PixelWriter":
        """One that writes uint8 RGB, for a device to normalise. It erases to the same colour."""
        writer = PixelWriter(Output("uint8", "HWC"), [0] * 3, [1 / 255] * 3)
        writer.blank = self.blank
        return writer

    def planes(self, pixels: Array) -> list[Array]:
        """An (h, w, C) picture as one (h, w) plane for each channel of the output."""
        if pixels.shape[2] == 1:
            return [pixels[..., 0]] * self.output.channel_count
        planes = list(self.scratch.get("planes", (3, *pixels.shape[:2])))
        if self.output.channel_count == 1:
            return [cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY, dst=planes[0])]
        cv2.split(pixels, planes)
        return planes[::-1] if self.output.channels == "BGR" else planes

    def _to_float(self, plane: Array, channel: int, out: Array) -> None:
        if plane.shape[1] < _NARROW:
            out[...] = self.levels[:, channel][plane]
        else:
            cv2.addWeighted(plane, self._gain[channel], plane, 0, self._bias[channel], dst=out, dtype=cv2.CV_32F)

    def write_plane(self, plane: Array, channel: int, out: Array) -> None:
        """`plane` and `out` are two-dimensional, with contiguous rows."""
        if self.output.dtype == "float32":
            self._to_float(plane, channel, out)
        elif self.output.dtype == "uint8":
            out[...] = plane
        else:
            cv2.LUT(plane, self.levels[:, channel].copy().view(self._bits), dst=out.view(self._bits))

    def write(self, pixels: Array, flip: list[bool], out: Array) -> None:
        is_planar_copy = (self.output.dtype, self.output.layout, pixels.shape[2], out.shape[2]) == (
            "uint8",
            "CHW",
            3,
            3,
        )
        if is_planar_copy:
            planes = list(out.transpose(2, 0, 1))[:: -1 if self.output.channels == "BGR" else 1]
            cv2.split(flipped(pixels, flip, self.scratch.get("flipped", pixels.shape)), planes)
        elif self.output.layout == "CHW" or self.output.channel_count == 1:
            for channel, plane in enumerate(self.planes(pixels)):
                plane = flipped(plane, flip, self.scratch.get("flipped", plane.shape))
                self.write_plane(plane, channel, out[..., channel])
        else:
            self._write_interleaved(pixels, flip, out)

    def _write_interleaved(self, pixels: Array, flip: list[bool], out: Array) -> None:
        pixels = flipped(pixels, flip, self.scratch.get("flipped", pixels.shape))
        if pixels.shape[2] == 1 or self.output.channels == "BGR":
            code = cv2.COLOR_GRAY2RGB if pixels.shape[2] == 1 else cv2.COLOR_RGB2BGR
            pixels = cv2.cvtColor(pixels, code, dst=self.scratch.get("planes", out.shape))
        if self.output.dtype == "uint8":
            out[...] = pixels
        else:
            cv2.LUT(pixels, self.levels[None].view(self._bits), dst=out.view(self._bits))

    def write_enlarged(self, pixels: Array, flip: list[bool], out: Array) -> None:
        """Normalises while the picture is still small, and lets the resize do the writing. Needs float planes."""
        floats = self.scratch.get("floats", pixels.shape[:2], np.float32)
        for channel, plane in enumerate(self.planes(pixels)):
            self._to_float(flipped(plane, flip, self.scratch.get("flipped", plane.shape)), channel, floats)
            cv2.resize(floats, out.shape[1::-1], dst=out[..., channel])

    def write_deep(self, levels: Array, out: Array, no_data: float | None = None) -> None:
        """Takes (..., C) float32. A missing pixel becomes 0, unless it is to arrive as it was stored, as `no_data`."""
        if levels.shape[-1] == 3 and out.shape[-1] == 1:
            levels = deep_ops.grey(levels)
        elif self.output.channels == "BGR":
            levels = levels[..., ::-1]
        values = out if out.dtype == np.float32 else np.empty_like(out, np.float32)
        values[...] = levels  # first, since arithmetic on a flipped or cropped view is slower than a copy
        if self.output.normalize != "none":
            values *= self._deep_gain
            values += self._deep_bias
        if not self._is_as_stored:
            if deep_ops.has_missing(values):
                values[~np.isfinite(values)] = 0
        elif no_data is not None:
            values[np.isnan(values)] = no_data
        if out.dtype == np.uint8:
            out[...] = np.rint(values).clip(0, 255)
        elif values is not out:
            self._write_halves(values, out)

    def _write_halves(self, values: Array, out: Array) -> None:
        try:
            with np.errstate(over="raise"):
                out[...] = values
        except FloatingPointError:
            largest = abs(values[np.isfinite(values)]).max()
            raise ConfigError(
                f"An image reaches {largest:g}, which is too large for output.dtype: float16. Use float32, set "
                "value_range on the source, or use normalize: dataset."
            ) from None
