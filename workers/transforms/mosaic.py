"""YOLO's mosaic, with its random zoom and shift folded in, so that each tile is resized once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from prefetch.sampling.draws import Draws
from prefetch.shard.geometry import Geometry, Interpolation, rounded
from prefetch.system.arrays import Array
from prefetch.system.settings import Chance, Size
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.transforms.base import BuiltInTransform, Context, Level, Zoom, between, check_ranges, width_height
from prefetch.workers.transforms.chain import Materialize
from prefetch.workers.transforms.geometric import scaled

_CORNERS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])  # right of the meeting point, and below it


class Mosaic(BuiltInTransform, frozen=True, tag="mosaic"):
    """The sample and three random others meet at a random point. One that misses the canvas is never decoded."""

    size: Size
    scale: tuple[Zoom, Zoom] = (0.5, 1.5)
    translate: Chance = 0.1
    fill: Level = 114
    interpolation: Interpolation = "linear"

    def __post_init__(self) -> None:
        check_ranges(scale=self.scale)

    def check_place(self, earlier: Sequence[Any]) -> None:
        super().check_place(earlier)
        if earlier and not isinstance(earlier[-1], Materialize):
            raise ValueError("mosaic must come first, or right after materialize")

    def shape(self, size: Array | None) -> Array | None:
        return width_height(self.size)

    def _placed(self, geometry: Geometry, corner: Array, zoom: Array, centre: Array, meeting: Array) -> Geometry:
        size = width_height(self.size)
        fitted = scaled(geometry.size, (size / geometry.size).min(axis=1) * zoom[:, 0])
        # YOLO lays the tiles on a sheet of twice the size, which cuts them before the canvas does.
        sheet_start, sheet_size = rounded(centre - size * zoom), rounded(2 * size * zoom)
        on_sheet = geometry.resized(fitted, self.interpolation).window(
            sheet_start - (meeting - fitted * (1 - corner)), sheet_size, self.fill
        )
        # The last resize only narrows the crop to what shows, so that no more is decoded and resized.
        return on_sheet.window(-sheet_start, size, self.fill).resized(size, self.interpolation)

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        size, uniform = width_height(self.size), draws.child(0).uniform(5)
        zoom = between(self.scale, uniform[:, :1])
        centre = size * (0.5 + self.translate * (2 * uniform[:, 1:3] - 1))
        meeting = rounded(centre + size * zoom * (uniform[:, 3:] - 0.5))
        others = context.members[draws.child(1).integers(len(context.members), 3)]

        # The sample itself takes the corner that faces the canvas's middle, so that it always shows.
        own = (meeting < size / 2).astype(np.int64)
        draft = replace(draft, geometry=self._placed(draft.geometry, own, zoom, centre, meeting)).flattened()
        for tile, (indices, turn) in enumerate(zip(others.T, _CORNERS[1:], strict=True)):
            corner = own ^ turn
            rows = np.flatnonzero(np.where(corner, meeting < size, meeting > 0).all(axis=1))
            if len(rows):
                tiles = context.fetch(indices[rows], draws[rows].child(2 + tile))
                placed = self._placed(tiles.geometry, corner[rows], zoom[rows], centre[rows], meeting[rows])
                draft = draft.covered(rows, replace(tiles, geometry=placed))
        return draft
