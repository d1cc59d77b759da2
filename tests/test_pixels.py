"""Pixels, against references that share no code with the pipeline."""

import colorsys
import itertools
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageEnhance

from prefetch import Loader
from tests.kit import RAW, config, epoch, noise, npz, picture, undisturbed, whole

MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def bilinear(pixels, height, width):
    """Half-pixel centres, in float64."""
    for axis, size in enumerate((height, width)):
        places = np.clip((np.arange(size) + 0.5) * pixels.shape[axis] / size - 0.5, 0, pixels.shape[axis] - 1)
        weights = np.expand_dims(places % 1, (1 - axis, 2))
        low, high = (pixels.take(edge(places).astype(int), axis) for edge in (np.floor, np.ceil))
        pixels = low * (1 - weights) + high * weights
    return pixels


def originals(source, batch):
    folder = Path(source.get("path") or source["images"])
    return [Image.open(folder / name).convert("RGB") for name in batch.names]


def psnr(first, second):
    return 10 * np.log10(255**2 / max(np.mean((np.asarray(first, float) - second) ** 2), 1e-9))


@pytest.mark.parametrize("short_edge", [37, 150])
@pytest.mark.parametrize(
    ("dtype", "layout", "channels"),
    list(itertools.product(["float32", "float16", "uint8"], ["CHW", "HWC"], ["RGB", "BGR", "gray"])),
)
def test_every_output_is_within_a_grey_level_of_a_float_resize(photos, short_edge, dtype, layout, channels):
    output = {"dtype": dtype, "layout": layout, "channels": channels, "pad_to_multiple": 32}
    mean, deviation = {"RGB": (MEAN, DEVIATION), "BGR": (MEAN[::-1], DEVIATION[::-1]), "gray": (0.449, 0.226)}[channels]
    if dtype == "uint8":
        mean, deviation = 0, 1 / 255
    else:
        output["normalize"] = "imagenet"
    transforms = [{"type": "resize", "short_edge": short_edge}, {"type": "flip", "horizontal": 1}]
    with Loader(config(photos, transforms=transforms, output=output)) as loader:
        batch = next(iter(loader))
    assert batch.images.dtype == dtype and batch.images.flags.c_contiguous
    images = batch.images.transpose(0, 2, 3, 1) if layout == "CHW" else batch.images
    assert images.shape[1] % 32 == images.shape[2] % 32 == 0
    for image, original, (height, width) in zip(images, originals(photos, batch), batch.sizes, strict=True):
        rgb = bilinear(np.asarray(original), height, width)[:, ::-1]
        expected = {"RGB": rgb, "BGR": rgb[..., ::-1], "gray": rgb @ [[0.299], [0.587], [0.114]]}[channels]
        levels = (image[:height, :width].astype(float) * deviation + mean) * 255
        assert abs(levels - expected).max() <= (1.4 if channels == "gray" else 1)  # grey is rounded once more
        assert not image[height:].any() and not image[:, width:].any()


@pytest.mark.slow
def test_real_photos_at_detection_size_match_the_float_reference(coco):
    transforms = [{"type": "resize", "short_edge": 800, "max_size": 1333}]
    with Loader(config(coco, transforms=transforms, output={"normalize": "imagenet"})) as loader:
        batch = next(iter(loader))
    for image, original, (height, width) in zip(batch.images, originals(coco, batch), batch.sizes, strict=True):
        levels = (image[:, :height, :width].transpose(1, 2, 0) * DEVIATION + MEAN) * 255
        assert abs(levels - bilinear(np.asarray(original), height, width)).max() < 0.05


@pytest.mark.parametrize(
    ("original", "expected"), [((480, 640), (800, 1067)), ((640, 427), (1199, 800)), ((200, 640), (417, 1333))]
)
def test_the_short_edge_gives_way_to_the_maximum(tmp_path, original, expected):
    transforms = [{"type": "resize", "short_edge": 800, "max_size": 1333}]
    batch = whole(npz(tmp_path, noise(1, *original, 3)), transforms=transforms, output=RAW)
    assert (tuple(batch.sizes[0]), tuple(batch.original_sizes[0])) == (expected, original)
    assert batch.scales[0] == pytest.approx([expected[1] / original[1], expected[0] / original[0]])


def test_nearest_takes_the_pixel_under_each_centre(tmp_path):
    pixels = picture(tmp_path / "a.png", 41, 31)
    transforms = [{"type": "resize", "size": [72, 16], "interpolation": "nearest"}]
    batch = whole({"type": "folder", "path": str(tmp_path)}, transforms=transforms, output=RAW)
    rows, columns = (((np.arange(new) + 0.5) * old / new).astype(int) for new, old in ((72, 31), (16, 41)))
    assert (batch.images[0] == pixels[rows][:, columns]).all()


@pytest.mark.parametrize(
    "transform", [{"type": "random_resized_crop", "size": 224}, {"type": "resize", "size": [60, 300]}], ids=str
)
def test_antialias_is_close_to_pillows_bilinear(coco, transform):
    batch = whole(coco, transforms=[transform | {"interpolation": "antialias"}], output=RAW)
    size, figures = batch.images.shape[2:0:-1], []
    for i, original in enumerate(originals(coco, batch)):
        crop = batch.to_original(i, [0, 0, *size])[0].round().astype(int).tolist()
        figures.append(psnr(original.crop(crop).resize(size, Image.Resampling.BILINEAR), batch.images[i]))
    assert np.median(figures) >= 38 and min(figures) >= 30


@pytest.mark.parametrize("side", [12, 80], ids=["as a stack", "one by one"])
@pytest.mark.parametrize("output", [RAW, {"pad_to_multiple": 7}, {"dtype": "float16"}], ids=str)
def test_a_padded_crop_and_flip_show_a_window_of_the_padded_picture(tmp_path, side, output):
    images = noise(40, side, side, 3)
    transforms = [{"type": "random_crop", "size": side, "padding": 4, "fill": 9}, {"type": "flip", "vertical": 0.5}]
    batch = whole(npz(tmp_path, images), transforms=transforms, output=output)
    results = batch.images if output == RAW else batch.images.transpose(0, 2, 3, 1)[:, :side, :side]
    corners, flips = set(), set()
    for i, result in enumerate(results):
        x, y = batch.to_original(i, [0, 0, side, side])[0, :2].astype(int) + 4
        window = np.pad(images[i], ((4, 4), (4, 4), (0, 0)), constant_values=9)[y : y + side, x : x + side]
        (flip,) = (
            way for way in itertools.product((1, -1), repeat=2) if (window[:: way[0], :: way[1]] == result).all()
        )
        corners, flips = corners | {x, y}, flips | {flip}
    assert corners == set(range(9)) and len(flips) == 4


def test_a_centre_crop_and_a_letterbox_are_centred(tmp_path):
    images = noise(1, 80, 100, 3)
    crop = whole(npz(tmp_path, images), transforms=[{"type": "center_crop", "size": [70, 90]}], output=RAW)
    assert (crop.images == images[:, 5:75, 5:95]).all()
    box = whole(npz(tmp_path, images), transforms=[{"type": "letterbox", "size": 100}], output=RAW)
    assert (box.images == np.pad(images, ((0, 0), (10, 10), (0, 0), (0, 0)), constant_values=114)).all()


@pytest.mark.parametrize("side", [16, 80], ids=["as a stack", "one by one"])
@pytest.mark.parametrize(
    ("setting", "enhancer"),
    [("brightness", ImageEnhance.Brightness), ("contrast", ImageEnhance.Contrast), ("saturation", ImageEnhance.Color)],
)
def test_colour_jitter_is_pillows_enhancement_by_some_gain_in_range(tmp_path, side, setting, enhancer):
    images, gains = noise(4, side, side, 3), set()
    batch = whole(npz(tmp_path, images), transforms=[{"type": "color_jitter", setting: 0.4}], output=RAW)
    for image, result in zip(images, batch.images, strict=True):
        enhance = enhancer(Image.fromarray(image)).enhance
        figure, gain = max((psnr(enhance(gain), result), gain) for gain in np.linspace(0.6, 1.4, 81))
        assert figure > 44
        gains.add(gain)
    assert len(gains) > 2


def test_hue_jitter_turns_the_hue_and_keeps_the_rest(tmp_path):
    source = npz(tmp_path, np.full((50, 8, 8, 3), (50, 200, 50), np.uint8))
    batch = whole(source, transforms=[{"type": "color_jitter", "space": "hsv", "hue": 0.1}], output=RAW)
    hue, saturation, value = np.array([colorsys.rgb_to_hsv(*colour) for colour in batch.images[:, 0, 0] / 255]).T
    assert 0.08 < abs(hue - 1 / 3).max() < 0.105
    assert saturation == pytest.approx(0.75, abs=0.01) and value == pytest.approx(200 / 255, abs=0.01)


def test_erase_zeroes_one_rectangle_of_about_half_the_images(tmp_path):
    batch = whole(npz(tmp_path, np.full((200, 32, 32), 7, np.uint8)), transforms=[{"type": "erase"}], output=RAW)
    holes = [hole for hole in batch.images[..., 0] == 0 if hole.any()]
    assert 75 < len(holes) < 125
    for hole in holes:
        assert hole.sum() == hole.any(axis=0).sum() * hole.any(axis=1).sum() and 0.01 < hole.mean() < 0.37


def test_one_of_follows_its_weights(tmp_path):
    choices = [[{"type": "resize", "size": 4}], [{"type": "resize", "size": 6}]]
    batch = whole(
        npz(tmp_path, noise(400, 8, 8)), transforms=[{"type": "one_of", "choices": choices, "weights": [3, 1]}]
    )
    assert (batch.sizes[:, 0] == 4).mean() == pytest.approx(0.75, abs=0.06)


@pytest.mark.parametrize(
    ("normalize", "formula"),
    [
        ("none", lambda x: x),
        ({"divide": 256}, lambda x: x / 256),
        ({"mean": [0.1, 0.2, 0.3], "std": 0.5}, lambda x: (x / 255 - [0.1, 0.2, 0.3]) / 0.5),
        ("dataset", lambda x: (x - x.mean(axis=(0, 1, 2))) / x.std(axis=(0, 1, 2))),
        ("dataset_overall", lambda x: (x - x.mean()) / x.std()),
    ],
)
def test_normalisation_follows_its_formula(tmp_path, normalize, formula):
    images = noise(100, 8, 8, 3) // np.array([1, 2, 4], np.uint8)
    batch = whole(npz(tmp_path, images), output={"layout": "HWC", "normalize": normalize})
    assert batch.images == pytest.approx(formula(images), abs=1e-4)


def test_validation_is_normalised_by_the_training_statistics(tmp_path, photos):
    output = {"layout": "HWC", "normalize": "dataset"}
    settings = config(photos, output=output)
    settings["streams"]["val"] = {"source": npz(tmp_path, noise(4, 8, 8, 3)), "batch_size": 4, "output": output}
    pixels = np.concatenate([np.reshape(image, (-1, 3)) for image in originals(photos, whole(photos))])
    expected = (noise(4, 8, 8, 3) - pixels.mean(axis=0)) / pixels.std(axis=0)
    assert epoch(settings, "val")[0].images == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_the_trainers_opencv_threads_change_no_byte_and_are_kept(photos):
    settings, before = config(photos, transforms=[{"type": "resize", "short_edge": 800}]), cv2.getNumThreads()
    seen = set()
    try:
        for threads in (1, 2, 7):
            cv2.setNumThreads(threads)
            seen.add(tuple(undisturbed(settings, 2)))
            assert cv2.getNumThreads() == threads
    finally:
        cv2.setNumThreads(before)
    assert len(seen) == 1
