"""Keypoints: which are still visible after a move, and which change places in a mirror image."""

import re
from collections.abc import Sequence

import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.arrays import Array

_UNKNOWN = -1
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}
# Parts that are their own mirror image.
_MIDDLE = {
    "back", "base", "beak", "belly", "body", "bottom", "center", "centre", "chest", "chin", "crown", "forehead", "head",
    "mid", "middle", "mouth", "neck", "nose", "pelvis", "root", "snout", "spine", "tail", "thorax", "throat", "tip",
    "top", "upper", "lower", "of", "the",
}  # fmt: skip
_CHAINS = {"neck", "spine", "tail"}  # whose numbered points all lie in the middle


def keypoints_at(points: Array, visibility: Array, window: Array) -> Array:
    """(n, K, 3) from their new places. Those that were invisible, or now lie outside `window`, are all 0."""
    (left, top, right, bottom), x, y = window.tolist(), points[..., 0], points[..., 1]
    keypoints = np.concatenate([points, visibility[..., None]], axis=-1)
    keypoints[~((visibility > 0) & (x >= left) & (x <= right) & (y >= top) & (y <= bottom))] = 0
    return keypoints


def flipped_keypoints(keypoints: Array, labels: Array, mirrors: Array | None) -> Array:
    """(n, K, 3) with left and right exchanged. `mirrors` has a row from `mirrored` for each class, or one for all."""
    count = keypoints.shape[1]
    if not keypoints.size:
        return keypoints
    if mirrors is None:
        mirrors = np.array([mirrored([], count)])
    if mirrors.shape[1] != count:
        raise ConfigError(
            f"Objects have {count} keypoints, and keypoint_flip or their names are for {mirrors.shape[1]}."
        )
    partners = mirrors.take(labels, axis=0, mode="clip")
    if (doubtful := (partners == _UNKNOWN) & (keypoints[..., 2] > 0)).any():
        raise ConfigError(
            f"A transform mirrors the image, and no name tells whether keypoint {doubtful.any(axis=0).argmax()} is on "
            "the left or the right. Set the source's keypoint_flip: for each keypoint, the number of the one that "
            "takes its place, such as [0, 2, 1]."
        )
    return np.take_along_axis(keypoints, np.where(partners == _UNKNOWN, np.arange(count), partners)[..., None], axis=1)


def mirrored(names: Sequence[object], count: int) -> list[int]:
    """For each of `count` keypoints, the one that takes its place in a mirror image, or -1 if the names do not tell."""
    spellings = [str(name).lower() for name in names]
    partners = [_partner(name, spellings) for name in spellings]
    pairs = {point: other for point, other in enumerate(partners) if other != _UNKNOWN and partners[other] == point}
    result = []
    for point in range(count):
        words = _words(str(names[point])) if point < len(names) else set()
        # Where other names have a side, a plain word without one lies in the middle. A number could be anywhere.
        is_plain = bool(pairs and words) and not any(map(str.isdigit, words))
        numbers = set(filter(str.isdigit, words)) if words & _CHAINS else set()
        is_known_middle = bool(words) and words - numbers <= _MIDDLE
        is_middle = not words & _OTHER_SIDE.keys() and (count == 1 or is_plain or is_known_middle)
        result.append(pairs.get(point, point if is_middle else _UNKNOWN))
    return result


def _words(name: str) -> set[str]:
    """Of `left_eye`, `LEye` or `ear2`."""
    return set(map(str.lower, re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)))


def _partner(name: str, names: list[str]) -> int:
    """The one that differs only in its side: by whole words, by a letter at a word's start or end, or by any one."""
    by_words = re.sub(r"left|right|(?<![a-z])[lr](?![a-z])", lambda side: _OTHER_SIDE[side[0]], name)
    if by_words != name and by_words in names:
        return names.index(by_words)
    for pattern in (r"(?<![a-z])[lr]|[lr](?![a-z])", "[lr]"):
        sides = re.finditer(pattern, name)
        found = {name[: side.start()] + _OTHER_SIDE[side[0]] + name[side.end() :] for side in sides} & set(names)
        if len(found) == 1:
            return names.index(found.pop())
    return _UNKNOWN
