"""Lists the files in a tar, and refuses a tar that is damaged."""

import os
import tarfile
from collections.abc import Iterator
from typing import IO

from prefetch.errors import ConfigError
from prefetch.workers.index.scan_log import ScanLog, is_stray
from prefetch.workers.sources.file_names import clean_path
from prefetch.workers.storage.files import MAX_FILE_BYTES

MAX_HEADER_BYTES = 1 << 20

_EXTENDED = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE, b"X")


class CheckedHeader(tarfile.TarInfo):
    """tarfile would read a long name of any declared size into memory, and go round in a circle at a negative one."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:  # tarfile's hook for subclasses
        if self.size < 0 or (self.type in _EXTENDED and self.size > MAX_HEADER_BYTES):
            raise tarfile.ReadError(f"a header declares {self.size:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
        return super()._proc_member(archive)  # type: ignore[misc,no-any-return]


def member_spans(file: IO[bytes], path: str, scan_log: ScanLog) -> dict[str, tuple[int, int]]:
    """The offset and the size of each file, by its name."""

    def contents(offset: int, size: int) -> bytes:
        file.seek(offset)
        return file.read(min(size, MAX_FILE_BYTES))

    spans: dict[str, tuple[int, int]] = {}
    for name, span in _members(file, path, scan_log):
        if any(map(is_stray, name.split("/"))):
            scan_log.count("hidden or system files, skipped", f"{path}: {name}")
            continue
        if name in spans:
            if spans[name][1] != span[1] or contents(*spans[name]) != contents(*span):
                raise ConfigError(
                    f"{path} holds two different files named {name}, which may be two samples or an update of one. "
                    "Pack it again, with a name of its own for each file."
                )
            scan_log.count("members that come again in their tar, used once", f"{path}: {name}")
        spans[name] = span
    return spans


def _members(file: IO[bytes], path: str, scan_log: ScanLog) -> Iterator[tuple[str, tuple[int, int]]]:
    size, spans = file.seek(0, os.SEEK_END), dict[str, tuple[int, int]]()
    file.seek(0)
    try:
        with tarfile.open(fileobj=file, mode="r:", tarinfo=CheckedHeader) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # or it keeps them all
                scan_log.recorder.progress()
                name = clean_path(member.name)
                span = (member.offset_data, member.size) if member.isfile() and not member.issparse() else None
                if span := span or (spans.get(clean_path(member.linkname)) if member.islnk() else None):
                    spans[name] = span
                    yield name, span
                elif not member.isdir():
                    scan_log.warn("members that are symbolic links or special files, skipped", f"{path}: {name}")
            file.seek(end := archive.offset)
    except tarfile.TarError as error:
        raise ConfigError(f"{path} is no tar, or is cut short ({error}). It may be plain, gzip, bzip2 or xz.") from None
    # At a damaged header, and at a cut between two members, tarfile stops without a word.
    if end >= size or any(file.read(tarfile.BLOCKSIZE)):
        raise ConfigError(f"{path} is cut short or damaged after {end:,} bytes. Make or download it again.")
    while rest := file.read(1 << 20):
        if rest.strip(b"\0"):
            raise ConfigError(
                f"{path} goes on after its end mark, as tars that were joined with cat do. Name the parts."
            )
