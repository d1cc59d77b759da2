"""Turns shards into tensors on a device. Each copy starts a step early, on a stream of its own."""

from collections import deque
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

import prefetch
from prefetch.config.normalization import normalization
from prefetch.config.sections import Output
from prefetch.config.validation import convert
from prefetch.errors import ConfigError, PrefetchError
from prefetch.ipc.protocol import Want
from prefetch.ipc.status import Status
from prefetch.shard.contents import Shard
from prefetch.shard.stream_info import StreamInfo
from prefetch.torch.batch import Batch, with_tensors
from prefetch.torch.pins import Pins
from prefetch.trainer.feed import Feed


class _Copy(NamedTuple):
    shard: Shard
    tensors: list[torch.Tensor]
    done: Any  # an event


def _normalized(info: StreamInfo, normalize: object) -> StreamInfo:
    def no_moments() -> Any:
        raise ConfigError("The device cannot measure the dataset. Pass its mean and std as normalize.")

    if info.output.dtype != "uint8":
        raise ConfigError(f"normalize needs output.dtype: uint8, and the stream {info.name} has {info.output.dtype}.")
    settings = msgspec.structs.asdict(info.output) | {"dtype": "float32", "normalize": normalize}
    output = convert(settings, Output, "", Path())
    return replace(info, output=output, normalization=normalization(output, no_moments))


class DeviceFeed:
    def __init__(self, feed: Feed, device: torch.device, normalize: object, pin_memory: bool) -> None:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self._feed, self._device, self._normalizes = feed, device, normalize is not None
        self.info = feed.info if normalize is None else _normalized(feed.info, normalize)
        self._is_cuda = device.type == "cuda"
        self._api: Any = torch.cuda if self._is_cuda else torch.cpu  # whose streams and events do nothing
        self._stream = torch.cuda.Stream(device) if self._is_cuda else None  # type: ignore[no-untyped-call]
        self._pins = Pins(torch.cuda.cudart()) if self._is_cuda and pin_memory else None  # type: ignore[no-untyped-call]
        self._sources: deque[tuple[Any, Shard]] = deque()  # each keeps a lease until its event
        shape = (-1, 1, 1) if self.info.output.layout == "CHW" else (-1,)
        mean, deviation = (torch.tensor(values).view(shape) for values in self.info.normalization)
        self._gain, self._bias = (1 / (255 * deviation)).to(device), (-mean / deviation).to(device)

    def shards(self, wants: Iterable[Want]) -> Generator[Shard, None, None]:
        copies: deque[_Copy] = deque()
        failure = None
        with closing(self._feed.shards(wants)) as shards:
            try:
                for copy in map(self._start, shards):
                    copies.append(copy)
                    if len(copies) > 1:
                        yield self._finish(copies.popleft())
            except PrefetchError as error:  # it belongs to the step after the one under way
                failure = error
        if copies:
            yield self._finish(copies.pop())
        if failure:
            raise failure

    def _start(self, shard: Shard) -> _Copy:
        tensors: list[torch.Tensor] = []

        def send(tensor: torch.Tensor) -> torch.Tensor:
            tensors.append(tensor.to(self._device, non_blocking=self._is_cuda))
            return tensors[-1]

        value, done = shard.unpack(), self._api.Event()
        with self._api.stream(self._stream):  # which also makes ours the current device
            if self._pins and shard.lease:
                self._pins.cover(shard.lease)
            value = Batch.of(value, send) if isinstance(value, prefetch.Batch) else with_tensors(value, send)
            done.record(self._stream)
        self._sources.append((done, shard))
        while self._sources and (len(self._sources) > 2 or self._sources[0][0].query()):
            self._sources[0][0].synchronize()
            self._sources.popleft()
        return _Copy(replace(shard, value=value, masks={}, views={}, lease=None), tensors, done)

    def _finish(self, copy: _Copy) -> Shard:
        stream, batch = self._api.current_stream(self._device), copy.shard.value
        copy.done.wait(stream)
        for tensor in copy.tensors if self._is_cuda else ():
            tensor.record_stream(stream)  # or the allocator could reuse it for the next copy too early
        if self._normalizes:
            views = [view for own in batch.views.values() for view in own] or [batch]
            for view in views:
                view.images = self._normalized(view.images, view.sizes)
                view.maps |= {
                    name: self._normalized(one, view.sizes) for name, one in view.maps.items() if one.ndim == 4
                }
            batch.images = views[0].images
        return copy.shard

    def _normalized(self, levels: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
        images = torch.addcmul(self._bias, levels, self._gain)
        planes = images if self.info.output.layout == "CHW" else images.permute(0, 3, 1, 2)
        for row in (sizes != torch.tensor(planes.shape[2:])).any(dim=1).nonzero().flatten().tolist():
            height, width = sizes[row].tolist()
            planes[row, :, height:] = planes[row, :, :, width:] = 0
        return images

    def stats(self) -> Status:
        return self._feed.stats()

    def close(self) -> None:
        while self._sources:
            self._sources[0][0].synchronize()
            self._sources.popleft()
        if self._pins:
            with self._api.stream(self._stream):
                self._pins.close()
        self._feed.close()
