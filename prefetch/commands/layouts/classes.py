"""Layouts with one class an image: CIFAR, MNIST, lists, and a subfolder for each class."""

import posixpath
import re
from collections.abc import Iterator

from prefetch.commands.layouts.evidence import (
    Download,
    Finding,
    Sources,
    by_stream,
    grouped,
    listed,
    sounds_like_maps,
    split_of,
    spread,
)
from prefetch.commands.layouts.pictures import look_at
from prefetch.workers.sources.file_names import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from prefetch.workers.sources.map_files import is_map

_LIST_LINE = re.compile(rf"(.+\.(?:{'|'.join(IMAGE_SUFFIXES + VIDEO_SUFFIXES)}))[\s,;]+([^\s./]+)\s*", re.IGNORECASE)
_ANNOTATION_SUFFIXES = (
    ".txt", ".csv", ".tsv", ".json", ".jsonl", ".geojson", ".xml", ".yaml", ".yml", ".mat", ".npy", ".npz", ".pfm",
    ".pkl", ".h5", ".parquet", ".xlsx", ".xls", ".shp", ".pts",
)  # fmt: skip
_PAPERWORK = re.compile(r"(?i)readme|licen[cs]e|copying|citation|notice|requirements|changelog|credits")
_NO_CLASS = re.compile(r"(?i)(jpeg)?im(a?g)e?s?|data|photos")


def cifar(download: Download) -> Iterator[Finding]:
    pattern = re.compile(r"(.*/|)cifar-10[^/]*|.*?(?=/?data_batch_1)")
    if match := next(filter(None, map(pattern.match, download.files)), None):
        source = {"type": "cifar", "path": download.folder / match[0]}
        sources = {"train": source | {"split": "train"}, "val": source | {"split": "test"}}
        yield Finding("cifar", sources, f"CIFAR in {match.string}", match[0])


def mnist(download: Download) -> Iterator[Finding]:
    streams, sources = by_stream([name for name in download.files if re.search("images.idx3", name)], str), Sources()
    for stream, (name, *_) in streams.items():
        labels = re.sub(r"images(.)idx3", r"labels\1idx1", name)
        sources[stream] = {"type": "mnist", "images": download.folder / name, "labels": download.folder / labels}
    if streams:
        yield Finding("mnist", sources, f"MNIST's idx files, such as {streams['train'][0]}", streams["train"][0])


def lists(download: Download) -> Iterator[Finding]:
    roots = {}
    for name in sorted(download.ending_in(".txt"), key=lambda name: name.count("/"))[:20]:
        matches = list(map(_LIST_LINE.fullmatch, filter(str.strip, download.start_of(name).splitlines()[:64])))
        if all(matches) and (root := download.root_of([match[1] for match in matches if match], name)) is not None:
            roots[name] = root
    if streams := by_stream(roots, str):
        sources = {
            stream: {"type": "list", "path": download.folder / name, "root": download.folder / roots[name]}
            for stream, (name, *_) in streams.items()
        }
        first, *others = streams["train"]
        remarks = [f"Other lists are {listed(others)}."] * bool(others)
        yield Finding("classification", sources, f"a list of images and their labels, {first}", first, remarks)


def class_folders(download: Download) -> Iterator[Finding]:
    """The last resort. It is in doubt while the folder holds anything that may be the real annotations."""
    if not download.images:
        return

    def below(names: list[str]) -> tuple[str, list[str]]:
        """The folder that holds all these images, and its subfolders."""
        top = posixpath.commonpath(list(map(posixpath.dirname, names)))
        return top, sorted({name[len(top) :].lstrip("/").rpartition("/")[0].partition("/")[0] for name in names})

    def looks_like_a_map(name: str) -> bool:
        return is_map(name) and look_at(download.folder / name).kind not in ("photo", "unreadable")

    top, subfolders = below(download.images)
    places = {top: download.images}
    if 2 * sum(bool(split_of(name)) for name in subfolders) > len(subfolders):
        places = grouped(download.images, lambda name: posixpath.join(top, name[len(top) :].lstrip("/").split("/")[0]))
    streams = by_stream(filter(split_of, places) if len(places) > 1 else places, str)
    first = streams["train"][0]
    top, classes = below(places[first])
    sources = {"train": {"type": "folder", "path": download.folder / top}}
    # The first split for validation that has the same classes. Often `test` has none.
    for place in sorted(places.keys() - {first}, key=lambda place: "test" in place.lower()):
        folders = {posixpath.dirname(name) for name in places[place]}
        homes = [
            re.match(rf"({re.escape(place)}.*?)/{re.escape(one)}(/|$)", at) for at in folders for one in classes if one
        ]
        if home := next((match[1] for match in homes if match), None if any(classes) else below(places[place])[0]):
            sources.setdefault("val", {"type": "folder", "path": download.folder / home})
    masks = [name for name in places[first] if sounds_like_maps(name[len(top) :])]
    unexplained = [name for name in download.ending_in(*_ANNOTATION_SUFFIXES) if not _PAPERWORK.search(name)]
    doubt = f"No known layout explains {listed(unexplained, 3)}, which may hold annotations." * bool(unexplained)
    if any(map(_NO_CLASS.fullmatch, classes)) and any(map(sounds_like_maps, classes)):
        doubt = (
            f"The folders {listed(classes)} sound like images and their maps, but their names or sizes do not pair up."
        )
    elif 0 < len(masks) < len(places[first]) and (
        (classes == [""] and len(masks) > 1)  # `with_mask` may be a class, so among classes the pixels decide
        or all(map(looks_like_a_map, spread(masks, 6)))
    ):
        doubt = f"Files such as {masks[0]} sound like maps, but do not start with the names of their images."
    elif "" in classes and len(classes) > 1:
        doubt = f"There are images in the subfolders {listed(classes[1:])}, and others beside those."
    evidence = f"a subfolder for each of the classes {listed(classes)}" if all(classes) else "images without labels"
    remedy = f" To read it as {evidence} all the same, run `prefetchd init classification` on it."
    yield Finding("classification", sources, evidence, places[first][0], doubt=doubt and doubt + remedy * all(classes))
