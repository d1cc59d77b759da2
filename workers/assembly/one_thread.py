"""Keeps OpenCV to one thread while any shard is made, since its float resize rounds differently for each number."""

import threading

import cv2

from prefetch.system.posix import register_at_fork


class _OneThread:
    def __init__(self) -> None:
        self._lock, self._users, self._before = threading.Lock(), 0, 1

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if (threads := cv2.getNumThreads()) > 1:
                self._before = threads
                cv2.setNumThreads(0)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and self._before > 1:
                cv2.setNumThreads(self._before)
                self._before = 1


one_opencv_thread = _OneThread()
register_at_fork(after_in_child=one_opencv_thread.__init__)  # type: ignore[misc]
