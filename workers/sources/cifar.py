"""CIFAR-10 and CIFAR-100, in their Python or binary form, unpacked or as the downloaded archive."""

import io
import pickle
import re
import tarfile
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.settings import AnyPath
from prefetch.workers.index.scan_log import ScanLog
from prefetch.workers.index.table import Table
from prefetch.workers.sources.arrays import as_text
from prefetch.workers.sources.base import Labelled
from prefetch.workers.sources.tar_members import CheckedHeader
from prefetch.workers.storage.files import MAX_FILE_BYTES

_BATCHES = {"train": r"(data_batch_\d+|train)(\.bin)?", "test": r"(test_batch|test)(\.bin)?"}
_CLASS_NAMES = r"batches\.meta(\.txt)?|meta|(fine|coarse)_label_names\.txt"


class _Inert:
    """Stands in for NumPy's constructors, and only keeps the bytes that the pickle offers them."""

    def __init__(self, *arguments: object) -> None:
        self.__setstate__(arguments)

    def __setstate__(self, state: Any) -> None:
        self.data = max((part for part in state if isinstance(part, bytes | bytearray)), key=len, default=b"")


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Inert
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in Python 2's protocol
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _unpickled(data: bytes) -> dict[str, Any]:
    content = _DataOnly(io.BytesIO(data), encoding="bytes").load()
    return {key.decode() if isinstance(key, bytes) else key: value for key, value in content.items()}


class Cifar(Labelled, frozen=True, tag="cifar"):
    """CIFAR-10 or CIFAR-100: the archive or its folder."""

    needs_local_files: ClassVar[bool] = True

    path: AnyPath
    split: Literal["train", "test"] = "train"
    coarse: bool = False  # CIFAR-100's 20 superclasses as the labels

    def _wanted(self, name: str) -> bool:
        return bool(re.fullmatch(f"{_BATCHES[self.split]}|{_CLASS_NAMES}", name))

    def _own_files(self) -> list[Path]:
        if not self.path.is_dir():
            return [self.path]
        for pattern in ("*", "cifar-*/*"):
            found = sorted(file for file in self.path.glob(pattern) if self._wanted(file.name) and file.is_file())
            if found:
                return found
        return []

    def files(self) -> list[Path]:
        return [*self._own_files(), *super().files()]

    def _contents(self) -> dict[str, bytes]:
        if self.path.is_dir():
            files = self._own_files()
            if len({file.parent for file in files}) > 1:
                raise ValueError("it holds several CIFAR folders. Name one of them")
            return {file.name: file.read_bytes() for file in files}
        with tarfile.open(self.path, tarinfo=CheckedHeader) as archive:
            contents = {}
            for member in archive:
                name = Path(member.name).name
                if member.isfile() and self._wanted(name) and (file := archive.extractfile(member)):
                    if member.size > MAX_FILE_BYTES:
                        raise ValueError(f"{name} declares {member.size:,} bytes, and the limit is {MAX_FILE_BYTES:,}")
                    contents[name] = file.read()
            return contents

    def scan(self, scan_log: ScanLog) -> Table:
        try:
            contents = self._contents()
            if 0 < (count := sum(name.startswith("data_batch") for name in contents)) < 5:
                scan_log.count("training batches of CIFAR-10 that are missing", self.path, 5 - count)
            return self._table(contents)
        except (pickle.UnpicklingError, tarfile.TarError, EOFError, ValueError, LookupError, AttributeError) as error:
            raise ConfigError(f"{self.path} is not CIFAR as downloaded: {error}.") from None

    def _table(self, contents: dict[str, bytes]) -> Table:
        batches = sorted(name for name in contents if re.fullmatch(_BATCHES[self.split], name))
        if not batches:
            raise ValueError(f"it holds no {self.split} batch")
        hundred = "batch" not in batches[0]
        if self.coarse and not hundred:
            raise ValueError("CIFAR-10 has no coarse labels")
        kind = ("coarse_" if self.coarse else "fine_") if hundred else ""
        rows, labels, names = [], [], []
        for name in batches:
            if name.endswith(".bin"):
                records = np.frombuffer(contents[name], np.uint8).reshape(-1, 3073 + hundred)
                rows.append(records[:, 1 + hundred :])
                labels.append(records[:, int(kind == "fine_")])
            else:
                batch = _unpickled(contents[name])
                labels.append(np.array(batch[f"{kind}labels"]))
                rows.append(np.frombuffer(batch["data"].data, np.uint8).reshape(len(labels[-1]), 3072))
                names += batch.get("filenames", [])
        pixels = np.ascontiguousarray(np.concatenate(rows).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
        return Table(
            len(pixels),
            names=as_text(np.array(names)) if len(names) == len(pixels) else None,
            labels=np.concatenate(labels).astype(np.int64),
            classes=_class_names(contents, kind),
            sizes=np.full((len(pixels), 2), 32),
            pixels=pixels,
        )


def _class_names(contents: dict[str, bytes], kind: str) -> list[str]:
    if text := contents.get(f"{kind}label_names.txt") or contents.get("batches.meta.txt"):
        return text.decode().split()
    pickled = contents.get("meta") or contents.get("batches.meta")
    names = _unpickled(pickled)[f"{kind}label_names"] if pickled else []
    return [name.decode() if isinstance(name, bytes) else name for name in names]
