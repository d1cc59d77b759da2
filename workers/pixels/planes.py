"""Makes a plane of a map, from its file's bytes or from an array."""

import io

import numpy as np
from PIL import Image

from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError
from prefetch.workers.pixels.complaints import complaints
from prefetch.workers.pixels.decode import MAX_PIXELS, UPRIGHT, read_header
from prefetch.workers.pixels.program import Decoded, Plane
from prefetch.workers.recorder import Recorder
from prefetch.workers.targets.maps import Map


def stored_values(data: bytes, settings: Map | None, upright: bool, recorder: Recorder) -> Array:
    """At full depth. A palette gives its indices, unless the settings name colours."""
    try:
        if data.startswith(b"\x93NUMPY"):
            return np.asarray(np.load(io.BytesIO(data), allow_pickle=False))
        header = read_header(io.BytesIO(data), upright)
        with complaints():
            values = _decoded(data, header.format, bool(settings and settings.colors))
    except BadSampleError as error:
        raise BadSampleError(f"cannot be used: {error}") from None
    except Exception as error:
        raise BadSampleError(f"cannot be decoded ({error})") from error
    if header.format == "JPEG" and settings and settings.kind == "labels":
        recorder.note(f"{recorder.sample} has a JPEG for its labels, which blurs them at every edge. Use PNG.")
    return UPRIGHT[header.turn](values) if header.turn != 1 else values


def _decoded(data: bytes, kind: str, as_colours: bool) -> Array:
    if kind == "TIFF":
        from prefetch.workers.pixels import tiff

        return tiff.values(data, as_colours)
    if kind == "PNG" and data[24] == 16:  # Pillow would cut 16-bit colours down to 8
        import imagecodecs

        return np.asarray(imagecodecs.png_decode(data))
    image: Image.Image = Image.open(io.BytesIO(data))
    values = np.asarray(image.convert("RGB") if as_colours and image.mode == "P" else image)
    if kind == "PNG" and image.mode == "L" and data[24] < 8:  # Pillow stretches 2 and 4 bits to 8
        return np.asarray(values // np.uint8(255 // (2 ** data[24] - 1)))
    return values.astype(np.uint8) if values.dtype == bool else values


def plane_of(values: Array, settings: Map | None) -> Plane:
    """Without settings, integers are labels, floats are values, and three channels of uint8 are an image."""
    values = values[..., None] if values.ndim == 2 else values
    if values.ndim != 3 or values.shape[2] > 4 or values.dtype.kind not in "biuf" or values.size > 4 * MAX_PIXELS:
        raise BadSampleError(f"is {values.dtype} {values.shape}, and a map needs numbers shaped (H, W) or (H, W, 3)")
    is_picture = values.dtype == np.uint8 and values.shape[2] >= 3
    settings = settings or Map(kind="image" if is_picture else "values" if values.dtype.kind == "f" else "labels")
    if settings.kind != "image":
        return Plane(Decoded(settings.converted(values)), settings.kind, settings.fill)
    if values.dtype != np.uint8:
        raise BadSampleError(f"is {values.dtype}, and kind: image needs uint8")
    return Plane(Decoded(np.array(values[..., : 3 if is_picture else 1], order="C")))
