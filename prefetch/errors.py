"""What prefetch raises. A message gives the thing, its value and the remedy."""

from prefetch.system.terminal import printable, printable_lines


class PrefetchError(Exception):
    """The base of every error. `trace` is the traceback from the process that failed, if that was another one."""

    _cause = ""  # the class of the exception in that process, as module:name

    def __init__(self, message: str, trace: str = "") -> None:
        super().__init__(message, trace)
        self.message = message
        self.trace = trace

    def __str__(self) -> str:
        message = printable(self.message)
        return f"{message}\n\n{printable_lines(self.trace)}" if self.trace else message


class ConfigError(PrefetchError):
    """The settings, a checkpoint or the dataset's description cannot be used."""


class SampleError(PrefetchError):
    """A sample could not be read or processed."""


class DaemonError(PrefetchError):
    """The daemon is absent, does not answer, or cannot go on."""


class DataWarning(UserWarning):
    """Loading goes on, but something about the data deserves a look."""
