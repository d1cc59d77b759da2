"""Builds the index: all that a worker knows about the streams before it reads a picture. It is made once a machine."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, reduce
from operator import or_
from typing import NamedTuple

import cv2
import psutil

from prefetch.config.normalization import Moments, normalization
from prefetch.config.parts import Part, TransformPart
from prefetch.config.sections import Output
from prefetch.config.streams import Config, Stream, View
from prefetch.errors import ConfigError
from prefetch.sampling.orders import Population
from prefetch.shard.stream_info import StreamInfo
from prefetch.system.inputs import LINK, Inputs, Stamp, Surroundings, digest
from prefetch.system.settings import stated
from prefetch.system.tracing import traced
from prefetch.system.user_code import UserCode
from prefetch.system.user_modules import import_afresh, may_differ_from_files
from prefetch.workers.faults import SampleFailure
from prefetch.workers.index.scan_log import ScanLog, summary
from prefetch.workers.index.table import Table
from prefetch.workers.indexing.image_survey import ImageSurvey, survey_images
from prefetch.workers.indexing.keyframes import cheap_starts
from prefetch.workers.indexing.population import population_of, with_kind_of_items
from prefetch.workers.indexing.statistics import pixel_moments, with_maps_like, with_maps_surveyed
from prefetch.workers.pixels.levels import ImageForm
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.base import source_of
from prefetch.workers.sources.labels import numbered
from prefetch.workers.sources.overlaps import require_disjoint_parts
from prefetch.workers.sources.scanning import scanned
from prefetch.workers.transforms.chain import all_within, before_materialize, chain_of, final_size


@dataclass(frozen=True)
class StreamIndex:
    info: StreamInfo
    table: Table
    population: Population
    read_in_place: Inputs  # files that hold the pixels, so that a change spoils every shard
    code_inputs: Inputs  # what the user's cached code read as it was set up
    read_for_a_sample: set[str]  # the files that the user's dataset read for its first
    cache_key: str  # empty without a cache
    form: ImageForm


class Scan(NamedTuple):
    table: Table
    scan_log: ScanLog
    file_stamps: list[Stamp]  # of `source.files()`, from before they were read
    code_inputs: dict[UserCode | None, Inputs]  # of each import and, under None, of a `python` source's factory
    read_for_a_sample: set[str]  # the files that the user's dataset read for its first


@contextmanager
def _about(where: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = f"cannot read {error.filename}: {error.strerror}" if error.filename else str(error)
        raise ConfigError(f"{where}: {problem}.") from None
    except ConfigError as error:
        raise ConfigError(f"{where}: {error.message}") from error.__cause__
    except SampleFailure as failure:
        raise ConfigError(f"{where}: {failure}") from failure.error


def cached_code(stream: Stream) -> list[UserCode]:
    """The user's code whose results the cache holds."""
    parts = (stream.source, *(before_materialize(stream.transforms) or ())) if stream.cache else ()
    return [code for part in parts for code in part.user_code()]


def _imported(part: Part, here: Surroundings, recorder: Recorder) -> dict[UserCode | None, Inputs]:
    read: dict[UserCode | None, Inputs] = {}
    for code in part.user_code():
        inputs = read[code] = import_afresh(code.modules(), code.load, here.variables, recorder.progress)
        if file := code.file():
            inputs.add_content(file)
        inputs.add_variables(["PYTHONHASHSEED"], here.variables)
    return read


def _set_up(transform: TransformPart, here: Surroundings, recorder: Recorder) -> dict[UserCode | None, Inputs]:
    read = _imported(transform, here, recorder)
    with traced(recorder.progress) as trace:
        for inner in all_within([transform]):
            inner.set_up()
    return {code: inputs | trace.inputs(here.variables) for code, inputs in read.items()}


def scan_stream(name: str, stream: Stream, here: Surroundings, recorder: Recorder, stores_beside: bool = False) -> Scan:
    transforms = stream.every_transform()
    source = source_of(stream)
    scan_log = ScanLog(recorder, any(one.rotates_boxes for one in all_within(transforms.values())), stores_beside)
    read: dict[UserCode | None, Inputs] = {}
    read_for_a_sample: set[str] = set()
    with suppress(OSError):  # before any listing, which it might change. The cache reports a failure.
        if stream.cache:
            stream.cache.path.mkdir(parents=True, exist_ok=True)
    for key, transform in transforms.items():
        with _about(f"streams.{name}.{key}"):
            read |= _set_up(transform, here, recorder) if transform.user_code() else {}
    with _about(f"streams.{name}.source"):
        recorder.progress.working_on(source.origin())
        if source.user_code():
            read |= _imported(source, here, recorder)
            with traced(recorder.progress) as trace:
                table = scanned(source, scan_log)
            inputs = read[None] = trace.inputs(here.variables)
            with traced(recorder.progress) as trace:
                table = with_kind_of_items(stream, table, recorder)
            inputs.add_variables(trace.variables, here.variables)
            read_for_a_sample = trace.read - trace.written
        else:
            table = scanned(source, scan_log)
    for code in stream.user_code():  # modules that are imported by a computed name
        for file in code.loaded_files():
            scan_log.inputs.add_content(file)
    return Scan(table, scan_log, list(map(scan_log.stamp, dict.fromkeys(source.files()))), read, read_for_a_sample)


def build_index(
    config: Config, here: Surroundings, recorder: Recorder, names: Iterable[str] = ()
) -> dict[str, StreamIndex]:
    """For the named streams, or for all."""
    began = time.monotonic()

    @cache
    def scan_of(name: str) -> Scan:
        return scan_stream(name, config.streams[name], here, recorder)

    @cache
    def moments(name: str, bands: tuple[int, ...] | None) -> Moments:
        stream, table = config.streams[name], scan_of(name).table
        if stream.source.user_code() and not table.gives_samples:
            raise ConfigError(f"normalize: dataset cannot measure the reference stream {name}, a python source.")
        return pixel_moments(stream, table, ImageForm(bands), recorder)

    @cache
    def surveyed(name: str) -> Table:
        with _about(f"streams.{name}.source"):
            return with_maps_surveyed(source_of(config.streams[name]), scan_of(name).table, recorder)

    def indexed(name: str) -> StreamIndex:
        stream, reference = config.streams[name], config.reference or name
        scan, reference_scan = scan_of(name), scan_of(reference)
        inputs = reduce(or_, [*scan.code_inputs.values(), scan.scan_log.pinned, scan.scan_log.inputs])
        warnings = summary({what: tally for what, tally in scan.scan_log.tallies.items() if tally.is_warning})
        table, theirs = surveyed(name), reference_scan.table
        if reference != name and source_of(stream).all_maps.keys() | table.map_surveys.keys():
            table = with_maps_like(surveyed(reference), table)
        with _about(f"streams.{name}.source"):
            if table.classes and theirs.classes and table.classes != theirs.classes:
                table, theirs = _matched_by_name(table), _matched_by_name(theirs)
            table = numbered(table, theirs, source_of(stream))
            population = population_of(stream, table, recorder)
        with _about(f"streams.{name}"):
            if table.clip_length and before_materialize(stream.transforms) is not None:
                raise ConfigError("materialize is for images, and would store every frame of a video. Remove it.")
            images = survey_images(stream, table, recorder)
        try:
            length = stream.order.length(population, stream.batch_size)
        except ValueError as error:
            raise ConfigError(f"streams.{name}.order: {error}.") from None
        info = StreamInfo(
            name=name,
            samples=population.count,
            order=stream.order,
            length=length,
            batch_size=stream.batch_size,
            tail=stream.resolved_tail,
            error_budget=stream.error_budget,
            classes=table.classes,
            category_ids=table.category_ids or list(range(len(table.classes))),
            image_shape=_image_shape(stream, table, images.output),
            output=images.output,
            is_deep=images.is_deep,
            cheap_starts=cheap_starts(stream, table),
            normalization=normalization(images.output, lambda: moments(reference, images.form.bands)),
            settings=stream.portable(),
            data_hash=table.hash(),
            listed_at=began,
            inputs=reduce(or_, [inputs, reference_scan.scan_log.inputs, *reference_scan.code_inputs.values()]),
            pinned=scan.scan_log.pinned | Inputs(contents=inputs.contents),
            summary=stream.summary(),
            gives_batches=table.gives_samples or not stream.source.user_code(),
            tallies=scan.scan_log.tallies,
            notes=[*scan.scan_log.notes, *([f"streams.{name}.source: {warnings}."] if warnings else [])],
        )
        if not stream.order.follows_world_size:
            info.schedule(1)  # to refuse now what no number of ranks can use
        code_inputs = reduce(or_, [scan.code_inputs.get(code, Inputs()) for code in (None, *cached_code(stream))])
        cache_key = _cache_key(stream, info, scan, images) if stream.cache else ""
        return StreamIndex(
            info, table, population, scan.scan_log.pinned, code_inputs, scan.read_for_a_sample, cache_key, images.form
        )

    wanted = list(names or config.streams)
    sources = {name: source_of(stream) for name, stream in config.streams.items()}
    require_disjoint_parts(sources, wanted, lambda name: scan_of(name).table)
    return {name: indexed(name) for name in wanted}


def _matched_by_name(table: Table) -> Table:
    """The labels of `Sample`s are numbers of their dataset's own classes."""
    return replace(table, named_labels=True) if table.gives_samples and not table.parts else table


def _image_shape(stream: Stream, table: Table, output: Output) -> tuple[int, ...] | None:
    sizes = table.sizes
    common = sizes[0] if sizes is not None and sizes[0].all() and (sizes == sizes[0]).all() else None
    size = final_size(chain_of([*stream.transforms, *next(iter(stream.views.values()), View()).transforms]), common)
    return None if size is None else (*table.clip_shape, *output.shape(int(size[1]), int(size[0])))


def _cache_key(stream: Stream, info: StreamInfo, scan: Scan, images: ImageSurvey) -> str:
    """Released caches are found by it, so it must stay the same for what they could hold."""
    assert stream.cache
    fixed = before_materialize(stream.transforms)
    code = [file.read_bytes() for code in cached_code(stream) if (file := code.file())]
    pinned = {path: state for path, state in scan.scan_log.pinned.stamps.items() if not path.startswith(LINK)}
    parts = [state for path, state in pinned.items() if path not in scan.scan_log.inputs.stamps]
    stamps: list[object] = [*scan.file_stamps, *parts]
    if any(may_differ_from_files(one.modules()) for one in cached_code(stream)):
        stamps.append(psutil.Process().create_time())  # no other process can know which code ran
    if any(table.unwritten is not None for table in scan.table.parts or [scan.table]):
        stamps.append("unwritten rows")  # released caches hold them as blank images
    if images.is_deep or images.form.chooses_bands:  # released caches hold 8 bits of RGB
        holds_levels = fixed is not None or any(one.kind == "image" for one in source_of(stream).all_maps.values())
        stamps.append([images.form.chooses_bands, holds_levels and [images.form.bands, images.form.rounds]])
    source = stated(stream.source)
    for settings in (source, *source.get("sources", {}).values()):
        settings.pop("part_by", None)  # the hash of the data tells which samples it chose
    return digest([source, stated(fixed)], stamps, info.data_hash, code, stream.cache.version, cv2.__version__)
