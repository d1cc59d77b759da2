"""The third stage: runs the programs of every view, and writes their images and maps into the shard's memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from prefetch.config.streams import Stream
from prefetch.errors import ConfigError
from prefetch.ipc.serialize import Memory
from prefetch.system.arrays import Array
from prefetch.workers.assembly.offloading import ImageStack, Offloader
from prefetch.workers.assembly.transforming import ViewDraft
from prefetch.workers.faults import SampleFailure, UserCodeError
from prefetch.workers.indexing.build import StreamIndex
from prefetch.workers.pixels.clip import clip_length, unrolled
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.pixels.program import Memoize
from prefetch.workers.pixels.render import Renderer, require_within_limit
from prefetch.workers.sources.base import source_of

# One view's arrays: each map under its name, and the images under None. With `offload`, images are `Unfinished`.
Pixels = dict[str | None, Any]

_KEPT_PIXELS = 3_000_000  # about so many are held at once for views and partners
_DTYPES = {"labels": "uint8", "values": "float32", "image": None}  # images have the output's


class _Output(NamedTuple):
    """One array of the batch."""

    view: int
    name: str | None
    shape: tuple[int, ...]
    dtype: str

    @property
    def holds_images(self) -> bool:
        return len(self.shape) >= 4  # a map of labels or values is (N, H, W)


def render(
    views: Sequence[ViewDraft],
    stream: Stream,
    index: StreamIndex,
    renderer: Renderer,
    offloader: Offloader | None,
    memory: Memory,
) -> list[Pixels]:
    """An `offloader` gets all arrays of images, and leaves their last steps to the trainer's device."""
    drafts = [view.draft for view in views]
    with renderer.recorder.working_on("write"):
        outputs = [output for view, draft in enumerate(drafts) for output in _outputs(view, draft, stream, index)]
        if offloader and index.table.clip_shape:
            raise ConfigError("This stream gives clips, and offload and the Loader's normalize are for single images.")
        offloaded = [output for output in outputs if offloader and output.holds_images]
        arrays: dict[_Output, Any] = {
            one: memory.empty(one.shape, one.dtype) for one in outputs if one not in offloaded
        }
        rows_at_once = _rows_at_once(drafts[0])
        for first in range(0, len(drafts[0]), rows_at_once):
            rows = slice(first, first + rows_at_once)
            for output, array in arrays.items():
                _write(drafts[output.view].sliced(rows), output, array[rows], stream, renderer)
            renderer.forget_memoized()
        if offloader:
            stacks = [ImageStack(drafts[output.view], output.name, output.shape) for output in offloaded]
            arrays |= zip(offloaded, offloader.prepare(stacks, renderer, rows_at_once, memory), strict=True)
    return [{one.name: arrays[one] for one in outputs if one.view == view} for view in range(len(views))]


def _write(draft: Draft, output: _Output, array: Array, stream: Stream, renderer: Renderer) -> None:
    if output.name is not None and not output.holds_images:
        renderer.write_map(draft, output.name, array)
    else:
        if clip_length(draft):
            draft, array = unrolled(draft), array.reshape(-1, *array.shape[2:])
        is_planar = stream.output.layout == "CHW"
        renderer.write_images(draft, output.name, array.transpose(0, 2, 3, 1) if is_planar else array)


def _rows_at_once(draft: Draft) -> int:
    """Views and partners share rendered images, which are held for only so many rows."""
    if clip_length(draft):
        return 2
    shares_images = len(draft) and any(isinstance(step, Memoize) and step.position is None for step in draft.steps[0])
    if not shares_images:
        return max(len(draft), 1)
    largest = int(np.maximum(draft.original_sizes.prod(axis=1), draft.geometry.size.prod(axis=1)).max())
    return 2 * max(_KEPT_PIXELS // largest // 2, 1)  # whole pairs


def _outputs(view: int, draft: Draft, stream: Stream, index: StreamIndex) -> list[_Output]:
    output, sizes = index.info.output, draft.geometry.size
    image_shape: tuple[int, ...]
    if len(draft):
        largest = int(sizes.prod(axis=1).argmax())
        require_within_limit(sizes[largest].tolist(), draft.sample(largest), clip_length(draft) or 1)
        width, height = sizes.max(axis=0).tolist()
        image_shape, map_dtypes = output.shape(height, width), _map_dtypes(draft)
    else:
        image_shape = ((index.info.image_shape if view == 0 else None) or output.shape(0, 0))[-3:]
        stated = {name: settings.kind for name, settings in source_of(stream).all_maps.items()}
        map_dtypes = {name: _DTYPES[kind] for name, kind in (index.table.sample_map_kinds | stated).items()}
    map_shape = image_shape[1:] if output.layout == "CHW" else image_shape[:2]
    outputs = [_Output(view, None, (len(draft), *index.table.clip_shape, *image_shape), output.dtype)]
    for name, dtype in map_dtypes.items():
        outputs.append(
            _Output(view, name, (len(draft), *map_shape), dtype) if dtype else outputs[0]._replace(name=name)
        )
    return outputs


def _map_dtypes(draft: Draft) -> dict[str, str | None]:
    kinds = {name: plane.kind for name, plane in draft.maps[0].items()}
    dtypes = {name: _DTYPES[kind] for name, kind in kinds.items()}
    if not any(draft.maps):
        return dtypes
    for row, maps in enumerate(draft.maps):
        if {name: plane.kind for name, plane in maps.items()} != kinds:
            problem = f"it has the maps {list(maps)}, and {draft.names[0]} has {list(kinds)} or other kinds"
            raise SampleFailure(draft.sample(row), UserCodeError(problem))
        for program in draft.program(row).with_partners():
            for name, plane in program.maps.items():
                if dtypes.get(name) == "uint8" and plane.picture.pixels().dtype != np.uint8:
                    dtypes[name] = "int64"
    return dtypes
