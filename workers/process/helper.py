"""A process that makes shards for one thread of `backend: threads`. They talk in pickles, over its standard streams.

The user's code needs one, since it draws from generators that all threads of a process share with the trainer.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

import cv2
import numpy as np

from prefetch.config.sections import PictureCacheGb
from prefetch.config.streams import Stream
from prefetch.errors import DaemonError, SampleError
from prefetch.ipc import serialize
from prefetch.ipc.protocol import Failure, ShardRequest
from prefetch.system.children import child_environment, python_command
from prefetch.system.inputs import Surroundings
from prefetch.workers.assembly.pipeline import MeasuredShard, Pipeline
from prefetch.workers.indexing.build import StreamIndex
from prefetch.workers.recorder import Recorder

_TRIES = 3
_HELPERS: "weakref.WeakSet[Helper]" = weakref.WeakSet()

# Python waits for the threads before it runs `atexit`, and each thread waits for its helper.
threading._register_atexit(lambda: list(map(Helper.close, list(_HELPERS))))  # type: ignore[attr-defined]


def _end(process: subprocess.Popen[bytes], parent: int) -> None:
    if os.getpid() == parent:
        process.kill()
        process.wait()


class Helper:
    def __init__(
        self,
        stream: Stream,
        index: StreamIndex,
        rank: int,
        world_size: int,
        picture_cache_gb: PictureCacheGb,
        here: Surroundings,
    ) -> None:
        self._setting, self._here = (stream, index, rank, world_size, picture_cache_gb), here
        self._process: subprocess.Popen[bytes] | None = None
        self._end: Callable[[], object] = lambda: None
        self._is_closed = False
        _HELPERS.add(self)

    def close(self) -> None:
        self._is_closed = True
        self._end()

    def __call__(self, request: ShardRequest, is_awaited: bool) -> MeasuredShard:
        for _ in range(_TRIES):
            if self._is_closed:
                raise DaemonError("The Loader is closed.")
            messages: list[object] = [(request, is_awaited)]
            if self._process is None:
                command, variables = python_command(__name__), child_environment(self._here)
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
                self._process = subprocess.Popen(command, env=variables, cwd=self._here.folder, **pipes)  # type: ignore[call-overload]
                self._end = weakref.finalize(self, _end, self._process, os.getpid())
                messages.insert(0, self._setting)
            process = self._process
            assert process and process.stdin and process.stdout
            with suppress(EOFError, OSError, pickle.UnpicklingError):
                for message in messages:
                    pickle.dump(message, process.stdin)
                process.stdin.flush()
                answer = pickle.load(process.stdout)
                if isinstance(answer, Failure):
                    raise answer.error()
                return serialize.load(np.frombuffer(answer, np.uint8))  # type: ignore[no-any-return]
            self._end()
            self._process = None
        raise SampleError(f"Step {request.step} of epoch {request.epoch} has cost {_TRIES} processes in a row.")


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    cv2.setNumThreads(0)
    tasks, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the user's code may print
    with suppress(EOFError, BrokenPipeError):
        (stream, index, rank, world_size, picture_cache_gb), pipeline = pickle.load(tasks), None
        while task := pickle.load(tasks):
            answer: bytearray | Failure
            try:
                pipeline = pipeline or Pipeline(stream, index, Recorder(), picture_cache_gb=picture_cache_gb)
                answer = bytearray(serialize.dump(pipeline.make_on_the_heap(task[0], task[1], rank, world_size)))
            except Exception as error:
                answer = Failure.of(error)
            pickle.dump(answer, answers, protocol=5)
            answers.flush()
    os._exit(0)  # threads that user code has started must not keep it alive


if __name__ == "__main__":
    main()
