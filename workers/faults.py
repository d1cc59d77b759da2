"""Tells a bad sample, which a stand-in may replace, from a passing fault, which is tried again."""

import errno

_LASTING = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG)


class BadSampleError(Exception):
    """The current sample is missing or cannot be decoded. The message says why, and reads on from its name."""


class UserCodeError(Exception):
    """The user's code has given something that cannot be used. The message reads on from the sample's name."""


def is_bad_sample(error: Exception, from_user_code: bool) -> bool:
    if isinstance(error, BadSampleError):
        return True
    if not isinstance(error, OSError) or isinstance(error, TimeoutError | ConnectionError):
        return False
    return error.errno in _LASTING or (error.errno is None and from_user_code)  # Pillow's errors have no number


def reason(error: Exception, sample: str) -> str:
    """What to say after the sample's name."""
    if isinstance(error, OSError) and error.filename == sample:
        return f"it cannot be read ({error.strerror})"
    if isinstance(error, BadSampleError | UserCodeError):
        return str(error)
    return f"{type(error).__name__}: {error}"
