"""A worker's main loop: it takes a task, makes its shard, and reports."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import groupby

import cv2
import zmq

from prefetch.config.streams import Config
from prefetch.errors import SampleError
from prefetch.ipc.arena import FIRST_SHARD_SLOT, Arena, NoRoomError
from prefetch.ipc.protocol import Assignment, Done, Failure, Idle, NoRoom, Span, encode, instruction_decoder
from prefetch.system.resources import RunQueue
from prefetch.workers.assembly.pipeline import Pipeline
from prefetch.workers.indexing.build import StreamIndex
from prefetch.workers.process.fingerprint import digest_of
from prefetch.workers.recorder import Recorder
from prefetch.workers.storage.recent import SharedPictures, WorkerMemory

_CREDITS = 2  # one task to work on and one at hand, so that the collector's answer is never waited for
_CREDITS_TO_READ_AHEAD = 4
_HEARTBEAT_MS = 1000
_MOST_SPANS = 2000


def _to_send(spans: list[Span]) -> list[Span]:
    """Neighbours of one stage and sample become one, and a very long list is cut short to fit a message."""
    now, merged = time.perf_counter(), []
    for (stage, sample), group in groupby(spans, lambda span: (span[0], span[3])):
        run = list(group)
        merged.append(
            (stage, run[0][1] - now, run[-1][2] - now, sample.encode(errors="replace")[-48:].decode(errors="ignore"))
        )
    return merged[:_MOST_SPANS]


class _Outbox:
    """Private memory for shards that are pushed. ZeroMQ sends them without a copy, so each waits for its turn."""

    def __init__(self) -> None:
        self.arena = Arena.create()
        self.sizes: dict[int, int] = {}
        self._trackers: dict[int, zmq.MessageTracker] = {}

    def free_slot(self) -> int:
        done = (slot for slot, tracker in self._trackers.items() if tracker.done)
        return next(done, FIRST_SHARD_SLOT + len(self._trackers))

    def send(self, socket: zmq.Socket[bytes], report: Done, slot: int) -> None:
        self.sizes[slot] = max(self.sizes.get(slot, 0), report.size)
        frame = zmq.Frame(self.arena.view(slot, report.size), track=True, copy=False)
        assert frame.tracker
        self._trackers[slot] = frame.tracker
        socket.send_multipart([encode(report), frame], copy=False)


class TaskLoop:
    def __init__(
        self,
        config: Config,
        index: Callable[[], dict[str, StreamIndex]],
        recorder: Recorder,
        arena: Arena,
        workers: int,
        pushes: bool,
        remote: bool = False,
    ) -> None:
        """It shares `arena` with about that many workers. It writes its shards into it, or pushes them away."""
        cv2.setNumThreads(0)
        self._recorder, self._arena, self._remote = recorder, arena, remote
        self._outbox, self._workers = _Outbox() if pushes else None, workers
        self.variables: set[str] = set()  # of the environment, that the user's code has read
        self._pipelines: dict[str, Pipeline] = {}
        self._config, self._index = config, cache(index)

    def serve(self, socket: zmq.Socket[bytes]) -> None:
        """Returns when the daemon no longer knows this worker."""
        self._run_queue = RunQueue()  # this may be a fork
        tasks: deque[Assignment] = deque()
        while True:
            # Tasks at hand are fetched early only to read ahead for them.
            while not tasks or (self._is_slow(tasks[0]) and socket.poll(0)):
                if self._remote and not socket.poll(_HEARTBEAT_MS):
                    with suppress(zmq.Again):
                        socket.send(encode(Idle()), zmq.NOBLOCK)
                    continue
                task = instruction_decoder.decode(socket.recv())
                if not isinstance(task, Assignment):
                    return
                tasks.append(task)
                if self._is_slow(task):
                    self._pipelines[task.stream].read_ahead(task.request, task.rank, task.world_size)
            self._answer(socket, tasks.popleft())

    def _is_slow(self, task: Assignment) -> bool:
        return task.stream in self._pipelines and self._pipelines[task.stream].is_slow

    def _answer(self, socket: zmq.Socket[bytes], task: Assignment) -> None:
        outbox = self._outbox
        slot = outbox.free_slot() if outbox else task.slot
        try:
            report = self._make(task, slot)
        except NoRoomError as error:
            socket.send(encode(Failure.of(error) if self._remote else NoRoom(str(error))))
        except Exception as error:
            socket.send(encode(Failure.of(error)))
        else:
            if outbox:
                outbox.send(socket, report, slot)
            else:
                socket.send(encode(report))

    def _make(self, task: Assignment, slot: int) -> Done:
        recorder, cpu, runnable = self._recorder, time.process_time(), self._run_queue.seconds()
        if task.stream not in self._pipelines:
            stream, index = self._config.streams[task.stream], self._index()[task.stream]
            recent = SharedPictures(self._arena, list(self._config.streams).index(task.stream))
            self._pipelines[task.stream] = Pipeline(
                stream,
                index,
                recorder,
                WorkerMemory(recent, self._workers, self._arena),
                self._config.runtime.picture_cache_gb,
            )
        if self._outbox:
            writer = self._outbox.arena.writer(slot, self._outbox.sizes.get(slot, 0))
        else:
            writer = self._arena.writer(slot, task.reserved, task.spare)
        shard = self._pipelines[task.stream].make_shard(
            task.request, task.rank, task.world_size, writer, task.is_traced, task.is_awaited
        )
        shard.variables = list(self.variables)
        if self._remote and shard.bad_samples:
            raise SampleError(f"{next(iter(shard.bad_samples))} is bad on another machine, so it is read again here.")
        try:
            with recorder.working_on("transport"):
                size = writer.finish(shard, self._remote)
        except NoRoomError:
            raise
        except Exception as error:
            raise SampleError(f"A shard of {task.stream} cannot be sent to the trainer: {error}") from error
        digest = ""
        with suppress(TypeError):  # a shard that no remote worker could send
            digest = digest_of(shard) if task.is_audited else ""
        recorder.counts["cpu"] = time.process_time() - cpu
        recorder.counts["runnable"] = self._run_queue.seconds() - runnable
        credits = _CREDITS_TO_READ_AHEAD if self._is_slow(task) or self._remote else _CREDITS
        stopwatch = recorder.stopwatch
        return Done(size, credits, recorder.figures(), stopwatch.slowest(), digest, _to_send(stopwatch.spans or []))
