"""RandAugment and TrivialAugment: each sample draws operations from a table, at some strength."""

from collections.abc import Callable, Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple

import numpy as np
from msgspec import Meta

from prefetch.sampling.draws import Draws
from prefetch.shard.geometry import number_of
from prefetch.system.arrays import Array
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.pixels.program import ColourOp
from prefetch.workers.transforms.base import BuiltInTransform, Colour, Context
from prefetch.workers.transforms.warps import WarpInterpolation, matrices, rotations, shifts


class Move(NamedTuple):
    """Shears are about the top left corner, and the rotation is about the middle."""

    degrees: float = 0
    shear_x: float = 0
    shear_y: float = 0
    x: float = 0
    y: float = 0


# From a strength between -1 and 1, and the picture's width and height. Some operations ignore the sign.
Operation = Callable[[float, int, int], ColourOp | Move | None]


def _shared(shear: float, degrees: float, gain: float) -> dict[str, Operation]:
    return {
        "shear_x": lambda s, w, h: Move(shear_x=shear * s),
        "shear_y": lambda s, w, h: Move(shear_y=shear * s),
        "rotate": lambda s, w, h: Move(degrees * s),
        "brightness": lambda s, w, h: ColourOp("enhance", (1 + gain * s, 1, 1)),
        "contrast": lambda s, w, h: ColourOp("enhance", (1, 1 + gain * s, 1)),
        "color": lambda s, w, h: ColourOp("enhance", (1, 1, 1 + gain * s)),
        "sharpness": lambda s, w, h: ColourOp("sharpen", (1 + gain * s,)),
        "autocontrast": lambda s, w, h: ColourOp("autocontrast"),
        "equalize": lambda s, w, h: ColourOp("equalize"),
    }


TORCHVISION: dict[str, Operation] = _shared(0.3, 30, 0.9) | {
    "identity": lambda s, w, h: None,
    "translate_x": lambda s, w, h: Move(x=int(150 / 331 * w * s)),
    "translate_y": lambda s, w, h: Move(y=int(150 / 331 * h * s)),
    "posterize": lambda s, w, h: ColourOp("posterize", (round(8 - 4 * abs(s)),)),
    "solarize": lambda s, w, h: ColourOp(
        "solarize", (round(255 * (1 - abs(s)), 6),)
    ),  # 68 must not be 68.00000000000001
}
TRIVIAL: dict[str, Operation] = (
    TORCHVISION
    | _shared(0.99, 135, 0.99)
    | {
        "translate_x": lambda s, w, h: Move(x=int(32 * s)),
        "translate_y": lambda s, w, h: Move(y=int(32 * s)),
        "posterize": lambda s, w, h: ColourOp("posterize", (round(8 - 6 * abs(s)),)),
    }
)
# Its `inc1` table, in which every operation grows with the magnitude.
TIMM: dict[str, Operation] = _shared(0.3, 30, 0.9) | {
    "translate_x": lambda s, w, h: Move(x=0.45 * w * s),
    "translate_y": lambda s, w, h: Move(y=0.45 * h * s),
    "invert": lambda s, w, h: ColourOp("solarize", (0,)),
    "posterize": lambda s, w, h: ColourOp("posterize", (4 - int(4 * abs(s)),)),
    "solarize": lambda s, w, h: ColourOp("solarize", (256 - int(256 * abs(s)),)),
    "solarize_add": lambda s, w, h: ColourOp("lift_shadows", (int(110 * abs(s)),)),
}
_IMAGENET_MEAN = (124, 116, 104)


def with_operations(
    draft: Draft, operations: Sequence[ColourOp | Move | None], interpolation: str, fill: Colour
) -> Draft:
    """Applies one to each row of a flattened draft."""

    def moved(rows: Array, part: Draft) -> Draft:
        (degrees, shear_x, shear_y, x, y), size = (
            np.array([operations[row] for row in rows.tolist()]).T,
            part.geometry.size,
        )
        rotation = shifts(size / 2) @ rotations(degrees) @ shifts(-size / 2)
        moves = matrices(len(rows), xy=-shear_x, yx=-shear_y, x=x, y=y) @ rotation
        return part.warped(moves, size, number_of(interpolation), np.ravel(fill).tolist())

    draft = draft.then((one,) if isinstance(one, ColourOp) else () for one in operations)
    return draft.where(np.array([isinstance(one, Move) for one in operations]), moved)


def _drawn(table: dict[str, Operation], strengths: Array, draft: Draft, draws: Draws) -> list[ColourOp | Move | None]:
    functions, uniform = list(table.values()), draws.uniform(2)
    chosen, signed = (uniform[:, 0] * len(functions)).astype(int), np.where(uniform[:, 1] < 0.5, -strengths, strengths)
    rows = zip(chosen.tolist(), signed.tolist(), draft.geometry.size.tolist(), strict=True)
    return [functions[number](strength, *size) for number, strength, size in rows]


class RandAugment(BuiltInTransform, frozen=True, tag="rand_augment"):
    """Applies `ops` random operations. `magnitude` is out of 30 in torchvision's style, and out of 10 in timm's."""

    is_for_8_bits: ClassVar[bool] = True

    ops: Annotated[int, Meta(ge=0, le=16)] = 2
    magnitude: Annotated[float, Meta(ge=0, le=30)] = 9
    style: Literal["torchvision", "timm"] = "torchvision"  # timm's applies each operation only half of the time
    magnitude_std: Annotated[float, Meta(ge=0, le=30)] = 0
    interpolation: WarpInterpolation | None = None  # by default nearest, and for timm linear
    fill: Colour | None = None  # by default black, and for timm ImageNet's mean

    def __post_init__(self) -> None:
        if self.style == "timm" and self.magnitude > 10:
            raise ValueError(f"magnitude is {self.magnitude}, and in timm's style it is out of 10")

    @property
    def rotates_boxes(self) -> bool:
        return True

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        is_timm, draft = self.style == "timm", draft.flattened()
        interpolation = self.interpolation or ("linear" if is_timm else "nearest")
        fill = self.fill if self.fill is not None else _IMAGENET_MEAN if is_timm else 0
        for op_draws in map(draws.child, range(self.ops)):
            magnitudes = self.magnitude + self.magnitude_std * op_draws.child(0).normal(1)[:, 0]
            operations = _drawn(
                TIMM if is_timm else TORCHVISION, (magnitudes / (10 if is_timm else 30)).clip(0, 1), draft, op_draws
            )
            applies = (op_draws.child(1).uniform(1)[:, 0] < (0.5 if is_timm else 1)).tolist()
            operations = [one if chosen else None for one, chosen in zip(operations, applies, strict=True)]
            draft = with_operations(draft, operations, interpolation, fill)
        return draft


class TrivialAugment(BuiltInTransform, frozen=True, tag="trivial_augment"):
    """Applies one random operation at a random strength, as torchvision's TrivialAugmentWide does."""

    is_for_8_bits: ClassVar[bool] = True

    interpolation: WarpInterpolation = "nearest"
    fill: Colour = 0

    @property
    def rotates_boxes(self) -> bool:
        return True

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        operations = _drawn(TRIVIAL, draws.child(0).integers(31)[:, 0] / 30, draft, draws)
        return with_operations(draft.flattened(), operations, self.interpolation, self.fill)
