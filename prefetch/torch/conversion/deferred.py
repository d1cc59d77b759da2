"""The images that a translation has yet to render, and the tensors that stand for them meanwhile.

A deferred tensor has no memory. Anything that is done to it is done to the rendered tensor, except for `torch.stack`,
which gives another deferred one. So a stack that reaches the batch untouched is rendered straight into the shard's
memory, or by the trainer's device. The bytes are the same whenever, and with whatever others, an image is rendered.
"""

import threading
import weakref
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from prefetch.config.sections import Output
from prefetch.ipc.serialize import Memory
from prefetch.sampling.draws import Draws, Topic
from prefetch.shard.geometry import PILLOWS_CUBIC
from prefetch.shard.unfinished import Unfinished
from prefetch.system.arrays import Array
from prefetch.torch.conversion.attempt import Attempt
from prefetch.torch.conversion.pillow_images import HAS_FAST_RESIZE, resized_as_pillow
from prefetch.torch.conversion.translation import Translation, tv_image_class
from prefetch.workers.assembly.offloading import ImageStack, Offloader
from prefetch.workers.pixels.draft import Draft, Pictures
from prefetch.workers.pixels.program import Picture, Placement, within
from prefetch.workers.pixels.render import Renderer
from prefetch.workers.pixels.resample import with_pillow
from prefetch.workers.pixels.writer import PixelWriter
from prefetch.workers.transforms.base import Context
from prefetch.workers.transforms.chain import apply_all

_CPU = torch.device("cpu")
_DRAFTED_AHEAD = 8
_SMALL = 128 * 128  # pixels. Such images are quicker to render as a stack, and then to copy.
_PROPERTIES = ("dtype", "device", "ndim", "layout", "is_nested", "is_cpu", "is_cuda", "is_sparse", "requires_grad")
_NEED_NO_PIXELS = {getattr(torch.Tensor, name).__get__ for name in _PROPERTIES}


class _DividingWriter(PixelWriter):
    """Gives the very bits of `ToTensor`, since code that multiplies them by 255 again may round down."""

    def _to_float(self, plane: Array, channel: int, out: Array) -> None:
        np.divide(plane, np.float32(255), out=out)


def _resize_with_torch(crop: Array, place: Placement, rectangle: list[int]) -> Array:
    if crop.shape[2] == 1:  # it may be a mask, which has to be exact
        return with_pillow(crop, place, rectangle)
    kernel = "bicubic" if place.interpolation == PILLOWS_CUBIC else "bilinear"
    return within(resized_as_pillow(crop, place.extent, kernel), rectangle)


@lru_cache(64)
def _writer(output: Output, thread: int) -> PixelWriter:
    """Each thread needs its own, for the scratch memory."""
    given: Any = output.normalize
    mean, deviation = (0, 1 / 255) if given == "none" else (given.mean, given.std)
    kind = _DividingWriter if (mean, deviation) == (0, 1) else PixelWriter
    return kind(output, *(np.resize(values, output.channel_count).tolist() for values in (mean, deviation)))


@dataclass(eq=False)
class TranslationRenderer:
    """Renders the images of one translation, at one place in its Compose, within one attempt."""

    translation: Translation
    first_place: int  # of its transforms among those of the whole Compose, which decides their draws
    attempt: Attempt
    waiting: "list[weakref.ref[Deferred]]" = field(default_factory=list)
    _ahead: tuple[Picture | None, int, Draft | None] = (
        None,
        0,
        None,
    )  # the latest draft, with its picture and first call

    @cached_property
    def _writer(self) -> PixelWriter:
        return _writer(self.translation.output, threading.get_ident())

    @contextmanager
    def _working(self) -> Iterator[Renderer]:
        try:
            with self.attempt.timing("write", "prefetchd's transforms"):
                renderer = Renderer(self._writer, self.attempt.recorder)
                if HAS_FAST_RESIZE:
                    renderer.resize_exactly = _resize_with_torch
                yield renderer
        except Exception:
            self.attempt.has_failed = True
            raise

    def drafted(self, pictures: Pictures, calls: Sequence[int]) -> Draft:
        """The nth call of a Compose in a batch gets the draws of that batch's nth sample. Checkpoints rely on that."""
        numbers, names = np.array(calls), ["An image of the batch"] * len(calls)
        draws = Draws.keyed(0, self.attempt.seed, Topic.TRANSFORMS, 0, numbers)
        with self._working() as renderer:
            draft = Draft.of(numbers, pictures, locations=names, names=names, ids=names)
            return apply_all(
                self.translation.transforms, draft, draws, Context(0, draws, renderer, None), self.first_place
            )

    def stacked(self, draft: Draft, memory: Memory) -> Array:
        """Of images of one size."""
        output = self.translation.output
        stack = memory.empty(self._shape(draft), output.dtype)
        with self._working() as renderer:
            renderer.write_images(draft, None, stack.transpose(0, 2, 3, 1) if output.layout == "CHW" else stack)
        return stack

    def offloaded(self, draft: Draft, offloader: Offloader, memory: Memory) -> Unfinished:
        with self._working() as renderer:
            stack = ImageStack(draft, None, self._shape(draft))
            return replace(offloader, writer=self._writer).prepare([stack], renderer, len(draft), memory)[0]

    def rendered(self, pictures: Sequence[Picture], calls: Sequence[int]) -> list[Array]:
        """Each image in memory of its own."""
        draft = self.drafted(pictures, calls)
        if len(draft) == 1:
            return [self.stacked(draft, Memory())[0]]
        if has_one_size(draft) and draft.geometry.size[0].prod() <= _SMALL:
            return list(map(np.array, self.stacked(draft, Memory())))
        return [self.stacked(draft[np.array([row])], Memory())[0] for row in range(len(draft))]

    def rendered_now(self, picture: Picture, call: int) -> Array:
        """Code that makes many views calls one Compose again and again, so its next calls are drafted along with it."""
        if not self.translation.transforms:
            return self._only_written(picture)
        earlier, first, draft = self._ahead
        if picture is not earlier or draft is None or call >= first + len(draft):
            count = _DRAFTED_AHEAD if picture is earlier else 1
            first, draft = call, self.drafted([picture] * count, range(call, call + count))
            self._ahead = picture, first, draft
        return np.asarray(self.stacked(draft.sliced(slice(call - first, call - first + 1)), Memory())[0])

    def _only_written(self, picture: Picture) -> Array:
        """Without a draft, which would cost more than a change of type saves."""
        output, (width, height) = self.translation.output, picture.size
        image = np.empty(output.shape(height, width), output.dtype)
        with self._working():
            out = image.transpose(1, 2, 0) if output.layout == "CHW" else image
            self._writer.write(np.ascontiguousarray(picture.pixels()), [False, False], out)
        return image

    def as_tensor(self, pixels: Array) -> torch.Tensor:
        tensor = torch.from_numpy(pixels)
        return tensor.as_subclass(tv_image_class()) if self.translation.form.is_tv_image else tensor

    def deferred(self, picture: Picture, call: int) -> "Deferred":
        tensor = Deferred.of(
            self, [picture], [call], tv_image_class() if self.translation.form.is_tv_image else torch.Tensor
        )
        self.waiting.append(weakref.ref(tensor))
        return tensor

    def render_waiting(self) -> None:
        """All at once, which shares out Python's cost."""
        waiting = [tensor for reference in self.waiting if (tensor := reference()) is not None]
        images = self.rendered([one.pictures[0] for one in waiting], [one.calls[0] for one in waiting])
        for tensor, pixels in zip(waiting, images, strict=True):
            tensor.result, tensor.pictures = self.as_tensor(pixels), []
        self.waiting.clear()

    def _shape(self, draft: Draft) -> tuple[int, ...]:
        width, height = draft.geometry.size[0].tolist()
        return len(draft), *self.translation.output.shape(height, width)


def has_one_size(draft: Draft) -> bool:
    return bool((draft.geometry.size == draft.geometry.size[0]).all())


class Deferred(torch.Tensor):
    """One image of a translation, or a stack of them."""

    renderer: TranslationRenderer
    pictures: list[Picture]
    calls: list[int]
    draft: Draft | None = None  # of a stack
    result: torch.Tensor | None = None

    @classmethod
    def of(
        cls,
        renderer: TranslationRenderer,
        pictures: list[Picture],
        calls: list[int],
        like: type,
        draft: Draft | None = None,
    ) -> "Deferred":
        dtype = torch.float32 if renderer.translation.normalize else torch.uint8
        shape = (0,) * (3 if draft is None else 4)
        tensor: Deferred = torch.Tensor._make_wrapper_subclass(_deferred_class(like), shape, dtype=dtype, device=_CPU)
        tensor.renderer, tensor.pictures, tensor.calls, tensor.draft = renderer, pictures, calls, draft
        renderer.attempt.deferred.append(weakref.ref(tensor))
        return tensor

    def value(self, memory: Memory | None = None) -> torch.Tensor:
        if self.result is None and self.draft is None:
            self.renderer.render_waiting()
        elif self.result is None and self.draft is not None:
            self.result, self.draft = torch.from_numpy(self.renderer.stacked(self.draft, memory or Memory())), None
        assert self.result is not None
        return self.result

    def as_subclass(self, cls: Any) -> Any:
        return self.value().as_subclass(cls)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _NEED_NO_PIXELS and args[0].result is None:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args)
        if function is torch.stack and (stack := _deferred_stack(*args, **kwargs or {})) is not None:
            return stack
        args, kwargs = tree_map_only(Deferred, Deferred.value, (args, kwargs or {}))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """A few functions, such as `torch.tensor`, get here without passing the method above."""

        def fail(tensor: Deferred) -> None:
            tensor.renderer.attempt.has_failed = True

        tree_map_only(Deferred, fail, (args, kwargs or {}))
        raise RuntimeError(f"{function} needs a tensor's memory")


@cache
def _deferred_class(like: type) -> type[Deferred]:
    return type(like.__name__, (Deferred, like), {"__module__": like.__module__})


def _deferred_stack(tensors: Any, dim: int = 0, *, out: Any = None, **others: Any) -> Deferred | None:
    are_untouched = all(isinstance(one, Deferred) and one.result is None and one.draft is None for one in tensors)
    if dim or out is not None or others or not are_untouched or len({id(one.renderer) for one in tensors}) != 1:
        return None
    renderer, pictures, calls = (
        tensors[0].renderer,
        [one.pictures[0] for one in tensors],
        [one.calls[0] for one in tensors],
    )
    draft = renderer.drafted(pictures, calls)
    return Deferred.of(renderer, [], [], torch.Tensor, draft) if has_one_size(draft) else None


def finished(batch: Any, memory: Memory, offloader: Offloader | None) -> Any:
    """The same nesting, with a real tensor, or one for the device to finish, in place of each deferred one."""
    if isinstance(batch, Deferred):
        batch.renderer.attempt.defers_a_stack |= batch.draft is not None
        if offloader and batch.draft is not None:
            return batch.renderer.offloaded(batch.draft, offloader, memory)
        return batch.value(memory)
    if not isinstance(batch, MutableMapping | list | tuple):
        return batch
    pairs = list(batch.items() if isinstance(batch, MutableMapping) else enumerate(batch))
    changed = {key: new for key, old in pairs if (new := finished(old, memory, offloader)) is not old}
    if not changed:
        return batch
    if isinstance(batch, tuple):
        return getattr(batch, "_make", type(batch))([changed.get(key, old) for key, old in pairs])
    batch = copy(batch)
    for key, new in changed.items():
        batch[key] = new
    return batch
