"""Boxes, masks and keypoints stay on their objects, which are painted in colours that tell them apart."""

import json
import math

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from prefetch import Loader
from tests.chains import affine, geometric, mosaic, with_choices
from tests.kit import RAW, config, whole, write

BOXES = [(10, 12, 60, 50), (80, 20, 130, 70), (30, 75, 100, 105)]  # red, green and blue

steps = with_choices(geometric(st.integers(48, 200), st.just(0)))
starts = st.sampled_from(
    [
        [],
        [{"type": "resize", "size": [130, 171]}, {"type": "materialize"}],
        [{"type": "mosaic", "size": 160, "fill": 0}],
    ]
)


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("painted")
    pixels, annotations = np.zeros((113, 141, 3), np.uint8), []
    for colour, (x1, y1, x2, y2) in enumerate(BOXES):
        pixels[y1:y2, x1:x2, colour] = 255
        shape = {"bbox": [x1, y1, x2 - x1, y2 - y1], "segmentation": [[x1, y1, x2, y1, x2, y2, x1, y2]]}
        shape["keypoints"] = [(x1 + x2) / 2, (y1 + y2) / 2, 2]
        annotations += [shape | {"image_id": image, "category_id": colour} for image in range(4)]
    Image.fromarray(pixels).save(folder / "a.png")
    images = [{"id": image, "file_name": "a.png"} for image in range(4)]
    (folder / "a.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    targets = ["boxes", "masks", "keypoints"]
    return {"type": "coco", "images": str(folder), "annotations": str(folder / "a.json"), "targets": targets}


def same_but_for_the_edge(first, second, width):
    kernel = np.ones((2 * width + 1, 2 * width + 1), np.uint8)
    first, second = first.astype(np.uint8), second.astype(np.uint8)
    return not any((cv2.erode(a, kernel, borderValue=0) > b).any() for a, b in ((first, second), (second, first)))


@settings(max_examples=80)
@given(starts, st.lists(steps, max_size=3), st.integers(0, 100))
def test_annotations_stay_on_their_objects_through_any_chain(painted, start, chain, seed):
    batch = whole(painted, transforms=start + chain, output=RAW, seed=seed)
    for image, target, (height, width), scales in zip(
        batch.images, batch.targets, batch.sizes, batch.scales, strict=True
    ):
        boxes, edge = target["boxes"], math.ceil(scales.max() / 2 + 0.5)  # half a pixel, before and after resizing
        assert (boxes[:, 2:] > boxes[:, :2]).all() and (boxes >= 0).all() and (boxes[:, 2:] <= (width, height)).all()
        for colour in range(3):
            own, paint = target["labels"] == colour, image[:height, :width, colour] > 127
            boxed = np.zeros_like(paint)
            for x1, y1, x2, y2 in boxes[own].round().astype(int):
                boxed[y1:y2, x1:x2] = True
            assert same_but_for_the_edge(boxed, paint, edge)
            assert same_but_for_the_edge(target["masks"][own].any(axis=0), paint, edge)
            for x, y, seen in target["keypoints"][own, 0]:
                assert not seen or paint[max(int(y) - 1, 0) : int(y) + 2, max(int(x) - 1, 0) : int(x) + 2].any()


@settings(max_examples=40)
@given(st.lists(steps, max_size=1), affine(st.just(0)), st.lists(steps, max_size=1), st.integers(0, 100))
def test_annotations_follow_a_turn_and_boxes_are_fitted_to_their_outlines(painted, before, turn, after, seed):
    batch = whole(painted, transforms=[*before, turn, *after], output=RAW, seed=seed)
    for image, target, (height, width), scales in zip(
        batch.images, batch.targets, batch.sizes, batch.scales, strict=True
    ):
        edge = math.ceil(scales.max() + 1)
        for label, box, mask, ((x, y, seen),) in zip(
            *map(target.get, ("labels", "boxes", "masks", "keypoints")), strict=True
        ):
            assert same_but_for_the_edge(mask, image[:height, :width, label] > 127, edge)
            rows, columns = mask.nonzero()
            if len(rows) > 50:
                bounds = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
                assert (box[:2] < bounds[:2] + 1).all() and (box[2:] > bounds[2:] - 1).all()
                assert after or box == pytest.approx(bounds, abs=5)
                assert not seen or abs(columns - x).min() + abs(rows - y).min() < 2 * edge


@settings(max_examples=15)
@given(mosaic(st.just(160), fill=st.just(0)), st.integers(0, 100))
def test_masks_follow_every_kind_of_mosaic(painted, first, seed):
    batch = whole(painted, transforms=[first], output=RAW, seed=seed)
    for image, target in zip(batch.images, batch.targets, strict=True):
        for colour in range(3):
            assert same_but_for_the_edge(
                target["masks"][target["labels"] == colour].any(axis=0), image[..., colour] > 127, 2
            )


def test_a_turned_box_fits_its_polygon_even_if_masks_are_not_delivered(tmp_path):
    files = {"data.yaml": "{train: images, names: [a, b]}", "images/a.jpg": None}
    diamond = "0 .5 .25 .7 .5 .5 .75 .3 .5"  # 40 pixels across, about the middle
    source = {"type": "yolo", "path": write(tmp_path, files | {"labels/a.txt": f"{diamond}\n1 .5 .5 .4 .5"})}
    batch = whole(source, transforms=[{"type": "affine", "degrees": [45, 45]}])
    (target,), middle = batch.targets, np.array([50, 40, 50, 40])
    assert "masks" not in target
    assert target["boxes"] - middle == pytest.approx(np.outer([1, 2], [-1, -1, 1, 1]) * 20 / 2**0.5, abs=0.01)
    assert batch.to_original(0, [50, 20, 50, 20])[0, :2] == pytest.approx([50 + 200**0.5, 40 - 200**0.5])


@given(st.lists(steps, max_size=3), st.integers(0, 100))
def test_boxes_map_back_into_the_originals(painted, chain, seed):
    batch = whole(painted | {"targets": ["boxes"]}, transforms=chain, output=RAW, seed=seed)
    for i, target in enumerate(batch.targets):
        back, original = batch.to_original(i, target["boxes"]), np.array(BOXES)[target["labels"]]
        assert (back[:, :2] > original[:, :2] - 0.01).all() and (back[:, 2:] < original[:, 2:] + 0.01).all()
        if all(step["type"] in ("resize", "flip", "letterbox") for step in chain):
            assert back == pytest.approx(np.array(BOXES), abs=0.01)


def test_a_chain_matches_torchvisions(painted):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    from torchvision import tv_tensors

    chain = [
        {"type": "resize", "size": [170, 200]},
        {"type": "flip", "horizontal": 1},
        {"type": "center_crop", "size": 121},
    ]
    before, after = (whole(painted, transforms=transforms) for transforms in ([], chain))
    image, boxes, masks = v2.Compose(
        [
            v2.Resize([170, 200], antialias=False),
            v2.RandomHorizontalFlip(1),
            v2.CenterCrop(121),
            v2.ClampBoundingBoxes(),
        ]
    )(
        tv_tensors.Image(before.images[0]),
        tv_tensors.BoundingBoxes(before.targets[0]["boxes"], format="XYXY", canvas_size=(113, 141)),
        tv_tensors.Mask(before.targets[0]["masks"]),
    )
    assert abs(after.images[0] - image.numpy()).max() <= 1
    assert after.targets[0]["boxes"] == pytest.approx(boxes.numpy(), abs=1e-3)
    assert all(map(same_but_for_the_edge, after.targets[0]["masks"], masks.numpy(), [1] * 3))


def test_a_transform_applies_only_in_its_epochs(painted):
    with Loader(config(painted, transforms=[{"type": "mosaic", "size": 64, "epochs": [1, 3]}])) as loader:
        assert [batch.images.shape[2] for batch in loader.steps(4)] == [113, 64, 64, 113]
