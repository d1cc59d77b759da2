"""Writes a folder of classes as tars and as tables."""

import io
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq


def listed(folder):
    """Each image's relative name, class and bytes, in the order of a `folder` source."""
    files = sorted(Path(folder).glob("*/*.jpg"))
    return [(f"{file.parent.name}/{file.name}", file.parent.name, file.read_bytes()) for file in files]


def tar(path, members, mode="w"):
    """`members` are pairs of a name and its bytes or text."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            data, info = content.encode() if isinstance(content, str) else content, tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return {"type": "tar", "path": str(path)}


def shards(folder, rows, size, suffix="tar"):
    """In WebDataset's form."""
    for number, first in enumerate(range(0, len(rows), size)):
        members = [
            member
            for name, label, data in rows[first : first + size]
            for member in ((name, data), (name.replace(".jpg", ".cls"), str(label)))
        ]
        tar(folder / f"part-{number:03}.{suffix}", members, {"tar": "w", "tgz": "w:gz"}[suffix])
    return {"type": "tar", "path": str(folder / f"part-{{000..{number:03}}}.{suffix}")}


def with_images(rows):
    images = [{"bytes": data, "path": name} for name, _, data in rows]
    return pa.table({"image": images, "label": [label for _, label, _ in rows]})


def parquet(path, rows, size):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(with_images(rows), path, row_group_size=size)
    return {"type": "table", "path": str(path), "label": "label"}
