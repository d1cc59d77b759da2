"""YOLO's mosaic. Its random zoom and shift are folded in, so that each tile is resized once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta

from prefetch.sampling.draws import Draws
from prefetch.shard.geometry import CUBIC, LINEAR, NEAREST, Geometry, Homography, Interpolation, rounded
from prefetch.system.arrays import Array
from prefetch.system.settings import Chance, Size
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.pixels.program import Memoize
from prefetch.workers.transforms.base import BuiltInTransform, Context, Level, Zoom, between, check_ranges, width_height
from prefetch.workers.transforms.chain import Materialize
from prefetch.workers.transforms.geometric import scaled
from prefetch.workers.transforms.warps import Span, check_spans, distortions, shifts

_CORNERS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])  # right of the meeting point, and below it


class _Layout(NamedTuple):
    """Where YOLO's sheet, which has twice the size, lies on each sample's canvas."""

    zoom: Array  # (N, 1)
    centre: Array  # (N, 2)
    meeting: Array  # (N, 2) of the four tiles
    canvas: Array  # (N, 2) its size


class Mosaic(BuiltInTransform, frozen=True, tag="mosaic"):
    """The sample and three random others meet at a random point. One that misses the canvas is never decoded."""

    size: Size
    scale: tuple[Zoom, Zoom] = (0.5, 1.5)
    translate: Chance = 0.1
    fill: Level = 114
    interpolation: Interpolation = "linear"
    degrees: Span = 0.0
    shear: Span = 0.0
    perspective: Span = 0.0
    recent: Annotated[int, Meta(ge=0, le=1024)] = 0  # the others are among so many samples before it; 0 is any sample

    def __post_init__(self) -> None:
        check_ranges(scale=self.scale)
        check_spans(degrees=self.degrees, shear=self.shear, perspective=self.perspective)

    @property
    def rotates_boxes(self) -> bool:
        return bool(np.any(self.degrees) or np.any(self.shear) or np.any(self.perspective))

    def check_place(self, earlier: Sequence[Any], in_view: bool) -> None:
        super().check_place(earlier, in_view)
        if in_view or (earlier and not isinstance(earlier[-1], Materialize)):
            raise ValueError("mosaic must come first, or right after materialize, and not in a view")

    def shape(self, size: Array | None) -> Array | None:
        return width_height(self.size)

    def _fitted(self, sizes: Array, zoom: Array | float) -> Array:
        return scaled(sizes, (width_height(self.size) / sizes).min(axis=1) * zoom)

    def _tile(self, draft: Draft, corner: Array, layout: _Layout) -> Draft:
        size, (zoom, centre, meeting, canvas) = width_height(self.size), layout
        fitted = self._fitted(draft.geometry.size, zoom[:, 0])
        if self.recent:  # as in YOLO, what is kept for others is no larger than `size`
            kept = np.minimum(self._fitted(draft.geometry.size, 1), draft.geometry.size)
            draft = replace(draft, geometry=draft.geometry.resized(kept, self.interpolation)).narrowed()
            draft = draft.then(
                (Memoize(position, self.recent, f"{self.size} {self.interpolation}"),)
                for position in draft.positions.tolist()
            )
        sheet_start, sheet_size = rounded(centre - size * zoom), rounded(2 * size * zoom)
        geometry: Geometry = draft.geometry.resized(fitted, self.interpolation)
        on_sheet = geometry.window(sheet_start - (meeting - fitted * (1 - corner)), sheet_size, self.fill)
        # The last resize only narrows the crop to what shows, so that no more is decoded and resized.
        return replace(draft, geometry=on_sheet.window(-sheet_start, canvas).resized(canvas, self.interpolation))

    def _laid_out(self, draft: Draft, layout: _Layout, shown: Array, draws: Draws, context: Context) -> Draft:
        """`shown`, (N, 4), is the part of each canvas that will show."""
        meeting, positions = layout.meeting, draft.positions
        partners = context.other_samples
        assert partners
        others = partners.draw(draws.child(1), 3)
        # The sample itself takes the corner that faces the middle, so that it always shows.
        quadrant = (meeting < (shown[:, :2] + shown[:, 2:]) / 2).astype(np.int64)
        corners = quadrant[:, None] ^ _CORNERS[1:]
        rows, tiles = np.nonzero(
            np.where(corners, (meeting < shown[:, 2:])[:, None], (meeting > shown[:, :2])[:, None]).all(axis=2)
        )
        draft = self._tile(draft, quadrant, layout).flattened()
        if not len(rows):
            return draft
        keys = draws[rows].child(2 + tiles)
        fetched = (
            partners.read_recent(positions[rows], self.recent, keys)
            if self.recent
            else partners.read(others[rows, tiles], keys)
        )
        return draft.covered(rows, self._tile(fetched, corners[rows, tiles], _Layout(*(part[rows] for part in layout))))

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        size, uniform = np.tile(width_height(self.size), (len(draft), 1)), draws.child(0).uniform(5)
        zoom, whole = between(self.scale, uniform[:, :1]), np.hstack([0 * size, size])
        centre = size * (0.5 + self.translate * (2 * uniform[:, 1:3] - 1))
        if not self.rotates_boxes:
            layout = _Layout(zoom, centre, rounded(centre + size * zoom * (uniform[:, 3:] - 0.5)), size)
            return self._laid_out(draft, layout, whole, draws, context)
        # The tiles are laid on the sheet itself, which is then warped as a whole.
        moves = (
            shifts(centre)
            @ distortions(self.degrees, self.shear, self.perspective, zoom[:, 0], draws.child(5))
            @ shifts(-size)
        )
        shown = np.concatenate([Homography(matrix).boxes(whole[:1]) for matrix in np.linalg.inv(moves)])
        layout = _Layout(np.ones_like(zoom), size, rounded(size * (uniform[:, 3:] + 0.5)), 2 * size)
        interpolation = {"nearest": NEAREST, "cubic": CUBIC}.get(self.interpolation, LINEAR)
        return self._laid_out(draft, layout, shown, draws, context).warped(moves, size, interpolation, [self.fill])
