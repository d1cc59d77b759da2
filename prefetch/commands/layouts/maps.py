"""Images with label maps or depth maps, in folders of their own or beside them."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from prefetch.commands.layouts.evidence import (
    Download,
    Finding,
    bare_stem,
    by_stream,
    grouped,
    listed,
    sounds_like_maps,
    split_of,
    spread,
)
from prefetch.commands.layouts.objects import voc_lists
from prefetch.commands.layouts.pictures import Look, look_at, map_settings, tiles_for
from prefetch.workers.sources.file_names import stem_of
from prefetch.workers.sources.map_files import is_map

_LARGE = 4096  # pixels a side, above which images are cut into tiles
_MOST_COLOURED = 300  # maps, whose colours are gathered
_SOUNDS_LIKE_INPUT = re.compile(r"(?i)im(a?g)|input|rgb|colou?r|photo|frame")


class _Rule(NamedTuple):
    """The image `images/NAME + image_suffix` has the map `maps/NAME + suffix`. Folders end in a slash, or are empty."""

    images: str
    maps: str
    image_suffix: str
    suffix: str

    @property
    def is_named_as_maps(self) -> bool:
        shared = len(posixpath.commonprefix([self.images, self.maps]).rpartition("/")[0])
        return sounds_like_maps(self.maps[shared:] + self.suffix) and not self.has_maps_for_images(shared)

    def has_maps_for_images(self, shared: int) -> bool:
        return sounds_like_maps(self.images[shared:] + self.image_suffix)

    def __str__(self) -> str:
        return f"{self.maps}*{self.suffix}"


@dataclass(frozen=True)
class _Pairing:
    rule: _Rule
    pairs: list[tuple[str, str]]  # of an image and its map
    unpaired: int  # images
    looks: list[Look]  # of some maps

    @property
    def rank(self) -> tuple[bool, bool, int, str]:
        """The lowest is the likeliest to hold the classes."""
        is_by_instance = bool(re.search(r"(?i)inst|object", str(self.rule)))
        return is_by_instance, any(look.kind == "colours" for look in self.looks), self.unpaired, str(self.rule)


def _cuts(stem: str) -> list[str]:
    """The stem, and each beginning of it up to one of its last separators."""
    return [stem, *(stem[: mark.start()] for mark in list(re.finditer(r"(?<=.)[-_. ]", stem))[:-4:-1])]


def _rule_for(image: str, map_file: str, shared_stem: str) -> _Rule:
    """Subfolders that both have in common, such as a city's, lie within the two folders. A split's does not."""
    ours, theirs = image.split("/")[:-1], map_file.split("/")[:-1]
    while ours and theirs and ours[-1] == theirs[-1] and not split_of(ours[-1]):
        del ours[-1], theirs[-1]
    folders = ("".join(f"{part}/" for part in parts) for parts in (ours, theirs))
    return _Rule(*folders, *(bare_stem(name)[len(shared_stem) :] for name in (image, map_file)))


def _rules_by_role(download: Download) -> set[_Rule]:
    """For a folder for each sample, where files have no name but their role, as `image.png` and `mask.png` do."""
    rules: Counter[_Rule] = Counter()
    for names in (folders := spread(list(download.images_by_folder.values()), 100)):
        images = [name for name in names if not sounds_like_maps(bare_stem(name))]
        if len(images) == 1:
            maps = [name for name in names if _cuts(bare_stem(name))[-1] != _cuts(bare_stem(images[0]))[-1]]
            rules.update(_rule_for(images[0], name, "") for name in maps)
    return {rule for rule, count in rules.items() if count >= min(len(folders), 2)}


def _pairings(download: Download) -> Iterator[_Pairing]:
    @cache
    def look(name: str) -> Look:
        return look_at(download.folder / name)

    files = list(filter(is_map, download.files))
    probes = []
    for names in spread(list(grouped(files, posixpath.dirname).values()), 100):
        forms = grouped(names[:1000], lambda name: re.sub(r".*[-_ ]|.*(?=\.)|\d", "", posixpath.basename(name)))
        for name, *_ in sorted(forms.values(), key=len, reverse=True)[:6]:
            if sounds_like_maps(name) or (not name.lower().endswith((".jpg", ".jpeg")) and look(name).is_a_map):
                probes.append(name)
    wanted, partners = {cut for name in probes for cut in _cuts(bare_stem(name))}, defaultdict(list)
    for image in download.images if probes else ():
        for cut in wanted.intersection(_cuts(bare_stem(image))):
            partners[cut].append(image)
    rules = {
        _rule_for(image, name, cut)
        for name in probes
        for cut in _cuts(bare_stem(name))
        for image in spread([one for one in partners[cut] if one != name and split_of(one) == split_of(name)], 12)
    }
    for rule in sorted(rules | _rules_by_role(download)):
        if re.search(r"(?<![a-zA-Z])\d+(?![a-zA-Z])", rule.suffix + rule.image_suffix) or rule[::2] == rule[1::2]:
            continue  # a number tells samples apart, and not their kinds
        maps = {stem_of(name[len(rule.maps) :]): name for name in files if name.startswith(rule.maps)}
        maps = {stem: name for stem, name in maps.items() if stem.endswith(rule.suffix)}
        are_maps = set(maps.values())
        images = [name for name in download.images if name.startswith(rule.images) and name not in are_maps]
        stems = {name: stem_of(name[len(rule.images) :]) for name in images}
        keys = {name: stem.removesuffix(rule.image_suffix) + rule.suffix for name, stem in stems.items()}
        pairs = [(name, maps[key]) for name, key in keys.items() if key in maps]
        if not pairs or 2 * len(pairs) < min(len(maps), len(images)):
            continue
        looks = [(look(image), look(map_file)) for image, map_file in spread(pairs, 6)]
        if _shows_maps(rule, looks, len(pairs) == len(images) and _are_all_paired(download, rule)):
            yield _Pairing(rule, pairs, len(images) - len(pairs), [theirs for _, theirs in looks])


def _are_all_paired(download: Download, rule: _Rule) -> bool:
    """Whether no third folder of images lies beside the two, as one would among classes."""
    parent = posixpath.commonprefix([rule.images, rule.maps]).rpartition("/")[0]
    beside = [f"{folder}/" for folder in download.images_by_folder if folder.startswith(parent)]
    return all(folder.startswith(rule[:2]) or split_of(folder) != split_of(rule.images) for folder in beside)


def _shows_maps(rule: _Rule, looks: list[tuple[Look, Look]], explains_all: bool) -> bool:
    """`looks` are those of some images and of their maps."""
    alike = sum(ours.sides == theirs.sides or not ours.sides for ours, theirs in looks)
    if 2 * alike <= len(looks):
        return False
    are_maps = all(theirs.is_a_map or (theirs.kind == "two levels" and rule.is_named_as_maps) for _, theirs in looks)
    if rule.is_named_as_maps:
        return are_maps or bool(rule.suffix or _SOUNDS_LIKE_INPUT.search(rule.images))
    are_photos = all(ours.kind in ("photo", "unreadable") for ours, _ in looks)
    return are_maps and are_photos and (explains_all or bool(rule.suffix or _SOUNDS_LIKE_INPUT.search(rule.images)))


def _source(download: Download, pairings: list[_Pairing], remarks: list[str]) -> dict[str, Any]:
    """For the pairings of one split. Of several label maps, it takes the likeliest."""
    images = min(pairings, key=lambda one: (one.rank, -len(one.pairs))).rule.images
    if others := sorted({one.rule.images for one in pairings} - {images}):
        remarks.append(f"It uses the images in {images or 'the top folder'}. Others with maps are in {listed(others)}.")
    maps: dict[str, Any] = {}
    for pairing in sorted((one for one in pairings if one.rule.images == images), key=lambda one: one.rank):
        rule = pairing.rule
        name, settings = map_settings(str(rule), pairing.looks)
        if name in maps or (maps and name == "target"):
            remarks.append(f"The maps {rule} are not used.")
            continue
        suffixes = {key: getattr(rule, key) for key in ("suffix", "image_suffix") if getattr(rule, key)}
        maps[name] = {"path": download.folder / rule.maps, **suffixes, **settings}
    return {"type": "folder", "path": download.folder / images, "labels": "none", "maps": maps}


def _with_all_colours(download: Download, pairings: list[_Pairing]) -> list[_Pairing]:
    """Painted maps get the colours of all splits, so that those are numbered alike."""
    painted = [one for one in pairings if any(look.kind == "colours" for look in one.looks)]
    are_needed = painted and min(pairings, key=lambda one: one.rank) in painted
    names = spread([name for one in painted for _, name in one.pairs], _MOST_COLOURED) if are_needed else []
    looks = [look for name in names if (look := look_at(download.folder / name)).kind == "colours"]
    return [replace(one, looks=one.looks + looks) if one in painted else one for one in pairings]


def images_with_maps(download: Download) -> Iterator[Finding]:
    streams = by_stream(_with_all_colours(download, list(_pairings(download))), lambda one: one.rule.images)
    if not streams:
        return
    remarks: list[str] = []
    sources = {name: _source(download, ones, remarks if name == "train" else []) for name, ones in streams.items()}
    best = min(streams["train"], key=lambda one: one.rank)
    if best.rule.images.endswith("JPEGImages/"):  # only some of VOC's images have maps
        home = best.rule.images.removesuffix("JPEGImages/")
        source = {"type": "voc", "path": download.folder / home, "targets": [], "maps": sources["train"]["maps"]}
        splits = voc_lists(download, home, "Segmentation")
        sources = {name: source | {"split": split} for name, split in splits.items()} or {"train": source}
    if tiles := tiles_for((download.folder / image for image, _ in spread(best.pairs, 6)), _LARGE):
        sources = {name: source | tiles for name, source in sources.items()}
        remarks.append("The images are large, so they are cut into tiles.")
    if any("colors" in settings for settings in sources["train"]["maps"].values()):
        remarks.append("The maps are painted in colours, which are numbered in sorted order under `colors`.")
    image, map_file = best.pairs[0]
    kinds = {"mask": "label maps", "depth": "maps of values", "target": "second images"}
    what = " and ".join(kinds[name] for name in sources["train"]["maps"])
    yield Finding("segmentation", sources, f"images with {what}, such as {map_file} for {image}", map_file, remarks)
