"""What one map's file cannot tell and its set can, such as whether 255 marks the object or pixels to ignore.

A survey counts the styles of a few files. It depends on the data alone, so every worker comes to the same result.
"""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto

import cv2
import numpy as np

from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError
from prefetch.workers.targets.maps import Map

_ENOUGH = 16  # files that are not blank
_VOID_WEIGHT = 8  # one file with 255 beside other labels outweighs so many with 255 alone
_NEAR = 32  # levels that are closer than this to black or white are a JPEG's ringing, or the foot of an edge
_MANY_GREYS = 16
_JPEG_DRIFT = 8  # by how much a JPEG may shift a flat black or white
_EITHER_REMAP = "Set remap: {255: 1} if 255 marks the object, or remap: {255: 255} to keep the labels as they are"


class Style(Enum):
    EMPTY = auto()  # all 0
    FULL = auto()  # all 255
    BLACK_AND_WHITE = auto()  # 0 and 255, perhaps with smooth edges
    ZERO_AND_ONE = auto()
    LABELS = auto()
    LABELS_AND_VOID = auto()  # 255 beside other labels, as in VOC


def _levels(values: Array) -> Array | None:
    """(H, W, 1) as uint8, unless they are other numbers than a grey picture's."""
    if values.dtype == np.uint8:
        return np.ascontiguousarray(values)
    if values.dtype == np.uint16 and values.max() == 65535:
        return np.where(values == 65535, 255, np.ceil(values / 257).clip(max=254)).astype(np.uint8)
    if values.min() >= 0 and values.max() <= 255 and (values.dtype.kind != "f" or (values == np.rint(values)).all()):
        return values.astype(np.uint8, order="C")
    return None


def levels_in(levels: Array) -> set[int]:
    """The values that occur in a uint8 plane."""
    return set(np.flatnonzero(cv2.calcHist([levels], [0], None, [256], [0, 256])).tolist())


def _extremes(levels: Array, side: int) -> tuple[Array, Array]:
    """The darkest and the brightest level in the square around each pixel."""
    square = np.ones((side, side), np.uint8)
    return cv2.erode(levels, square), cv2.dilate(levels, square)


def _flat_levels(plane: Array, side: int) -> Array:
    """Those that fill a square of this side."""
    darkest, brightest = _extremes(plane, side)
    return np.unique(plane[darkest == brightest])


def _fills_only_black_and_white(plane: Array, is_lossy: bool) -> bool:
    flat = _flat_levels(plane, 8)
    if not is_lossy:
        return set(flat.tolist()) <= {0, 255}
    # Compression shifts black and white a little, and single blocks of up to 16 pixels by a level or two more.
    blacks, whites = flat[flat <= _JPEG_DRIFT], flat[flat >= 255 - _JPEG_DRIFT]
    if len(blacks) + len(whites) < len(flat) or any(len(side) and np.ptp(side) > 2 for side in (blacks, whites)):
        return False
    wide = _flat_levels(plane, 17)
    return len(wide) == len(np.unique(wide > 127))


def _has_smooth_edges(levels: Array, is_lossy: bool) -> bool:
    """Whether its greys only lie on the edges between black and white. Labels fill areas, or stand out as lines."""
    plane = levels[..., 0]
    is_grey = (plane >= _NEAR) & (plane < 256 - _NEAR)
    if is_grey.mean() > 0.5 or not (is_lossy or ((plane >= _NEAR) & (plane < 255)).any()):
        return False
    if not _fills_only_black_and_white(plane, is_lossy):
        return False
    if plane.max() < _NEAR:
        return bool(plane.min() == plane.max())
    darkest, brightest = _extremes(plane, 5)
    is_on_a_slope = (darkest < plane) & (plane < brightest)
    specks = (brightest - darkest > 127).sum() // 100  # which ringing may leave beside sharp edges
    return bool((is_grey & ~is_on_a_slope).sum() <= (is_grey & is_on_a_slope).sum() + specks)


def _is_blurred_lines(levels: Array) -> bool:
    """Of a map with many greys. Thin white lines that were resized smoothly never reach white, and fill no area."""
    plane = levels[..., 0]
    if cv2.countNonZero(plane) > plane.size // 4 or plane.max() < _NEAR:
        return False
    left, right = plane[:, :-1], plane[:, 1:]
    are_both_marked = (left > 0) & (right > 0)
    return bool(2 * (are_both_marked & (left != right)).sum() > are_both_marked.sum() > _MANY_GREYS)


def style_of(values: Array, is_lossy: bool) -> Style:
    """Of a map with one channel."""
    if (levels := _levels(values)) is None:
        return Style.LABELS
    present = levels_in(levels)
    greys = present - {0, 255}
    if not greys:
        return Style.BLACK_AND_WHITE if len(present) == 2 else Style.FULL if 255 in present else Style.EMPTY
    if is_lossy and len(present) == 1 and _has_smooth_edges(levels, is_lossy):
        return Style.FULL if max(present) > 127 else Style.EMPTY
    if present <= {0, 1}:
        return Style.ZERO_AND_ONE
    reaches_white = max(present) >= 255 - _JPEG_DRIFT
    if reaches_white and (is_lossy or len(greys) > 1) and _has_smooth_edges(levels, is_lossy):
        return Style.BLACK_AND_WHITE
    return Style.LABELS_AND_VOID if 255 in present else Style.LABELS


@dataclass
class Survey:
    styles: Counter[Style] = field(default_factory=Counter)
    mattes: int = 0  # files whose shape lies in their alpha channel
    colours: dict[int, list[int]] = field(default_factory=dict)  # of each palette index, where it was first used

    @property
    def _telling(self) -> int:
        return self.styles.total() - self.styles[Style.EMPTY] - self.styles[Style.FULL]

    @property
    def is_complete(self) -> bool:
        return self._telling >= _ENOUGH

    @property
    def has_mattes(self) -> bool:
        return 2 * self.mattes > self._telling

    @property
    def _has_labels(self) -> bool:
        return bool(self.styles[Style.LABELS] or self.styles[Style.LABELS_AND_VOID])

    @property
    def is_binary(self) -> bool:
        """Whether its masks show the object in white."""
        if not self._telling:
            return bool(self.styles[Style.EMPTY] and self.styles[Style.FULL])
        against = self.styles[Style.LABELS] + _VOID_WEIGHT * self.styles[Style.LABELS_AND_VOID]
        return self.styles[Style.BLACK_AND_WHITE] > against

    @property
    def findings(self) -> tuple[object, ...]:
        """What it changes in how a file is read, for a cache's seal. It is empty for a set of plain labels."""
        findings = self.is_binary, self.has_mattes, sorted(self.colours.items())
        return findings if any(findings) else ()

    def agreeing_with(self, reference: "Survey") -> "Survey":
        """Adds the reference stream's palette and, if this set has only a few files of 0 and 255, its counts."""
        colours = self.colours | reference.colours
        if self.is_complete or self._telling > self.styles[Style.BLACK_AND_WHITE]:
            return Survey(self.styles, self.mattes, colours)
        if self._telling:  # they are mattes or not, whatever the reference's files are
            mattes = self.has_mattes * (self._telling + reference._telling)
            return Survey(self.styles + reference.styles, mattes, colours)
        return Survey(self.styles + reference.styles, reference.mattes, colours)

    def checked_indices(self, indices: Array, colours: dict[int, list[int]]) -> Array:
        """A palette file's labels. `colours` are those of the indices that it uses."""
        for index, colour in colours.items():
            if (usual := self.colours.get(index, colour)) == colour:
                continue
            owners = [label for label, known in self.colours.items() if known == colour]
            if len(colours) == 1 and len(owners) == 1:  # a writer has cut the palette down to its one colour
                return np.full_like(indices, owners[0])
            raise BadSampleError(
                f"has the colour {colour} for the index {index}, and other maps have {usual}. Give each label's "
                "colour under colors, or set remap: {0: 0} if the indices are the labels"
            )
        return indices

    def labels(self, values: Array, settings: Map, is_lossy: bool) -> Array:
        """Takes a map with one channel, and gives what `Map.converted` should make labels of."""
        levels = _levels(values)
        present = set() if levels is None else levels_in(levels)
        greys = present - {0, 255} - settings.remap.keys()
        if levels is not None and not greys:
            return values if settings.remap else self._black_and_white(values, levels, present)
        may_be_smooth = self.is_binary or (is_lossy and len(present) == 1)
        if levels is not None and may_be_smooth and _has_smooth_edges(levels, is_lossy):
            sharp = np.where(levels > 127, np.uint8(255), np.uint8(0))
            return sharp if settings.remap else self._black_and_white(sharp, sharp, levels_in(sharp))
        if is_lossy:
            raise BadSampleError("is compressed with losses, which has mixed its labels. Save the originals as PNG")
        if settings.remap:
            return values
        if self.is_binary:
            label = min(greys, default=values.max())
            raise BadSampleError(f"has the label {label}, and other maps have only 0 and 255. {_EITHER_REMAP}")
        is_shaded = len(greys) > _MANY_GREYS and max(greys) >= 256 - _NEAR
        if levels is not None and len(greys) > _MANY_GREYS // 2 and _is_blurred_lines(levels):
            raise BadSampleError(
                f"has thin lines with smooth edges, which make {len(present)} labels. Resize masks by the nearest "
                "pixel, or give each level's label under remap"
            )
        if is_shaded and style_of(values, is_lossy) is Style.BLACK_AND_WHITE:
            raise BadSampleError(
                f"is black and white with smooth edges, which make {len(present)} labels, and other maps are not. "
                "Save it with its own labels alone, or give each level's label under remap"
            )
        return values

    def _black_and_white(self, values: Array, levels: Array, present: set[int]) -> Array:
        if self.is_binary:
            return levels >> 7
        if len(present) == 2 and not self._has_labels:
            raise BadSampleError(f"has only 0 and 255, and other maps do not show what 255 means. {_EITHER_REMAP}")
        return values
