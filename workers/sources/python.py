"""The user's own dataset object."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.user_code import UserCode, seed_globals, with_torch_seeded
from prefetch.workers.index.census import Census
from prefetch.workers.index.table import Table
from prefetch.workers.sources.base import Source


@dataclass(frozen=True)
class Dataset:
    """A user's object, whichever of the two forms it has."""

    count: int
    get: Callable[[Any], Any]
    collate: Callable[[list[Any]], Any] | None
    original: Any
    get_many: Callable[[list[Any]], Any] | None = None


class PythonSource(Source, frozen=True, tag="python"):
    factory: str
    args: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    collate: str | None = None
    path: Path | None = None

    def __post_init__(self) -> None:
        self.user_code()

    def user_code(self) -> list[UserCode]:
        return [UserCode(target, self.path) for target in (self.factory, self.collate) if target]

    def origin(self) -> str:
        return self.factory

    def dataset(self) -> Dataset:
        factory, *collate = (code.load() for code in self.user_code())

        def make() -> Any:
            seed_globals(0)  # a factory that shuffles or splits at random must do the same in every worker
            return factory(**self.args)

        try:
            dataset = with_torch_seeded(make)
        except Exception as error:
            raise ConfigError(f"{self.factory} failed: {type(error).__name__}: {error}") from error
        if hasattr(dataset, "get_sample") and hasattr(dataset, "num_samples"):
            count, get = dataset.num_samples, dataset.get_sample
            count = count() if callable(count) else count
        elif hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__"):
            count, get = len(dataset), dataset.__getitem__
        else:
            raise ConfigError(
                f"{self.factory} gave a {type(dataset).__name__}, which has neither __len__ and __getitem__ nor "
                "num_samples and get_sample."
            )
        return Dataset(int(count), get, collate[0] if collate else getattr(dataset, "collect_batch", None), dataset)

    def scan(self, census: Census) -> Table:
        dataset = self.dataset()
        count = dataset.count
        # The names under which torchvision's datasets keep them. Orders by identity need the labels.
        labels = getattr(dataset.original, "targets", getattr(dataset.original, "labels", None))
        classes = getattr(dataset.original, "classes", None)
        whole = hasattr(labels, "__len__") and len(labels) == count and count and np.ndim(labels[0]) == 0  # type: ignore[arg-type,index]
        column = np.asarray(labels) if whole else None
        return Table(
            count,
            labels=column.astype(np.int64) if column is not None and column.dtype.kind in "iu" else None,
            classes=list(map(str, classes)) if isinstance(classes, list | tuple) else [],
        )
