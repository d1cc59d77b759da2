"""Reads DICOM images with pydicom, in their modality's units and with the brightest as the highest."""

import io
from typing import Any, BinaryIO

import imagecodecs
import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError
from prefetch.workers.pixels.header import Declared, Header

try:
    import pydicom
    from pydicom import encaps, uid
    from pydicom.pixels.processing import apply_color_lut, apply_modality_lut
    from pydicom.pixels.utils import pixel_array
except ImportError:
    raise ConfigError("DICOM images need an extra: pip install 'prefetchd[dicom]'.") from None

# pydicom would need further libraries for these.
_DECODERS: dict[str, Any] = {
    uid.JPEGLossless: imagecodecs.jpeg8_decode,
    uid.JPEGLosslessSV1: imagecodecs.jpeg8_decode,
    uid.JPEGExtended12Bit: imagecodecs.jpeg8_decode,
    uid.JPEGLSLossless: imagecodecs.jpegls_decode,
    uid.JPEGLSNearLossless: imagecodecs.jpegls_decode,
}


def _frame_count(dataset: Any) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def _is_grey(dataset: Any) -> bool:
    return str(dataset.PhotometricInterpretation).startswith("MONOCHROME")


def _dtype(dataset: Any) -> np.dtype[Any]:
    return np.dtype(f"{'ui'[dataset.PixelRepresentation]}{max(dataset.BitsAllocated // 8, 1)}")


def _padding(dataset: Any) -> list[int]:
    """The first and the last number that pads the image, or none."""
    first, last = dataset.get("PixelPaddingValue"), dataset.get("PixelPaddingRangeLimit")
    if not isinstance(first, int) or not _is_grey(dataset):
        return []
    return sorted(np.array([first, last if isinstance(last, int) else first]).astype(_dtype(dataset)).tolist())


def _in_units(stored: Array, dataset: Any) -> Array:
    """Of a grey image."""
    slope, intercept = float(dataset.get("RescaleSlope") or 1), float(dataset.get("RescaleIntercept") or 0)
    if dataset.PhotometricInterpretation == "MONOCHROME1":  # its lowest number is white
        stored = ~stored if stored.dtype.kind == "i" else (1 << dataset.BitsStored) - 1 - stored
    if dataset.get("ModalityLUTSequence"):
        return np.asarray(apply_modality_lut(stored, dataset), np.float32)
    return stored if (slope, intercept) == (1, 0) else (stored * slope + intercept).astype(np.float32)


def describe(file: BinaryIO) -> Header:
    dataset = pydicom.dcmread(file, stop_before_pixels=True)
    if "Rows" not in dataset:
        raise BadSampleError("it is a DICOM file that holds no image")
    padding = _padding(dataset)
    no_data = float(_in_units(np.array(padding, _dtype(dataset)), dataset)[0]) if padding else None
    is_as_stored = _is_grey(dataset) and _in_units(np.zeros(1, _dtype(dataset)), dataset).dtype.kind == "u"
    white = float(np.iinfo(_dtype(dataset)).max) if is_as_stored and dataset.BitsAllocated <= 16 else None
    bands = _frame_count(dataset) * (1 if _is_grey(dataset) else 3)
    return Header(
        (dataset.Columns, dataset.Rows), "DICOM", bands=bands, is_deep=True, declared=Declared(white, no_data)
    )


def _frames(dataset: Any) -> Array:
    decoder = _DECODERS.get(dataset.file_meta.TransferSyntaxUID)
    if decoder is None:
        return np.asarray(pixel_array(dataset))
    encoded = encaps.generate_frames(dataset.PixelData, number_of_frames=_frame_count(dataset))
    frames = np.array([decoder(frame) for frame in encoded]).astype(_dtype(dataset))
    spare_bits = 8 * frames.itemsize - dataset.BitsStored
    return np.asarray(frames << spare_bits >> spare_bits)  # which restores a sign


def decode(data: bytes) -> Array:
    """(H, W, C). Further frames are further bands."""
    dataset = pydicom.dcmread(io.BytesIO(data))
    frames = _frames(dataset)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        frames = apply_color_lut(frames, dataset)[..., :3]
    elif _is_grey(dataset):
        if padding := _padding(dataset):
            frames = np.where((padding[0] <= frames) & (frames <= padding[1]), padding[0], frames)
        frames = _in_units(frames, dataset)
    frames = frames.reshape(_frame_count(dataset), dataset.Rows, dataset.Columns, -1)
    return frames.transpose(1, 2, 0, 3).reshape(dataset.Rows, dataset.Columns, -1)
