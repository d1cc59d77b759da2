"""Label maps, depth and second images."""

import shutil

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from prefetch import ConfigError, DataWarning, Loader, SampleError
from tests.chains import geometric, with_choices
from tests.kit import RAW, cli, cli_json, config, epoch, saved, shift_between, whole, write
from tests.test_exports import xml

LABELS = np.arange(80 * 100).reshape(80, 100) // 7 % 4
COLOURS = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0], [224, 224, 192]], np.uint8)
MOSAIC = {"type": "mosaic", "size": 128, "fill": 0}


def save(path, values, palette=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".npy", ".tif"):
        return (np.save if path.suffix == ".npy" else tifffile.imwrite)(path, values)
    image = Image.fromarray(values)
    if palette is not None:
        image.putpalette(palette.tobytes())
    return image.save(path, **options)


@pytest.fixture
def source(tmp_path):
    """One picture, `images/a.jpg`, with a map in `maps`."""
    images = write(tmp_path / "images", {"a.jpg": None})
    return lambda **keys: {"type": "folder", "path": images, "maps": {"m": {"path": str(tmp_path / "maps"), **keys}}}


@pytest.mark.parametrize(
    ("file", "values", "options", "keys", "expected"),
    [
        ("a.png", LABELS.astype("u1"), {}, {}, LABELS.astype("u1")),
        ("a.png", LABELS.astype("u1"), {"palette": COLOURS, "bits": 2}, {}, LABELS.astype("u1")),
        (
            "a.png",
            (3 - LABELS).astype("u1"),
            {"palette": COLOURS[::-1]},
            {"colors": COLOURS.tolist()},
            LABELS.astype("u1"),
        ),
        (
            "a.png",
            COLOURS[LABELS],
            {},
            {"colors": dict(zip([0, 1, 2, 255], COLOURS.tolist(), strict=True))},
            np.array([0, 1, 2, 255], "u1")[LABELS],
        ),
        ("a.bmp", np.dstack([LABELS.astype("u1")] * 3), {}, {}, LABELS.astype("u1")),
        ("a.png", LABELS == 1, {}, {}, (LABELS == 1).astype("u1")),
        ("a.PNG", LABELS.astype("u2") * 300, {}, {}, LABELS * 300),
        (
            "a_gt.png",
            LABELS.astype("u1"),
            {},
            {"suffix": "_gt", "remap": {0: 1, 1: 0}},
            np.array([1, 0, 2, 3], "u1")[LABELS],
        ),
        ("a.npy", LABELS, {}, {"remap": {3: -100}, "ignore": -100}, np.where(LABELS == 3, -100, LABELS)),
        ("a.png", LABELS.astype("u2") * 20001, {}, {"kind": "values", "scale": 0.5}, (LABELS * 10000.5).astype("f4")),
        ("a.tif", (LABELS - 0.25).astype("f4"), {}, {"kind": "values"}, (LABELS - 0.25).astype("f4")),
    ],
    ids=[
        "grey",
        "palette",
        "palette by colour",
        "painted",
        "grey as RGB",
        "1 bit",
        "16 bits",
        "remap",
        "npy",
        "depth",
        "floats",
    ],
)
def test_a_map_arrives_as_it_was_meant(source, tmp_path, file, values, options, keys, expected):
    save(tmp_path / "maps" / file, values, **options)
    (found,) = whole(source(**keys)).maps["m"]
    assert found.dtype == expected.dtype and np.array_equal(found, expected)


@pytest.mark.parametrize(
    ("values", "keys", "message"),
    [
        (COLOURS[LABELS], {}, "has colours.*under colors"),
        (COLOURS[LABELS], {"colors": COLOURS[:3].tolist()}, r"the colour \[224, 224, 192\]"),
        (LABELS[:40].astype("u1"), {}, "100 wide and 40 high, and the image 100 and 80"),
    ],
    ids=["painted", "unknown colour", "size"],
)
def test_a_map_that_cannot_be_used_is_named(source, tmp_path, values, keys, message):
    save(tmp_path / "maps/a.png", values)
    with pytest.raises(SampleError, match=rf"a\.jpg: its map m .*a\.png.*{message}"):
        whole(source(**keys))


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.gif"])
@pytest.mark.parametrize("count", [2, 3])
def test_a_map_of_several_pages_or_frames_is_refused(source, tmp_path, name, count):
    first, *others = (Image.fromarray((label == LABELS).astype("u1")) for label in range(count))
    (tmp_path / "maps").mkdir()
    first.save(tmp_path / "maps" / name, save_all=True, append_images=others)
    with pytest.raises(SampleError, match=rf"its map m .*{name}.*several (pages|frames), and a map has one"):
        whole(source())


def test_a_tiff_map_may_have_overviews(source, tmp_path):
    save(tmp_path / "maps/a.tif", LABELS.astype("u1"))
    tifffile.imwrite(tmp_path / "maps/a.tif", LABELS[::2, ::2].astype("u1"), append=True, subfiletype=1)
    assert np.array_equal(whole(source()).maps["m"], [LABELS])


def test_an_avif_map_of_twelve_bits_gives_its_numbers(source, tmp_path):
    (tmp_path / "maps").mkdir()
    data = imagecodecs.avif_encode(LABELS.astype("u2") * 1001, level=100, speed=10, bitspersample=12)
    (tmp_path / "maps/a.avif").write_bytes(data)
    assert np.array_equal(whole(source(kind="values")).maps["m"], [LABELS * 1001])


def test_maps_that_match_nothing_or_twice_are_refused(source, tmp_path):
    save(tmp_path / "maps/a_mask.png", LABELS.astype("u1"))
    with pytest.raises(ConfigError, match=r"no file for any image.*suffix"):
        whole(source())
    save(tmp_path / "maps/a_mask.npy", LABELS)
    with pytest.raises(ConfigError, match="either could be the map"):
        whole(source(suffix="_mask"))
    assert whole(source(suffix="_mask.png")).maps["m"].dtype == np.uint8


def test_maps_beside_their_images_and_behind_a_list_are_found(tmp_path):
    write(tmp_path, {"rgb/x/a_left.jpg": None, "list.txt": "rgb/x/a_left.jpg"})
    for file in ("rgb/x/a_gt.png", "gt/x/a_gt.png"):
        save(tmp_path / file, LABELS.astype("u1"))
    for kind, path, folder in (("folder", "rgb", "rgb"), ("list", "list.txt", "gt")):
        maps = {"m": {"path": str(tmp_path / folder), "suffix": "_gt", "image_suffix": "_left"}}
        assert np.array_equal(whole({"type": kind, "path": str(tmp_path / path), "maps": maps}).maps["m"], [LABELS])


@pytest.mark.parametrize("keys", [{"split": "val"}, {}, {"targets": []}], ids=str)
def test_voc_gives_its_segmentation_masks(tmp_path, keys):
    files = {"ImageSets/Main/val.txt": "a\nb", "ImageSets/Segmentation/val.txt": "b"}
    files |= {f"Annotations/{stem}.xml": xml() for stem in "ab" if "targets" not in keys}
    path = write(tmp_path, files | {"JPEGImages/a.jpg": None, "JPEGImages/b.jpg": None})
    save(tmp_path / "SegmentationClass/b.png", LABELS.astype("u1"), COLOURS)
    batch = whole({"type": "voc", "path": path, "maps": {"mask": {}}, **keys})
    assert batch.names == ["b.jpg"] and np.array_equal(batch.maps["mask"], [LABELS])


def reach_of_the_nearest_pixel(photos, chain):
    """For each of the first three samples, how far a map's pixel may lie from its image's, in output pixels.

    A map takes the nearest pixel where its image blends. So each resampling adds up to half a pixel of the coarser of
    its two grids, and later steps magnify that. The scales after each step tell those grids.
    """
    starts = [chain[:count] for count in range(len(chain) + 1)]
    scales = np.array([first_batch(photos, start).scales for start in starts])
    if chain[:1] == [MOSAIC]:
        scales[0] = scales[1] / (1.5 * 128 / 120)  # the most that it enlarges any of the four photos
    pixels = scales[-1] / scales
    resamples = (pixels[:-1] != pixels[1:]).any(axis=2)
    return (np.maximum(pixels[:-1], pixels[1:]).max(axis=2) / 2 * resamples).sum(axis=0)


def first_batch(source, chain):
    with Loader(config(source, 3, transforms=chain, output=RAW)) as loader:
        return next(iter(loader))


@settings(max_examples=20)
@given(st.booleans(), st.lists(with_choices(geometric(st.integers(48, 200), st.just(0)), longest=1), max_size=3))
@example(False, [{"type": "flip"}, {"type": "center_crop", "size": 99, "fill": 0}])
@example(False, [{"type": "resize", "size": [61, 83]}])
@example(True, [{"type": "letterbox", "size": 53, "fill": 0}, {"type": "resize", "short_edge": 106}])
def test_maps_stay_on_their_pixels_through_any_chain(photos, mapped, has_mosaic, chain):
    chain = [MOSAIC] * has_mosaic + chain
    batch = first_batch(mapped, chain)
    red, (mask, depth, twin) = batch.images[..., 0].astype(float), batch.maps.values()
    shown = mask != 255
    assert np.array_equal(mask[shown], depth[shown].round() // 64) and not depth[~shown].any()
    assert abs(twin - batch.images.astype(int)).mean() < 1
    for i, reach in enumerate(reach_of_the_nearest_pixel(photos, chain) + 0.001):
        inner = cv2.erode(shown[i].astype(np.uint8), np.ones((5, 5))) > 0
        slopes = np.hypot(*np.gradient(red[i]))[inner].sum() + inner.sum()
        assert abs(red[i] - depth[i])[inner].sum() <= reach * slopes
        assert shift_between(depth[i, ..., None], red[i, ..., None], inner[..., None]) < reach


def test_check_counts_pixels_by_class_and_lists_bad_maps(source, tmp_path):
    write(tmp_path / "images", {"b.jpg": None, "c.jpg": None})
    save(tmp_path / "maps/a.png", LABELS.astype("u1"))
    save(tmp_path / "maps/b.png", LABELS.T.astype("u1"))
    found = cli_json("check", saved(config(source()), tmp_path))["train"]
    assert found["maps"] == {"m": {str(label): int((label == LABELS).sum()) for label in range(4)}}
    assert [why[-22:] for why in found["errors"].values()] == ["d the image 100 and 80", "its map m has no file"]
    with pytest.warns(DataWarning, match=r"without a file for the map m.*c\.jpg"):
        Loader(config(source()))


@pytest.mark.parametrize("transforms", [[], [{"type": "materialize"}]], ids=str)
def test_a_cache_notices_an_edited_map(source, tmp_path, transforms):
    for labels in (LABELS.astype("u1"), LABELS.astype("u2") * 99):
        save(tmp_path / "maps/a.png", labels)
        for _ in range(2):
            batch = whole(source(), transforms=transforms, cache={"path": str(tmp_path / "cache")})
            assert np.array_equal(batch.maps["m"], [labels])


def test_the_preset_runs_on_camvid_and_preview_lays_the_labels_over(data, tmp_path):
    for ours, theirs in (("images", "images"), ("masks", "annotations")):
        for split, name in (("train", "train"), ("val", "test")):
            shutil.copytree(data / f"maps/camvid/{theirs}_prepped_{name}", tmp_path / ours / split)
    preset = yaml.safe_load(cli("init", "segmentation").out)
    preset["streams"]["train"]["batch_size"] = 2
    file = saved(preset | {"runtime": {"workers": 0}}, tmp_path)
    masks = np.concatenate([batch.maps["mask"] for batch in epoch(file)])
    assert masks.shape[1:] == (512, 512) and {0, 1, 3} < set(np.unique(masks)) <= {*range(12), 255}
    sheets = []
    for change in ("streams.val.seed=0", "streams.val.source.maps={}"):
        assert cli("preview", file, "--stream", "val", "--out", tmp_path / "p.png", "--set", change).code == 0
        sheets.append(np.asarray(Image.open(tmp_path / "p.png"), int))
    assert abs(sheets[0] - sheets[1]).mean() > 15


@pytest.mark.slow
def test_real_depth_keeps_its_sixteen_bits(data):
    folder = data / "maps/rgbd"
    maps = {"depth": {"path": str(folder / "depth"), "kind": "values", "scale": 0.001}}
    batch = whole(
        {"type": "folder", "path": str(folder / "color"), "maps": maps}, transforms=[{"type": "flip", "horizontal": 1}]
    )
    assert batch.maps["depth"][0] == pytest.approx(np.asarray(Image.open(folder / "depth/1.png"))[:, ::-1] / 1000)
