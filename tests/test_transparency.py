"""What is put behind transparent pixels, and the images that Samples hold."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from prefetch import ConfigError, Loader, Sample, SampleError
from tests.kit import RAW, config, noise, npz, whole

RGBA = noise(24, 32, 4)
RGBA[:8, :, 3], RGBA[-8:, :, 3] = 0, 255


def behind(image, alpha):
    if alpha == "ignore":
        return np.asarray(image.convert("RGBA"))[..., :3]
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, alpha), image.convert("RGBA")))[..., :3]


def samples(*images, **keys):
    return {"type": "python", "factory": [Sample(image) for image in images], **keys}


def transparent_files():
    image, palette = Image.fromarray(RGBA), Image.fromarray(RGBA[..., :3]).quantize(16)
    keyed = Image.fromarray(RGBA[..., :3] // 128 * 200)
    return {
        "rgba.png": (image, {}),
        "grey.png": (image.convert("LA"), {}),
        "palette.png": (palette, {"transparency": bytes(range(0, 256, 16))}),
        "keyed.png": (keyed, {"transparency": (200, 0, 0)}),
        "grey_keyed.png": (keyed.getchannel(0), {"transparency": 0}),
        "lossless.webp": (image, {"lossless": True, "exact": True}),
        "lossy.webp": (image, {}),
        "a.gif": (palette, {"transparency": 3}),
        "rgba.tif": (image, {}),
        "grey.tif": (image.convert("LA"), {}),
        "a.avif": (image, {"speed": 10}),
        "rgba.jp2": (image, {}),
        "grey.jp2": (image.convert("LA"), {}),
    }


@pytest.mark.parametrize("alpha", [None, "black", "ignore"])
def test_every_format_with_transparency_gets_its_background(tmp_path, alpha):
    for name, (image, options) in transparent_files().items():
        image.save(tmp_path / name, **options)
    (tmp_path / "a.bmp").write_bytes(bmp_with_alpha(RGBA))
    keys = {"alpha": alpha} if alpha else {}
    batch = whole({"type": "folder", "path": str(tmp_path), **keys}, output=RAW)
    opened = [Image.open(tmp_path / name) for name in batch.names]
    assert len(opened) == 14 and all(image.has_transparency_data for image in opened)
    from_pillow = whole(samples(*opened, **keys), output=RAW).images
    for name, image, *results in zip(batch.names, opened, batch.images, from_pillow, strict=True):
        assert np.array_equal(results, [behind(image, alpha or "white")] * 2), name


def bmp_with_alpha(pixels):
    height, width, _ = pixels.shape
    masks = [0xFF0000, 0xFF00, 0xFF, 0xFF000000]
    header = np.array([108, width, height, 32 << 16 | 1, 3, pixels.size, 0, 0, 0, 0, *masks, *[0] * 13], "<u4")
    start = b"BM" + np.array([122 + pixels.size, 0, 122], "<u4").tobytes()
    return start + header.tobytes() + pixels[::-1, :, [2, 1, 0, 3]].tobytes()


def test_a_bmp_whose_alpha_was_left_empty_is_opaque(tmp_path):
    (tmp_path / "a.bmp").write_bytes(bmp_with_alpha(RGBA * np.uint8([1, 1, 1, 0])))
    assert np.array_equal(whole({"type": "folder", "path": str(tmp_path)}, output=RAW).images[0], RGBA[..., :3])


def test_deep_and_premultiplied_files_get_their_background_and_a_further_band_is_no_alpha(tmp_path):
    deep = RGBA * np.uint16(257)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(deep))
    tifffile.imwrite(tmp_path / "b.tif", deep, photometric="rgb", extrasamples=["unassalpha"])
    premultiplied = np.dstack([behind(Image.fromarray(RGBA), "black"), RGBA[..., 3]])
    tifffile.imwrite(tmp_path / "c.tif", premultiplied, photometric="rgb", extrasamples=["assocalpha"])
    folder, expected = {"type": "folder", "path": str(tmp_path)}, behind(Image.fromarray(RGBA), "white")
    assert abs(whole(folder, output={"layout": "HWC"}).images - expected).max() <= 0.51
    tifffile.imwrite(tmp_path / "d.tif", RGBA, photometric="rgb", extrasamples=["unspecified"])
    with pytest.raises(SampleError, match=r"d\.tif: it has 4 bands.*alpha: ignore"):
        whole(folder)
    assert np.array_equal(whole(folder | {"alpha": "ignore"}, output=RAW).images[3], RGBA[..., :3])


@pytest.mark.parametrize("alpha", ["white", "black", "ignore"])
def test_arrays_and_second_images_get_the_background_too(tmp_path, alpha):
    expected = behind(Image.fromarray(RGBA), alpha)
    stored = npz(tmp_path, RGBA[None]), npz(tmp_path, RGBA[None, ..., [2, 1, 0, 3]], "bgr") | {"channels": "BGR"}
    for source in (*stored, samples(RGBA)):
        assert np.array_equal(whole(source | {"alpha": alpha}, output=RAW).images[0], expected)
    Image.fromarray(RGBA).save(file := io.BytesIO(), "PNG")
    twins = samples(alpha=alpha) | {"factory": [Sample(expected, maps={"file": file.getvalue(), "array": RGBA})]}
    assert np.array_equal(list(whole(twins, output=RAW).maps.values()), [[expected]] * 2)


def test_the_datasets_mean_and_each_source_of_a_mix_follow_alpha(tmp_path):
    ink = np.zeros((8, 8, 4), np.uint8)
    ink[:2, :, 3] = 255
    Image.fromarray(ink).save(tmp_path / "a.png")
    source = {"type": "folder", "path": str(tmp_path)}
    with Loader(config(source, output={"normalize": "dataset"})) as loader:
        image = next(iter(loader)).images[0]
    assert image[:, 0, 0] == pytest.approx([-(3**0.5)] * 3, abs=1e-3)
    mix = {"type": "mix", "sources": {"white": source, "black": source | {"alpha": "black"}}}
    assert whole(mix, output=RAW).images[:, -1, 0, 0].tolist() == [255, 0]


@pytest.mark.parametrize(("mode", "dtype"), [("I", "=i4"), ("I;16", "<u2"), ("I;16B", ">u2")])
def test_a_pillow_image_of_sixteen_bits_arrives_as_its_file_does(tmp_path, mode, dtype):
    values = np.array([[0, 300, 20000, 65535]])
    Image.fromarray(values.astype(np.uint16)).save(tmp_path / "a.png")
    image = Image.frombytes(mode, (4, 1), values.astype(dtype).tobytes())
    batch = whole(samples(image, tmp_path / "a.png"), output=RAW)
    assert batch.images[..., 0].tolist() == [[[0, 1, 78, 255]]] * 2


@pytest.mark.parametrize(
    ("value", "cause"),
    [(np.float32(0.5), "float32"), (np.int32(-5), "mode I.*-5"), (np.int32(70000), "70000"), (np.int32(200), "mode L")],
)
def test_a_pillow_image_whose_white_is_unknown_is_refused(value, cause):
    with pytest.raises((ConfigError, SampleError), match=cause):
        whole(samples(Image.fromarray(np.full((4, 4), value))), output=RAW)
