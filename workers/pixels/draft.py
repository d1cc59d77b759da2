"""A draft: some samples, with all that transforms have decided about them so far. No pixel has moved yet.

    picture --steps--> the current picture --geometry--> canvas --erased--> output

Crops, resizes and flips add up in `geometry`, so a run of them resamples once, unless it enlarges what it has shrunk.
Any other change first turns the geometry into a step. Every field has a row for each sample, and no row depends on
another.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from prefetch.shard.geometry import LINEAR, Geometry, Homography, areas, clipped, twice
from prefetch.system.arrays import Array
from prefetch.workers.faults import SampleRef
from prefetch.workers.index.table import Label
from prefetch.workers.pixels.program import (
    Blank,
    Decoded,
    Memoize,
    Paste,
    Picture,
    Placement,
    Plane,
    Program,
    Step,
    Warp,
    places,
)
from prefetch.workers.targets.objects import Objects

Pictures = Sequence[Picture] | Array  # the latter is a stack, (N, H, W, C)


def sizes_of(pictures: Pictures) -> Array:
    if isinstance(pictures, np.ndarray):
        return np.tile(pictures.shape[2:0:-1], (len(pictures), 1))
    return np.array([picture.size for picture in pictures], np.int64).reshape(-1, 2)


def _split_blanks(blanks: tuple[Blank, ...], place: Placement) -> tuple[list[Blank], tuple[Blank, ...]]:
    """Their parts on the picture, in its coordinates, and those on the fill around it. `place` does not resize."""
    left, top, right, bottom = place.visible
    width, height = place.size
    strips = [0, 0, width, top], [0, bottom, width, height], [0, top, left, bottom], [right, top, width, bottom]

    def parts_within(*windows: list[int]) -> list[list[int]]:
        parts = (clipped(np.array(blank.rectangle), np.array(window)) for blank in blanks for window in windows)
        return [part.tolist() for part in parts if areas(part)]

    on_picture = [Blank(place._replace(visible=part).shown) for part in parts_within(place.visible)]
    return on_picture, tuple(map(Blank, parts_within(*strips)))


class RenderedSample(NamedTuple):
    """One sample with no step pending, as the user's function gets it and as a cache stores it."""

    ref: SampleRef
    name: str
    id: Any
    image: Array  # (H, W, C) levels. Never write to it.
    maps: Mapping[str, Plane]
    objects: Objects | None
    label: Label | None
    extras: Mapping[str, Any]
    original_size: Array
    history: Array
    no_data: float | None = None  # see `no_data_of`


@dataclass(frozen=True)
class Draft:
    indices: Array  # (N,) places in the source
    locations: Sequence[str]  # what messages call the samples
    files: Sequence[tuple[str, ...]]  # those that the user's dataset has named
    names: Sequence[str]
    ids: Sequence[Any]
    pictures: Pictures
    maps: Sequence[Mapping[str, Plane]]
    steps: Sequence[tuple[Step, ...]]
    geometry: Geometry
    erased: Sequence[tuple[Blank, ...]]
    original_sizes: Array  # (N, 2) width and height
    history: (
        Array  # (N, 3, 3) from original pixels to the current picture's. NaN if the user's code may have moved them.
    )
    objects: Sequence[Objects | None]  # on the current picture
    labels: Sequence[Label | None]
    mixtures: Sequence[Mapping[Label, float] | None]  # each label's share, once samples are mixed
    extras: Sequence[Mapping[str, Any]]  # from the user's code
    frames: Sequence[Array | None]  # of a clip: their numbers in its video
    positions: Array  # (N,) in the epoch
    partners: Sequence["tuple[Draft, int] | None"]  # a draft and its row, within a transform that mixes samples

    @classmethod
    def of(cls, indices: Array, pictures: Pictures, **columns: Any) -> "Draft":
        """Untransformed samples. `columns` has at least their locations, names and ids."""
        sizes = sizes_of(pictures)
        empty: dict[str, Any] = {"maps": {}, "extras": {}, "files": (), "steps": (), "erased": ()}
        empty |= dict.fromkeys(("objects", "labels", "mixtures", "partners", "frames"))
        columns = {name: [value] * len(sizes) for name, value in empty.items()} | columns
        columns = {"original_sizes": sizes, "history": np.broadcast_to(np.eye(3), (len(sizes), 3, 3))} | columns
        return cls(indices=indices, positions=indices, pictures=pictures, geometry=Geometry.identity(sizes), **columns)

    @classmethod
    def of_rows(cls, indices: Array, rows: Sequence[Mapping[str, Any]]) -> "Draft":
        """The same, from each sample's values by the names of the columns."""
        names = rows[0] if rows else ("pictures", "locations", "names", "ids")
        return cls.of(indices, **{name: [row[name] for row in rows] for name in names})

    @classmethod
    def of_rendered(cls, samples: Sequence[RenderedSample]) -> "Draft":
        return cls.of(
            np.array([sample.ref.index for sample in samples]),
            [Decoded(sample.image, sample.no_data) for sample in samples],
            locations=[sample.ref.location for sample in samples],
            names=[sample.name for sample in samples],
            ids=[sample.id for sample in samples],
            maps=[sample.maps for sample in samples],
            objects=[sample.objects for sample in samples],
            labels=[sample.label for sample in samples],
            extras=[sample.extras for sample in samples],
            original_sizes=np.array([sample.original_size for sample in samples]),
            history=np.array([sample.history for sample in samples]),
        )

    def __len__(self) -> int:
        return len(self.indices)

    def sample(self, row: int) -> SampleRef:
        return SampleRef(int(self.indices[row]), self.locations[row])

    def picture(self, row: int) -> Picture:
        return Decoded(self.pictures[row]) if isinstance(self.pictures, np.ndarray) else self.pictures[row]

    def program(self, row: int) -> Program:
        """Up to the current picture."""
        return Program(self.sample(row), self.picture(row), self.maps[row], self.steps[row])

    def has_deep_images(self, name: str | None = None) -> bool:
        """Whether the images, or the maps of that name, may be other than grey or RGB of 8 bits."""
        if name is None and isinstance(self.pictures, np.ndarray):
            if self.pictures.dtype != np.uint8 or not any(self.steps):
                return self.pictures.dtype != np.uint8
        elif name is None and not any(self.steps):
            return any(picture.is_deep for picture in self.pictures)
        programs = (one for row in range(len(self)) for one in self.program(row).with_partners())
        return any(one.plane(name).picture.is_deep for one in programs if name is None or name in one.maps)

    def mixture(self, row: int) -> Mapping[Label, float]:
        """Each label's share."""
        label = self.labels[row]
        return self.mixtures[row] or ({} if label is None else {label: 1})

    def mapping(self) -> Array:
        """(N, 3, 3) from original pixels to the canvas's."""
        return np.asarray(self.geometry.affine().matrices() @ self.history)

    def placed_objects(self) -> list[Objects | None]:
        """The objects on the canvases."""
        if self.objects.count(None) == len(self):
            return list(self.objects)
        affine, visible = self.geometry.affine(), self.geometry.visible
        return [None if one is None else one.moved(affine[row], visible[row]) for row, one in enumerate(self.objects)]

    # Some of the rows

    def __getitem__(self, rows: Array) -> "Draft":
        def taken(column: Any) -> Any:
            return column[rows] if isinstance(column, np.ndarray | Geometry) else [column[row] for row in rows.tolist()]

        return Draft(*(taken(getattr(self, field.name)) for field in fields(self)))

    def sliced(self, rows: slice) -> "Draft":
        chosen = np.arange(len(self))[rows]
        return self if len(chosen) == len(self) else self[chosen]

    @classmethod
    def joined(cls, parts: Sequence["Draft"]) -> "Draft":
        def column(name: str) -> Any:
            values = [getattr(part, name) for part in parts]
            if isinstance(values[0], Geometry):
                return Geometry.joined(values)
            if all(isinstance(value, np.ndarray) for value in values):
                return np.concatenate(values)
            if name == "pictures":
                return [part.picture(row) for part in parts for row in range(len(part))]
            return list(chain(*values))

        return cls(*(column(field.name) for field in fields(cls)))

    def by_choice(self, choices: Array, change: Callable[[int, Array, "Draft"], "Draft"]) -> "Draft":
        """Splits the rows by their choice, and passes each choice with its rows and their draft through `change`."""
        groups = {choice: np.flatnonzero(choices == choice) for choice in sorted(set(choices.tolist()))}
        if len(groups) < 2:
            return change(*groups.popitem(), self) if groups else self
        parts = [change(choice, rows, self[rows]) for choice, rows in groups.items()]
        return Draft.joined(parts)[np.argsort(np.concatenate(list(groups.values())))]

    def where(self, marked: Array, change: Callable[[Array, "Draft"], "Draft"]) -> "Draft":
        """Passes the marked rows and their draft through `change`."""
        return self.by_choice(marked, lambda is_marked, rows, part: change(rows, part) if is_marked else part)

    # Adding to the programs

    def then(self, steps: Iterable[Iterable[Step]]) -> "Draft":
        """Appends steps that keep the current picture's size."""
        return replace(self, steps=[(*old, *new) for old, new in zip(self.steps, steps, strict=True)])

    def placed(self, change: Callable[[Geometry], Geometry]) -> "Draft":
        draft = self
        if any(self.erased):  # the rectangles have to move along
            draft = self.where(np.array(list(map(bool, self.erased))), lambda _, part: part.flattened())
        geometry = change(draft.geometry)
        if geometry.needs_two_resizes.any():
            draft = draft.where(geometry.needs_two_resizes, lambda _, part: part.flattened())
            geometry = change(draft.geometry)
        return replace(draft, geometry=geometry)

    def flattened(self) -> "Draft":
        """Makes the whole canvas the current picture."""
        return replace(
            self.then((place, *erased) for place, erased in zip(places(self.geometry), self.erased, strict=True)),
            geometry=Geometry.identity(self.geometry.size),
            erased=[()] * len(self),
            history=self.mapping(),
            objects=self.placed_objects(),
        )

    def narrowed(self) -> "Draft":
        """Applies the pending crop and resize. The flip and the fill around the picture stay in the geometry."""
        first, rest = self.geometry.split()
        affine, draft = first.affine(), self.then((place,) for place in places(first))
        if any(self.erased):
            on_picture, on_fill = zip(*map(_split_blanks, self.erased, places(rest)), strict=True)
            draft = replace(draft.then(on_picture), erased=on_fill)
        return replace(
            draft,
            geometry=rest,
            history=affine.matrices() @ self.history,
            objects=[None if one is None else one.reframed(affine[row]) for row, one in enumerate(self.objects)],
        )

    def warped(self, matrices: Array, size: Array, interpolation: int, fill: Sequence[int]) -> "Draft":
        """Maps the canvases onto new ones. A linear resize just before is folded in, so that pixels move once."""
        old, size = self.geometry, np.broadcast_to(size, self.geometry.size.shape)
        is_uncut = (old.visible == np.hstack([old.offset, old.offset + old.extent])).all(axis=1)
        is_unscaled = (old.extent == old.crop_size).all(axis=1)
        has_no_fill = (old.visible == twice(old.size) * (0, 0, 1, 1)).all(axis=1)
        shows_lost_detail = (old.extent < old.crop_size).any(axis=1) & (Homography(matrices).stretch_range[1] > 1)
        are_linear = (old.interpolation == LINEAR) & (interpolation == LINEAR)
        folds = (is_unscaled | (is_uncut & are_linear & ~shows_lost_detail)) & (
            has_no_fill | ((old.fill[:, None] == fill).all(axis=1) & ~old.frames[..., :4].any(axis=(1, 2)) & is_uncut)
        )
        draft = self.where(~folds | np.array(list(map(bool, self.erased))), lambda _, part: part.flattened())
        affine, canvases = draft.geometry.affine(), twice(size) * (0, 0, 1, 1)
        crops = np.rint(affine.inverse().boxes(draft.geometry.visible)).astype(np.int64).tolist()
        warps = zip(crops, matrices @ affine.matrices(), size.tolist(), strict=True)
        objects = zip(draft.placed_objects(), matrices, canvases, strict=True)
        return replace(
            draft.then((Warp(*warp, interpolation, fill),) for warp in warps),
            geometry=Geometry.identity(size),
            history=matrices @ draft.mapping(),
            objects=[
                None if one is None else one.warped(Homography(matrix), canvas) for one, matrix, canvas in objects
            ],
        )

    def memoized(self) -> "Draft":
        """Has each current picture rendered once, however many programs go on from it."""
        return self.then((Memoize(),) for _ in range(len(self)))

    def covered(self, rows: Array, layer: "Draft") -> "Draft":
        """Draws the pictures of `layer` where they show on its canvases, onto these rows of a flattened draft."""
        steps, objects = list(self.steps), [[one] for one in self.objects]
        tiles, rectangles = layer.narrowed(), layer.geometry.visible.tolist()
        for tile, (row, placed) in enumerate(zip(rows.tolist(), layer.placed_objects(), strict=True)):
            x1, y1, x2, y2 = rectangles[tile]
            steps[row] += (Paste(tiles.program(tile), rectangles[tile]),) if x1 < x2 and y1 < y2 else ()
            objects[row].append(placed)
        return replace(self, steps=steps, objects=list(map(Objects.joined, objects)))
