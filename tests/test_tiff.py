"""TIFF in its many forms, against the arrays that the files were written from."""

import itertools

import numpy as np
import pytest
import tifffile
from PIL import Image

from prefetch import ConfigError, SampleError
from tests.kit import RAW, noise, whole


@pytest.fixture
def folder(tmp_path):
    return {"type": "folder", "path": str(tmp_path)}


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite", "rgb"])
def test_every_layout_gives_the_colours_that_were_written(tmp_path, folder, dtype, photometric):
    colours, white, expected = 3 if photometric == "rgb" else 1, np.iinfo(dtype).max, []
    layouts = itertools.product([None, 1, 2], ["contig", "separate"], [None, "lzw", "zlib"], [None, (16, 16)], "<>")
    for number, (alpha, planes, compression, tile, order) in enumerate(layouts):
        pixels = np.random.default_rng(number).integers(0, white + 1, (21, 35, colours + bool(alpha))).astype(dtype)
        tifffile.imwrite(
            tmp_path / f"{number:02}.tif",
            (pixels.transpose(2, 0, 1) if planes == "separate" else pixels).squeeze(),
            photometric=photometric,
            planarconfig=planes if pixels.shape[2] > 1 else None,
            extrasamples=alpha and [alpha],
            compression=compression,
            tile=tile,
            byteorder=order,
            bigtiff=number % 5 == 0,
        )
        levels = (white - pixels if photometric == "miniswhite" else pixels)[..., :colours] >> (8 if white > 255 else 0)
        expected.append(np.broadcast_to(levels, (21, 35, 3)))
    assert np.array_equal(whole(folder | {"alpha": "ignore"}, output=RAW).images, expected)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        ("1", None),
        ("1", "group4"),
        ("P", "tiff_lzw"),
        ("CMYK", "packbits"),
        ("RGB", "jpeg"),
        ("YCbCr", "jpeg"),
        ("LA", None),
    ],
)
def test_other_modes_are_what_pillow_reads(tmp_path, folder, mode, compression):
    Image.fromarray(noise(32, 48, 3)).convert(mode).save(tmp_path / "a.tif", compression=compression)
    expected = np.asarray(Image.open(tmp_path / "a.tif").convert("RGB"), int)
    assert abs(whole(folder, output=RAW).images[0] - expected).max() <= (compression == "jpeg")


def test_pages_of_one_size_are_bands_and_a_thumbnail_is_passed_over(tmp_path, folder):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        for page in noise(5, 16, 16):
            file.write(page)
        file.write(noise(8, 8), subfiletype=1)
    assert np.array_equal(whole(folder, output={"channels": "all"}).images[0], noise(5, 16, 16))
    with pytest.raises(ConfigError, match=r"a\.tif: it has 5 bands.*output\.channels"):
        whole(folder)


def test_pages_of_other_sizes_are_dropped_only_on_request(tmp_path, folder):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(noise(16, 16, 3))
        file.write(noise(8, 8, 3))
    assert np.array_equal(whole(folder, output=RAW | {"channels": [0, 1, 2]}).images[0], noise(16, 16, 3))
    for channels in ("RGB", "all"):
        with pytest.raises(ConfigError, match=r"several pages.*\[0, 1, 2\]"):
            whole(folder, output={"channels": channels})


def test_complex_numbers_are_refused(tmp_path, folder):
    tifffile.imwrite(tmp_path / "a.tif", np.ones((9, 9), "c8"))
    with pytest.raises(SampleError, match=r"a\.tif: .*complex64"):
        whole(folder)


def test_a_jpeg_strip_that_is_cut_short_is_an_error(tmp_path, folder):
    tifffile.imwrite(tmp_path / "a.tif", noise(64, 64, 3), compression="jpeg", rowsperstrip=64)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as file:
        sizes = file.pages[0].tags["StripByteCounts"]
        sizes.overwrite(sizes.value[0] // 2)
    with pytest.raises(SampleError, match="cut short"):
        whole(folder)
