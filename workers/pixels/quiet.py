"""Drops what decoders say about a file's metadata. It names no file, and says nothing about the pixels."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar

_is_decoding = ContextVar("is_decoding", default=False)

for _library in ("imagecodecs", "tifffile", "pydicom"):
    logging.getLogger(_library).addFilter(lambda record: not _is_decoding.get())


@contextmanager
def quietly() -> Iterator[None]:
    """What other threads log or warn of meanwhile is left alone."""
    token = _is_decoding.set(True)
    is_main = threading.current_thread() is threading.main_thread()  # only it may swap the filters, which all share
    try:
        with warnings.catch_warnings() if is_main else nullcontext():
            if is_main:
                warnings.filterwarnings("ignore", module=r"(PIL|pydicom)\.")
            yield
    finally:
        _is_decoding.reset(token)
