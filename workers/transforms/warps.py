"""Transforms that rotate, shear or tilt the picture."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from prefetch.sampling.draws import Draws
from prefetch.shard.geometry import NEAREST, number_of
from prefetch.system.arrays import Array
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.transforms.base import BuiltInTransform, Colour, Context, between, check_ranges

# A number x is the range from -x to x, and a pair is the range itself.
Span = (
    Annotated[float, Meta(ge=0, le=1e4)]
    | Annotated[tuple[Annotated[float, Meta(ge=-1e4, le=1e4)], ...], Meta(min_length=2, max_length=2)]
)
WarpInterpolation = Literal["linear", "nearest", "cubic"]

_LIMITS = {"shear": 89, "perspective": 0.002}


def span(value: Span, around: float = 0) -> tuple[float, float]:
    low, high = np.add(around, [-value, value]) if isinstance(value, int | float) else value
    return float(low), float(high)


def check_spans(**spans: Span) -> None:
    check_ranges(**{name: span(value) for name, value in spans.items()})
    for name, value in spans.items():
        if np.abs(value).max() > _LIMITS.get(name, np.inf):
            raise ValueError(f"{name} is {value}, and can be at most {_LIMITS[name]} either way")


def matrices(count: int, **entries: Array | float) -> Array:
    """(count, 3, 3): the identity, but for entries named by row and column, `xx` to `wy`. `x` and `y` shift."""
    result = np.tile(np.eye(3), (count, 1, 1))
    for name, values in entries.items():
        result[:, "xyw".index(name[0]), "xyw".index(name[1:] or "w")] = values
    return result


def shifts(pairs: Array) -> Array:
    return matrices(len(pairs), x=pairs[:, 0], y=pairs[:, 1])


def rotations(degrees: Array, zoom: Array | float = 1) -> Array:
    """Counter-clockwise about the origin. Quarter turns are exact."""
    cos, sin = (zoom * function(np.radians(degrees)).round(14) for function in (np.cos, np.sin))
    return matrices(len(degrees), xx=cos, xy=sin, yx=-sin, yy=cos)


def distortions(degrees: Span, shear: Span, perspective: Span, zoom: Array, draws: Draws) -> Array:
    """About the origin: a tilt, then shears along x and y as in torchvision, then the rotation and the zoom."""
    uniform, count = draws.uniform(5).T, len(zoom)
    along_x, along_y = -np.tan(np.radians(between(span(shear), uniform[1:3])))
    tilt = between(span(perspective), uniform[3:])
    rotation = rotations(between(span(degrees), uniform[0]), zoom)
    return np.asarray(
        rotation @ matrices(count, yx=along_y) @ matrices(count, xy=along_x) @ matrices(count, wx=tilt[0], wy=tilt[1])
    )


class Affine(BuiltInTransform, frozen=True, tag="affine"):
    """Rotates, zooms, shears and tilts the picture about its middle, and shifts it. Its size stays."""

    degrees: Span = 0.0  # counter-clockwise
    translate: Span = 0.0  # a share of the width and of the height
    scale: Span = 0.0  # a number x is the range from 1 - x to 1 + x
    shear: Span = 0.0  # degrees, drawn for each axis
    perspective: Span = 0.0  # the change of depth with each pixel, drawn for each axis
    fill: Colour = 0
    interpolation: WarpInterpolation = "linear"

    def __post_init__(self) -> None:
        check_spans(
            degrees=self.degrees,
            translate=self.translate,
            scale=self.scale,
            shear=self.shear,
            perspective=self.perspective,
        )
        if span(self.scale, 1)[0] <= 0:
            raise ValueError(
                f"scale is {self.scale}, which reaches 0. Give a number below 1, or a pair such as [0.5, 2]"
            )

    @property
    def rotates_boxes(self) -> bool:
        return bool(np.any(self.degrees) or np.any(self.shear) or np.any(self.perspective))

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        size, uniform = draft.geometry.size, draws.child(0).uniform(3)
        zoom = between(span(self.scale, 1), uniform[:, 0])
        middle = size * (0.5 + between(span(self.translate), uniform[:, 1:]))
        moves = (
            shifts(middle)
            @ distortions(self.degrees, self.shear, self.perspective, zoom, draws.child(1))
            @ shifts(-size / 2)
        )
        return draft.warped(moves, size, number_of(self.interpolation), np.ravel(self.fill).tolist())


class Rotate90(BuiltInTransform, frozen=True, tag="rotate90"):
    """Rotates the image counter-clockwise by a number of quarters that is drawn from `quarters`. No pixel is lost."""

    quarters: Annotated[tuple[Annotated[int, Meta(ge=-3, le=3)], ...], Meta(min_length=1)] = (0, 1, 2, 3)

    @property
    def is_random(self) -> bool:
        return len(set(self.quarters)) > 1

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        quarters = np.array(self.quarters)[draws.integers(len(self.quarters))[:, 0]]

        def rotated(rows: Array, part: Draft) -> Draft:
            old = part.geometry.size
            new = np.where(quarters[rows, None] % 2, old[:, ::-1], old)
            return part.warped(shifts(new / 2) @ rotations(90 * quarters[rows]) @ shifts(-old / 2), new, NEAREST, [0])

        return draft.where(quarters != 0, rotated)

    def shape(self, size: Array | None) -> Array | None:
        sizes = set() if size is None else {tuple(size[:: -1 if quarters % 2 else 1]) for quarters in self.quarters}
        return np.array(sizes.pop()) if len(sizes) == 1 else None
