"""A chain gives what its steps would give one by one, however they are combined for speed."""

import json
import tracemalloc
from dataclasses import dataclass

import cv2
import numpy as np
import pytest
from PIL import Image

from prefetch import ConfigError, Sample, SampleError, Transform
from prefetch import transforms as T
from prefetch.config.loading import load_config
from prefetch.ipc.protocol import ShardRequest
from prefetch.ipc.serialize import Memory
from prefetch.system.inputs import Surroundings
from prefetch.workers.assembly.pipeline import Pipeline
from prefetch.workers.indexing.build import build_index
from prefetch.workers.recorder import Recorder
from tests.kit import RAW, config, noise, npz, whole, write


def one_by_one(source, steps):
    """A function in between makes each step's pixels before the next begins."""
    apart = [one for step in steps for one in (step, lambda image: image)]
    return whole(source, transforms=apart, output=RAW)


@pytest.mark.parametrize(
    "steps",
    [
        [T.Resize(size=8), T.Resize(size=128)],
        [T.Resize(size=[128, 8]), T.Flip(1), T.Resize(size=128, interpolation="cubic")],
        [T.Resize(size=16), T.Pad(4), T.Letterbox(128)],
        [T.Resize(size=16), T.Pad(size=128), T.Affine(scale=(6, 6))],
        [T.Affine(scale=(0.2, 0.2)), T.CenterCrop(20), T.Resize(size=128)],
        [T.CenterCrop(8), T.Resize(size=64, interpolation="nearest"), T.Letterbox(128)],
    ],
    ids=["twice", "one axis", "padded", "then a zoom", "after a zoom", "blocks"],
)
def test_detail_that_one_step_loses_does_not_come_back_in_the_next(tmp_path, steps):
    source = npz(tmp_path, noise(2, 128, 128, 3))
    together = whole(source, transforms=steps, output=RAW).images
    assert abs(together - one_by_one(source, steps).images.astype(int)).max() <= 1


def test_resizes_that_lose_nothing_between_them_resample_once(tmp_path):
    source = npz(tmp_path, images := noise(2, 128, 128, 3))
    twice = whole(source, transforms=[T.Resize(size=100), T.Resize(size=60)], output=RAW).images
    assert np.array_equal(twice, [cv2.resize(image, (60, 60)) for image in images])


@dataclass
class Pixelate(Transform):
    def place(self, geometry, draws):
        return geometry.resized(8).resized(64)


def test_a_place_method_that_shrinks_and_enlarges_is_refused(photos):
    with pytest.raises(ConfigError, match="resizes twice"):
        whole(photos, transforms=[Pixelate()])


@pytest.mark.parametrize("before", [[], [T.Pad(9, fill=50), T.Flip(1, 1)]], ids=["plain", "padded and flipped"])
def test_colour_jitter_changes_a_rectangle_that_was_erased_before_it(tmp_path, before):
    images = np.full((16, 32, 32, 3), 200, np.uint8)
    source, steps = npz(tmp_path, images), [*before, T.Erase(chance=1, scale=(0.2, 0.3))]
    erased, jittered = (
        whole(source, transforms=steps + more, output=RAW).images for more in ([], [T.ColorJitter(contrast=0.9)])
    )
    inner = np.s_[9:-9, 9:-9] if before else np.s_[:, :]
    for old, new in zip(erased, jittered, strict=True):
        mean, brightest = old[inner].mean(), new[inner][old[inner] == 200]
        gain = (brightest[0] - mean) / (200 - mean) if mean < 190 and brightest[0] < 255 else None
        if gain is not None:
            assert abs(new[inner] - (mean + gain * (old[inner] - mean)).clip(0, 255)).max() < 12
        new[inner] = old[inner]
        assert np.array_equal(old, new)  # the fill, and what was erased of it


def test_a_box_goes_when_only_a_corner_of_the_upright_box_around_it_shows():
    image = np.zeros((100, 100, 3), np.uint8)
    image[:60, :60] = 255
    samples = [Sample(image, boxes=[[0, 0, 60, 60]], labels=[0])]
    outcomes = set()
    for shift in np.linspace(-0.8, -0.3, 11):
        moved = [T.Affine(degrees=(45, 45), translate=(shift, shift))]
        turned_and_cut = [T.Affine(degrees=(45, 45)), T.Pad([0, 0, round(-200 * shift), 0]), T.CenterCrop([6, 200])]
        for steps in (moved, turned_and_cut):
            batch = whole(samples, transforms=steps, output=RAW)
            outcomes.add(count := len(batch.targets[0]["boxes"]))
            assert count == batch.images.any()
    assert outcomes == {0, 1}


@dataclass
class TopLeft(Transform):
    def place(self, geometry, draws):
        return geometry.window((0, 20), 10)


def test_a_later_crop_drops_a_rotated_box_of_which_nothing_shows():
    image = np.zeros((100, 100, 3), np.uint8)
    image[20:80, 20:80] = 255
    samples = [Sample(image, boxes=[[20, 20, 80, 80]], labels=[0])]
    batch = whole(samples, transforms=[T.Affine(degrees=(45, 45)), T.Flip(1), TopLeft()], output=RAW)
    assert not batch.images.any() and not len(batch.targets[0]["boxes"])


@pytest.fixture
def thin(tmp_path):
    Image.fromarray(row := noise(1, 30000, 3)).save(tmp_path / "thin.png")
    return {"type": "folder", "path": str(tmp_path)}, row


@pytest.mark.parametrize("interpolation", ["linear", "antialias", "cubic", "nearest"])
def test_only_what_shows_of_a_huge_enlargement_is_made(thin, interpolation):
    source, row = thin
    tracemalloc.start()
    try:
        batch = whole(source, transforms=[T.Resize(256, interpolation=interpolation), T.CenterCrop(224)], output=RAW)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    kernel = {"cubic": Image.BICUBIC, "nearest": Image.NEAREST}.get(interpolation, Image.BILINEAR)
    expected = np.asarray(Image.fromarray(row[:, 14995:15005]).resize((2560, 224), kernel), int)[:, 1168:1392]
    assert peak < 200e6 and abs(batch.images[0] - expected).max() <= 1


@pytest.mark.parametrize("more", [[], [T.Blur(), T.CenterCrop(224)]], ids=["as the output", "on the way"])
def test_an_image_that_transforms_take_past_the_limit_is_named(thin, more):
    with pytest.raises(SampleError, match=r"thin\.png: .*7,680,000 wide.*limit"):
        whole(thin[0], transforms=[T.Resize(256), *more])


def test_a_worker_shows_progress_between_samples_with_many_polygons(tmp_path):
    """The time limit runs from one sign of life to the next. Here those are counted in place of seconds."""
    write(tmp_path, {"a.jpg": None})
    triangle = {"category_id": 1, "bbox": [9, 9, 9, 9], "segmentation": [[9, 9, 18, 9, 18, 18]]}
    annotations = [triangle | {"image_id": image, "category_id": n} for image in range(8) for n in range(500)]
    images = [{"id": image, "file_name": "a.jpg"} for image in range(8)]
    (tmp_path / "a.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    events = []

    class Counted(Transform):
        def place(self, geometry, draws):
            events.append(len(geometry))
            return geometry

    source = {"type": "coco", "images": str(tmp_path), "annotations": str(tmp_path / "a.json")}
    settings = load_config(config(source, 8, transforms=[T.Affine(degrees=30), Counted()]))
    index = build_index(settings, Surroundings.here(), Recorder())["train"]
    pipeline = Pipeline(settings.streams["train"], index, Recorder(events.append))
    pipeline.make_shard(ShardRequest(0, 0), 0, 1, Memory())
    places = [place for place, event in enumerate(events) if isinstance(event, int)]
    assert [events[place] for place in places] == [2] * 4 and (np.diff(places) > 1).all()
