"""Fits a preset's stream to images that are more than grey or RGB of 8 bits."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from prefetch.config.loading import load_config
from prefetch.system.inputs import Surroundings
from prefetch.workers.indexing.build import scan_stream
from prefetch.workers.indexing.image_survey import seen_images
from prefetch.workers.pixels.levels import BandRanges, ImageForm
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.base import source_of
from prefetch.workers.transforms.chain import all_within

Settings = dict[str, Any]


@dataclass(frozen=True)
class ImageKeys:
    channels: str | list[int]
    value_range: list[float] | None
    remark: str

    @classmethod
    def of(cls, source: Settings) -> "ImageKeys | None":
        """None if a look at the source shows no need for them."""
        stream = _loaded({"source": source})
        table = scan_stream("train", stream, Surroundings.here(), Recorder()).table
        seen = list(seen_images(source_of(stream), table, ImageForm(), Recorder()))
        deep = [one for one in seen if not one.is_plain]
        if 2 * len(deep) <= len(seen):
            return None
        counts = sorted({one.band_count for one in deep})
        ranges = np.array([BandRanges.of(one.extremes, one.declared.no_data).overall() for one in deep])
        low, high = float(ranges.min(axis=0)[0]), float(ranges.max(axis=0)[1])
        channels: str | list[int] = list(range(counts[0]))
        if not any(one.declared.has_other_pages for one in deep):
            if set(counts) <= {1, 3}:
                channels = "gray" if counts == [1] else "RGB"
            elif len(counts) == 1:
                channels = "all"
        has_8_bits = any(one.extremes.dtype == np.uint8 for one in seen)
        value_range = (
            [_outwards(low, math.floor), _outwards(high, math.ceil)] if low < high and not has_8_bits else None
        )
        remark = (
            f"The images have {' or '.join(map(str, counts))} band{'s' * (counts != [1])} of "
            f"{deep[0].extremes.dtype.name}. The values of {len(deep)} of them run from {low:g} to {high:g}."
        )
        return cls(channels, value_range, remark)

    def fitted(self, stream: Settings) -> Settings:
        output = {key: value for key, value in stream.get("output", {}).items() if key != "dtype"}
        fitted = _with_steps_for_any_depth(stream) | {
            "source": stream["source"] | ({"value_range": list(self.value_range)} if self.value_range else {}),
            "output": output | {"channels": self.channels, "normalize": "dataset"},
        }
        if "views" in stream:
            fitted["views"] = {name: _with_steps_for_any_depth(view) for name, view in stream["views"].items()}
        return fitted


def _loaded(stream: Settings) -> Any:
    return load_config({"streams": {"train": stream | {"batch_size": 1}}}).streams["train"]


def _outwards(value: float, rounding: Any) -> float:
    """A whole number as it is, and any other with three digits."""
    if value.is_integer():
        return int(value)
    digits = 2 - math.floor(math.log10(abs(value)))
    return float(f"{rounding(value * 10**digits) / 10**digits:.4g}")


def _with_steps_for_any_depth(section: Settings) -> Settings:
    steps = []
    for step in section.get("transforms", ()):
        if step["type"] == "color_jitter":
            step = {key: value for key, value in step.items() if key not in ("hue", "saturation")}
        loaded = _loaded({"source": {"type": "folder", "path": "."}, "transforms": [step]})
        steps += [step] * (not any(one.needs_8_bits for one in all_within(loaded.transforms)))
    return section | ({"transforms": steps} if "transforms" in section else {})
