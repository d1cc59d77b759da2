"""Oriented boxes stay rectangles on their objects, from every format and through every transform."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw

from prefetch import ConfigError, Loader, Sample, SampleError
from prefetch.shard.oriented_boxes import clipped_polygons, fitted, rectangles_around, side_lengths
from tests.kit import config, whole, write
from tests.test_exports import xml

CORNERS = np.array([[38, 11], [78, 41], [66, 57], [26, 27]], float)  # 50 by 20, at 36.87 degrees about (52, 34)
TEXT = " ".join(map(str, CORNERS.ravel()))
BOTH = ["boxes", "corners"]


def assert_rectangles(corners):
    sides = np.roll(corners, -1, axis=1) - corners
    np.testing.assert_allclose(sides[:, :2], -sides[:, 2:], atol=1e-2)
    assert (abs((sides[:, 0] * sides[:, 1]).sum(axis=1)) <= 1e-3 * side_lengths(corners).sum(axis=1) ** 2).all()


def coco(folder, **annotation):
    content = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "annotations": [{"image_id": 1, "category_id": 1} | annotation],
    }
    write(folder, {"a.jpg": None, "a.json": json.dumps(content)})
    return {"type": "coco", "images": str(folder), "annotations": str(folder / "a.json")}


def yolo(folder, points):
    line = " ".join(map(str, [0, *(points / (100, 80)).ravel()]))
    return {"type": "yolo", "path": write(folder, {"images/a.jpg": None, "labels/a.txt": line})}


def voc(folder, text):
    return {"type": "voc", "path": write(folder, {"a.jpg": None, "a.xml": text})}


def dota(folder, text=f"imagesource:GoogleEarth\ngsd:0.14\n{TEXT} small vehicle 1\n"):
    write(folder, {"images/a.jpg": None, "labelTxt/a.txt": text})
    return {"type": "dota", "images": str(folder / "images"), "annotations": str(folder / "labelTxt")}


HEXAGON = np.array([*CORNERS[:2], CORNERS[1:3].mean(axis=0), *CORNERS[2:], CORNERS.mean(axis=0)])
ROBNDBOX = "<robndbox><cx>52</cx><cy>34</cy><w>50</w><h>20</h><angle>0.643501</angle></robndbox>"
ROTATION = "<attributes><attribute><name>rotation</name><value>36.8699</value></attribute></attributes>"
FORMATS = {
    "dota": dota,
    "yolo": lambda folder: yolo(folder, CORNERS),
    "yolo polygon": lambda folder: yolo(folder, HEXAGON),
    "coco rotation": lambda folder: coco(folder, bbox=[27, 24, 50, 20], attributes={"rotation": 36.8699}),
    "coco polygon": lambda folder: coco(folder, bbox=[52, 34, 50, 20, 0.6], segmentation=[HEXAGON.ravel().tolist()]),
    "coco corners": lambda folder: coco(folder, bbox=CORNERS.ravel().tolist()),
    "voc rotation": lambda folder: voc(folder, xml([27, 24, 77, 44], ROTATION)),
    "robndbox": lambda folder: voc(folder, f"<annotation><object><name>a</name>{ROBNDBOX}</object></annotation>"),
}


@pytest.mark.parametrize("form", FORMATS)
def test_every_format_gives_the_same_box(tmp_path, form):
    (target,) = whole(FORMATS[form](tmp_path) | {"targets": BOTH}).targets
    (corners,) = target["corners"]
    in_order = corners[abs(corners[None] - CORNERS[:, None]).sum(axis=2).argmin(axis=1)]
    assert (in_order if "polygon" in form else corners) == pytest.approx(CORNERS, abs=0.01)
    assert corners.dtype == np.float32 and target["boxes"][0] == pytest.approx([26, 11, 78, 57], abs=0.01)


def test_dota_has_names_with_spaces_and_names_a_bad_line(tmp_path):
    with Loader(config(dota(tmp_path), 1)) as loader:
        assert loader.classes == ["small vehicle"] and next(iter(loader)).targets[0]["difficult"].tolist() == [True]
    with pytest.raises(ConfigError, match=r"a.txt, line 2: .* is not eight coordinates and a class"):
        whole(dota(tmp_path, f"{TEXT} ship\n1 2 3 4 ship"))


def test_a_cut_box_is_the_tightest_along_its_own_axes():
    random = np.random.default_rng(0)
    boxes = [
        cv2.boxPoints((random.uniform(0, 99, 2), random.uniform(5, 150, 2), random.uniform(0, 180))) for _ in range(200)
    ]
    corners, window = np.array(boxes, float), np.array([[20, 30], [80, 30], [80, 70], [20, 70]], np.float32)
    cut = fitted(clipped_polygons(corners, np.tile([20.0, 30, 80, 70], (200, 1))), corners)
    for box, ours in zip(boxes, cut, strict=True):
        area, polygon = cv2.intersectConvexConvex(box, window)
        axes = (box[1:3] - box[:2]) / side_lengths(box[None]).T
        if area > 0.01:
            for extreme in (np.min, np.max):
                assert extreme(ours @ axes.T, 0) == pytest.approx(extreme(polygon[:, 0] @ axes.T, 0), abs=0.01)
            assert ((ours[1:3] - ours[:2]) * axes).sum(axis=1) == pytest.approx(side_lengths(ours[None])[0], abs=0.01)
        else:
            assert np.isnan(ours).all() or side_lengths(ours[None]).prod() < 0.1


def test_a_quadrilateral_becomes_the_smallest_rectangle_around_it():
    quadrilaterals = CORNERS + np.random.default_rng(0).uniform(-3, 3, (50, 4, 2))
    rectangles = rectangles_around(quadrilaterals)
    smallest = [np.prod(cv2.minAreaRect(np.float32(one))[1]) for one in quadrilaterals]
    assert side_lengths(rectangles).prod(axis=1) == pytest.approx(smallest, rel=1e-4)
    assert abs(rectangles - quadrilaterals).max() < 9


@pytest.fixture(scope="module")
def bar(tmp_path_factory):
    """Eight black images with a white bar."""
    folder, image = tmp_path_factory.mktemp("bar"), Image.new("RGB", (800, 640))
    ImageDraw.Draw(image).polygon((CORNERS * 8).ravel().tolist(), "white")
    source = dota(folder)
    for name in "abcdefgh":
        image.resize((100, 80), Image.BOX).save(folder / f"images/{name}.jpg", quality=98)
        (folder / f"labelTxt/{name}.txt").write_text(f"{TEXT} bar")
    return source


def library_step(name):
    if name == "albumentations":
        library = pytest.importorskip("albumentations")
        return library.Compose([library.Rotate(40, p=1), library.RandomCrop(50, 60), library.HorizontalFlip()])
    v2 = pytest.importorskip("torchvision.transforms.v2")
    return v2.Compose([v2.RandomRotation(40), v2.RandomCrop((50, 60)), v2.RandomHorizontalFlip()])


CHAINS = {
    "crop": [{"type": "random_crop", "size": 45}, {"type": "flip", "vertical": 0.5}, {"type": "pad", "padding": 20}],
    "stretch": [{"type": "random_resized_crop", "size": 96}],
    "rotate": [
        {"type": "rotate90"},
        {"type": "random_crop", "size": 60},
        {"type": "affine", "degrees": 180, "shear": 9},
    ],
    "mosaic": [{"type": "mosaic", "size": 96, "fill": 0}, {"type": "filter_boxes"}],
    "turned mosaic": [{"type": "mosaic", "size": 96, "degrees": 90, "perspective": 0.001, "fill": 0}],
    "cache": [{"type": "center_crop", "size": 50}, {"type": "materialize"}, {"type": "flip"}],
}


@pytest.mark.parametrize(
    "chain", [*CHAINS, *(pytest.param(name, marks=pytest.mark.slow) for name in ("albumentations", "torchvision"))]
)
def test_the_corners_stay_around_the_painted_object(bar, chain):
    batch = whole(bar, transforms=CHAINS.get(chain) or [library_step(chain)], output={"dtype": "uint8"})
    for image, target in zip(batch.images, batch.targets, strict=True):
        assert_rectangles(target["corners"])
        covered = np.zeros(image.shape[1:], np.uint8)
        for corners, box in zip(target["corners"], target["boxes"], strict=True):
            own, (x1, y1, x2, y2) = np.zeros_like(covered), box.round().astype(int)
            cv2.fillConvexPoly(own, np.int32((corners - 0.5) * 16), 1, shift=4)
            covered |= own
            inside = image[0, y1:y2, x1:x2][own[y1:y2, x1:x2] > 0]
            assert len(inside) < 150 or (inside > 128).mean() > 0.6
        assert not (image[0] > 200)[cv2.dilate(covered, np.ones((3, 3))) == 0].any()
    assert sum(len(target["corners"]) for target in batch.targets) >= 6


def test_a_crop_never_turns_a_box_and_keeps_the_order_of_its_corners(bar):
    for target in whole(bar, transforms=[{"type": "random_crop", "size": 40}]).targets:
        for corners in target["corners"]:
            assert (corners[1] - corners[0]) / side_lengths(corners[None])[0, 0] == pytest.approx([0.8, 0.6], abs=1e-3)


def test_samples_take_corners_and_a_function_may_not_leave_them_behind():
    samples = [Sample(np.zeros((80, 100, 3), np.uint8), corners=[CORNERS])]
    source = {"type": "python", "factory": lambda: samples}
    assert whole(source, transforms=[{"type": "flip", "horizontal": 1}]).targets[0]["corners"][0] == pytest.approx(
        CORNERS * (-1, 1) + (100, 0)
    )
    with pytest.raises(SampleError, match="left their corners behind"):
        whole(source, transforms=[lambda image, target: (image, target | {"boxes": target["boxes"] + 5})])


def test_a_preview_draws_the_oriented_box_and_not_the_upright_one(tmp_path):
    source = dota(tmp_path)
    Image.new("RGB", (100, 80)).save(tmp_path / "images/a.jpg")
    sheet = np.asarray(whole(source).show())[6:, 6:]  # eight times as large
    (x, y), (left, bottom) = (CORNERS[1:3].mean(axis=0) * 8).astype(int), (26 * 8, 57 * 8)
    assert sheet[y - 2 : y + 3, x - 2 : x + 3].any() and not sheet[bottom - 4 : bottom + 4, left - 4 : left + 4].any()
