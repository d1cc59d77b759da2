"""Errors of single samples. A bad sample may be substituted, a passing fault is tried again, and all else is raised."""

import errno
from typing import Any, NamedTuple

from prefetch.errors import PrefetchError
from prefetch.ipc.arena import NoRoomError

_LASTING = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG)


class BadSampleError(Exception):
    """The sample is missing or cannot be decoded. The message says why, and reads on from its name."""


class UserCodeError(Exception):
    """The user's code has given something that cannot be used. The message reads on from the sample's name."""


class SampleRef(NamedTuple):
    index: Any  # its place in the source, or None if this stands for the whole source
    location: str  # what messages call it, such as its path


class SampleFailure(Exception):
    """An error, together with the sample that it belongs to."""

    def __init__(self, sample: SampleRef, error: Exception) -> None:
        self.sample, self.error = sample, error

    def is_bad_sample(self, from_user_code: bool) -> bool:
        return self.sample.index is not None and is_bad_sample(self.error, from_user_code)

    @property
    def reason(self) -> str:
        """What to say after the sample's name."""
        error = self.error
        if isinstance(error, OSError) and error.filename == self.sample.location:
            return f"it cannot be read ({error.strerror})"
        if isinstance(error, BadSampleError | UserCodeError):
            return str(error)
        return f"{type(error).__name__}: {error}"

    def __str__(self) -> str:
        return f"{self.sample.location}: {self.reason}"


def is_explained(error: BaseException) -> bool:
    """Whether it needs no sample's name, or has one."""
    return isinstance(error, SampleFailure | PrefetchError | NoRoomError)


def is_bad_sample(error: Exception, from_user_code: bool) -> bool:
    if isinstance(error, BadSampleError):
        return True
    if not isinstance(error, OSError) or isinstance(error, TimeoutError | ConnectionError):
        return False
    return error.errno in _LASTING or (error.errno is None and from_user_code)  # Pillow's errors have no number
