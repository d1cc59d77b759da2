"""One process that feeds several GPUs."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import islice
from types import FrameType
from typing import Any, Generic, Self

from prefetch.config.loading import ConfigLike
from prefetch.errors import ConfigError
from prefetch.ipc.status import Status
from prefetch.trainer.loader import BatchType, Loader


class SplitLoader(Generic[BatchType]):
    """Like a `Loader`, but each step is a list with one batch for each GPU. Rank variables are ignored."""

    def __init__(self, config: ConfigLike, stream: str | None = None, *, gpus: int) -> None:
        if gpus < 1:
            raise ConfigError(f"gpus is {gpus}, and must be at least 1.")
        self._begin(Loader(config, stream, rank=rank, world_size=gpus) for rank in range(gpus))

    def _begin(self, loaders: Iterable[Loader[Any]]) -> None:
        with ExitStack() as stack:
            self._loaders = [stack.enter_context(loader) for loader in loaders]
            stack.pop_all()
        for loader in self._loaders:
            loader._is_one_rank = False
        first = self._loaders[0]
        self.classes, self.category_ids = first.classes, first.category_ids
        self.image_shape, self.normalization = first.image_shape, first.normalization

    @property
    def epoch(self) -> int:
        return self._loaders[0].epoch

    def __len__(self) -> int:
        return len(self._loaders[0])

    def _together(self, iterators: list[Iterator[Any]]) -> Iterator[list[BatchType]]:
        while True:
            before = [(loader._position, loader._resuming, loader._look) for loader in self._loaders]
            try:
                step = [batch for iterator in iterators for batch in islice(iterator, 1)]
            except BaseException:  # no rank may be left a step ahead of the others
                for loader, state in zip(self._loaders, before, strict=True):
                    loader._position, loader._resuming, loader._look = state
                raise
            if not step:
                return
            yield step

    def __iter__(self) -> Iterator[list[BatchType]]:
        yield from self._together(self._epochs(sys._getframe(1)))

    def _epochs(self, caller: FrameType) -> list[Iterator[Any]]:
        return [loader._epoch(caller) for loader in self._loaders]

    def steps(self, count: int) -> Iterator[list[BatchType]]:
        return self._together([loader.steps(count) for loader in self._loaders])

    def set_epoch(self, epoch: int) -> None:
        for loader in self._loaders:
            loader.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._loaders[0].state_dict()

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        for loader in self._loaders:
            loader.load_state_dict(state, strict=strict)

    def stats(self) -> Status:
        return self._loaders[0].stats()

    def close(self) -> None:
        for loader in self._loaders:
            loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
