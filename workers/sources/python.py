"""The source that holds the user's own: any dataset object, or a subclass of `Source`."""

import hashlib
import os
import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from prefetch.config.validation import construct
from prefetch.errors import ConfigError
from prefetch.shard.sample import Sample
from prefetch.system.arrays import Array, as_list
from prefetch.system.pickling import Pickled, unpickled
from prefetch.system.settings import Given, OptionalPath, default
from prefetch.system.user_code import Code, UserCode, check_names, seed_globals, with_torch_seeded
from prefetch.workers.index.scan_log import ScanLog
from prefetch.workers.index.table import Ragged, Table
from prefetch.workers.sources.base import BuiltInSource, Source
from prefetch.workers.sources.file_names import is_image
from prefetch.workers.targets.keypoints import mirrored


@dataclass(frozen=True)
class UserDataset:
    """The user's dataset behind one interface, whichever form it has."""

    count: int
    get: Callable[[Any], Any]
    collate: Callable[[list[Any]], Any] | None
    get_many: Callable[[list[Any]], Any] | None = None
    seed: Callable[[int], None] = seed_globals


def class_names(sample: Sample) -> set[str]:
    """Those that it uses in place of numbers."""
    labels = [] if sample.labels is None else as_list(sample.labels)
    return {label for label in (sample.label, *labels) if isinstance(label, str)}


def _annotations(sample: Sample) -> bytes:
    """What a checkpoint knows of it. Its folder is left out, so that the data may move."""
    parts = [
        os.path.basename(str(sample.image)),
        sample.name,
        sample.label,
        sample.labels,
        sample.boxes,
        sample.masks,
        sample.keypoints,
        *([] if sample.corners is None else [sample.corners]),
    ]
    return msgspec.msgpack.encode(parts, enc_hook=lambda array: np.asarray(array).tobytes())


class PythonSource(BuiltInSource, frozen=True, dict=True, tag="python"):
    """The dataset that `factory(**args)` gives. In Python, `factory` may also be the dataset itself."""

    factory: Code
    args: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    collate: Given[str | Pickled | None, str | Callable[[list[Any]], Any] | None] = default(None)
    path: OptionalPath = default(None)

    def __post_init__(self) -> None:
        check_names(self.factory, self.collate)

    def user_code(self) -> list[UserCode]:
        return [UserCode(target, self.path) for target in (self.factory, self.collate) if target]

    @property
    def saves_its_index(self) -> bool:
        return False

    def origin(self) -> str:
        return str(self.factory)

    @cached_property
    def _made(self) -> Any:
        factory = self.user_code()[0].load()

        def make() -> Any:
            seed_globals(0)  # a factory that shuffles or splits at random must do the same in every worker
            if isinstance(factory, type) and issubclass(factory, Source):
                return construct(factory, unpickled(self.args), self.path or Path())
            is_dataset = self.user_code()[0].is_object and hasattr(type(factory), "__getitem__")
            return factory if is_dataset or not callable(factory) else factory(**unpickled(self.args))

        try:
            return with_torch_seeded(make)
        except Exception as error:
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> ConfigError:
        cause = error.message if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}"
        return ConfigError(f"{self.factory} failed: {cause}")

    def dataset(self) -> UserDataset:
        dataset = self._made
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
        collate = self.user_code()[1].load() if self.collate else getattr(dataset, "collect_batch", None)
        return UserDataset(int(count), get, collate)

    def scan(self, scan_log: ScanLog) -> Table:
        dataset = self._made
        if isinstance(dataset, Source) and not hasattr(dataset, "__getitem__"):
            return self._listed(dataset, scan_log)
        count = self.dataset().count
        # The names under which torchvision's datasets keep them. Orders by identity need the labels.
        labels = getattr(dataset, "targets", getattr(dataset, "labels", None))
        whole = hasattr(labels, "__len__") and len(labels) == count and count and np.ndim(labels[0]) == 0  # type: ignore[arg-type,index]
        column = np.asarray(labels) if whole else None
        numbers = column.astype(np.int64) if column is not None and column.dtype.kind in "iu" else None
        return Table(count, labels=numbers, classes=self._classes(), mirrored_keypoints=self._mirrors())

    def sample_names(self, table: Table) -> Iterable[str] | None:
        if (records := table.records) is not None:
            samples = (pickle.loads(records[index].data) for index in range(table.count))
            return (str(sample.name or sample.image) for sample in samples)
        # ImageFolder has (path, label) pairs under `samples`, and other datasets have a list of paths under any name.
        for _, entries in sorted(getattr(self._made, "__dict__", {}).items()):
            if isinstance(entries, list | tuple) and len(entries) == table.count:
                paths = [entry[0] if isinstance(entry, list | tuple) and entry else entry for entry in entries]
                if all(isinstance(path, str | os.PathLike) and is_image(str(path)) for path in paths):
                    return map(str, paths)
        return None

    def _attribute(self, name: str) -> Any:
        """Of the dataset, or of the one that it wraps, as PyTorch's Subset and ConcatDataset do."""
        dataset = self._made
        while dataset is not None and not hasattr(dataset, name) and type(dataset).__module__.startswith("torch."):
            dataset = getattr(dataset, "datasets", [getattr(dataset, "dataset", None)])[0]
        return getattr(dataset, name, None)

    def _classes(self) -> list[str]:
        classes = self._attribute("classes")
        return list(map(str, classes)) if isinstance(classes, list | tuple) else []

    def _mirrors(self) -> Array | None:
        names = as_list(self._attribute("keypoint_names"))
        return np.array([mirrored(names, len(names))]) if isinstance(names, list | tuple) and names else None

    def _listed(self, source: Source, scan_log: ScanLog) -> Table:
        records, names, content = [], set[str](), hashlib.sha256()
        try:
            for sample in source.samples():
                scan_log.recorder.progress()
                if not (isinstance(sample, Sample) and isinstance(sample.image, str | os.PathLike)):
                    raise ConfigError("samples() must give Samples whose images are paths. Else define __getitem__.")
                records.append(np.frombuffer(pickle.dumps(sample), np.uint8))
                content.update(_annotations(sample))
                names |= class_names(sample)
        except Exception as error:
            raise self._failure(error) from error
        classes = self._classes() or sorted(names)
        for name in sorted(names - set(classes)):
            raise ConfigError(f"{self.factory} gives the label {name!r}, which is not among its classes.")
        return Table(
            len(records),
            records=Ragged.of(records, np.uint8),
            records_hash=content.hexdigest(),
            gives_samples=True,
            classes=classes,
            named_labels=bool(classes),
            mirrored_keypoints=self._mirrors(),
        )
