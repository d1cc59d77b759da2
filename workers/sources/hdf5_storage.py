"""Checks where an HDF5 dataset's bytes really are. For a part that is missing, HDF5 gives zeros and no error."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.arrays import Array
from prefetch.workers.index.scan_log import ScanLog

_CHUNK_CACHE = 32 << 20
_DEEPEST = 8  # virtual datasets that are made of virtual datasets


def open_hdf5(path: Path) -> Any:
    import h5py

    path.stat()  # for a plainer error than HDF5's
    try:
        # Some file systems have no locks, so a rewrite is caught by the file's size and time instead. With the usual
        # driver, HDF5 would refuse a file that this process also has open with locks.
        return h5py.File(path, "r", driver="stdio", locking=False, rdcc_nbytes=_CHUNK_CACHE)
    except OSError as error:
        raise ConfigError(f"{path} cannot be opened as HDF5: {error}") from None


def check_storage(dataset: Any, scan_log: ScanLog, depth: int = 0) -> Array:
    """Raises ConfigError for a part that is missing. Tells for each row whether any of it was never written."""
    file = Path(dataset.file.filename)
    about = f"{file}: {dataset.name.lstrip('/')}"
    scan_log.pinned.add_stamp(file)
    _require_filters(dataset, about)
    rows = len(dataset) if dataset.shape else 1
    if dataset.is_virtual and depth < _DEEPEST:
        return _check_virtual(dataset, about, scan_log, depth)
    if dataset.external:
        _check_external(dataset, about, scan_log)
    elif dataset.chunks:
        return _unwritten_chunks(dataset)
    elif dataset.size and not dataset.id.get_storage_size():
        return np.ones(rows, bool)
    return np.zeros(rows, bool)


def _unwritten_chunks(dataset: Any) -> Array:
    grid = [-(-side // chunk) for side, chunk in zip(dataset.shape, dataset.chunks, strict=True)]
    if dataset.id.get_num_chunks() >= math.prod(grid):
        return np.zeros(len(dataset), bool)
    first_rows: list[int] = []
    dataset.id.chunk_iter(lambda chunk: first_rows.append(chunk.chunk_offset[0]))
    written = np.bincount(np.array(first_rows, int) // dataset.chunks[0], minlength=grid[0])
    height = dataset.chunks[0]
    unwritten = np.repeat(written < math.prod(grid[1:]), height)[: len(dataset)]
    # Where the writing stopped within a chunk, its last images are blank. A label of 0 cannot be told from a blank.
    for gap in np.flatnonzero(unwritten[1:] & ~unwritten[:-1]) + 1 if dataset.ndim > 2 else ():
        for row in range(gap - 1, gap - height, -1):
            if (dataset[row] != dataset.fillvalue).any():
                break
            unwritten[row] = True
    return unwritten


def _selected_rows(space: Any, count: int) -> Array:
    """Those of `count` that a virtual part reads or fills."""
    from h5py import h5s

    if space.get_select_type() == h5s.SEL_ALL:
        return np.arange(count)
    if space.is_regular_hyperslab():
        start, stride, blocks, length = (values[0] for values in space.get_regular_hyperslab())
        return np.ravel(start + stride * np.arange(blocks)[:, None] + np.arange(length))
    first, last = space.get_select_bounds()
    return np.arange(first[0], last[0] + 1)


def _require_filters(dataset: Any, about: str) -> None:
    import h5py

    storage = dataset.id.get_create_plist()
    for code, _, _, name in map(storage.get_filter, range(storage.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            load_filters()
        if not h5py.h5z.filter_avail(code):
            raise ConfigError(
                f"{about} is compressed with the filter {name.decode(errors='replace').split(';')[0][:40]} ({code}), "
                "which h5py lacks. `pip install hdf5plugin` adds Blosc, Zstd, LZ4 and others."
            )


def load_filters() -> None:
    try:
        import hdf5plugin  # noqa: F401 (importing it registers them)
    except ImportError:  # `check_storage` names the remedy, if one is needed
        return


def _part(name: str, folders: list[Path], about: str, scan_log: ScanLog) -> Path:
    """The first that exists, of the places where HDF5 looks."""
    path = next((folder / name for folder in folders if (folder / name).exists()), None)
    if path is None:
        raise ConfigError(f"{about} draws on {name}, which is missing.")
    scan_log.pinned.add_stamp(path)
    return path


def _check_virtual(dataset: Any, about: str, scan_log: ScanLog, depth: int) -> Array:
    from h5py import h5s

    file = Path(dataset.file.filename)
    covered = np.zeros(len(dataset), np.int64)  # of each row's values
    for part in dataset.virtual_sources():
        name = file.name if part.file_name == "." else part.file_name
        if "%b" in name + part.dset_name:  # a pattern for any number of parts
            return np.zeros(len(dataset), bool)
        moved = not os.path.exists(name) and (file.parent / os.path.basename(name)).exists() and os.path.isabs(name)
        path = _part(os.path.basename(name) if moved else name, [file.parent, Path.cwd()], about, scan_log)
        with open_hdf5(path) as other:
            source = other.get(part.dset_name)
            if not hasattr(source, "dtype"):
                raise ConfigError(f"{about} draws on {part.dset_name} in {path}, which is missing.")
            needed = part.vspace.get_select_npoints()
            is_whole = part.src_space.get_select_type() == h5s.SEL_ALL
            last = () if is_whole or not needed else part.src_space.get_select_bounds()[1]
            if source.size < needed or any(end >= side for end, side in zip(last, source.shape, strict=False)):
                raise ConfigError(f"{about} draws on {part.dset_name} in {path}, which is cut short: {source.shape}.")
            unwritten = check_storage(source, scan_log, depth + 1)
        if needed:
            rows = _selected_rows(part.vspace, len(dataset))
            unwritten = unwritten[_selected_rows(part.src_space, len(unwritten))]
            is_written = ~unwritten if len(unwritten) == len(rows) else not unwritten.any()
            covered[rows] += is_written * (needed // len(rows))
    return np.asarray(covered < math.prod(dataset.shape[1:]))


def _check_external(dataset: Any, about: str, scan_log: ScanLog) -> None:
    prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix() or b"")
    left = dataset.nbytes
    for name, offset, size in dataset.external:
        path, needed = _part(name, [Path.cwd() / prefix], about, scan_log), min(size, left)
        if path.stat().st_size < offset + needed:
            raise ConfigError(f"{about} draws on {path}, which is cut short: it needs {offset + needed:,} bytes.")
        left -= needed
