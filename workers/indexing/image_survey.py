"""Looks at a few of a stream's images, so that settings which would lose data are refused when the Loader is made.

What it does not see is held to the same rules when its turn comes, by the stream's `ImageForm`.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from prefetch.config.sections import Normalize, Output
from prefetch.config.streams import Stream
from prefetch.errors import ConfigError
from prefetch.system.arrays import Array
from prefetch.system.object_storage import is_url
from prefetch.workers.faults import BadSampleError, SampleFailure
from prefetch.workers.index.table import Table
from prefetch.workers.pixels.header import Declared
from prefetch.workers.pixels.levels import BandRanges, ImageForm
from prefetch.workers.reading.base import Reader, Storage
from prefetch.workers.reading.opening import open_source
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.base import BuiltInSource, source_of
from prefetch.workers.sources.python import PythonSource
from prefetch.workers.transforms.chain import all_within, before_materialize

_ALWAYS_8_BITS = (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".bmp", ".gif")
_SAMPLES = 64  # of each source, once one is deep
_TRIED = 8  # loose files of each source, to find a deep one. Of any other source, only the first is.
_MOST_VALUES = 50_000_000  # after which no further image of a source is decoded
_LEAST_SPAN = 1 / 4  # of what the output is made for, that the images have to fill
_IMAGENET_DEVIATION = 0.225


class SeenImage(NamedTuple):
    location: str
    extremes: Array  # (1, 2, C) in the stored dtype: the lowest and the highest number of each band
    declared: Declared
    form: ImageForm  # with the settings of its source

    @property
    def band_count(self) -> int:
        return int(self.extremes.shape[2])

    @property
    def stored_range(self) -> tuple[float, float] | None:
        return self.form.stored_range(self.extremes.dtype, self.declared)

    @property
    def is_plain(self) -> bool:
        return self.extremes.dtype == np.uint8 and self.band_count in (1, 3) and not self.declared.has_other_pages


class ImageSurvey(NamedTuple):
    form: ImageForm
    output: Output  # with band numbers in place of `all`
    is_deep: bool = False  # whether an image was seen to be more than grey or RGB of 8 bits


def wanted_form(output: Output) -> ImageForm:
    """Its bands, and no demands on the range."""
    return ImageForm(None if isinstance(output.channels, str) else output.channels, output.channels == "all")


def survey_images(stream: Stream, table: Table, recorder: Recorder) -> ImageSurvey:
    output, form = stream.output, wanted_form(stream.output)
    seen = list(seen_images(source_of(stream), table, form, recorder))
    if form.takes_all:
        if not seen:
            raise ConfigError("output.channels: all counts the bands of the first images, and none can be read.")
        counts = [one.band_count for one in seen]
        is_grey_and_rgb = all(one.is_plain for one in seen)
        try:
            output = output.with_band_count(max(counts) if is_grey_and_rgb else max(sorted(counts), key=counts.count))
        except ValueError as error:
            raise ConfigError(f"output: {error}.") from None
        form = replace(form, bands=wanted_form(output).bands)
    is_deep = any(not one.is_plain or one.form.value_range for one in seen)
    needs_range, least_span = _demands(output)
    form = replace(
        form,
        # A cache of `materialize` is shared between outputs, unless its images are known to be deep.
        rounds=output.dtype == "uint8" and (is_deep or before_materialize(stream.transforms) is None),
        needs_range=needs_range,
        least_span=least_span,
        has_range=not seen or any(one.stored_range for one in seen),
    )
    usable = _usable(seen, form)
    if any(one.extremes.dtype != np.uint8 for one in usable) and len(usable) == len(seen):
        form = replace(form, least_span=0)  # the set fills its range, so a single image of it may be dark
    _require_fitting_steps(stream, usable, form)
    _require_fitting_fills(stream, usable)
    return ImageSurvey(form, output, is_deep)


def _demands(output: Output) -> tuple[str, float]:
    """The setting that has to know black and white, if any, and the share of that range that it needs filled."""
    normalize = output.normalize
    if output.dtype == "uint8":
        return "output.dtype: uint8", _LEAST_SPAN
    if isinstance(normalize, Normalize) and normalize.divide:
        return "output.normalize", _LEAST_SPAN * min(normalize.divide / 255, 1)
    if isinstance(normalize, Normalize) or normalize == "imagenet":  # made for two deviations either way
        deviation = float(np.min(normalize.std or 1)) if isinstance(normalize, Normalize) else _IMAGENET_DEVIATION
        return "output.normalize", _LEAST_SPAN * min(4 * deviation, 1)
    return "", 0


def _usable(seen: list[SeenImage], form: ImageForm) -> list[SeenImage]:
    """With only the bands that the output takes. An odd one among them is left to be reported as a bad sample."""
    usable, problems = [], []
    for one in _with_shared_extremes(seen):
        own = replace(form, least_span=0, value_range=one.form.value_range, background=one.form.background)
        try:
            chosen = own.chosen_bands(one.extremes, one.declared)
            own.checked_range(chosen, one.declared)
            if one.stored_range and chosen.dtype != np.uint8:
                low, high = BandRanges.of(chosen, one.declared.no_data).overall()
                what = "its values, and those of the images like it,"
                replace(own, least_span=form.least_span).require_span(low, high, one.stored_range, what)
            usable.append(one._replace(extremes=chosen))
        except BadSampleError as error:
            problems.append(f"{one.location}: {error}.")
    if problems and len(problems) >= len(usable):
        raise ConfigError(problems[0])
    return usable


def _with_shared_extremes(seen: list[SeenImage]) -> Iterator[SeenImage]:
    """Images of one kind each get the range of all of them, so that a message about one holds for the set."""
    for one in seen:
        kind = one.extremes.dtype, one.band_count, one.form.value_range
        alike = [other for other in seen if (other.extremes.dtype, other.band_count, other.form.value_range) == kind]
        yield one._replace(extremes=np.concatenate([other.extremes for other in alike]))


def _require_fitting_steps(stream: Stream, seen: list[SeenImage], form: ImageForm) -> None:
    for one in seen:
        levels = replace(form, bands=None, takes_all=True, least_span=0, value_range=one.form.value_range).levels(
            one.extremes, one.declared._replace(has_other_pages=False)
        )
        if levels.dtype == np.uint8:
            continue
        for key, transform in stream.every_transform().items():
            for step in filter(None, (inner.needs_8_bits for inner in all_within([transform]))):
                remedy = "Remove it" + ", or set output.dtype: uint8" * (one.band_count in (1, 3) and not form.rounds)
                raise ConfigError(
                    f"{step} in {key} is only for grey and RGB images of 8 bits, and {one.location} has "
                    f"{one.band_count} band{'s' * (one.band_count > 1)} of {one.extremes.dtype.name}. {remedy}."
                )


def _require_fitting_fills(stream: Stream, seen: list[SeenImage]) -> None:
    """Images without a range are their own levels, so a grey of 114 would dwarf values from 0 to 1."""
    for one in (one for one in seen if not one.stored_range):
        low, high = BandRanges.of(one.extremes, one.declared.no_data).overall()
        for key, transform in stream.every_transform().items():
            for step in all_within([transform]):
                fill = np.max(getattr(step, "fill", None) or 0)
                if fill and low < high and fill - high > high - low:
                    raise ConfigError(
                        f"{step.__struct_config__.tag} in {key} has fill: {fill}, and the values of {one.location} and "
                        f"the images like it run only from {low:g} to {high:g}. Set value_range on the source, so that "
                        "a fill is a grey between its black and white, or set fill: 0."
                    )


def seen_images(source: BuiltInSource, table: Table, form: ImageForm, recorder: Recorder) -> Iterator[SeenImage]:
    """Nothing is read of a source that is sure to give grey or RGB of 8 bits, and to have them pass as they are."""
    if source.parts:
        for part, part_table in zip(source.parts.values(), table.parts, strict=True):
            yield from seen_images(part, part_table, source.image_form(form), recorder)
        return
    if isinstance(source, PythonSource) and not table.gives_samples:
        return
    form = source.image_form(replace(form, keeps_stored=True))
    indices = _spread(table)
    is_loose = table.root is not None and table.packs is None
    if form.keeps_8_bits:
        names = table.names_of(np.array(indices, np.int64))
        indices = [
            index for index, name in zip(indices, names, strict=True) if not name.lower().endswith(_ALWAYS_8_BITS)
        ]
        indices = [index for index in indices if not (is_loose and is_url(table.path(index)))]  # each costs a request
        if not indices or _is_costly_to_look_at(table):
            return
    reader = open_source(source, table, Storage(Recorder(), form=form))
    values, has_deep = 0, not form.keeps_8_bits
    for number, index in enumerate(indices):
        if values > _MOST_VALUES or (not has_deep and number >= (_TRIED if is_loose else 1)):
            break
        recorder.progress()
        if found := _seen(reader, index, form, source):
            yield found[0]
            values, has_deep = values + found[1], has_deep or not found[0].is_plain


def _is_costly_to_look_at(table: Table) -> bool:
    """Whether a whole pack would have to be downloaded or unpacked, which would hold up every start."""
    return table.packs is not None and any(is_url(pack.path) or pack.kind != "plain" for pack in table.packs.files)


def _spread(table: Table) -> list[int]:
    """The samples to look at, in an order that soon visits every region. Of packs, only the first is opened."""
    count = table.used_count
    if table.packs is not None and count:
        first = 0 if table.members is None else int(table.members[0])
        end = int(table.packs.bounds[table.packs.numbers(first) + 1])
        count = end if table.members is None else int(np.searchsorted(table.members, end))
    places = np.unique(np.linspace(0, count - 1, min(count, _SAMPLES)).astype(np.int64))
    chosen = places if table.members is None else table.members[places]
    stride = math.ceil(len(chosen) / _TRIED)
    return [index for start in range(stride) for index in chosen[start::stride].tolist()]


def _seen(reader: Reader, index: int, form: ImageForm, source: BuiltInSource) -> tuple[SeenImage, int] | None:
    """With the number of its values. None if it cannot be read."""
    sample = reader.sample(index)
    try:
        with reader.recorder.working_on("decode", sample):
            (image,) = reader.images(np.array([index]))
            if form.keeps_8_bits and not isinstance(image, np.ndarray) and not image.is_deep:
                return SeenImage(sample.location, np.zeros((1, 2, 3), np.uint8), Declared(), form), 0
            stored = image if isinstance(image, np.ndarray) else image.pixels()
    except SampleFailure as failure:  # it is reported when its turn comes, but the result must not depend on luck
        if isinstance(failure.error, OSError) and not source.user_code() and not failure.is_bad_sample(False):
            raise
        return None
    finally:
        reader.storage.end_shard()
    declared = getattr(image, "declared", Declared())
    low, high = BandRanges.of(stored, declared.no_data)
    extremes = np.where(low <= high, [low, high], np.nan if declared.no_data is None else declared.no_data)
    return SeenImage(sample.location, extremes[None].astype(stored.dtype), declared, form), stored.size
