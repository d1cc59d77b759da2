"""Steps apply in the order written, and every fast path gives what the reference renderer does."""

import re
from unittest.mock import patch

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from prefetch import Loader
from prefetch.config.sections import Output
from prefetch.shard.geometry import LINEAR
from prefetch.workers.assembly import stages
from prefetch.workers.pixels import colour_ops
from prefetch.workers.pixels.program import Placement
from prefetch.workers.pixels.writer import PixelWriter
from tests import reference, reference_colour_ops
from tests.chains import affine, geometric, mixing, mosaic, photometric, policies, with_choices
from tests.kit import RAW, config, each_sample, epoch, noise, npz, shift_between, whole

outputs = st.fixed_dictionaries(
    {
        "layout": st.sampled_from(["CHW", "HWC"]),
        "channels": st.sampled_from(["RGB", "BGR", "gray"]),
        "pad_to_multiple": st.sampled_from([1, 7]),
    }
).flatmap(
    lambda form: st.sampled_from(
        [form | {"dtype": "uint8"}, form | {"normalize": "imagenet"}, form | {"dtype": "float16"}]
    )
)
# Small pictures and canvases go as a stack, and larger ones one by one.
fills = st.sampled_from([0, 114, 200])
placing = geometric(st.sampled_from([24, 32, 57, 90, 150]), fills).map(
    dict
)  # as one strategy, so that it does not crowd out the others
steps = with_choices(placing | photometric | affine(fills | st.just([9, 99, 199])) | mixing | policies)
starts = st.lists(mosaic(st.sampled_from([48, 120])), max_size=1)
chains = st.builds(list.__add__, starts, st.lists(steps, max_size=4))


def smooth(count, height, width):
    return np.array([cv2.resize(one, (width, height), interpolation=cv2.INTER_CUBIC) for one in noise(count, 3, 3, 3)])


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    sizes = {"nearly_alike": [(48, 48)] * 5 + [(40, 44)], "large": [(90 + 31 * n, 260 - 17 * n) for n in range(6)]}
    found = {"stack": npz(folder, smooth(6, 32, 32)), "grey": npz(folder, smooth(6, 32, 32)[..., 0], "grey")}
    for name, own in sizes.items():
        for number, size in enumerate(own):
            image, places = smooth(6, *size)[number], np.indices(size).sum(axis=0)
            for kind, values in {
                "image.jpg": image,
                "twin.png": 255 - image,
                "mask.png": (places // 9).astype("u1"),
            }.items():
                (folder / name / kind[:-4]).mkdir(parents=True, exist_ok=True)
                Image.fromarray(values).save(
                    folder / name / kind[:-4] / f"{number}{kind[-4:]}", quality=98, subsampling=0
                )
        maps = {"mask": {"path": f"{folder}/{name}/mask"}, "twin": {"path": f"{folder}/{name}/twin", "kind": "image"}}
        found[name] = {"type": "folder", "path": f"{folder}/{name}/image", "maps": maps}
    return found


kinds = st.sampled_from(["stack", "grey", "nearly_alike", "large"])


def batch_and_programs(settings):
    with patch.object(stages, "render", wraps=stages.render) as render, Loader(settings) as loader:
        batch = next(iter(loader))
    draft = render.call_args.args[0][0].draft.flattened()
    return batch, map(draft.program, range(len(draft))), loader


def tones_of(program):
    for step in program.steps:
        yield from tones_of(step.other) if hasattr(step, "other") else [getattr(step, "name", "")]


def is_plain(program):
    """Whether it resamples linearly, at most once. Otherwise roundings add up."""
    steps = [step for step in program.steps if not isinstance(step, Placement) or step.extent != step.crop_size]
    return len(steps) <= 1 and all(getattr(step, "interpolation", None) == LINEAR for step in steps)


@pytest.mark.parametrize("examples", [20, pytest.param(100, marks=pytest.mark.slow)])
def test_every_fast_path_gives_what_the_reference_does(sources, examples):
    """This holds the renderer to its programs. `test_manual_geometry` holds the programs to their configs."""

    @settings(max_examples=examples)
    @given(kinds, chains, outputs, st.integers(0, 100))
    def check(kind, chain, output, seed):
        compare_with_the_reference(sources[kind], chain, output, seed)

    check()


def compare_with_the_reference(source, chain, output, seed):
    batch, programs, loader = batch_and_programs(config(source, 6, transforms=chain, output=output, seed=seed))
    mean, deviation = map(np.array, loader.normalization)
    order = slice(None, None, -1 if output["channels"] == "BGR" else 1)
    for i, (program, (height, width)) in enumerate(zip(programs, batch.sizes, strict=True)):
        for name, arrays in ({None: batch.images} | batch.maps).items():
            expected, values = reference.render(program, name, np.rint(mean * 255)[order]), arrays[i]
            if name == "mask":
                assert np.mean(values[:height, :width] != expected[..., 0]) <= 0.003 * (
                    "Warp" in repr(program.steps)
                )  # ties
                assert (values[height:] == 255).all() and (values[:, width:] == 255).all()
                continue
            values = values.transpose(1, 2, 0) if output["layout"] == "CHW" else values
            expected = expected @ [[0.299], [0.587], [0.114]] if output["channels"] == "gray" else expected[..., order]
            levels = (values[:height, :width] * deviation + mean) * 255
            errors = abs(levels - expected)
            assert shift_between(levels, expected) < 0.4
            if is_plain(program):
                assert errors.max() < 1.6
            elif re.search("solarize|posterize|equalize|autocontrast|lift", str(list(tones_of(program)))):
                assert np.median(errors) < 8 and errors.mean() < 16  # these magnify the roundings before them
            else:
                assert np.median(errors) < 3 and np.mean(errors > 16) < 0.08
            assert not values[height:].any() and not values[:, width:].any()


@pytest.mark.slow
@settings(max_examples=70)
@given(kinds, chains, outputs, st.sampled_from([2, 3, 6]))
def test_a_sample_is_the_same_whichever_others_share_its_shard(sources, kind, chain, output, ranks):
    stream = config(sources[kind], 6, transforms=chain, output=output)
    split = [batch for rank in range(ranks) for batch in epoch(stream, rank=rank, world_size=ranks)]
    assert each_sample(split) == each_sample(epoch(stream))


def test_every_width_is_normalised_to_the_same_last_bit():
    writer = PixelWriter(Output(channels="gray"), [0.449], [0.226])
    for width in range(1, 200):
        plane, out = noise(64, width), np.empty((64, 200), np.float32)[:, :width]
        writer.write_plane(plane, 0, out)
        assert np.array_equal(out, writer.levels[plane, 0]), width


@pytest.mark.parametrize(
    ("name", "values", "tolerance"),
    [
        ("enhance", (1.3, 0.7, 1), 1),
        ("enhance", (0.8, 1.2, 1.5), 1),
        ("hsv", (0.2, 1.4, 0.8), 6),
        ("hsv", (-0.4, 0.5, 1), 6),
        ("hsv", (-0.5, 1, 1), 6),
        ("grayscale", (), 1),
        ("channels", (2, 0, 1), 0),
        ("solarize", (100.5,), 0),
        ("lift_shadows", (99,), 0),
        ("posterize", (3,), 0),
        ("posterize", (0,), 0),
        ("autocontrast", (), 0),
        ("equalize", (), 0),
        ("sharpen", (1.8,), 1),
        ("blur", (1.7, 7), 1),
        ("blur", (0.1, 4), 0),
    ],
    ids=str,
)
def test_each_tone_is_its_reference(name, values, tolerance):
    for pixels in (noise(40, 50, 3) // 2 + 30, noise(40, 50, 1), np.full((9, 9, 3), 77, np.uint8), noise(1, 2, 3)):
        expected = np.rint(getattr(reference_colour_ops, name)(pixels * np.ones(3), *values)).clip(0, 255)
        assert abs(getattr(colour_ops, name)(pixels, *values) - expected).max() <= tolerance


def test_contrast_is_about_the_mean_of_what_shows_at_its_place_in_the_chain(tmp_path):
    images = np.zeros((4, 40, 40, 3), np.uint8)
    images[:, 10:30, 10:30] = 160
    crop, jitter = {"type": "center_crop", "size": 20}, {"type": "color_jitter", "contrast": 0.5}
    after, before = (
        whole(npz(tmp_path, images), transforms=chain, output=RAW) for chain in ([crop, jitter], [jitter, crop])
    )
    assert (after.images == 160).all() and (before.images != 160).all()


def test_each_fill_stays_where_it_was_put(tmp_path):
    chain = [{"type": "letterbox", "size": 40}, {"type": "center_crop", "size": [36, 50], "fill": 7}]
    (image,) = whole(npz(tmp_path, np.full((1, 20, 40), 200, np.uint8)), transforms=chain, output=RAW).images[..., 0]
    expected = np.pad(
        np.pad(np.full((20, 40), 200), [(8, 8), (0, 0)], constant_values=114), [(0, 0), (5, 5)], constant_values=7
    )
    assert np.array_equal(image, expected)


def test_antialiasing_outlasts_a_second_resize(tmp_path):
    first = {"type": "resize", "size": 64, "interpolation": "antialias"}
    batch = whole(npz(tmp_path, noise(1, 512, 512)), transforms=[first, {"type": "resize", "size": 60}], output=RAW)
    assert batch.images.std() < 12  # unfiltered noise would have 50


def test_an_erased_rectangle_follows_a_later_flip(tmp_path):
    source, erase = npz(tmp_path, np.full((4, 32, 32), 7, np.uint8)), {"type": "erase", "chance": 1}
    plain, flipped = (
        whole(source, transforms=[erase, *more], output=RAW) for more in ([], [{"type": "flip", "horizontal": 1}])
    )
    assert not plain.images.all() and np.array_equal(plain.images[:, :, ::-1], flipped.images)
