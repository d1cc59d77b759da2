"""What our threads need of CUDA's runtime and of torch's thread pool, and torch has no function for."""

import ctypes
import os
import threading
from contextlib import suppress
from functools import cache
from typing import Any

import torch

_RELAXED = 2  # cudaStreamCaptureModeRelaxed


@cache
def _library() -> Any:
    """The runtime that torch has loaded. None if torch has it built in."""
    try:
        return ctypes.CDLL(f"libcudart.so.{str(torch.version.cuda).partition('.')[0]}", os.RTLD_NOLOAD)
    except (OSError, AttributeError):
        return None


def set_up_thread(device: torch.device) -> None:
    """For a thread of ours that works beside the trainer's. It is cheap to call again."""
    torch.cuda.set_device(device)  # or this thread would make a context on the first GPU
    if library := _library():
        # While any thread captures a graph, CUDA forbids all others to allocate or to wait, unless they opt out.
        library.cudaThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))
    if (usual := torch.get_num_threads()) > 1:
        torch.set_num_threads(1)  # or a copy on the host would take every core
        # That has also set the default for new threads. Another thread can put it back without changing ours.
        restoring = threading.Thread(target=torch.set_num_threads, args=(usual,))
        restoring.start()
        restoring.join()


def clear_last_error() -> None:
    """CUDA keeps a call's error, and torch would raise it after this thread's next kernel."""
    if library := _library():
        library.cudaGetLastError()
    else:
        with suppress(RuntimeError):
            torch.ones(1, device="cuda")
