"""The decoders print nothing, leave standard error alone, and give what OpenCV and Pillow give."""

import io
import os
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageFile

from prefetch.workers.faults import BadSampleError
from prefetch.workers.pixels.decode import Encoded
from prefetch.workers.recorder import Recorder
from tests.kit import config, epoch, noise


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def decoded(data, *arguments):
    return Encoded.of(data, True, Recorder()).pixels(*arguments)


def with_opencv(data, reduction=1):
    flags = getattr(cv2, f"IMREAD_REDUCED_COLOR_{reduction}", cv2.IMREAD_COLOR)
    return cv2.imdecode(np.frombuffer(data, np.uint8), flags)[..., ::-1]


def rarely_subsampled():
    """A ramp with three blocks of brightness to each of colour, which few encoders write."""
    tables = encoded(Image.fromarray(noise(16, 16, 3)), "JPEG", subsampling="4:4:4")
    frame, scan = tables.index(b"\xff\xc0"), tables.index(b"\xff\xda")
    header = bytearray(tables[: scan + 14])
    header[frame + 5 : frame + 9], header[frame + 11] = struct.pack(">HH", 64, 48), 0x31
    # In the standard tables: brightness one step up, and no change of colour.
    bits = ("0101" + "1010") * 3 + "0000" * 2
    return bytes(header) + int(bits * 16, 2).to_bytes(len(bits) * 2, "big") + b"\xff\xd9"


@pytest.mark.parametrize("runtime", [{"workers": 0}, {"workers": 2, "backend": "threads"}], ids=str)
def test_the_trainers_standard_error_is_never_redirected(photos, runtime, monkeypatch):
    redirected = []
    monkeypatch.setattr(
        os, "dup2", lambda source, target, real=os.dup2: redirected.append(target) or real(source, target)
    )
    batches = epoch(config(photos, runtime=runtime))
    monkeypatch.undo()
    assert sum(map(len, batches)) == 21 and 2 not in redirected


@pytest.mark.parametrize("size", [(3, 5), (9, 7), (70, 45)], ids=str)
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_a_jpeg_has_opencvs_pixels_at_every_reduction_and_despite_oddities(mode, options, size, capfd):
    sound = encoded(Image.frombytes(mode, size, noise(*size, len(mode)).tobytes()), "JPEG", **options)
    odd = [
        sound.replace(b"\xff\xda", b"abc\xff\xda", 1),
        sound.replace(b"JFIF\0\1", b"JFIF\0\3", 1),
        sound[:-2] + bytes(40) + b"\xff\xd9",
        sound + b"trailer",
    ]
    for reduction in (1, 2, 4, 8):
        expected = with_opencv(sound, reduction)
        assert all(np.array_equal(decoded(data, reduction), expected) for data in (sound, *odd))
    assert not capfd.readouterr().err


def test_a_jpeg_with_rare_subsampling_loads_unless_it_is_cut_short():
    data = rarely_subsampled()
    assert np.array_equal(decoded(data, 2), with_opencv(data, 2)) and len(np.unique(decoded(data))) > 20
    with pytest.raises(BadSampleError, match="cut short"):
        decoded(data[:-40] + b"\xff\xd9")


def test_damage_within_the_rows_in_use_is_noticed():
    data = encoded(Image.fromarray(noise(160, 64, 3)), "JPEG")
    with pytest.raises(BadSampleError, match="cut short"):
        decoded(data[: len(data) // 4] + b"\xff\xd9", 1, [0, 0, 64, 100])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "JPEG2000"])
def test_a_file_that_is_cut_short_is_an_error_whatever_the_script_allows_pillow(kind, monkeypatch, capfd):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = encoded(Image.fromarray(noise(90, 90, 3)), kind)
    assert np.array_equal(decoded(data), with_opencv(data))
    data = data.replace(b"\xff\xda", b"abc\xff\xda", 1) if kind == "JPEG" else data  # it hides later complaints
    with pytest.raises(BadSampleError, match="cut short"):
        decoded(data[:-900])
    assert not capfd.readouterr().err


def test_a_gif_whose_damage_leaves_too_many_pixels_is_an_error():
    data = encoded(Image.fromarray(noise(30, 40)), "GIF")
    with pytest.raises(BadSampleError, match="damaged"):
        decoded(data.replace(struct.pack("<HH", 40, 30), struct.pack("<HH", 39, 30)))


def test_a_png_with_bad_metadata_loads_in_silence(capfd, caplog):
    data, chunk = encoded(Image.fromarray(noise(9, 9, 3)), "PNG"), b"iCCPname\0\0" + zlib.compress(b"too short")
    data = data[:33] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:]
    assert np.array_equal(decoded(data), noise(9, 9, 3))
    assert not capfd.readouterr().err and not caplog.records


@pytest.mark.parametrize("data", [b"P5 3 1 15\n\x00\x05\x0f", b"P2 3 1 15\n0 5 # a comment\n15"], ids=["bytes", "text"])
def test_a_pgm_is_as_bright_as_the_white_that_it_states(data):
    assert decoded(data)[0, :, 0].tolist() == [0, 85, 255]


def test_a_bmp_with_a_palette_of_black_and_white_shows_its_pixels():
    image = Image.fromarray(noise(9, 30) // 128)
    image.putpalette([0, 0, 0, 255, 255, 255])
    assert np.array_equal(decoded(encoded(image, "BMP")), image.convert("RGB"))
