"""A stand-in for `torch.cuda` on which work happens late, so that a missing wait gives wrong bytes.

- A stream is a queue. Its work runs when something waits for it, or once it lags by a seeded, random number of steps.
- A copy from registered memory reads by address when it runs. A slot is overwritten as soon as its lease ends.
- New device memory is poisoned. A freed block goes straight back to the stream that made it, unless `record_stream`
  has named others, whose work so far must end first.
- The JPEG decoder heeds no stream, as nvJPEG's hardware engine does not.
- Each thread has a current device, current streams, a last error and a mode for graph captures.

A use that CUDA forbids raises, or goes into `faults`.
"""

import ctypes
import random
import threading
import weakref
from collections import defaultdict, deque
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from prefetch.torch import cuda_runtime, device_stage
from prefetch.torch.offload import decoding, painting, plain
from prefetch.trainer.leases import Leases

_POISON = 0x7F
_MOST_LAG = 6  # steps
_TO, _EMPTY = torch.Tensor.to, torch.empty
_FACTORIES = ("empty", "zeros", "ones", "full", "arange", "tensor")


class Stream:
    def __init__(self, gpus, device=None, priority=0):
        self.gpus, self.index = gpus, gpus.index_of(device)
        self.queue, self.queued, self.finished, self.lag = deque(), 0, 0, _MOST_LAG
        self.free_blocks = defaultdict(list)  # by size, each with the events that it must outlast
        gpus.streams.append(self)

    def put(self, work):
        with self.gpus.lock:
            self.queue.append((self.gpus.clock, work))
            self.queued += 1

    def run_until(self, count):
        with self.gpus.lock:
            while self.finished < count:
                work = self.queue.popleft()[1]
                try:
                    work()
                except (IndexError, RuntimeError) as error:
                    self.gpus.faults.append(f"a kernel failed: {error}")
                self.finished += 1

    def synchronize(self):
        self.gpus.require_no_capture()
        self.run_until(self.queued)


class Event:
    def __init__(self, gpus):
        self.gpus, self.stream, self.count = gpus, None, 0

    def record(self, stream):
        self.stream, self.count = stream, stream.queued
        return self

    def has_happened(self):
        return not self.stream or self.stream.finished >= self.count

    def query(self):
        self.gpus.require_no_capture()
        return self.has_happened()

    def synchronize(self):
        self.gpus.require_no_capture()
        if self.stream:
            self.stream.run_until(self.count)

    def wait(self, stream):
        if self.stream:
            stream.put(partial(self.stream.run_until, self.count))


class Block:
    """It lives as long as the tensors on it. Queued work holds only the memory."""

    def __init__(self, stream, size):
        self.stream, self.users, gpus = stream, set(), stream.gpus
        size = max(512, 1 << (size - 1).bit_length())
        with gpus.lock:
            free = stream.free_blocks[size]
            ready = [n for n, (_, events) in enumerate(list(free)) if all(one.has_happened() for one in events)]
            if ready:
                self.memory = free.pop(ready[-1])[0]
            else:
                gpus.require_no_capture()
                self.memory = _EMPTY(size, dtype=torch.uint8).fill_(_POISON)
                gpus.reserved += size
        gpus.in_use += size
        gpus.peak = max(gpus.peak, gpus.in_use)

    def __del__(self):
        if hasattr(self, "memory"):
            gpus = self.stream.gpus
            gpus.in_use -= len(self.memory)
            events = [Event(gpus).record(user) for user in self.users - {self.stream}]
            self.stream.free_blocks[len(self.memory)].append((self.memory, events))


class DeviceTensor(torch.Tensor):
    """`memory` is what the device holds by now. `model` is worked out at once, and only tells the shapes of results."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, block, memory, model):
        layout = {"strides": model.stride(), "storage_offset": model.storage_offset(), "dtype": model.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, model.shape, device="cpu", **layout)
        tensor.block, tensor.memory, tensor.model = block, memory, model
        return tensor

    @classmethod
    def like(cls, model, stream):
        block = Block(stream, max(model.untyped_storage().nbytes(), 1))
        return cls(block, block.memory.view(model.dtype).as_strided(model.shape, model.stride()), model)

    is_cuda = True

    @property
    def device(self):
        return torch.device("cuda", self.block.stream.index)

    def __repr__(self):
        return f"DeviceTensor({tuple(self.shape)}, {self.device})"

    def record_stream(self, stream):
        assert stream.index == self.device.index
        self.block.users.add(stream)

    def cpu(self):
        self.block.stream.gpus.current_stream(self.device).synchronize()
        return self.memory.clone()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        inputs = args, kwargs or {}
        tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
        first = next(tensor for tensor in tensors if isinstance(tensor, cls))
        if any(tensor.device != first.device and tensor.ndim for tensor in tensors):
            raise RuntimeError(f"{function} expected all tensors to be on the same device")
        if function is torch.ops.aten._local_scalar_dense.default:
            return first.cpu().item()
        models, memories = (
            tree_map_only(cls, lambda tensor, name=name: getattr(tensor, name), inputs) for name in ("model", "memory")
        )
        model = function(*models[0], **models[1])
        if function.is_view or function is torch.ops.aten._unsafe_view.default:
            views = tree_map(partial(cls, first.block), function(*memories[0], **memories[1]), model)
            return return_and_correct_aliasing(function, *inputs, views) if function.is_view else views
        gpus = first.block.stream.gpus
        stream = gpus.current_stream(first.device)
        if function._schema.is_mutable:
            gpus.launch(stream, lambda: function(*memories[0], **memories[1]))
            return args[0]
        result = cls.like(model, stream)
        memory = result.memory
        gpus.launch(stream, lambda: memory.copy_(function(*memories[0], **memories[1])))
        return result


class _ThreadState(threading.local):
    def __init__(self):
        self.device, self.streams, self.last_error, self.is_relaxed = 0, {}, 0, False


class FakeGpus:
    def __init__(self, patch, seed=0, count=2):
        """`patch` is pytest's monkeypatch."""
        self.lock, self.thread, self._random = threading.RLock(), _ThreadState(), random.Random(seed)
        self.clock = self.reserved = self.in_use = self.peak = 0
        self.streams, self.faults = [], []
        self.registered, self.registrations, self.refuses_to_register = {}, 0, False
        self.pinning_threads = set()  # each with the number of cores that it would use
        self._reading = {}  # the address of each queued copy from registered memory, and its stream
        self._capturer = None
        self._default_streams = [Stream(self, index) for index in range(count)]
        self._replace_torch(patch, count)
        self._replace_native_code(patch)
        self._overwrite_released_slots(patch)

    # What a test does

    def step(self):
        """A training step has passed. Each stream runs the work that is older than its lag."""
        with self.lock:
            self.clock += 1
            for stream in self.streams:
                if self._random.random() < 0.4:  # races show when one stream keeps up and another does not
                    stream.lag = self._random.choice([0, self._random.randint(1, _MOST_LAG)])
                while stream.queue and stream.queue[0][0] < self.clock - stream.lag:
                    stream.run_until(stream.finished + 1)

    @contextmanager
    def capturing(self):
        """As `torch.cuda.graph` does by default."""
        self._capturer = threading.current_thread()
        try:
            yield
        finally:
            self._capturer = None

    # torch.cuda

    def index_of(self, device):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return self.thread.device if index is None else index

    def current_stream(self, device=None):
        index = self.index_of(device)
        return self.thread.streams.get(index, self._default_streams[index])

    def set_device(self, device):
        self.thread.device = self.index_of(device)

    @contextmanager
    def device(self, device):
        before, self.thread.device = self.thread.device, self.index_of(device)
        try:
            yield
        finally:
            self.thread.device = before

    @contextmanager
    def stream(self, stream):
        before, self.thread.streams = self.thread.streams, self.thread.streams | {stream.index: stream}
        try:
            with self.device(stream.index):
                yield
        finally:
            self.thread.streams = before

    def require_no_capture(self):
        if self._capturer and not self.thread.is_relaxed:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def launch(self, stream, work):
        if error := self.cudaGetLastError():
            raise RuntimeError(f"CUDA error {error}")
        stream.put(work)

    # The runtime

    def cudaGetLastError(self):
        error, self.thread.last_error = self.thread.last_error, 0
        return error

    def cudaThreadExchangeStreamCaptureMode(self, mode):
        self.thread.is_relaxed = mode._obj.value == 2

    def cudaHostRegister(self, address, size, flags):
        self.require_no_capture()
        if self.refuses_to_register:
            self.thread.last_error = 801
            return 801
        if any(address < start + length and start < address + size for start, length in self.registered.items()):
            self.faults.append("memory was registered twice")
        self.registered[address] = size
        self.registrations += 1
        return 0

    def cudaHostUnregister(self, address):
        with self.lock, open("/proc/self/maps") as maps:
            size = self.registered.pop(address)
            spans = [line.split()[0].split("-") for line in maps if "memfd:prefetchd" in line]
            if not any(int(low, 16) <= address < int(high, 16) for low, high in spans):
                self.faults.append("memory was unmapped before it was unregistered")
            for copy, source in list(self._reading.items()):
                if address <= source < address + size:
                    self.faults.append("memory was unregistered during a copy")
                    del self._reading[copy]
        return 0

    def _is_registered(self, tensor):
        return any(start <= tensor.data_ptr() < start + size for start, size in list(self.registered.items()))

    # Tensors

    def _to(self, tensor, *args, **options):
        named = [one for one in (*args, options.get("device")) if isinstance(one, str | torch.device)]
        device = torch.device(named[0]) if named else None
        if isinstance(tensor, DeviceTensor) and device:
            if device.type == "cuda" and self.index_of(device) == tensor.device.index:
                return tensor
            tensor = tensor.cpu()
        if not device or device.type != "cuda":
            return _TO(tensor, *args, **options)
        stream = self.current_stream(device)
        result = DeviceTensor.like(tensor.clone(), stream)
        if self._is_registered(tensor):
            stream.put(self._copy_by_address(tensor, result.memory))
        else:  # CUDA takes pageable memory at once, and torch keeps its own pinned memory until the copy is done
            stream.put(partial(result.memory.copy_, tensor.clone()))
        if not options.get("non_blocking"):
            stream.synchronize()
        return result

    def _copy_by_address(self, tensor, memory):
        address, shape, strides, dtype = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        size = tensor.element_size() * (1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)))

        def copy():
            if self._reading.pop(copy, None):
                source = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype)
                memory.copy_(source.as_strided(shape, strides))

        self._reading[copy] = address
        return copy

    def _made(self, factory, *args, device=None, pin_memory=False, **options):
        if device is None or torch.device(device).type != "cuda":
            return factory(*args, device=device, **options)
        model, stream = factory(*args, **options), self.current_stream(device)
        result = DeviceTensor.like(model, stream)
        if factory is not _EMPTY:
            self.launch(stream, partial(result.memory.copy_, model.clone()))
        return result

    def _pin_memory(self, tensor):
        self.require_no_capture()
        self.pinning_threads.add((threading.current_thread(), self.thread.device, torch.get_num_threads()))
        return tensor if self._is_registered(tensor) else tensor.clone()

    def _replace_torch(self, patch, count):
        for name, value in {
            "is_available": lambda: True,
            "device_count": lambda: count,
            "current_device": lambda: self.thread.device,
            "cudart": lambda: self,
            "Stream": partial(Stream, self),
            "Event": partial(Event, self),
            **{name: getattr(self, name) for name in ("current_stream", "set_device", "device", "stream")},
        }.items():
            patch.setattr(torch.cuda, name, value)
        for name in _FACTORIES:
            patch.setattr(torch, name, partial(self._made, getattr(torch, name)))
        patch.setattr(torch.Tensor, "to", lambda *args, **options: self._to(*args, **options), raising=False)
        patch.setattr(torch.Tensor, "pin_memory", lambda tensor: self._pin_memory(tensor), raising=False)

    # The kernel, the decoder, and the slots

    def _paint(self, pixels, layers, shares, finish, out):
        """As the Triton kernel: three copies and one launch."""
        tables = [table.to(out.device, non_blocking=True) for table in (layers, shares, finish)]
        memories = [tensor.memory for tensor in (pixels, *tables, out)]
        self.launch(self.current_stream(out.device), partial(plain.paint, *memories))

    def _decode(self, decode, files, device):
        if device.type != "cuda":
            return decode(files, device)
        models = [image.contiguous() for image in decode(files, torch.device("cpu"))]
        images = [DeviceTensor.like(model, self.current_stream(device)) for model in models]
        with self.lock:
            for image in images:
                image.memory.copy_(image.model)
        return images

    def _replace_native_code(self, patch):
        runtime = SimpleNamespace(
            cudaGetLastError=self.cudaGetLastError,
            cudaThreadExchangeStreamCaptureMode=self.cudaThreadExchangeStreamCaptureMode,
        )
        patch.setattr(cuda_runtime, "_library", lambda: runtime)
        patch.setattr(painting, "has_kernel", lambda device_type: device_type == "cuda")
        patch.setattr(painting, "_kernel", lambda: self._paint)
        patch.setattr(decoding, "_decode", partial(self._decode, decoding._decode))
        device_stage._side_stream.cache_clear()

    def _overwrite_released_slots(self, patch):
        start, end, spans = Leases.start, Leases._end, weakref.WeakKeyDictionary()

        def started(leases, ticket, memory):
            spans.setdefault(leases, {})[ticket] = memory.ctypes.data, _POISON, len(memory)
            start(leases, ticket, memory)

        def ended(leases, ticket):
            ctypes.memset(*spans[leases].pop(ticket))
            end(leases, ticket)

        patch.setattr(Leases, "start", started)
        patch.setattr(Leases, "_end", ended)

    def close(self):
        device_stage._side_stream.cache_clear()
