"""The stage that moves batches to a device and finishes them there, a step ahead, on its own thread and stream.

The training thread only makes its own stream wait for an event. It never waits for the device itself.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.utils.data._utils.pin_memory import pin_memory as torch_pin_memory

import prefetch
from prefetch.errors import ConfigError
from prefetch.shard.contents import Shard
from prefetch.shard.unfinished import Unfinished
from prefetch.system.threads import one_ahead
from prefetch.torch.batch import Batch, with_tensors
from prefetch.torch.offload.painting import Finish, painted, pixels_of
from prefetch.torch.pins import Pins

Device = str | int | torch.device
Shards = Generator[Shard, None, None]

_ALIGNMENT = 16


class _Started(NamedTuple):
    shard: Shard
    tensors: list[torch.Tensor]  # that own its memory on the device
    done: Any  # an event


def checked_device(device: Device) -> torch.device:
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise ConfigError(f"device is {device}, and torch finds no GPU.")
    return torch.device(device)


def _changed(value: Any, change: Callable[[Any], Any]) -> Any:
    return Batch.of(value, change) if isinstance(value, prefetch.Batch) else with_tensors(value, change)


class DeviceStage:
    """Moves the shards of one feed to a device. It pins that feed's slots, so it is closed before the feed is."""

    def __init__(self, device: torch.device, finish: Finish, pin_memory: bool = True) -> None:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self._device, self._finish, self._is_cuda = device, finish, device.type == "cuda"
        self._api: Any = torch.cuda if self._is_cuda else torch.cpu  # whose streams and events do nothing
        self.stream = torch.cuda.Stream(device) if self._is_cuda else None  # type: ignore[no-untyped-call]
        self._pins = Pins(torch.cuda.cudart()) if self._is_cuda and pin_memory else None  # type: ignore[no-untyped-call]
        self._sources: deque[tuple[Any, Shard]] = deque()  # each keeps a lease until its event

    def move(self, shards: Shards, waited: Callable[[float], None] | None = None) -> Shards:
        """The same shards, with tensors on the device. `waited` is told how long training has waited for each."""

        def has_work(shard: Shard) -> bool:
            return bool(self._is_cuda or self._finish.offload or shard.masks)

        with closing(one_ahead(self._start, shards, has_work, waited)) as started:
            yield from map(self._handed_over, started)

    def _start(self, shard: Shard) -> _Started:
        owners: list[torch.Tensor] = []
        if self._is_cuda:
            torch.cuda.set_device(self._device)  # or this thread would make a context on the first GPU
        done = self._api.Event()
        with self._api.stream(self.stream):
            if self._pins and shard.lease:
                self._pins.cover(shard.lease)
            parts: list[Any] = []
            value = _changed(shard.unpack(), lambda part: parts.append(part) or part)  # type: ignore[func-returns-value]
            sent = iter(self._sent(parts, owners))
            value = _changed(value, lambda _: next(sent))
            done.record(self.stream)
        self._sources.append((done, shard))
        while self._sources and (len(self._sources) > 2 or self._sources[0][0].query()):
            self._sources[0][0].synchronize()
            self._sources.popleft()
        return _Started(replace(shard, value=value, masks={}, views={}, lease=None), owners, done)

    def _sent(self, parts: list[Any], owners: list[torch.Tensor]) -> list[torch.Tensor]:
        # Tensors that are views of one buffer cannot be saved together, so only `offload` asks for that.
        joins = self._finish.offload and not self._finish.normalization
        plain = [part for part in parts if joins and type(part) is torch.Tensor]  # a view would lose a subclass
        sent = dict(zip(map(id, plain), self._in_one_copy(plain, owners), strict=True)) if plain else {}
        pixels = {}
        for part in parts:
            if isinstance(part, Unfinished):
                if id(part.tiles) not in pixels:
                    pixels[id(part.tiles)] = pixels_of(part.tiles, self._device)
                owners.append(sent.setdefault(id(part), painted(part, pixels[id(part.tiles)], self._finish)))
            elif id(part) not in sent:
                owners.append(sent.setdefault(id(part), part.to(self._device, non_blocking=self._is_cuda)))
        return [sent[id(part)] for part in parts]

    def _in_one_copy(self, tensors: list[torch.Tensor], owners: list[torch.Tensor]) -> list[torch.Tensor]:
        spans, end = [], 0
        for tensor in tensors:
            spans.append(slice(end, end + tensor.nbytes))
            end += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        staging = torch.empty(end, dtype=torch.uint8, device="cpu", pin_memory=self._is_cuda)
        for tensor, span in zip(tensors, spans, strict=True):
            staging[span].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        owners.append(buffer := staging.to(self._device, non_blocking=self._is_cuda))
        return [buffer[span].view(tensor.dtype).view(tensor.shape) for tensor, span in zip(tensors, spans, strict=True)]

    def _handed_over(self, started: _Started) -> Shard:
        stream = self._api.current_stream(self._device)
        started.done.wait(stream)
        for tensor in started.tensors if self._is_cuda else ():
            tensor.record_stream(stream)  # or the allocator could reuse it for the next batch too early
        return started.shard

    def close(self) -> None:
        while self._sources:
            self._sources[0][0].synchronize()
            self._sources.popleft()
        if self._pins:
            with self._api.stream(self.stream):
                self._pins.close()


def values_on_device(shards: Shards, device: Device | None, finish: Finish) -> Generator[Any, None, None]:
    """The shards' values, through a stage that ends with them. The default device is the current GPU, if any."""
    usual = "cuda" if torch.cuda.is_available() else "cpu"
    stage = DeviceStage(checked_device(usual if device is None else device), finish)
    with closing(shards), closing(stage), closing(stage.move(shards)) as moved:
        for shard in moved:
            yield shard.value


def values_on_host(shards: Shards, pins: bool) -> Generator[Any, None, None]:
    """The shards' values, for a program that moves them itself. With `pins`, they are in pinned memory."""
    values = map(attrgetter("value"), shards)  # a loop's variable would hold the lease
    with closing(shards):
        yield from pinned_ahead(values) if pins and torch.cuda.is_available() else values


def pinned_ahead(batches: Iterator[Any], pin: Callable[[Any], Any] | None = None) -> Generator[Any, None, None]:
    """Copies each batch into pinned memory in a thread, while the trainer works on the one before it."""
    return one_ahead(pin or partial(_pinned, torch.cuda.current_device()), batches)


def _pinned(device: int, batch: Any) -> Any:
    with torch.cuda.device(device):
        return torch_pin_memory(batch)  # type: ignore[no-untyped-call]
