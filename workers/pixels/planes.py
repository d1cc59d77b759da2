"""Makes a plane of a map, from its file's bytes, a Pillow image or an array."""

import io
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError
from prefetch.workers.pixels import formats, jpeg
from prefetch.workers.pixels.alpha import Background, split_alpha
from prefetch.workers.pixels.decode import MAX_VALUES, decoding, oriented, read_header, unoriented
from prefetch.workers.pixels.header import Header
from prefetch.workers.pixels.picture_cache import PictureCache
from prefetch.workers.pixels.program import Decoded, Plane, no_data_of
from prefetch.workers.targets.map_survey import Style, Survey, levels_in, style_of
from prefetch.workers.targets.maps import Map

_COLOUR_NOISE = 32  # by how much the channels of a grey picture may differ after lossy compression


class StoredMap(NamedTuple):
    values: Array  # (H, W, C) at full depth: indices, grey or RGB, and perhaps alpha
    palette: Array | None = None  # (256, 4) uint8, if the values are its indices
    is_lossy: bool = False
    orientation: int = 1  # as its own EXIF tag states

    @classmethod
    def of(cls, given: Any) -> "StoredMap":
        if isinstance(given, Image.Image):
            return _from_pillow(given)
        if not isinstance(given, bytes):
            return cls(_checked(np.asarray(given)))
        try:
            with decoding():
                if not given.startswith(formats.NPY_START):
                    header = read_header(io.BytesIO(given), upright=False)
                    return _from_file(given, header)._replace(orientation=header.orientation)
                values = np.load(io.BytesIO(given), allow_pickle=False)
        except BadSampleError as error:
            raise BadSampleError(f"cannot be used: {error}") from None
        return cls(_checked(values))

    @classmethod
    def through(cls, cache: PictureCache | None, given: Any) -> "StoredMap":
        """The same, with a file's values from the picture cache if that has them."""
        if not (cache and cache.is_in_use and isinstance(given, bytes)) or given.startswith(formats.NPY_START):
            return cls.of(given)
        key = cache.key(given, "map")
        if hit := cache.get(key):
            palette = np.frombuffer(hit.note, np.uint8, offset=2).reshape(-1, 4)
            return cls(hit.pixels, palette if len(palette) else None, bool(hit.note[0]), hit.note[1])
        stored = cls.of(given)
        if cache.has_room(stored.values.nbytes):
            colours = b"" if stored.palette is None else stored.palette.tobytes()
            cache.put(key, stored.values, bytes([stored.is_lossy, stored.orientation]) + colours)
        return stored

    def coloured(self) -> Array:
        return self.values if self.palette is None else self.palette[self.values[..., 0]]

    def used_colours(self) -> dict[int, list[int]]:
        """The RGB of each index that occurs."""
        if self.palette is None:
            return {}
        used = sorted(levels_in(self.values)) if self.values.dtype == np.uint8 else np.unique(self.values).tolist()
        return dict(zip(used, self.palette[used, :3].tolist(), strict=True))


def _checked(values: Array) -> Array:
    """An array of the user's, as (H, W, C)."""
    values = values[..., None] if values.ndim == 2 else values
    is_shaped = values.ndim == 3 and values.shape[2] in (1, 3, 4) and 0 < values.size <= MAX_VALUES
    if not is_shaped or values.dtype.kind not in "biuf":
        raise BadSampleError(f"is {values.dtype} {values.shape}, and a map needs numbers shaped (H, W) or (H, W, 3)")
    return values


def _whole_palette(colours: Array) -> Array:
    """From (n, 3) or (n, 4). What is not given is opaque black."""
    palette = np.full((max(len(colours), 256), 4), (0, 0, 0, 255), np.uint8)
    palette[: len(colours), : colours.shape[1]] = colours
    return palette


def _from_pillow(image: Image.Image) -> StoredMap:
    if image.mode in ("CMYK", "YCbCr", "RGBX"):
        image = image.convert("RGB")
    values = np.atleast_3d(np.asarray(image))
    if image.mode not in ("P", "PA"):
        values = values.view(np.uint8) != 0 if image.mode == "1" else values  # Pillow's True is the byte 255
        return StoredMap(values, is_lossy=image.format == "JPEG")
    every_index = image.crop((0, 0, 256, 1))  # it keeps the palette and its transparency
    every_index.putdata(range(256) if image.mode == "P" else [(index, 255) for index in range(256)])
    return StoredMap(values[..., :1], np.asarray(every_index.convert("RGBA"))[0])


def _from_file(data: bytes, header: Header) -> StoredMap:
    if header.format == "TIFF":
        from prefetch.workers.pixels import tiff

        values, colours = tiff.values(data)
        values = values if header.has_alpha else _checked(values)
        return StoredMap(values, None if colours is None else _whole_palette(colours))
    if header.format in ("DICOM", "HEIC"):
        raise BadSampleError(f"it is a {header.format} file, which can be only a map of the kind image")
    if header.has_more_frames:
        raise BadSampleError("it has several frames, and a map has one. Save each frame as a map of its own")
    if header.format == "AVIF" and header.is_deep:
        return StoredMap(formats.avif_values(data))
    if formats.is_netpbm(data):
        return StoredMap(formats.netpbm_values(data)[0])
    if header.format in ("WEBP", "JPEG2000"):
        return StoredMap(formats.stored_pixels(data, header.format), is_lossy=data[12:16] == b"VP8 ")
    image = formats.with_pillow(data, header.format)
    if header.format == "JPEG":
        pixels, _ = jpeg.decode(data, header.size, 1)
        return StoredMap(pixels[..., :1] if image.mode == "L" else pixels, is_lossy=True)
    if header.format != "PNG" or image.mode in ("1", "P"):
        return _from_pillow(image)
    values, bits = formats.stored_pixels(data, "PNG"), data[24]
    return StoredMap(values[..., :1] // np.uint8(255 // (2**bits - 1)) if bits < 8 else values)  # undo the stretching


def aligned(
    stored: StoredMap, settings: Map | None, size: tuple[int, int], orientation: int, upright: bool
) -> StoredMap:
    """Orients the map as its image is oriented, which has this EXIF `orientation` and is delivered at this `size`."""
    if stored.orientation != 1:
        return stored._replace(values=oriented(stored.values, stored.orientation)) if upright else stored
    if orientation == 1:
        return stored
    drawn_on = settings.drawn_on if settings else None
    if drawn_on is None and upright:
        if orientation < 5 or size[0] == size[1]:
            raise BadSampleError(
                f"has no EXIF orientation, and the image has orientation {orientation}. Set the map's drawn_on to "
                "upright if it fits the image as viewers show it, or to stored if it fits the pixels in the file"
            )
        drawn_on = "stored" if stored.values.shape[:2] == size else "upright"
    if drawn_on == "stored" and upright:
        return stored._replace(values=oriented(stored.values, orientation))
    if drawn_on == "upright" and not upright:
        return stored._replace(values=unoriented(stored.values, orientation))
    return stored


def _matte(stored: StoredMap, is_expected: Callable[[], bool]) -> Array | None:
    """The alpha channel, if the shape lies there. `is_expected` tells whether it does in the other maps."""
    if stored.palette is not None and stored.palette[:, 3].min() == 255 and stored.values.any():
        return None
    colours, alpha = split_alpha(stored.coloured())
    if alpha is None or alpha.dtype.kind != "u":
        return None
    if (colours == colours[0, 0]).all():
        return alpha if alpha.min() < alpha.max() or is_expected() else None
    if stored.palette is not None or alpha.min() == alpha.max():
        return None
    visible = colours[alpha[..., 0] > 0]
    is_ink = not visible.any() or visible.min() == np.iinfo(visible.dtype).max
    return alpha if is_ink and is_expected() else None


def _grey(values: Array, is_lossy: bool) -> Array | None:
    """(H, W, 1), unless it has colours."""
    colours = split_alpha(values)[0]
    if colours.shape[2] == 1:
        return colours
    red, green, blue = np.split(colours, 3, axis=2)
    if is_lossy:
        return green if max(abs(one - green.astype(np.int16)).max() for one in (red, blue)) <= _COLOUR_NOISE else None
    return green if np.array_equal(red, green) and np.array_equal(green, blue) else None


def add_to_survey(survey: Survey, stored: StoredMap, background: Background) -> None:
    matte = None if background == "ignore" else _matte(stored, lambda: True)
    if matte is not None and matte.min() < matte.max():
        survey.mattes += 1
        survey.styles[style_of(matte, is_lossy=False)] += 1
        return
    grey = _grey(stored.values, stored.is_lossy)
    survey.styles[Style.LABELS if grey is None else style_of(grey, stored.is_lossy)] += 1
    colours = stored.used_colours()
    if len(colours) > 1:  # the palette of a blank file may have been cut down
        survey.colours = colours | survey.colours


def inferred_settings(values: Array) -> Map:
    is_picture = values.dtype == np.uint8 and values.shape[2] >= 3
    return Map(kind="image" if is_picture else "values" if values.dtype.kind == "f" else "labels")


def plane_in_set(
    stored: StoredMap, settings: Map | None, background: Background, survey: Callable[[], Survey]
) -> Plane:
    """The plane of a source's labels or values, read as the others of its set are."""
    settings = settings or inferred_settings(stored.values)
    if background != "ignore" and (matte := _matte(stored, lambda: survey().has_mattes)) is not None:
        stored = StoredMap(matte.repeat(3, axis=2) if settings.colors else matte)
    if settings.colors:
        return plane_of(split_alpha(stored.coloured())[0], settings)
    grey = _grey(stored.values, stored.is_lossy)
    if grey is None:
        return plane_of(stored.values, settings)  # which refuses its colours
    if settings.kind == "values":
        shades = None if stored.palette is None else _grey(stored.coloured(), is_lossy=False)
        return plane_of(grey if shades is None else shades, settings)
    colours = stored.used_colours()
    if colours and not settings.remap:
        grey = survey().checked_indices(grey, colours)
    if grey.dtype == bool or (colours.get(1) == [255, 255, 255] and max(colours) == 1):
        return plane_of(grey, settings)  # its 1 is white, so it fits a set of 0 and 255 too
    return plane_of(survey().labels(grey, settings, stored.is_lossy), settings)


def plane_of(values: Array, settings: Map | None) -> Plane:
    """Without settings, integers are labels, floats are values, and three channels of uint8 are an image."""
    values = _checked(values)
    settings = settings or inferred_settings(values)
    if settings.kind != "image":
        return Plane(Decoded(settings.converted(values)), settings.kind, settings.fill)
    if values.dtype != np.uint8:
        raise BadSampleError(f"is {values.dtype}, and kind: image needs uint8")
    return Plane(Decoded(np.array(values[..., :3], order="C")))


def plane_record(plane: Plane) -> tuple[Any, ...]:
    """The plain tuple that a cache stores."""
    no_data = no_data_of(plane.picture)
    return np.ascontiguousarray(plane.picture.pixels()), plane.kind, plane.fill, *[no_data] * (no_data is not None)


def plane_from_record(record: tuple[Any, ...]) -> Plane:
    pixels, kind, fill, *no_data = record
    return Plane(Decoded(pixels, *no_data), kind, fill)
