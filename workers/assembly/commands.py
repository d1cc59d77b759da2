"""What workers do for `prefetchd check` and `prefetchd cache`, in place of making a batch."""

import hashlib
from collections import Counter

import numpy as np

from prefetch.errors import ConfigError
from prefetch.ipc import serialize
from prefetch.ipc.serialize import Memory
from prefetch.shard.contents import Inspection, Shard, widen
from prefetch.workers.assembly.stages import Stages
from prefetch.workers.assembly.substitution import Substitutes
from prefetch.workers.assembly.tasks import Task
from prefetch.workers.faults import SampleFailure
from prefetch.workers.pixels.header import Declared
from prefetch.workers.pixels.levels import BandRanges
from prefetch.workers.reading.base import Reader
from prefetch.workers.transforms.chain import schedule_edges

_REDUCTIONS = (1, 2, 4, 8)


def check_samples(stages: Stages, task: Task, substitutes: Substitutes, memory: Memory) -> Shard:
    """Reads each sample whole, and then takes it through every schedule of the transforms."""
    found, table = Inspection(Counter(), {}, {}, {}, Counter(), {}), stages.index.table
    transforms = stages.stream.every_transform().values()
    for row, index in enumerate(task.rows.samples.tolist()):
        sample = stages.reader.sample(index)
        try:
            if stages.index.info.gives_batches:
                location, content = _count(stages, index, found)
            else:
                location, content = (
                    sample.location,
                    serialize.dump(stages.make(task.alone(row, 0), substitutes, Memory())),
                )
                found.labels.update([] if table.labels is None else [int(table.labels[index])])
            found.contents[hashlib.sha1(content).digest()[:8]] = location
            for epoch in schedule_edges(transforms) if transforms else ():
                stages.make(task.alone(row, epoch), substitutes, Memory())
        except ConfigError:
            raise
        except Exception as error:
            failure = error if isinstance(error, SampleFailure) else SampleFailure(sample, error)
            found.errors[failure.sample.location] = failure.reason  # a mosaic may fail on its partner
    return Shard(found, len(task.rows.samples))


def _count(stages: Stages, index: int, found: Inspection) -> tuple[str, memoryview]:
    """Counts one sample's labels and objects. Gives its location and its pixels."""
    reader = stages.reader.source_reader
    reader.verify(index)
    draft = reader.read(np.array([index]), np.array([index]))
    with reader.recorder.working_on("decode", draft.sample(0)):
        pixels = np.ascontiguousarray(draft.picture(0).pixels())
        are_as_stored = not (stages.index.info.is_deep or stages.index.form.chooses_bands or draft.has_deep_images())
        low, high = BandRanges.of(pixels) if are_as_stored else _stored_ranges(stages.stored_reader, index)
    widen(
        found.bands,
        {band: pair for band, pair in enumerate(zip(low.tolist(), high.tolist(), strict=True)) if pair[0] <= pair[1]},
    )
    if (objects := draft.placed_objects()[0]) is not None:
        found.labels.update(objects.columns["labels"].tolist())
        found.dropped_boxes.update({draft.locations[0]: objects.dropped} if objects.dropped else {})
    elif (label := draft.labels[0]) is not None:
        found.labels.update(np.flatnonzero(np.nan_to_num(label)).tolist() if isinstance(label, tuple) else [label])
    for name, plane in draft.maps[0].items():
        if plane.kind == "labels":
            labels, counts = np.unique(plane.picture.pixels(), return_counts=True)
            found.map_pixels.update({(name, int(label)): int(n) for label, n in zip(labels, counts, strict=True)})
    return draft.locations[0], pixels.data


def _stored_ranges(reader: Reader, index: int) -> BandRanges:
    (image,) = reader.images(np.array([index]))
    if isinstance(image, np.ndarray):
        return BandRanges.of(image)
    return BandRanges.of(image.pixels(), getattr(image, "declared", Declared()).no_data)


def fill_cache(stages: Stages, task: Task, substitutes: Substitutes, memory: Memory) -> Shard:
    """Reading a sample stores it. A JPEG is also stored at each reduced size, if a transform may ask for those."""
    if not stages.index.info.gives_batches:
        for row in range(len(task.rows.samples)):
            stages.make(task.alone(row, 0), substitutes, Memory())
        return Shard(None, len(task.rows.samples))
    indices = substitutes.resolve(task.rows.samples)
    draft = stages.reader.read(indices, indices)
    reduces = any(value in ("antialias", "cubic") for value in stages.index.info.settings.values())
    for row in range(len(draft)):
        image = draft.picture(row)
        with stages.recorder.working_on("decode", draft.sample(row)):
            for reduction in _REDUCTIONS if reduces else (1,):
                if reduction <= image.most_reduction:
                    image.pixels(reduction)
    return Shard(None, len(draft))
