"""The form in which a cache stores a sample at `materialize`. It is a plain tuple, the same in formats 1 and 2."""

import copy
from typing import Any, NamedTuple

import numpy as np

from prefetch.shard.geometry import ScaleShift
from prefetch.shard.masks import Patch
from prefetch.system.arrays import Array
from prefetch.system.url_secrets import has_secret
from prefetch.workers.faults import SampleRef
from prefetch.workers.index.table import Table
from prefetch.workers.pixels.draft import RenderedSample
from prefetch.workers.pixels.planes import plane_from_record, plane_record
from prefetch.workers.storage.files import current_state
from prefetch.workers.targets.mask_shapes import Bitmap
from prefetch.workers.targets.objects import Objects
from prefetch.workers.targets.outlines import Outlines
from prefetch.workers.transforms.chain import Chain, all_within, final_size

Record = tuple[Any, ...]

_KEEP_THE_SCALE = ("center_crop", "flip", "pad", "python")


class _Fields(NamedTuple):
    pixels: Array
    original_size: Array
    scale: Array
    shift: Array
    columns: dict[str, Array] | None
    patches: list[tuple[int, int, Array]] | None
    extras: dict[str, Any]
    more: dict[str, Any] = {}  # noqa: RUF012 (never changed, and left out of the tuple if it is empty)


def to_record(sample: RenderedSample, files: tuple[str, ...], table: Table) -> Record:
    """`files` are those that the user's dataset has named for it."""
    objects, history = sample.objects, sample.history
    given = {"names": sample.name, "ids": sample.id, "labels": sample.label}
    more = {key: given[key] for key, indexed in _indexed(sample.ref.index, table).items() if given[key] != indexed}
    if sample.maps:
        more["maps"] = {name: plane_record(plane) for name, plane in sample.maps.items()}
    if sample.no_data is not None:
        more["no_data"] = sample.no_data
    if files:
        more["files"] = {file: _state(file) for file in files}
    if history[0, 1] or history[1, 0] or history[2, :2].any() or np.isnan(history).any():
        more["history"] = history
    fields = _Fields(
        pixels=sample.image,
        original_size=sample.original_size,
        scale=history.diagonal()[:2].copy(),
        shift=history[:2, 2].copy(),
        columns=None if objects is None else objects.columns,
        patches=list(map(tuple, objects.outlines.patches())) if objects is not None and objects.outlines else None,  # type: ignore[arg-type]
        extras=dict(sample.extras),
        more=more,
    )
    return tuple(fields if more else fields[:-1])


def from_record(record: Record, ref: SampleRef, table: Table) -> RenderedSample:
    fields = _Fields(*record)
    more, objects = _indexed(ref.index, table) | fields.more, None
    if fields.columns:
        outlines = None if fields.patches is None else Outlines.of([Bitmap(Patch(*one)) for one in fields.patches])
        has_masks = table.objects.has_masks if table.objects else outlines is not None
        objects = Objects(fields.columns, outlines, None, table.mirrored_keypoints, has_masks)
    return RenderedSample(
        ref=ref,
        name=more["names"],
        id=more["ids"],
        image=fields.pixels,
        maps={name: plane_from_record(one) for name, one in more.get("maps", {}).items()},
        objects=objects,
        label=more["labels"],
        extras=copy.deepcopy(fields.extras),
        original_size=fields.original_size,
        history=more.get("history", ScaleShift(fields.scale, fields.shift).matrices()),
        no_data=more.get("no_data"),
    )


def is_current(record: Record) -> bool:
    """Whether the files that the user's dataset named are unchanged. Never for a URL with a secret, to keep it out."""
    files = _Fields(*record).more.get("files", {})
    return all(not has_secret(file) and _state(file) == before for file, before in files.items())


def was_made_right(record: Record, chain: Chain) -> bool:
    """Whether a record of format 1 is clear of all that its releases got wrong for some samples and not for others."""
    fields, steps = _Fields(*record), list(all_within(chain))
    kinds = [step.__struct_config__.tag for step in steps]
    has_keypoints = "keypoints" in (fields.columns or ())
    if "maps" in fields.more or "files" in fields.more or (has_keypoints and {"flip", "python"} & set(kinds)):
        return False
    resamplings = [step for step, kind in zip(steps, kinds, strict=True) if kind not in _KEEP_THE_SCALE and step.moves]
    if len(resamplings) > 1:  # they were merged, even where the first lost detail
        return False
    if "python" not in kinds:
        return True
    first = kinds.index("python")  # where it changed the size, it was taken to have stretched the image
    size = final_size(steps[:first], fields.original_size)
    return set(kinds[first:]) == {"python"} and size is not None and fields.pixels.shape[1::-1] == tuple(size)


def _state(file: str) -> tuple[int, ...]:
    return tuple(current_state(file) or ())


def _indexed(index: int, table: Table) -> dict[str, Any]:
    """What the index knows of a sample is stored only where it differs, since labels follow the reference stream."""
    indices = np.array([index])
    return {"names": table.names_of(indices)[0], "ids": table.ids_of(indices)[0], "labels": table.labels_of(indices)[0]}
