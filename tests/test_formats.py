"""Image files of every kind, whole and broken."""

import io
import shutil
import struct

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from prefetch import SampleError
from prefetch.workers.faults import BadSampleError
from prefetch.workers.pixels.decode import Encoded
from prefetch.workers.recorder import Recorder
from tests.kit import RAW, config, epoch, noise, picture, said, whole


def folder(path, **options):
    return {"type": "folder", "path": str(path), **options}


def pillows(path):
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith("I"):
        return np.dstack([np.asarray(image) / 257] * 3)
    return np.asarray(image.convert("RGBA"))[..., :3].astype(int)


@pytest.mark.filterwarnings("ignore::prefetch.DataWarning")
@pytest.mark.parametrize("kind", ["exif", "pngsuite", "pillow"])
def test_every_format_decodes_as_pillow_reads_it(data, kind, capfd, tmp_path):
    path = shutil.copytree(data / "formats" / kind, tmp_path / kind, ignore=shutil.ignore_patterns("multipage.tiff"))
    batches = epoch(config(folder(path, alpha="ignore"), 1, output={"layout": "HWC"}))
    assert not capfd.readouterr().err
    assert {batch.names[0] for batch in batches} == {file.name for file in path.iterdir()} - {"LICENSE"}
    for batch in batches:
        name, expected = batch.names[0], pillows(path / batch.names[0])
        assert batch.images[0].shape == expected.shape, name
        has_16_bits = "16" in name  # of colour, Pillow keeps only the high byte
        assert abs(batch.images[0] - expected).max() <= (2 if "cmyk" in name else has_16_bits), name


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_a_picture_upright_unless_it_is_ignored(tmp_path, suffix, orientation):
    image, exif, path = Image.fromarray(noise(30, 40, 3)), Image.Exif(), tmp_path / f"a.{suffix}"
    exif[0x0112] = orientation
    image.save(path, exif=exif)
    image.save(plain := io.BytesIO(), Image.registered_extensions()[path.suffix])
    assert np.array_equal(whole(folder(tmp_path), output=RAW).images[0], pillows(path))
    assert np.array_equal(whole(folder(tmp_path, exif="ignore"), output=RAW).images[0], Image.open(plain))


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.jpg", {"format": "PNG"}), ("a.jpg", {"format": "WEBP"}), ("a.JPG", {"progressive": True})],
    ids=str,
)
def test_the_content_decides_the_format_and_not_the_name(tmp_path, name, options):
    Image.fromarray(noise(30, 40, 3)).save(tmp_path / name, **options)
    assert (whole(folder(tmp_path), output=RAW).images[0] == pillows(tmp_path / name)).all()


@pytest.mark.parametrize("suffix", ["png", "tif", "ppm"])
def test_sixteen_bits_give_their_high_byte_to_a_uint8_output(tmp_path, suffix):
    pixels = np.random.default_rng(0).integers(0, 65536, (20, 30, 3), np.uint16)
    cv2.imwrite(str(tmp_path / f"a.{suffix}"), pixels[..., ::-1])
    assert (whole(folder(tmp_path), output=RAW).images[0] == pixels >> 8).all()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "tif", "avif", "jp2", "gif"])
@pytest.mark.parametrize("share", [0, 0.01, 0.7])
def test_a_file_that_is_cut_short_is_an_error_and_stays_as_it_is(tmp_path, suffix, share, capfd):
    picture(path := tmp_path / f"broken.{suffix}", 90, 90)
    content = path.read_bytes()[: int(share * path.stat().st_size)]
    path.write_bytes(content)
    with pytest.raises(SampleError, match=f"{path}: .*on_error: substitute"):
        whole(folder(tmp_path))
    assert path.read_bytes() == content and not capfd.readouterr().err


def test_a_missing_file_is_named(tmp_path):
    (tmp_path / "list.txt").write_text("gone.jpg\n")
    with pytest.raises(SampleError, match=f"{tmp_path}/gone.jpg"):
        whole({"type": "list", "path": str(tmp_path / "list.txt")})


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_a_header_that_claims_too_many_pixels_is_refused(tmp_path, side):
    picture(path := tmp_path / "bomb.jpg", 40, 30)
    path.write_bytes(path.read_bytes().replace(struct.pack(">HH", 30, 40), struct.pack(">HH", side, side), 1))
    with pytest.raises(SampleError, match="limit of 120,000,000 pixels"):
        whole(folder(tmp_path))


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize("reduction", [1, 2, 8])
def test_a_jpeg_that_is_decoded_only_down_to_a_row_has_the_same_pixels_there(subsampling, reduction, capfd):
    file = io.BytesIO()
    Image.fromarray(noise(150, 70, 3)).save(file, "JPEG", subsampling=subsampling)
    encoded = Encoded.of(file.getvalue(), True, Recorder())
    complete = encoded.pixels(reduction)
    for rows in range(1, 151):
        needed = -(-rows // reduction)
        assert np.array_equal(encoded.pixels(reduction, [0, 0, 1, rows])[:needed], complete[:needed])
    assert len(encoded.pixels(reduction, [0, 0, 1, 20])) < len(complete) / 2 and not capfd.readouterr().err


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_that_is_cut_short_is_an_error_even_below_the_rows_in_use(options, capfd):
    file = io.BytesIO()
    Image.fromarray(noise(150, 70, 3)).save(file, "JPEG", **options)
    intact = Encoded.of(file.getvalue(), True, Recorder())
    assert np.array_equal(intact.pixels(1, [0, 0, 1, 8])[:8], intact.pixels()[:8]) and not capfd.readouterr().err
    with pytest.raises(BadSampleError, match="cut short"):
        Encoded.of(file.getvalue()[:-500], True, Recorder()).pixels(1, [0, 0, 1, 8])


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_half_a_jpeg_with_its_end_marker_put_back_is_an_error(tmp_path, options, capfd):
    Image.fromarray(noise(150, 70, 3)).save(path := tmp_path / "half.jpg", **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2] + b"\xff\xd9")
    with pytest.raises(SampleError, match=r"half\.jpg: .*cut short"):
        whole(folder(tmp_path))
    assert not capfd.readouterr().err


def test_a_decoders_harmless_complaint_comes_with_the_files_name(tmp_path, capfd):
    picture(path := tmp_path / "padded.jpg")
    expected = pillows(path)
    path.write_bytes(path.read_bytes().replace(b"\xff\xda", b"abc\xff\xda", 1))
    batch = said(config(folder(tmp_path), output=RAW), r"padded\.jpg is used.*extraneous bytes")
    assert (batch.images[0] == expected).all() and not capfd.readouterr().err
