"""Chains without draws give what the manual says. The expected pixels come from the config and plain NumPy alone."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.chains import transform
from tests.kit import RAW, noise, whole

IGNORE = 255


def looked_up(pixels, x, y, is_map):
    """The image between its pixels, whose centres lie at halves. A map gives the pixel under each point."""

    def at(columns, rows):
        return pixels[rows.clip(0, len(pixels) - 1).astype(int), columns.clip(0, pixels.shape[1] - 1).astype(int)]

    if is_map:
        return at(np.floor(x), np.floor(y))
    left, top = np.floor(x - 0.5), np.floor(y - 0.5)
    across, down = (x - 0.5 - left)[..., None], (y - 0.5 - top)[..., None]
    upper, lower = ((1 - across) * at(left, row) + across * at(left + 1, row) for row in (top, top + 1))
    return (1 - down) * upper + down * lower


def centres(height, width):
    return np.meshgrid(np.arange(width) + 0.5, np.arange(height) + 0.5)


def framed(pixels, left, top, right, bottom, fill):
    return np.pad(pixels, [(top, bottom), (left, right), (0, 0)], constant_values=fill)


def expected_after(step, pixels, is_map):
    height, width = pixels.shape[:2]
    fill = IGNORE if is_map else step.get("fill", 0)
    match step:
        case {"type": "flip", "horizontal": horizontal, "vertical": vertical}:
            return pixels[:: -1 if vertical else 1, :: -1 if horizontal else 1]
        case {"type": "rotate90", "quarters": [quarters]}:
            return np.rot90(pixels, quarters)
        case {"type": "pad", "padding": padding}:
            return framed(pixels, *padding, fill)
        case {"type": "center_crop", "size": [rows, columns]}:
            extra_rows, extra_columns = max(rows - height, 0), max(columns - width, 0)
            before = extra_columns // 2, extra_rows // 2
            pixels = framed(pixels, *before, extra_columns - before[0], extra_rows - before[1], fill)
            top, left = round((len(pixels) - rows) / 2), round((pixels.shape[1] - columns) / 2)
            return pixels[top : top + rows, left : left + columns]
        case {"type": "resize", "size": [rows, columns]}:
            x, y = centres(rows, columns)
            return looked_up(pixels, x * width / columns, y * height / rows, is_map)
        case {"type": "letterbox", "size": [rows, columns]}:
            scale = min(rows / height, columns / width)
            fitted = [int(side * scale + 0.5) for side in (height, width)]
            pixels = expected_after({"type": "resize", "size": fitted}, pixels, is_map)
            return expected_after({"type": "center_crop", "size": [rows, columns], "fill": fill}, pixels, is_map)
        case {"type": "affine", "degrees": [degrees, _], "scale": [scale, _], "translate": [shift, _]}:
            x, y = centres(height, width)
            x, y = (x - width * (0.5 + shift)) / scale, (y - height * (0.5 + shift)) / scale
            cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
            x, y = cos * x - sin * y + width / 2, sin * x + cos * y + height / 2
            return looked_up(framed(pixels, 1, 1, 1, 1, fill), x + 1, y + 1, is_map)
    raise ValueError(step)


def pairs(values):
    return st.lists(st.sampled_from(values), min_size=2, max_size=2)


def fixed(values):
    return st.sampled_from([[value, value] for value in values])


# Sides are odd before a resize, so that no centre falls between two pixels of a map.
fills, sizes, either = st.sampled_from([0, 114]), pairs([24, 41, 64, 90, 151]), st.sampled_from([0, 1])
mirroring = transform("flip", horizontal=either, vertical=either) | transform(
    "rotate90", quarters=st.sampled_from([[1], [2], [3]])
)
before = mirroring | transform("center_crop", size=st.just([45, 45]))
resampling = (
    transform("resize", size=sizes)
    | transform("letterbox", size=sizes, fill=fills)
    | transform(
        "affine", degrees=fixed([-70, 13]), scale=fixed([0.7, 1.3]), translate=fixed([0.013, -0.11]), fill=fills
    )
)
after = (
    mirroring
    | transform("center_crop", size=sizes, fill=fills)
    | transform("pad", padding=st.lists(st.integers(0, 9), min_size=4, max_size=4), fill=fills)
)


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """Noise, in which a shift of one pixel changes everything."""
    folder, planes = tmp_path_factory.mktemp("noisy"), noise(61, 83, 4) // 2
    for name, values in {"images": planes[..., :3], "labels": planes[..., 3] % 20}.items():
        (folder / name).mkdir()
        Image.fromarray(np.ascontiguousarray(values)).save(folder / name / "a.png")
    source = {"type": "folder", "path": str(folder / "images"), "maps": {"labels": {"path": str(folder / "labels")}}}
    return source, planes[..., :3].astype(float), planes[..., 3:] % 20


@settings(max_examples=100)
@given(st.lists(before, max_size=2), resampling, st.lists(after, max_size=2), st.booleans())
def test_a_chain_gives_the_pixels_that_the_manual_describes(noisy, first, middle, last, as_floats):
    source, image, labels = noisy
    chain = [*first, middle, *last]
    for step in chain:
        image, labels = expected_after(step, image, False), expected_after(step, labels, True)
    batch = whole(source, transforms=chain, output={} if as_floats else RAW)
    found = batch.images[0].transpose(1, 2, 0) if as_floats else batch.images[0]
    is_warped = middle["type"] == "affine"  # some versions of OpenCV round a warp's places to 1/32 of a pixel
    assert found.shape == image.shape and abs(found - image).max() <= (4 if is_warped else 1.1)
    assert np.mean(batch.maps["labels"][0] != labels[..., 0]) <= 0.01 * is_warped
