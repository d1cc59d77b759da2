"""Masks as people store them: in black and white, as JPEGs, with palettes, in alpha, and beside turned photos."""

import struct

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from prefetch import Sample, SampleError
from tests.kit import RAW, config, epoch, noise, whole

ROWS, COLUMNS = np.mgrid[:48, :64]
DISC = ((ROWS - 20) ** 2 + (COLUMNS - 26) ** 2 < 15**2).astype(np.uint8)
EMPTY, FULL = np.zeros_like(DISC), np.ones_like(DISC)
VOC = np.where(COLUMNS > 55, 255, DISC * 3).astype(np.uint8)


def grey(mask):
    return Image.fromarray(mask * np.uint8(255))


def with_palette(indices, *colours):
    image = Image.fromarray(indices)
    image.putpalette(np.uint8(colours).tobytes())
    return image


def matte(mask, level=0):
    return Image.fromarray(np.dstack([np.full_like(mask, level)] * 3 + [mask * np.uint8(255)]))


@pytest.fixture
def dataset(tmp_path):
    """Writes an image for each mask, and gives the source."""

    def written(masks, suffix="png", split="train", **keys):
        images, folder = tmp_path / split / "images", tmp_path / split / "masks"
        for path in (images, folder):
            path.mkdir(parents=True, exist_ok=True)
        for number, mask in enumerate(masks):
            mask = mask if isinstance(mask, Image.Image) else Image.fromarray(mask)
            Image.new("RGB", mask.size).save(images / f"{number:03}.jpg")
            mask.save(folder / f"{number:03}.{suffix}")
        return {"type": "folder", "path": str(images), "maps": {"m": {"path": str(folder), **keys}}}

    return written


def masks_of(source, **stream):
    return whole(source, output=RAW, **stream).maps["m"]


@pytest.mark.parametrize(
    ("suffix", "drawn"),
    [
        ("png", grey),
        ("png", lambda mask: grey(mask).convert("RGB")),
        ("png", lambda mask: grey(mask).convert("RGBA")),
        ("png", lambda mask: grey(mask).convert("P")),
        ("png", lambda mask: mask * np.uint16(65535)),
        ("png", matte),
        ("png", lambda mask: matte(mask, 255).convert("LA")),
        ("png", lambda mask: Image.fromarray(np.dstack([255 - 255 * mask, 255 * mask]))),
        ("bmp", lambda mask: with_palette(mask, [0] * 3, [255] * 3)),
        ("bmp", lambda mask: grey(mask).convert("1")),
        ("bmp", grey),
        ("gif", grey),
        ("tif", grey),
        ("pgm", grey),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mask_in_black_and_white_gives_0_and_1_and_blank_ones_agree(dataset, suffix, drawn):
    masks = [FULL, DISC, EMPTY, 1 - DISC]
    assert np.array_equal(masks_of(dataset(map(drawn, masks), suffix)), masks)


def test_masks_that_an_optimiser_has_cut_down_to_one_bit_fit_their_set(dataset):
    masks = [grey(DISC), grey(DISC).convert("1"), with_palette(DISC, [0] * 3, [255] * 3), grey(FULL).convert("1")]
    assert np.array_equal(masks_of(dataset(masks)), [DISC, DISC, DISC, FULL])


def test_one_object_among_many_empty_masks_is_found(dataset):
    masks = [EMPTY] * 37 + [DISC] + [EMPTY] * 3
    assert np.array_equal(masks_of(dataset(map(grey, masks))), masks)


@pytest.mark.parametrize("keys", [{}, {"remap": {255: 1}}], ids=str)
@pytest.mark.parametrize(
    ("suffix", "drawn"),
    [
        ("jpg", grey),
        ("jpg", lambda mask: grey(mask).convert("RGB")),
        ("png", lambda mask: grey(mask).resize((23, 17)).resize((64, 48), Image.Resampling.LANCZOS)),
        ("png", lambda mask: grey(mask).filter(ImageFilter.GaussianBlur(2))),
    ],
    ids=["jpeg", "colour jpeg", "resized", "blurred"],
)
def test_a_mask_with_smooth_edges_gives_two_labels(dataset, suffix, drawn, keys):
    masks = [DISC, EMPTY, FULL]
    found = masks_of(dataset(map(drawn, masks), suffix, **keys))
    assert np.unique(found).tolist() == [0, 1] and (found != masks).sum() < 0.03 * DISC.sum()


@pytest.mark.parametrize("labels", [DISC, VOC, DISC * 100 + (COLUMNS > 50) * np.uint8(155)], ids=["1", "voc", "wide"])
def test_a_jpeg_of_other_labels_is_refused(dataset, labels):
    with pytest.raises(SampleError, match=r"000\.jpg.*compressed with losses.*PNG"):
        masks_of(dataset([labels], "jpg"))


@pytest.mark.parametrize(
    "labels",
    [VOC, noise(48, 64), np.uint8([0, 0, 0, 85, 0, 0, 0, 170, 0, 0, 0, 255])[COLUMNS % 12]],
    ids=["voc", "noise", "thin lines"],
)
def test_255_stays_in_a_set_with_other_labels(dataset, labels):
    masks = [DISC * 255, FULL * 255, labels, (1 - DISC) * 255, EMPTY]
    assert np.array_equal(masks_of(dataset(masks)), masks)


@pytest.mark.parametrize("new", [1, 7, 255])
def test_remap_speaks_of_the_stored_levels(dataset, new):
    assert np.array_equal(masks_of(dataset([grey(DISC), DISC * 2], remap={255: new})), [DISC * new, DISC * 2])


@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        (grey(DISC), DISC * 3, "the label 3, and other maps have only 0 and 255.*remap"),
        (grey(DISC), DISC, "the label 1.*remap"),
        (DISC, grey(DISC), "only 0 and 255.*remap"),
        (VOC, grey(DISC).filter(ImageFilter.GaussianBlur(2)), "smooth edges.*remap"),
    ],
    ids=["a class", "0 and 1", "0 and 255", "smooth"],
)
def test_a_mask_that_contradicts_its_set_is_refused(dataset, usual, odd, message):
    with pytest.raises(SampleError, match=rf"031\.png.*{message}"):
        masks_of(dataset([usual] * 31 + [odd] + [usual] * 2))


@pytest.mark.parametrize(("train", "val", "expected"), [(grey(DISC), FULL, FULL), (VOC, DISC, DISC * 255)])
def test_streams_and_parts_agree_on_what_255_means(dataset, train, val, expected):
    settings = config(dataset([train]))
    settings["streams"]["val"] = {"source": dataset([grey(val)], split="val"), "batch_size": 1}
    assert np.array_equal(epoch(settings, "val")[0].maps["m"], [expected])
    source = dataset([train] + [grey(val)] * 5, split="all")
    for part in ([0, 0.5], [0.5, 1]):
        batch = whole(source | {"part": part, "part_by": "class"})
        assert all(np.array_equal(m, expected) for n, m in zip(batch.names, batch.maps["m"], strict=True) if n > "001")


def test_each_source_of_a_mix_keeps_its_meaning_of_255(dataset):
    sources = {"binary": dataset([grey(DISC)]), "voc": dataset([VOC, grey(DISC)], split="voc")}
    assert np.array_equal(masks_of({"type": "mix", "sources": sources}), [DISC, VOC, DISC * 255])


@pytest.mark.parametrize("stream", [{}, {"output": RAW}], ids=["found out late", "known to the index"])
@pytest.mark.parametrize("given", [np.asarray, Image.fromarray, np.int64], ids=["array", "Pillow", "int64"])
def test_the_maps_of_samples_are_a_set_too(given, stream):
    def delivered(*masks):
        factory = [Sample(noise(48, 64, 3), maps={"m": given(mask)}) for mask in masks]
        return whole({"type": "python", "factory": factory}, **stream).maps["m"]

    assert np.array_equal(delivered(FULL * 255, DISC * 255, EMPTY), [FULL, DISC, EMPTY])
    assert np.array_equal(delivered(FULL * 255, DISC * 255, VOC), [FULL * 255, DISC * 255, VOC])


def test_a_cache_follows_what_the_set_comes_to_mean(dataset, tmp_path):
    cache = {"path": str(tmp_path / "cache")}
    source = dataset([grey(DISC), EMPTY])
    assert np.array_equal(masks_of(source, cache=cache), [DISC, EMPTY])
    Image.fromarray(VOC).save(tmp_path / "train/masks/001.png")
    assert np.array_equal(masks_of(source, cache=cache), [DISC * 255, VOC])


@pytest.mark.parametrize("suffix", ["png", "tif", "bmp"])
def test_palettes_that_disagree_are_refused_until_colors_or_remap_settles_it(dataset, suffix):
    black, red, green = [0, 0, 0], [255, 0, 0], [0, 255, 0]
    masks = [with_palette(DISC, black, red), with_palette(DISC, black, green)]
    with pytest.raises(SampleError, match=r"001.*\[0, 255, 0\] for the index 1.*\[255, 0, 0\].*colors"):
        masks_of(dataset(masks, suffix))
    assert np.array_equal(masks_of(dataset(masks, suffix, colors=[black, red, green])), [DISC, DISC * 2])
    assert np.array_equal(masks_of(dataset(masks, suffix, remap={0: 0})), [DISC, DISC])


def test_palettes_may_differ_where_no_pixel_uses_them(dataset):
    masks = [with_palette(DISC, [0] * 3, [9] * 3, [0] * 3), with_palette(DISC * 2, [0] * 3, [0] * 3, [7] * 3)]
    assert np.array_equal(masks_of(dataset(masks)), [DISC, DISC * 2])


def test_a_soft_matte_arrives_as_values_and_labels_on_a_transparent_ground_stay(dataset):
    soft = noise(48, 64)
    assert np.array_equal(masks_of(dataset([np.dstack([EMPTY] * 3 + [soft])], kind="values")), [soft])
    assert np.array_equal(masks_of(dataset([np.dstack([DISC * 3] * 3 + [DISC * 255])])), [DISC * 3])


def test_a_palette_shows_its_colours_as_an_image_and_its_greys_as_values(dataset):
    mask = with_palette(DISC, [200] * 3, [40] * 3)
    assert np.array_equal(masks_of(dataset([mask], kind="image")), [mask.convert("RGB")])
    assert np.array_equal(masks_of(dataset([mask], kind="values")), [mask.convert("L")])


def test_a_pgm_gives_its_labels_whatever_white_it_states(dataset, tmp_path):
    source = dataset([DISC], "pgm")
    (tmp_path / "train/masks/000.pgm").write_bytes(b"P5 64 48 5\n" + (DISC * 3).tobytes())
    assert np.array_equal(masks_of(source), [DISC * 3])


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_an_empty_and_a_full_mask_alone_are_0_and_1(dataset, mode):
    assert np.array_equal(masks_of(dataset([grey(EMPTY).convert(mode), grey(FULL).convert(mode)])), [EMPTY, FULL])


def test_a_map_of_two_channels_is_refused_and_not_cut_to_one():
    flow = Sample(noise(48, 64, 3), maps={"m": np.ones((48, 64, 2), np.float32)})
    with pytest.raises(SampleError, match=r"\(48, 64, 2\)"):
        masks_of({"type": "python", "factory": [flow]})


def turned_photo(source, size, orientation):
    """Replaces the first image, and gives a function that turns a mask as the image is turned."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", size).save(f"{source['path']}/000.jpg", exif=exif)

    def upright(mask):
        image = Image.fromarray(mask)
        image.info["exif"] = exif.tobytes()
        return np.asarray(ImageOps.exif_transpose(image))

    return upright


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(("orientation", "width"), [(3, 64), (2, 64), (6, 48), (7, 48)])
def test_a_mask_beside_a_turned_photo_is_refused_until_drawn_on_is_given(dataset, tmp_path, orientation, width, cached):
    mask = DISC[:, :width] * np.uint16(300)
    source, stream = dataset([mask]), {"cache": {"path": str(tmp_path / "cache")}} if cached else {}
    assert np.array_equal(masks_of(source, **stream), [mask])
    upright = turned_photo(source, (width, 48), orientation)
    with pytest.raises(SampleError, match=f"orientation {orientation}.*drawn_on"):
        masks_of(source, **stream)
    assert np.array_equal(masks_of(source | {"exif": "ignore"}, **stream), [mask])
    source["maps"]["m"]["drawn_on"] = "stored"
    assert np.array_equal(masks_of(source, **stream), [upright(mask)])
    source["maps"]["m"]["drawn_on"] = "upright"
    assert np.array_equal(masks_of(source, **stream), [mask])
    assert np.array_equal(upright(masks_of(source | {"exif": "ignore"}, **stream)[0].astype(np.uint16)), mask)


def test_a_masks_size_or_its_own_orientation_tells_how_it_fits_a_turned_photo(dataset, tmp_path):
    source = dataset([DISC])
    turned_photo(source, (48, 64), 6)
    assert np.array_equal(masks_of(source), [DISC])
    upright = turned_photo(source, (64, 48), 6)
    assert np.array_equal(masks_of(source), [upright(DISC)])
    upright = turned_photo(source, (64, 48), 3)
    exif = b"Exif\0\0MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 0x0112, 3, 1, 3, 0, 0)
    Image.fromarray(DISC).save(tmp_path / "train/masks/000.png", exif=exif)
    assert np.array_equal(masks_of(source), [upright(DISC)])


@pytest.mark.parametrize(
    "mixing", [{"type": "mosaic", "size": 64}, {"type": "mosaic", "size": 64, "recent": 4}], ids=["any", "recent"]
)
def test_a_mosaic_of_narrow_and_wide_label_maps_keeps_every_label(dataset, mixing):
    source = dataset([FULL * 7, FULL * np.uint16(300)] * 3)
    batches = epoch(config(source, 1, transforms=[mixing, {"type": "flip"}], output=RAW))
    labels = [set(np.unique(batch.maps["m"]).tolist()) for batch in batches]
    assert set().union(*labels) - {255} == {7, 300} and any(300 in own for own in labels[::2])


@pytest.mark.parametrize("kernel", [Image.BILINEAR, Image.BOX])
def test_thin_lines_that_were_shrunk_smoothly_are_refused(dataset, kernel):
    crack = Image.new("L", (512, 512))
    ImageDraw.Draw(crack).line([(10, 30), (200, 170), (330, 440), (500, 470)], 255, 2)
    with pytest.raises(SampleError, match=r"thin lines with smooth edges.*remap"):
        masks_of(dataset([crack.resize((120, 120), kernel)]))
