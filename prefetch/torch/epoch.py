"""One pass over a DataLoader."""

import pkgutil
import sys
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, Self

from prefetch.errors import PrefetchError, SampleError
from prefetch.system.arrays import as_list
from prefetch.trainer.looks import look_from

SampledKeys = tuple[int, list[Any]]  # a step, and the keys of its samples
Make = Callable[[Iterable[SampledKeys]], Generator[Any, None, None]]  # it may draw on the tasks some way ahead


def checksum(keys: list[Any], earlier: int) -> int:
    """Of the first and last keys of the batches so far, where those are numbers."""
    return zlib.crc32(
        repr([key for key in map(as_list, keys[:1] + keys[-1:]) if isinstance(key, int)]).encode(), earlier
    )


class Epoch:
    """As with PyTorch's iterator, a batch that fails is passed over, and the next call gives the one after it."""

    def __init__(
        self, tasks: Iterator[SampledKeys], make: Make, length: Callable[[], int], record: dict[str, Any]
    ) -> None:
        """It keeps the counts in `record` up to date."""
        self.on_loop: Callable[[], None] = lambda: None  # is called once this is known to be more than a look
        self._tasks, self._make, self._length, self._record = tasks, make, length, record
        self._asked: deque[SampledKeys] = deque()
        self._calls = 0
        self._batches: Generator[Any, None, None] | None = None

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        self._calls += 1
        if self._calls == 2 or (self._calls == 1 and not look_from(sys._getframe(1))):
            self.on_loop()
        batches, self._batches = self._batches, None
        batches = batches or self._make(chain(list(self._asked), _noted(self._tasks, self._asked)))
        try:
            batch = next(batches)
        except StopIteration:
            self._record["_iterator_finished"] = True
            self.on_loop()
            raise
        except Exception as error:
            if self._asked and (isinstance(error, SampleError) or not isinstance(error, PrefetchError)):
                self._count()
            raise _also_of_its_own_class(error) from error.__cause__
        self._batches = batches
        self._count()
        return batch

    def pause(self) -> None:
        """Drops what was prefetched. It is asked for again if the epoch goes on."""
        batches, self._batches = self._batches, None
        if batches:
            batches.close()

    def _count(self) -> None:
        self._record["_num_yielded"] += 1
        self._record["checksum"] = checksum(self._asked.popleft()[1], self._record["checksum"])


def _noted(tasks: Iterator[SampledKeys], asked: deque[SampledKeys]) -> Iterator[SampledKeys]:
    for task in tasks:
        asked.append(task)
        yield task


def _also_of_its_own_class(error: Exception) -> Exception:
    """A SampleError that `except` also takes for the exception that the dataset raised, as it would with PyTorch."""
    if not isinstance(error, SampleError):
        return error
    if error.__cause__ or error._cause.partition(":")[0] in sys.modules:
        with suppress(Exception):  # the class is a local one, or cannot be subclassed
            cause = type(error.__cause__) if error.__cause__ else pkgutil.resolve_name(error._cause)
            if issubclass(cause, Exception) and not issubclass(cause, StopIteration | PrefetchError):
                both: Any = type("SampleError", (SampleError, cause), {"__reduce__": lambda self: error.__reduce__()})
                mixed: SampleError = both.__new__(both)
                mixed.args, mixed.message, mixed.trace = error.args, error.message, error.trace
                return mixed
    return error
