"""Images of 16 bits, floats and further bands arrive whole, or are refused with the key that settles it."""

import io
import sys

import cv2
import h5py
import imagecodecs
import numpy as np
import pytest
import tifffile
import yaml
from PIL import Image

from prefetch import ConfigError, Loader, Sample, SampleError
from prefetch.workers.faults import BadSampleError
from prefetch.workers.pixels.decode import Encoded
from prefetch.workers.recorder import Recorder
from tests.kit import RAW, cli, cli_json, config, epoch, noise, npz, saved, take, undisturbed, whole

ALL = {"channels": "all", "layout": "HWC"}
AS_STORED = {"value_range": [0, 255]}
slow = pytest.mark.slow


def counts(*shape, high=65536, seed=0):
    return np.random.default_rng(seed).integers(0, high, shape).astype(np.uint16)


def folder(path, **keys):
    return {"type": "folder", "path": str(path), **keys}


def tiffs(path, *images, no_data=None, **options):
    path.mkdir(exist_ok=True)
    tags = [] if no_data is None else [(42113, "s", 0, str(no_data))]
    for number, image in enumerate(images):
        planes = "contig" if image.ndim == 3 else None
        keys = {"photometric": "minisblack", "planarconfig": planes, "extratags": tags} | options
        tifffile.imwrite(path / f"{number:02}.tif", image, **keys)
    return folder(path)


def alone(file, tmp_path):
    (tmp_path / "list.txt").write_text(f"{file}\n")
    return {"type": "list", "path": str(tmp_path / "list.txt")}


def steps(**keyed):
    return [{"type": kind, **keys} for kind, keys in keyed.items()]


# Reading


@pytest.mark.parametrize("dtype", ["u2", ">u2", "i2", "u1", "i4", "f2", "f4", "f8"])
def test_a_tiff_of_any_layout_gives_its_numbers(tmp_path, dtype):
    image = (counts(21, 35, 6, high=250) - (100.5 if dtype[0] in "if" else 0)).astype(dtype)
    layouts = [{}, {"tile": (16, 16), "compression": "lzw"}, {"rowsperstrip": 4}, {"bigtiff": True}]
    for number, options in enumerate(layouts):
        options |= {"photometric": "minisblack"}
        tifffile.imwrite(tmp_path / f"a{number}.tif", image, planarconfig="contig", **options)
        tifffile.imwrite(tmp_path / f"b{number}.tif", image.transpose(2, 0, 1), planarconfig="separate", **options)
        tifffile.imwrite(tmp_path / f"c{number}.tif", image.transpose(2, 0, 1), **options)
    assert np.array_equal(whole(folder(tmp_path, **AS_STORED), output=ALL).images, [image] * 12)


@pytest.mark.parametrize("bands", [1, 3, 4, 7])
def test_other_files_arrays_and_samples_give_their_numbers(tmp_path, bands):
    image = counts(40, 44, bands)
    files = {"a.jp2": imagecodecs.jpeg2k_encode(image, planar=False, reversible=True)}
    files |= {"a.png": imagecodecs.png_encode(image)} if bands < 5 else {}
    for name, array in {"b.npy": image, "c.npy": image.transpose(2, 0, 1).astype(">u2")}.items():
        np.save(file := io.BytesIO(), array)
        files[name] = file.getvalue()
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["images"] = image[None]
    sources = [
        {"type": "python", "factory": [Sample(image), *map(Sample, files.values())]},
        {"type": "hdf5", "path": str(tmp_path / "a.h5"), "layout": "NHWC"},
        npz(tmp_path, image.transpose(2, 0, 1)[None]) | {"layout": "NCHW"},
    ]
    for source in sources:
        assert (whole(source | AS_STORED, output=ALL).images == image).all()


@pytest.mark.parametrize(("bits", "bands"), [(10, 3), (12, 1), (10, 4)])
def test_an_avif_keeps_its_bits(tmp_path, bits, bands):
    white = 2**bits - 1
    image = counts(16, 20, bands, high=white + 1)
    image[0] = white
    data = imagecodecs.avif_encode(image.squeeze(), level=100, speed=10, bitspersample=bits)
    (tmp_path / "a.avif").write_bytes(data)
    assert abs(whole(folder(tmp_path), output=ALL).images[0] * (white / 255) - image).max() < 1 / 16
    with pytest.raises(ConfigError, match="only for grey and RGB images of 8 bits"):
        whole(folder(tmp_path), transforms=steps(solarize={}))


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_infrared_that_a_file_calls_alpha_is_a_band(tmp_path, dtype):
    image = counts(16, 20, 4, high=10_000).astype(dtype)
    source = tiffs(tmp_path, image, photometric="rgb") | AS_STORED  # tifffile then calls a fourth band alpha
    with pytest.raises(ConfigError, match=r"it has 4 bands.*output\.channels.*alpha: ignore"):
        whole(source)
    assert np.array_equal(whole(source | {"alpha": "ignore"}, output={"layout": "HWC"}).images[0], image[..., :3])
    assert np.array_equal(whole(source, output=ALL).images[0], image)


def test_infrared_of_8_bits_is_not_blended_into_the_colours(tmp_path):
    image = counts(16, 20, 4, high=200).astype("u1")
    source = tiffs(tmp_path, image, photometric="rgb")
    with pytest.raises(SampleError, match=r"may be infrared.*output\.channels.*alpha: ignore"):
        whole(source)
    assert np.array_equal(whole(source | {"alpha": "ignore"}, output=RAW).images[0], image[..., :3])
    assert np.array_equal(whole(source, output=RAW | {"channels": "all"}).images[0], image)


def test_npy_files_are_a_folders_images_unless_it_has_others(tmp_path):
    np.save(tmp_path / "a.npy", np.full((9, 9), -2.5))
    assert (whole(folder(tmp_path)).images == -2.5).all()
    Image.fromarray(noise(9, 9, 3)).save(tmp_path / "a.png")
    with pytest.warns(match="a.npy"):
        assert whole(folder(tmp_path)).names == ["a.png"]


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_part_of_a_deep_png_has_the_pixels_of_the_whole(channels):
    image = counts(30, 40, channels, high=40).cumsum(axis=0, dtype=np.uint16)
    image[11:14] = counts(3, 40, channels, high=9).cumsum(axis=1)  # rows that do not look up
    data = imagecodecs.png_encode(image)
    for x1, y1, x2, y2 in ([0, 0, 40, 30], [5, 3, 9, 8], [0, 20, 1, 30], [39, 12, 40, 13]):
        part = Encoded.of(data, True, Recorder(), "band").pixels(1, [x1, y1, x2, y2])
        assert np.array_equal(part[y1:y2, x1:x2], image[y1:y2, x1:x2])
    for damaged in (data[:-40], data[:-30] + bytes([data[-30] ^ 1]) + data[-29:]):
        with pytest.raises(BadSampleError, match="damaged"):
            Encoded.of(damaged, True, Recorder(), "band").pixels(1, [0, 0, 4, 4])


def test_files_that_share_a_layout_keep_their_own_pixels_and_one_cut_short_is_an_error(tmp_path):
    images = [counts(8, 8, 5, seed=seed) for seed in range(3)]
    source = tiffs(tmp_path, *images) | AS_STORED
    assert np.array_equal(whole(source, output=ALL).images, images)
    (tmp_path / "02.tif").write_bytes((tmp_path / "02.tif").read_bytes()[:-9])
    with pytest.raises(SampleError, match=r"02\.tif: it is cut short"):
        whole(source, output=ALL)


@pytest.mark.parametrize("name", ["eurosat", "radar", "landsat", "nuclei"])
def test_real_tiffs_are_what_tifffile_reads(data, name):
    batch = whole(folder(data / "deep" / name), output=ALL)
    for image, file in zip(batch.images, batch.names, strict=True):
        stored = np.atleast_3d(tifffile.imread(data / "deep" / name / file))
        assert np.array_equal(image if name == "radar" else np.rint(image * 257), stored)


@slow
@pytest.mark.parametrize("name", ["693_J2KR", "RG3_J2KI", "JPEG-LL", "OBXXXX1A_rle_2frame"])
def test_real_dicom_files_are_what_pydicom_reads(data, tmp_path, name):
    pydicom = pytest.importorskip("pydicom")
    dataset, source = pydicom.dcmread(file := data / f"deep/dicom/{name}.dcm"), alone(file, tmp_path) | AS_STORED
    if name == "JPEG-LL":  # which pydicom cannot decode, so another decoder than ours does
        expected = imagecodecs.ljpeg_decode(next(pydicom.encaps.generate_frames(dataset.PixelData, number_of_frames=1)))
    elif "frame" in name:
        expected = np.dstack(pydicom.pixels.apply_color_lut(dataset.pixel_array, dataset))
        with pytest.raises(ConfigError, match="6 bands"):
            whole(source)
    else:
        expected = pydicom.pixels.apply_modality_lut(dataset.pixel_array, dataset)
        expected = 1023 - expected if dataset.PhotometricInterpretation == "MONOCHROME1" else expected
    assert np.array_equal(whole(source, output=ALL).images[0], np.atleast_3d(expected)) and np.ptp(expected) > 200


@slow
def test_a_real_heic_is_what_pillow_reads(data, tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    expected = pillow_heif.open_heif(data / "photos/arrow.heic").to_pillow()
    assert np.array_equal(whole(alone(data / "photos/arrow.heic", tmp_path), output=RAW).images[0], expected)


@pytest.mark.parametrize(
    ("extra", "module", "name", "content"),
    [("dicom", "pydicom", "a.dcm", bytes(128) + b"DICM"), ("heic", "pillow_heif", "a.heic", b"\0\0\0\x18ftypheic")],
    ids=["dicom", "heic"],
)
def test_an_absent_extra_is_named(tmp_path, monkeypatch, extra, module, name, content):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"prefetch.workers.pixels.{extra}", raising=False)
    monkeypatch.delattr(f"prefetch.workers.pixels.{extra}", raising=False)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=rf"prefetchd\[{extra}\]"):
        Loader(config(folder(tmp_path), on_error="substitute", tail="wrap"))


# The output


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8"])
@pytest.mark.parametrize("layout", ["CHW", "HWC"])
def test_the_range_and_the_bands_make_the_output(tmp_path, dtype, layout):
    image = counts(70, 70, 6, high=5000)
    source, levels = tiffs(tmp_path, image) | {"value_range": [100, 4095]}, (image - 100.0) / 3995 * 255
    for bands in ([3, 2, 1], [5], [0, 0, 4, 1]):
        result = whole(source, output={"dtype": dtype, "layout": layout, "channels": bands}).images[0]
        result = result.transpose(1, 2, 0) if layout == "CHW" else result
        expected = levels[..., bands].clip(0, 255) if dtype == "uint8" else levels[..., bands]
        assert abs(result - expected).max() <= {"float32": 1e-4, "float16": 0.13, "uint8": 0.501}[dtype]


def test_colours_and_a_mean_for_each_band_work_at_any_depth(tmp_path):
    image = counts(9, 9, 3)
    source, normalize = tiffs(tmp_path, image), {"mean": [0.1, 0.2, 0.3], "std": [0.5, 0.4, 0.3]}
    result = whole(source, output={"channels": "BGR", "layout": "HWC", "normalize": normalize}).images[0]
    assert np.allclose(result, (image[..., ::-1] / 65535 - normalize["mean"]) / normalize["std"], atol=1e-5)
    grey = whole(source, output={"channels": "gray"}).images[0, 0]
    assert np.allclose(grey, image @ [0.299, 0.587, 0.114] / 257, atol=1e-3)


def test_band_numbers_work_on_photos_too(tmp_path):
    Image.fromarray(noise(9, 9)).save(tmp_path / "a.png")
    assert np.array_equal(whole(folder(tmp_path), output=ALL).images[0], noise(9, 9, 1))
    Image.fromarray(noise(9, 9, 3)).save(tmp_path / "b.png")
    assert np.array_equal(whole(folder(tmp_path), output=ALL).images, whole(folder(tmp_path), output=RAW).images)
    assert np.array_equal(whole(folder(tmp_path), output={"channels": [2, 1, 0]}).images[1, 0], noise(9, 9, 3)[..., 2])


def test_the_dataset_is_measured_band_by_band_without_what_is_missing(tmp_path):
    images = np.random.default_rng(0).normal([7900, -12, 0.001, 5], [40, 3, 1e-4, 1], (3, 20, 20, 4)).astype("f4")
    images[0, :5, :, 0], images[1, 3:9], images[2, 0, 0, 1] = np.nan, -9999, -np.inf
    present = np.ma.masked_invalid(np.ma.masked_equal(images.astype(float), -9999))
    source = tiffs(tmp_path, *images, no_data=-9999)
    expected = (present - present.mean(axis=(0, 1, 2))) / present.std(axis=(0, 1, 2))
    assert np.allclose(whole(source, output=ALL | {"normalize": "dataset"}).images, expected.filled(0), atol=1e-3)
    assert np.array_equal(whole(source, output=ALL).images[1:], images[1:])


def test_no_data_of_16_bits_arrives_on_the_scale_of_its_neighbours(tmp_path):
    image = np.array([[65535, 257], [514, 771]], np.uint16)
    assert whole(tiffs(tmp_path, image, no_data=65535), output=ALL).images.ravel().tolist() == [255, 1, 2, 3]


def test_the_measured_figures_can_be_written_into_the_config(tmp_path):
    source = tiffs(tmp_path, 7700 + counts(20, 20, high=450))
    with Loader(config(source, output={"channels": "gray", "normalize": "dataset"})) as loader:
        (batch,), (mean, std) = loader, loader.normalization
    assert abs(batch.images.std() - 1) < 1e-4 and len(np.unique(batch.images)) > 250
    again = whole(source, output={"channels": "gray", "normalize": {"mean": mean, "std": std}})
    assert np.array_equal(again.images, batch.images)


# Transforms

MOVES = {
    "linear": steps(resize={"size": [33, 90]}),
    "antialias": steps(resize={"size": 15, "interpolation": "antialias"}),
    "cubic": steps(random_resized_crop={"size": 30, "interpolation": "cubic"}),
    "pillow": steps(resize={"short_edge": 30, "interpolation": "antialias", "rounding": "torchvision"}),
    "nearest": steps(resize={"size": 100, "interpolation": "nearest"}),
    "affine": steps(affine={"degrees": 40, "perspective": 0.001, "fill": 90}, rotate90={}),
    "blur": steps(blur={"sigma": 1.5}),
}
CHAINS = MOVES | {
    "frames": steps(random_crop={"size": 60, "padding": 9, "fill": 40}, flip={"vertical": 0.5}, letterbox={"size": 70}),
    "mosaic": steps(mosaic={"size": 80, "recent": 4}, erase={"chance": 1}, zoom_out={"scale": [1, 1.5]}),
    "mixing": steps(mixup={}, cutmix={}),
    "jitter": steps(color_jitter={"brightness": 0.2, "contrast": 0.2}, erase={}),
}


@pytest.mark.parametrize("chain", CHAINS)
def test_each_band_is_transformed_as_a_grey_photo_is(tmp_path, chain):
    bands = np.stack([cv2.resize(one, (72, 66), interpolation=cv2.INTER_CUBIC) for one in noise(4, 6, 6, 4) // 2 + 40])
    bands = np.concatenate([bands, bands[..., :2] // 2], axis=-1)
    stream = {"transforms": CHAINS[chain], "order": {"type": "shuffle"}, "tail": "wrap"}
    (deep,) = epoch(config(tiffs(tmp_path / "deep", *bands * np.uint16(257)), output=ALL, **stream))
    for band in (0, 5):
        (grey,) = epoch(config(tiffs(tmp_path / str(band), *bands[..., band]), output={"channels": "gray"}, **stream))
        assert abs(deep.images[..., band] - grey.images[:, 0]).max() < 2.5
    assert chain == "nearest" or (deep.images != deep.images.round()).any()


def test_small_arrays_and_hundreds_of_bands_are_moved_as_files_are(tmp_path):
    images = counts(4, 12, 12, 200)
    chain = steps(random_crop={"size": 12, "padding": 3, "fill": 9}, flip={"vertical": 0.5})
    for transforms in (chain, [*chain, *steps(affine={"degrees": 9}, resize={"size": 7})]):
        sources = npz(tmp_path, images), tiffs(tmp_path / "files", *images)
        one, other = (whole(source, transforms=transforms, output=ALL | {"normalize": "dataset"}) for source in sources)
        assert np.allclose(one.images, other.images, atol=1e-5) and one.images.shape[3] == 200


@pytest.mark.parametrize("missing", [np.nan, -9999])
@pytest.mark.parametrize("chain", MOVES)
def test_what_is_missing_never_spreads(tmp_path, chain, missing):
    image = np.full((60, 60, 2), 90, np.float32)
    image[20:40, 20:40, 0], image[5::10, 5::10, 0] = missing, missing
    result = whole(tiffs(tmp_path, image, no_data=missing), transforms=MOVES[chain], output=ALL).images[0]
    is_missing = np.isnan(result) | (result == -9999)
    assert np.allclose(result[~is_missing], 90, atol=1e-3) and not is_missing[..., 1].any()
    assert is_missing.any() and (chain == "cubic" or is_missing[..., 0].mean() < 0.15)  # 0.12 of them were


def test_brightness_is_not_clipped_and_views_and_second_images_keep_their_bands(tmp_path):
    image = 60000 + counts(20, 20, 5, high=5000)
    source = tiffs(tmp_path / "a", *[image] * 8) | {"maps": {"later": {"path": str(tmp_path / "b"), "kind": "image"}}}
    tiffs(tmp_path / "b", *[image // 2] * 8)
    views = {"plain": {}, "bright": {"transforms": steps(color_jitter={"brightness": 0.5})}}
    batch = whole(source, views=views, output=ALL)
    gains = batch.views["bright"][0].images / batch.images
    assert np.allclose(gains, gains[:, :1, :1, :1]) and batch.views["bright"][0].images.max() > 280
    assert np.allclose(batch.maps["later"] * 257, image // 2)


def test_a_function_gets_floats_from_0_to_1_or_else_as_stored(tmp_path):
    def halved(image, target):
        return image / 2, target | {"top": float(image.max())}

    for name, image, top, level in [("a", np.uint16(65535), 1, 255), ("b", np.float32(-12), -12, -12)]:
        source = tiffs(tmp_path / name, np.full((8, 8, 5), image))
        batch = whole(source, transforms=[halved], output=ALL)
        assert batch.extras["top"] == [top] and (batch.images == level / 2).all()
    with pytest.raises(SampleError, match="must return floats"):
        whole(source, transforms=[lambda image: image.astype(np.uint8)], output=ALL)


# What is refused


@pytest.mark.parametrize(
    ("image", "stream", "message"),
    [
        (counts(9, 9, 13, high=99), {}, r"13 bands, with values from 0 to 98.*output\.channels"),
        (counts(9, 9, 2), {"output": {"channels": [2]}}, "2 bands, counted from 0"),
        (counts(9, 9, 5), {"output": ALL | {"normalize": "imagenet"}}, "imagenet is for grey or RGB"),
        (counts(9, 9, 5), {"output": ALL | {"normalize": {"mean": [0, 0], "std": 1}}}, "2 values.*5 bands"),
        (counts(40, 40, high=236), {"output": RAW}, "from 0 to 235.*uint8.*value_range"),
        (7700 + counts(90, 90, high=451), {"output": {"normalize": "imagenet"}}, "7700 to 8150.*value_range"),
        (counts(200, 200, high=4096), {"output": {"normalize": {"divide": 255}}}, "0 to 4095.*value_range"),
        (np.eye(9, dtype="f4") - 3, {"output": RAW}, "float32, with values from -3 to -2.*value_range"),
        (np.eye(9, dtype="i2"), {"output": {"normalize": "imagenet"}}, "int16.*value_range"),
        (counts(9, 9), {"transforms": steps(rand_augment={})}, r"rand_augment in transforms\.0 is only for"),
        (counts(9, 9, 3), {"views": {"a": {"transforms": steps(color_jitter={"hue": 0.1})}}}, r"hue.*views\.a"),
        (noise(9, 9, 5), {"output": ALL, "transforms": steps(one_of={"choices": [steps(solarize={})]})}, "solarize"),
    ],
    ids=range(12),
)
def test_what_would_lose_data_is_refused_when_the_loader_is_made(tmp_path, image, stream, message):
    with pytest.raises(ConfigError, match=message):
        Loader(config(tiffs(tmp_path, image), **stream))


def test_a_stated_range_may_be_wide_but_not_absurd(tmp_path):
    source = tiffs(tmp_path, np.linspace(0, 1, 81).reshape(9, 9))
    assert whole(source | {"value_range": [0, 15]}, output=RAW).images.max() == 17
    with pytest.raises(ConfigError, match="from 0 to 1, where black is 0 and white 255"):
        whole(source | AS_STORED, output=RAW)


def test_a_row_with_missing_pixels_changes_no_other_row(tmp_path):
    images = np.random.default_rng(0).random((4, 9, 9))
    images[0, 4, 4] = np.nan
    source, stream = npz(tmp_path, images) | {"value_range": [0, 1]}, {"transforms": steps(resize={"size": 20})}
    one_by_one = [batch.images[0] for batch in epoch(config(source, 1, output=RAW, **stream))]
    assert np.array_equal(whole(source, output=RAW, **stream).images, one_by_one)


def test_a_uint8_output_opens_every_step_to_deep_photos(tmp_path):
    stream = {"transforms": steps(rand_augment={}, color_jitter={"hue": 0.2}), "output": RAW}
    deep = whole(tiffs(tmp_path / "a", noise(20, 20, 3) * np.uint16(16)) | {"value_range": [0, 4080]}, **stream)
    assert np.array_equal(deep.images, whole(tiffs(tmp_path / "b", noise(20, 20, 3)), **stream).images)


@pytest.mark.parametrize(
    ("odd", "stream", "message"),
    [
        (counts(9, 9, high=236), {"output": RAW}, "value_range"),
        (counts(9, 9, 5), {}, "5 bands"),
        (noise(9, 9, 3), {"output": ALL}, "3 bands, and the other images have 1"),
        (counts(9, 9), {"transforms": steps(solarize={})}, "8 bits"),
    ],
    ids=range(4),
)
def test_an_odd_image_that_was_not_looked_at_is_refused_in_its_turn(odd, stream, message):
    samples = [Sample(noise(9, 9))] * 200
    samples[1] = Sample(odd)
    loader = Loader(config({"type": "python", "factory": samples}, **stream))
    with loader, pytest.raises(SampleError, match=rf"\[1\]: .*{message}"):
        list(loader)


def test_a_grey_fill_far_beyond_floats_without_a_range_is_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.linspace(0, 1, 200).reshape(10, 20))
    with pytest.raises(ConfigError, match=r"letterbox in transforms\.0 has fill: 114.*from 0 to 1.*value_range"):
        whole(folder(tmp_path), transforms=steps(letterbox={"size": 20}))
    assert whole(folder(tmp_path), transforms=steps(letterbox={"size": 20, "fill": 0})).images.max() == 1
    ranged = whole(folder(tmp_path, value_range=[0, 1]), transforms=steps(letterbox={"size": 20}))
    assert (ranged.images[0, 0, 0, 0], ranged.images.max()) == (114, 255)


def test_a_dark_image_passes_in_a_set_that_fills_its_range(tmp_path):
    assert whole(tiffs(tmp_path, counts(9, 9), counts(9, 9, high=200)), output=RAW).images[1].max() == 0


def test_float16_refuses_what_it_cannot_hold(tmp_path):
    with pytest.raises(ConfigError, match=r"reaches 1e\+06.*float16"):
        whole(tiffs(tmp_path, np.full((9, 9), 1e6, "f4")), output={"dtype": "float16"})


# Caches, devices and commands


@pytest.mark.parametrize(
    "transforms", [[], steps(resize={"size": 12}, materialize={})], ids=["decoded", "materialized"]
)
def test_one_cache_folder_serves_other_bands_and_ranges_rightly(tmp_path, transforms):
    source, cache = tiffs(tmp_path / "a", counts(9, 9, 5, high=9), no_data=3), {"path": str(tmp_path / "cache")}
    for channels, keys in [("all", {}), ([4, 1], {}), ([1, 4], {}), ([1, 4], {"value_range": [0, 9]})] * 2:
        stream = {"transforms": transforms, "output": {"channels": channels}}
        with Loader(config(source | keys, cache=cache, **stream)) as loader:
            assert take(loader, 1) == undisturbed(config(source | keys, **stream), 1)
            misses = loader.stats()["streams"]["train"]["cache_misses"]
    assert not misses


@slow
@pytest.mark.parametrize("level", ["normalize", "resize"])
def test_offload_leaves_deep_images_to_the_workers(tmp_path, level):
    torch = pytest.importorskip("torch")
    from prefetch.torch import Loader as TorchLoader

    source, transforms = tiffs(tmp_path, counts(70, 70, 3), counts(70, 80, 3)), steps(resize={"short_edge": 90})
    settings = config(source, transforms=transforms, output={"normalize": "imagenet"})
    (expected,), (batch,) = epoch(settings), TorchLoader(settings, offload=level, dtype="float16", channels_last=True)
    assert torch.equal(batch.images, torch.from_numpy(expected.images).half())
    assert batch.images.is_contiguous(memory_format=torch.channels_last)
    settings = config(source, transforms=transforms, output={"dtype": "uint8", "channels": [0, 1, 2]})
    (batch,) = TorchLoader(settings, offload=level, normalize="imagenet")
    assert np.allclose(batch.images, expected.images, atol=0.04)


def test_check_gives_each_bands_range(tmp_path):
    images = [counts(9, 9, 5, seed=seed) for seed in range(3)]
    job = saved(config(tiffs(tmp_path / "a", *images), output={"channels": [3, 2, 1]}), tmp_path)
    low, high = np.min(images, axis=(0, 1, 2)).tolist(), np.max(images, axis=(0, 1, 2)).tolist()
    assert cli_json("check", job)["train"]["bands"] == [{"band": n, "min": low[n], "max": high[n]} for n in range(5)]
    assert str(high[4]) in cli("check", job).out


@slow
def test_preview_stretches_the_range_and_picks_bands(tmp_path):
    image = np.full((20, 20, 13), 7700, np.uint16)
    image[..., 3] += np.arange(20, dtype=np.uint16)
    job, out = saved(config(tiffs(tmp_path / "a", image), output=ALL), tmp_path), tmp_path / "p.png"
    for option, ramps in [([], [True, False, False]), (["--bands", "0,1,3"], [False, False, True])]:
        assert cli("preview", job, "--out", out, *option).code == 0
        assert (np.ptp(np.asarray(Image.open(out))[100, 10:800], axis=0) > 250).tolist() == ramps
    assert "13 channels" in cli("preview", job, "--out", out, "--bands", "13").err


@slow
@pytest.mark.parametrize(
    ("name", "channels", "value_range"),
    [("eurosat", "all", [6, 5926]), ("radar", "gray", [-35.4, 9.75]), ("landsat", "gray", [0, 40705])],
)
@pytest.mark.parametrize("preset", [[], ["dino"]], ids=str)
def test_init_writes_the_keys(data, tmp_path, name, channels, value_range, preset):
    result = cli("init", *preset, data / "deep" / name)
    settings = yaml.safe_load(result.out)
    stream = settings["streams"]["train"]
    assert (stream["output"]["channels"], stream["source"]["value_range"]) == (channels, value_range), result.err
    batch = epoch(settings | {"runtime": {"workers": 0}}, "train")[0]
    assert batch.images.shape[1] == (13 if channels == "all" else 1) and len(np.unique(batch.images)) > 1000


# Further cases


def test_a_tiff_of_12_bits_is_white_at_4095_and_a_ppm_keeps_16(tmp_path):
    image = counts(9, 10, high=4096)
    try:
        source = tiffs(tmp_path / "a", image, bitspersample=12)
    except NotImplementedError:
        pytest.skip("this imagecodecs cannot write packed bits")
    assert np.allclose(whole(source, output=ALL).images[0, ..., 0], image / 4095 * 255)
    cv2.imwrite(str(tmp_path / "a.ppm"), counts(9, 9, 3)[..., ::-1])
    assert np.array_equal(whole(alone(tmp_path / "a.ppm", tmp_path) | AS_STORED, output=ALL).images[0], counts(9, 9, 3))


@pytest.mark.parametrize(("start", "bands"), [(b"P5", 1), (b"P6", 3)], ids=["pgm", "ppm"])
def test_a_pgm_or_ppm_of_10_bits_is_white_at_the_number_that_it_states(tmp_path, start, bands):
    image = counts(9, 10, bands, high=1024)
    (tmp_path / "a.pnm").write_bytes(start + b"\n# a comment\n10 9\n1023\n" + image.astype(">u2").tobytes())
    assert np.allclose(whole(alone(tmp_path / "a.pnm", tmp_path), output=ALL).images[0], image / 1023 * 255)


def test_sources_of_other_depths_mix_on_one_scale(tmp_path):
    sources = {
        "photos": tiffs(tmp_path / "a", *[np.full((20, 20, 3), 51, np.uint8)] * 2),
        "scans": tiffs(tmp_path / "b", *[np.full((20, 20), 200, np.uint16)] * 2) | {"value_range": [0, 1000]},
        "arrays": npz(tmp_path, np.full((2, 20, 20), 0.2)) | {"value_range": [0, 1]},
    }
    transforms = steps(mosaic={"size": 30, "fill": 51}, mixup={}, cutmix={})
    assert np.allclose(whole({"type": "mix", "sources": sources}, transforms=transforms).images, 51, atol=1e-3)


def test_objects_are_pasted_with_all_their_bands():
    masks = np.pad(np.ones((1, 4, 4), np.uint8), [(0, 0), (2, 14), (2, 14)])
    samples = [Sample(np.full((20, 20, 5), -n, "f4"), boxes=[[2, 2, 6, 6]], labels=[0], masks=masks) for n in (1, 2)]
    batch = whole({"type": "python", "factory": samples}, transforms=steps(copy_paste={"share": 1}), output=ALL)
    assert np.array_equal(batch.images[0], np.repeat(-1.0 - masks[0, ..., None], 5, axis=2))


def test_an_empty_shard_has_all_the_bands(tmp_path):
    for source in (tiffs(tmp_path / "a", counts(9, 9, 5)), npz(tmp_path, counts(1, 9, 9, 5))):
        (empty,) = epoch(config(source, 2, tail="short", output={"channels": "all"}), rank=1, world_size=2)
        assert empty.images.shape[:2] == (0, 5)


@slow
def test_libraries_transform_deep_images_unless_they_would_round_them(tmp_path):
    library, v2 = pytest.importorskip("albumentations"), pytest.importorskip("torchvision.transforms.v2")
    source = tiffs(tmp_path, image := counts(9, 9, 5))
    for flip in (library.HorizontalFlip(p=1), v2.RandomHorizontalFlip(1)):
        batch = whole(source, transforms=[flip], output=ALL)
        assert np.array_equal(np.rint(batch.images[0] * 257), image[:, ::-1]) and np.isnan(batch.scales).all()
    with pytest.raises(ConfigError, match=r"CLAHE in transforms\.0"):
        Loader(config(source, transforms=[library.Compose([library.CLAHE()])], output=ALL))


@slow
def test_a_heic_of_10_bits_keeps_them(tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    image = np.tile(np.arange(0, 1000, dtype=np.uint16)[None, :, None] << 6, (64, 1, 3))
    pillow_heif.from_bytes("RGB;16", (1000, 64), image.tobytes()).save(tmp_path / "a.heic", quality=-1, chroma=444)
    result = whole(folder(tmp_path) | AS_STORED, output=ALL).images[0]
    assert abs(result - image).max() <= 128 and len(np.unique(result)) > 800
