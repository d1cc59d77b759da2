"""Renders a shard's drafts into its memory: the images and the maps of every view."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from prefetch.config.streams import Stream
from prefetch.ipc.serialize import Memory
from prefetch.shard.stream_info import StreamInfo
from prefetch.shard.unfinished import Offload
from prefetch.system.arrays import Array
from prefetch.workers.assembly.drafting import Drafter
from prefetch.workers.assembly.offloading import Offloader
from prefetch.workers.faults import UserCodeError
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.pixels.program import Blend, Keep, Paste, Program
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.base import source_of

_KEPT_PIXELS = 3_000_000  # about so many are held at once for views and partners


class Painter:
    def __init__(
        self, stream: Stream, info: StreamInfo, drafter: Drafter, recorder: Recorder, offloader: Callable[[], Offloader]
    ) -> None:
        self._offloader = cache(offloader)
        self._stream, self._info, self._drafter, self._recorder = stream, info, drafter, recorder

    def paint(
        self, drafts: Sequence[Draft], memory: Memory, offload: Offload | None
    ) -> list[tuple[Any, dict[Any, Any]]]:
        """The images and maps of each draft, which is a view. `offload` leaves images unfinished."""
        self._drafter.stage = "write"
        self._recorder.at("write", "")
        forms = [self._forms(draft, is_first=draft is drafts[0]) for draft in drafts]
        results: list[dict[str | None, Any]] = [
            {
                name: None if offload and len(shape) == 4 else memory.empty(shape, dtype)
                for name, (shape, dtype) in own.items()
            }
            for own in forms
        ]
        count, at_once = len(drafts[0]), self._rows_at_once(drafts[0])
        for start in range(0, count, at_once):
            rows = slice(start, start + at_once)
            for draft, arrays in zip(drafts, results, strict=True):
                for name, array in arrays.items():
                    if array is not None:
                        self._write(draft if at_once >= count else draft[np.arange(count)[rows]], name, array[rows])
            self._drafter.renderer.kept.clear()
        if offload:
            left = [(view, name) for view, arrays in enumerate(results) for name in arrays if arrays[name] is None]
            wanted = [(drafts[view], name, forms[view][name][0]) for view, name in left]
            for (view, name), images in zip(
                left, self._offloader().unfinished(wanted, offload, at_once, memory), strict=True
            ):
                results[view][name] = images
        return [(arrays.pop(None), arrays) for arrays in results]

    @staticmethod
    def _rows_at_once(draft: Draft) -> int:
        if not any(isinstance(step, Keep) and step.position is None for step in (draft.steps[0] if len(draft) else ())):
            return max(len(draft), 1)
        largest = int(np.maximum(draft.original_sizes.prod(axis=1), draft.geometry.size.prod(axis=1)).max())
        return 2 * max(_KEPT_PIXELS // largest // 2, 1)  # whole pairs

    def _write(self, draft: Draft, name: str | None, array: Array) -> None:
        if name is not None and array.ndim == 3:
            self._drafter.renderer.write_map(draft, name, array)
        else:
            is_planar = self._stream.output.layout == "CHW"
            self._drafter.renderer.write_images(draft, name, array.transpose(0, 2, 3, 1) if is_planar else array)

    def _forms(self, draft: Draft, is_first: bool) -> dict[str | None, tuple[tuple[int, ...], str]]:
        """The shape and the dtype of each map and, under None, of the images."""
        output, sizes = self._stream.output, draft.geometry.size
        width, height = sizes.max(axis=0, initial=0).tolist()
        shape = (
            output.shape(height, width) if len(draft) or not is_first else self._info.image_shape or output.shape(0, 0)
        )
        plane = shape[1:] if output.layout == "CHW" else shape[:2]
        self._recorder.counts["pixels.written"] += len(draft) * plane[0] * plane[1]
        self._recorder.counts["pixels.used"] += int(sizes.prod(axis=1).sum())
        types: dict[str | None, str | None] = {None: None, **self._map_types(draft)}  # type: ignore[dict-item]
        return {
            name: ((len(draft), *(plane if dtype else shape)), dtype or output.dtype) for name, dtype in types.items()
        }

    def _map_types(self, draft: Draft) -> dict[str, str | None]:
        """Each map's dtype, or None for an image."""
        usual = {"labels": "uint8", "values": "float32", "image": None}
        if not len(draft):
            return {name: usual[settings.kind] for name, settings in source_of(self._stream).all_maps.items()}
        types = {name: usual[plane.kind] for name, plane in draft.maps[0].items()}
        for row, maps in enumerate(draft.maps) if any(draft.maps) else ():
            if {name: plane.kind for name, plane in maps.items()} != {n: p.kind for n, p in draft.maps[0].items()}:
                self._drafter.working_on(int(draft.indices[row]))
                raise UserCodeError(
                    f"it has the maps {list(maps)}, and {draft.names[0]} has {list(types)} or other kinds"
                )
            for program in _with_partners(draft.program(row)):
                for name, plane in program.maps.items():
                    if types.get(name) == "uint8" and plane.picture.pixels().dtype != np.uint8:
                        types[name] = "int64"
        return types


def _with_partners(program: Program) -> Iterator[Program]:
    """The program, and all whose results are mixed into it."""
    yield program
    for step in program.steps:
        if isinstance(step, Paste | Blend):
            yield from _with_partners(step.other)
