"""Large images are cut on the fly. Each tile is compared with the same rectangle of the whole."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from prefetch import ConfigError, Loader, SampleError
from tests.kit import RAW, cli_json, config, epoch, noise, npz, picture, saved, whole, write
from tests.packed import tar

TILES = {"tiles": {"size": [40, 50], "overlap": 0.2}}
RECTANGLES = [[x, y, x + 50, y + 40] for y in (0, 32, 50) for x in (0, 40, 70)]  # on an image of 120 by 90


def cut(pixels):
    return np.stack([pixels[y1:y2, x1:x2] for x1, y1, x2, y2 in RECTANGLES])


def folder_of(path, **keys):
    return {"type": "folder", "path": str(path), **TILES, **keys}


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tar", "a.npz"])
@pytest.mark.parametrize("order", ["sequential", "shuffle"])
def test_each_tile_is_a_rectangle_of_its_image(tmp_path, name, order):
    picture(file := tmp_path / ("a.jpg" if name == "a.jpg" else "a.png"), 120, 90)
    source, pixels = folder_of(tmp_path), np.asarray(Image.open(file))
    if name in ("a.tar", "a.npz"):
        source = (
            tar(tmp_path / name, {"a.png": file.read_bytes()}) if "tar" in name else npz(tmp_path, pixels[None])
        ) | TILES
    batch = whole(source, output=RAW, order={"type": order}, tail="short")
    assert np.array_equal(batch.images, cut(pixels)[batch.indices]) and len(batch) == 9
    assert batch.ids == [0] * 9 and len(set(batch.names)) == 1 and batch.original_sizes.tolist() == [[90, 120]] * 9
    for i, index in enumerate(batch.indices):
        assert (
            batch.to_original(i, [0, 0, 50, 40]).tolist() == [RECTANGLES[index]] == [batch.extras["tile"][i].tolist()]
        )


TIFFS = {
    "tiles": {"tile": (32, 48)},
    "deflate with a predictor": {
        "tile": (16, 16),
        "compression": "zlib",
        "predictor": True,
        "bigtiff": True,
        "byteorder": ">",
    },
    "jpeg": {"tile": (32, 32), "compression": "jpeg"},
    "planes": {"tile": (32, 32), "planarconfig": "separate", "byteorder": ">"},
    "one strip": {},
    "plain strips in planes": {"rowsperstrip": 7, "planarconfig": "separate"},
    "lzw strips": {"rowsperstrip": 7, "compression": "lzw"},
    "one lzw strip": {"rowsperstrip": 90, "compression": "lzw"},
}


@pytest.mark.parametrize(
    ("form", "dtype"),
    [*((form, "u1") for form in TIFFS), ("planes", "u2"), ("deflate with a predictor", "u2"), ("one strip", "f4")],
)
def test_a_tiffs_tiles_have_the_pixels_of_the_whole(tmp_path, form, dtype):
    pixels, options = noise(90, 120, 3).astype(dtype), TIFFS[form]
    stored = pixels.transpose(2, 0, 1) if "planarconfig" in options else pixels
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", **options)
    source = {"type": "folder", "path": str(tmp_path)}
    expected = whole(source, output={"layout": "HWC"}).images[0]
    assert np.array_equal(whole(source | TILES, output={"layout": "HWC"}).images, cut(expected))
    assert form == "jpeg" or dtype != "u1" or np.array_equal(expected, pixels)


def test_a_damaged_chunk_is_noticed_though_only_its_top_is_needed(tmp_path):
    tifffile.imwrite(file := tmp_path / "a.tif", noise(90, 120, 3), tile=(32, 32), compression="zlib")
    with tifffile.TiffFile(file) as tiff:
        place, data = tiff.pages[0].dataoffsets[4] + 50, bytearray(file.read_bytes())
    data[place] ^= 1
    file.write_bytes(data)
    for _ in range(2):
        with pytest.raises(SampleError, match=r"the tile at \(0, 0\).*damaged"):
            next(iter(Loader(config(folder_of(tmp_path), 1))))


def test_a_tiff_and_its_map_may_pass_the_limit_on_pixels_and_are_read_only_where_needed(tmp_path):
    for name, chunk in {"images": noise(512, 512, 3), "masks": noise(512, 512) % 3}.items():
        (tmp_path / name).mkdir()
        chunks = (chunk if number in (0, 40 * 40 - 1) else None for number in range(40 * 40))  # the rest are left out
        tifffile.imwrite(
            tmp_path / name / "a.tif", chunks, shape=(20480, 20480, *chunk.shape[2:]), dtype="u1", tile=(512, 512)
        )
    source = {"type": "folder", "path": str(tmp_path / "images"), "maps": {"mask": {"path": str(tmp_path / "masks")}}}
    with pytest.raises(SampleError, match="more than the limit"):
        whole(source)
    with Loader(config(source | {"tiles": {"size": 600, "overlap": 0}}, 2, output=RAW)) as loader:
        loader.load_state_dict(loader.state_dict() | {"step": len(loader) - 1})
        (last,) = loader
    assert np.array_equal(last.images[0, 88:, 88:], noise(512, 512, 3)) and not last.images[0, :88].any()
    assert np.array_equal(last.maps["mask"][0, 88:, 88:], noise(512, 512) % 3)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_maps_are_cut_with_their_image(tmp_path, suffix):
    picture(tmp_path / "images/a.jpg", 120, 90)
    labels = np.pad(noise(30, 30) % 2, [(0, 60), (0, 90)]) * np.uint8(255)  # most tiles of it are blank
    (tmp_path / "masks").mkdir()
    Image.fromarray(labels).save(tmp_path / f"masks/a.{suffix}")
    batch = whole(folder_of(tmp_path / "images", maps={"mask": {"path": str(tmp_path / "masks")}}))
    assert np.array_equal(batch.maps["mask"], cut(labels // 255))


def test_objects_are_cut_and_empty_tiles_can_be_left_out(tmp_path):
    picture(tmp_path / "images/a.jpg", 120, 90)
    write(tmp_path, {"labels/a.txt": f"0 {40 / 120} {15 / 90} {40 / 120} {10 / 90}"})  # from (20, 10) to (60, 20)
    source = {"type": "yolo", "path": str(tmp_path)} | TILES
    assert [len(target["boxes"]) for target in whole(source).targets] == [1, 1] + [0] * 7
    first, second = whole(source | {"keep_empty": False}).targets
    np.testing.assert_allclose([first["boxes"], second["boxes"]], [[[20, 10, 50, 20]], [[0, 10, 20, 20]]], atol=1e-4)
    mostly_whole = whole(source, transforms=[{"type": "filter_boxes", "min_visibility": 0.6}])
    assert [len(target["boxes"]) for target in mostly_whole.targets] == [1] + [0] * 8


def test_a_part_keeps_an_images_tiles_together(photos):
    for rule in ("name", "class"):
        parts = [photos | {"part": part, "part_by": rule} for part in ([0, 0.5], [0.5, 1])]
        assert [set(whole(part | TILES).names) for part in parts] == [set(whole(part).names) for part in parts]


def test_a_small_image_is_one_tile_and_a_bad_one_is_named(tmp_path):
    picture(tmp_path / "a.png", 30, 45)
    assert whole(folder_of(tmp_path)).extras["tile"].tolist() == [[0, 0, 30, 40], [0, 5, 30, 45]]
    write(tmp_path, {"b.png": "damaged"})
    (error,) = cli_json("check", saved(config(folder_of(tmp_path)), tmp_path.parent))["train"]["errors"].items()
    assert "b.png" in error[0] and "not an image" in error[1]
    with pytest.raises(ConfigError, match="give them to each of its sources"):
        whole({"type": "mix", "sources": {"a": folder_of(tmp_path)}} | TILES)


@pytest.mark.parametrize(("order", "cache"), [("sequential", 0), ("shuffle", 1)])
def test_each_image_is_decoded_once(tmp_path, order, cache):
    for number in range(3):
        picture(tmp_path / f"{number}.png", 120 + number, 90)
    with Loader(config(folder_of(tmp_path), 9, runtime={"picture_cache_gb": cache}, order={"type": order})) as loader:
        assert sum(map(len, loader)) == 27 and loader.stats()["streams"]["train"]["decodes"] == 3


def test_the_datasets_mean_is_measured_on_the_tiles_of_an_array_or_a_tar(tmp_path):
    picture(tmp_path / "a.png", 60, 50)
    tar(tmp_path / "a.tar", {"a.png": (tmp_path / "a.png").read_bytes()})
    for source in (npz(tmp_path, noise(2, 50, 60, 3)), {"type": "tar", "path": str(tmp_path / "a.tar")}):
        images = whole(source | {"tiles": {"size": 32}}, output={"normalize": "dataset"}).images
        assert (images.mean(), images.std()) == pytest.approx((0, 1), abs=1e-3)


def test_tiles_in_a_mix(tmp_path):
    pixels = picture(tmp_path / "a.png", 120, 90)
    sources = {"cut": folder_of(tmp_path), "whole": {"type": "folder", "path": str(tmp_path)}}
    with pytest.warns(match="extras that not all sources have"):
        tiles, rest = epoch(config({"type": "mix", "sources": sources}, 9, output=RAW))
    assert np.array_equal(tiles.images, cut(pixels)) and np.array_equal(rest.images[0], pixels)
