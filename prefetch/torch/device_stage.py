"""The stage that moves batches to a device and finishes them there, a step ahead, on its own thread and stream.

The training thread only makes its own stream wait for an event. It never waits for the device itself.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data._utils.pin_memory import pin_memory as torch_pin_memory

import prefetch
from prefetch.errors import ConfigError
from prefetch.ipc.protocol import ShardRequest
from prefetch.shard.contents import Lease, Shard
from prefetch.shard.unfinished import Offload, Unfinished
from prefetch.system.threads import one_ahead
from prefetch.torch.batch import Batch, with_tensors
from prefetch.torch.cuda_runtime import set_up_thread
from prefetch.torch.offload.painting import DeviceFaultError, Finish
from prefetch.torch.offload.self_check import SelfCheck
from prefetch.torch.pins import Pins

T = TypeVar("T")
Device = str | int | torch.device
Shards = Generator[Shard, None, None]
Ask = Callable[[Iterable[ShardRequest]], Shards]  # as a feed's `shards`
Deliver = Callable[[Ask, Iterator[ShardRequest]], Generator[Any, None, None]]  # gives the batches for the requests

_ALIGNMENT = 16
_MOST_COPIES = 2  # shards whose copies may be under way, each of which holds a slot
_PAINTING_DEVICES = ("cuda", "cpu")
_CPU = torch.device("cpu")


class _Started(NamedTuple):
    shard: Shard
    tensors: list[torch.Tensor]  # that own its memory on the device
    done: Any  # an event, on a GPU


def checked_device(device: Device, offload: Offload | None = None) -> torch.device:
    kind = torch.device(device).type
    if kind == "cuda" and not torch.cuda.is_available():
        raise ConfigError(f"device is {device}, and torch finds no GPU.")
    if offload and kind not in _PAINTING_DEVICES:
        raise ConfigError(f"device is {device}, and offload needs a CUDA device. Leave offload out.")
    return torch.device(device)


@cache
def _side_stream(device: torch.device) -> tuple[Any, threading.Lock]:
    """One for each GPU, since the allocator keeps memory for each stream. Stages take turns on it."""
    # torch hands out its streams again and again. Graphs are captured on those of the usual priority.
    return torch.cuda.Stream(device, priority=-1), threading.Lock()  # type: ignore[no-untyped-call]


def _changed(value: Any, change: Callable[[Any], Any]) -> Any:
    return Batch.of(value, change) if isinstance(value, prefetch.Batch) else with_tensors(value, change)


class DeviceStage:
    """Moves the shards of one feed to a device. It pins that feed's slots, so it is closed before the feed is."""

    def __init__(self, device: torch.device, finish: Finish, self_check: SelfCheck, pin_memory: bool = True) -> None:
        self._wanted = self._device = device
        self._finish, self._self_check, self._is_cuda = finish, self_check, device.type == "cuda"
        self._pin_memory, self._process = pin_memory and self._is_cuda, os.getpid()
        self._pins: Pins | None = None
        self._copies: deque[tuple[Any, Lease | None]] = deque()  # each lease is kept until its event

    def shards(
        self, ask: Ask, requests: Iterator[ShardRequest], waited: Callable[[float], None] | None = None
    ) -> Shards:
        """The requests' shards, with tensors on the device. `waited` is told how long training has waited for each.

        If the device spoils one, that and all after it are asked for again, to be finished in a safer way.
        """
        if self._is_cuda and self._wanted.index is None:  # only now, since a framework sets the device late
            self._device = torch.device("cuda", torch.cuda.current_device())
        pending: deque[ShardRequest] = deque()

        def noted(request: ShardRequest) -> ShardRequest:
            pending.append(request)
            return request

        def has_work(shard: Shard) -> bool:
            return bool(self._is_cuda or self._self_check.level or shard.masks)

        def handed_over(started: _Started) -> Shard:
            pending.popleft()
            self._self_check.note_delivery()
            return self._handed_over(started)

        while True:
            shards = ask(self._self_check.requests(chain(list(pending), map(noted, requests))))
            try:
                with closing(shards), closing(one_ahead(self._start, shards, has_work, waited)) as started:
                    yield from map(handed_over, started)
                return
            except DeviceFaultError as fault:
                self._self_check.step_down(fault)

    def _start(self, shard: Shard) -> _Started:
        owners: list[torch.Tensor] = []
        parts: list[Any] = []
        value = _changed(shard.unpack(), lambda part: parts.append(part) or part)  # type: ignore[func-returns-value]
        with self._on_the_side_stream(shard.lease) as done:
            sent = self._sent(parts, owners)
        in_turn = iter(sent)
        value = _changed(value, lambda _: next(in_turn))
        if self._pins and shard.lease:
            # What stays on the host must leave the pinned slot, since nothing would keep the slot from being refilled
            # while the trainer copies from it. Any object may hold a tensor.
            value = deepcopy(value, {id(tensor): tensor for tensor in sent})
        return _Started(replace(shard, value=value, masks={}, views={}, lease=None), owners, done)

    @contextmanager
    def _on_the_side_stream(self, lease: Lease | None) -> Iterator[Any]:
        """Gives the event that follows the block's work. The lease is kept until that has happened."""
        if not self._is_cuda:
            yield None
            return
        set_up_thread(self._device)
        (stream, turn), done = _side_stream(self._device), torch.cuda.Event()  # type: ignore[no-untyped-call]
        if self._pin_memory and lease:
            self._pins = self._pins or Pins(torch.cuda.cudart(), self._wait_for_copies)  # type: ignore[no-untyped-call]
            self._pins.cover(lease)
        with turn, torch.cuda.stream(stream):
            try:
                yield done
            finally:  # a block that fails may have started copies too
                done.record(stream)
                self._copies.append((done, lease))
        self._wait_for_copies(but=_MOST_COPIES)

    def _wait_for_copies(self, but: int = 0) -> None:
        """Ends the leases of all copies that are done, and waits until only so many are left."""
        while self._copies and (len(self._copies) > but or self._copies[0][0].query()):
            self._copies[0][0].synchronize()
            self._copies.popleft()

    def _sent(self, parts: list[Any], owners: list[torch.Tensor]) -> list[torch.Tensor]:
        # Tensors that are views of one buffer cannot be saved together, so only `offload` asks for that.
        joins = self._finish.offload and not self._finish.normalization
        plain = [part for part in parts if joins and type(part) is torch.Tensor]  # a view would lose a subclass
        sent = dict(zip(map(id, plain), self._in_one_copy(plain, owners), strict=True)) if plain else {}
        stacks = [part for part in parts if isinstance(part, Unfinished)]
        where = self._device if self._device.type in _PAINTING_DEVICES else _CPU
        finished = dict(zip(map(id, stacks), self._self_check.finished(stacks, where, self._finish), strict=True))
        for part in parts:
            if id(part) not in sent:
                owners.append(sent.setdefault(id(part), self._moved(finished.get(id(part), part))))
        return [sent[id(part)] for part in parts]

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._device.type == "mps" and tensor.dtype == torch.float64:  # which that device lacks
            tensor = tensor.float()
        return tensor.to(self._device, non_blocking=self._is_cuda)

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
        if self._is_cuda:
            stream = torch.cuda.current_stream(self._device)
            started.done.wait(stream)
            for tensor in started.tensors:
                tensor.record_stream(stream)  # or the allocator could reuse it for the next batch too early
        return started.shard

    def close(self) -> None:
        pins, self._pins = self._pins, None
        if pins and self._process == os.getpid():  # a forked child must not call CUDA
            with torch.cuda.device(self._device):
                pins.close()
        self._copies.clear()


class OnDevice:
    """Delivers a loader's batches to a device, by default the current GPU, through a new stage for each pass."""

    def __init__(self, device: Device | None, finish: Finish) -> None:
        self._device = None if device is None else checked_device(device, finish.offload)
        self._finish, self._self_check = finish, SelfCheck(finish.offload)

    def shards(self, ask: Ask, requests: Iterator[ShardRequest]) -> Shards:
        device = self._device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
        with closing(DeviceStage(device, self._finish, self._self_check)) as stage:
            yield from stage.shards(ask, requests)

    def values(self, ask: Ask, requests: Iterator[ShardRequest]) -> Generator[Any, None, None]:
        with closing(self.shards(ask, requests)) as shards:
            yield from map(attrgetter("value"), shards)


def values_on_host(
    ask: Callable[[Iterable[T]], Shards], requests: Iterable[T], pins: bool
) -> Generator[Any, None, None]:
    """The batches, for a program that moves them itself. With `pins`, they are in pinned memory."""
    with closing(ask(requests)) as shards:
        values = map(attrgetter("value"), shards)  # a loop's variable would hold the lease
        yield from pinned_ahead(values) if pins and torch.cuda.is_available() else values


def pinned_ahead(batches: Iterator[Any], pin: Callable[[Any], Any] | None = None) -> Generator[Any, None, None]:
    """Copies each batch into pinned memory in a thread, while the trainer works on the one before it."""
    return one_ahead(pin or partial(_pinned, torch.device("cuda", torch.cuda.current_device())), batches)


def _pinned(device: torch.device, batch: Any) -> Any:
    set_up_thread(device)
    return torch_pin_memory(batch)  # type: ignore[no-untyped-call]
