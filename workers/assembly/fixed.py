"""A sample at `materialize`, in the form that a cache stores."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from prefetch.shard.geometry import Affine
from prefetch.shard.masks import Patch
from prefetch.system.arrays import Array
from prefetch.system.object_storage import is_url
from prefetch.system.url_secrets import has_secret
from prefetch.workers.assembly.reading import TableReader
from prefetch.workers.index.table import Table
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.pixels.program import Decoded, Plane
from prefetch.workers.storage.cache import CacheFile, file_state
from prefetch.workers.storage.files import current_stamp
from prefetch.workers.storage.results import cached_result
from prefetch.workers.targets.mask_shapes import Bitmap, Outlines
from prefetch.workers.targets.objects import Objects
from prefetch.workers.transforms.chain import Chain, all_within, final_size

_KEEP_THE_SCALE = ("center_crop", "flip", "pad", "python")


class Fixed(NamedTuple):
    """The order of the fields is that of cache format 1. `more` holds what release 0.1.0 did not know, if anything."""

    pixels: Array
    original_size: Array
    scale: Array
    shift: Array
    columns: dict[str, Array] | None
    patches: list[tuple[int, int, Array]] | None
    extras: dict[str, Any]
    more: dict[str, Any] = {}  # noqa: RUF012 (never changed)

    @classmethod
    def of(cls, draft: Draft, table: Table, files: list[str]) -> "Fixed":
        """From a rendered draft of one sample, for which the user's dataset has named these files."""
        objects, history, usual = draft.objects[0], draft.history[0], _from_the_table(draft.indices, table)
        patches = objects.outlines.patches() if objects is not None and objects.outlines else None
        own = {name: getattr(draft, name)[0] for name in usual}
        more = {name: value for name, value in own.items() if value != usual[name]}
        maps = {name: (plane.picture.pixels(), plane.kind, plane.fill) for name, plane in draft.maps[0].items()}
        more |= {name: value for name, value in (("maps", maps), ("files", {f: _state(f) for f in files})) if value}
        only_scales_and_shifts = not (history[0, 1] or history[1, 0] or history[2, :2].any() or np.isnan(history).any())
        more |= {} if only_scales_and_shifts else {"history": history}
        return cls(
            draft.picture(0).pixels(),
            draft.original_sizes[0],
            history.diagonal()[:2].copy(),
            history[:2, 2].copy(),
            None if objects is None else objects.columns,
            None if patches is None else [(x, y, pixels) for x, y, pixels in patches],
            dict(draft.extras[0]),
            more,
        )

    def record(self) -> tuple[Any, ...]:
        return tuple(self) if self.more else tuple(self)[:-1]

    def is_current(self) -> bool:
        """Never if a file's URL holds a secret, so that it is not stored."""
        return all(
            not has_secret(file) and _state(file) == before for file, before in self.more.get("files", {}).items()
        )

    def columns_of_a_draft(self, index: int, table: Table) -> dict[str, Any]:
        outlines = None if self.patches is None else Outlines.of([Bitmap(Patch(*patch)) for patch in self.patches])
        usual = _from_the_table(np.array([index]), table)
        has_masks = table.objects.has_masks if table.objects else outlines is not None
        return {name: self.more.get(name, value) for name, value in usual.items()} | {
            "pictures": Decoded(self.pixels),
            "original_sizes": self.original_size,
            "history": self.more.get("history", Affine(self.scale, self.shift).matrices()),
            "objects": self.columns and Objects(self.columns, outlines, None, table.mirrored_keypoints, has_masks),
            "maps": {
                name: Plane(Decoded(pixels), *rest) for name, (pixels, *rest) in self.more.get("maps", {}).items()
            },
            "extras": copy.deepcopy(self.extras),
        }


def _state(file: str) -> tuple[int, ...]:
    return tuple((current_stamp(file) if is_url(file) else file_state(file)) or ())


def cached_fixed(cache: CacheFile, reader: TableReader, chain: Chain, index: int, make: Callable[[], Fixed]) -> Fixed:
    """`chain` holds the transforms before `materialize`."""
    record = cached_result(
        cache,
        index,
        reader.stamp(index),
        lambda: make().record(),
        was_right=partial(was_fixed_right, reader, chain, index),
        is_current=lambda record: Fixed(*record).is_current(),
    )
    return Fixed(*record)


def was_fixed_right(reader: TableReader, chain: Chain, index: int, record: tuple[Any, ...]) -> bool:
    """Whether a record of format 1 is clear of all that its releases got wrong for some samples and not for others."""
    sample, steps = Fixed(*record), list(all_within(chain))
    kinds = [step.__struct_config__.tag for step in steps]
    has_keypoints = "keypoints" in (sample.columns or ())
    if "maps" in sample.more or "files" in sample.more or (has_keypoints and {"flip", "python"} & set(kinds)):
        return False
    resamplings = [step for step, kind in zip(steps, kinds, strict=True) if step.moves and kind not in _KEEP_THE_SCALE]
    if len(resamplings) > 1:  # they were merged, even where the first lost detail
        return False
    if "python" in kinds:  # where it changed the size, it was taken to have stretched the image
        first = kinds.index("python")
        size = final_size(steps[:first], sample.original_size)
        if set(kinds[first:]) != {"python"} or size is None or sample.pixels.shape[1::-1] != tuple(size):
            return False
    return reader.was_read_right(index)


def _from_the_table(indices: Array, table: Table) -> dict[str, Any]:
    """What the index knows of one sample is stored only where it differs, since labels follow the reference stream."""
    label = table.labels_of(indices)[0]
    return {"names": table.names_of(indices)[0], "ids": table.ids_of(indices)[0], "labels": label}


def draft_of(samples: list[Fixed], indices: Array, table: Table) -> Draft:
    rows = [sample.columns_of_a_draft(index, table) for sample, index in zip(samples, indices.tolist(), strict=True)]
    columns: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0]}
    return Draft.of(indices, **columns | {name: np.array(columns[name]) for name in ("original_sizes", "history")})
