"""COCO files, as the dataset and the labelling tools write them."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from prefetch import ConfigError, Loader, SampleError
from tests.kit import RAW, config, epoch, picture, whole

SQUARE = {"image_id": 1, "category_id": 1, "bbox": [4, 5, 10, 10]}


@pytest.fixture
def written(tmp_path):
    picture(tmp_path / "a.png")
    picture(tmp_path / "sub/b.png")

    def source(name="coco", targets=("boxes",), **content):
        content = {"images": [{"id": 1, "file_name": "a.png"}], "categories": [{"id": 1, "name": "cat"}]} | content
        (file := tmp_path / f"{name}.json").write_text(json.dumps(content))
        return {"type": "coco", "images": str(tmp_path), "annotations": str(file), "targets": list(targets)}

    return source


def test_real_boxes_follow_the_resize_and_map_back_to_a_hundredth_of_a_pixel(coco):
    content = json.loads(Path(coco["annotations"]).read_text())
    transforms = [{"type": "resize", "short_edge": [97, 131], "max_size": 190}, {"type": "flip", "vertical": 0.5}]
    with Loader(config(coco, 50, transforms=transforms, output=RAW)) as loader:
        (batch,) = loader
        category_ids = loader.category_ids
    assert (batch.scales[:, 0] != batch.scales[:, 1]).any()
    for i, target in enumerate(batch.targets):
        stated = [one for one in content["annotations"] if one["image_id"] == batch.ids[i]]
        boxes = np.array([[x, y, x + w, y + h] for x, y, w, h in (one["bbox"] for one in stated)]).reshape(-1, 4)
        assert batch.to_original(i, target["boxes"]) == pytest.approx(boxes, abs=0.01)
        assert [category_ids[label] for label in target["labels"]] == [one["category_id"] for one in stated]
        assert target["iscrowd"].tolist() == [one["iscrowd"] for one in stated]
        assert target["area"] == pytest.approx([one["area"] * batch.scales[i].prod() for one in stated], rel=1e-3)


@pytest.mark.parametrize("ids", [["x", "007"], [2**40, 2**70], [7, "7"]], ids=str)
@pytest.mark.filterwarnings("ignore:.*duplicate boxes")
def test_ids_come_back_as_given_and_boxes_group_by_image(written, ids):
    images = [{"id": ids[0], "file_name": "a.png"}, {"id": ids[1], "file_name": "sub\\b.png"}]
    batch = whole(written(images=images, annotations=[SQUARE | {"id": 0, "image_id": ids[i]} for i in (1, 0, 1)]))
    assert (batch.ids, batch.names) == (ids, ["a.png", "sub/b.png"])
    assert [len(target["boxes"]) for target in batch.targets] == [1, 2]


def test_what_is_left_out_has_a_sensible_default(written):
    target = whole(written(annotations=[SQUARE])).targets[0]
    expected = {"boxes": [[4, 5, 14, 15]], "labels": [0], "iscrowd": [0], "area": [100]}
    assert {name: column.tolist() for name, column in target.items()} == expected
    boxes = whole(written()).targets[0]["boxes"]
    assert (boxes.shape, boxes.dtype) == ((0, 4), np.float32)


def test_the_folders_of_the_labellers_machine_are_cut(written):
    assert whole(written(images=[{"id": 1, "file_name": "C:\\work\\sub\\b.png"}])).names == ["sub/b.png"]


def test_classes_are_numbered_by_one_invertible_map(written):
    categories = [{"id": 90, "name": "dog"}, {"id": 0, "name": "ant"}, {"id": 7, "name": "cat"}]
    settings = config(written(categories=categories))
    val = written("val", categories=categories[:1], annotations=[SQUARE | {"category_id": 90}])
    settings["streams"]["val"] = {"source": val, "batch_size": 1}
    with Loader(settings, "val") as loader:
        assert (loader.classes, loader.category_ids) == (["ant", "cat", "dog"], [0, 7, 90])
        assert next(iter(loader)).targets[0]["labels"].tolist() == [2]


@pytest.mark.filterwarnings("ignore:.*empty or outside")
def test_useless_boxes_are_dropped_with_their_rows_and_counted(written):
    boxes = [[5, 5, 0, 9], [50, 5, 9, 9], [30, 20, 20, 20], [9, 9, -3, 4]]
    annotations = [
        SQUARE
        | {"bbox": box, "iscrowd": n == 2, "keypoints": [31 + n, 21, 2], "segmentation": [[30, 20, 40, 20, 40, 30]]}
        for n, box in enumerate(boxes)
    ]
    with Loader(config(written(targets=["boxes", "masks", "keypoints"], annotations=annotations))) as loader:
        target = next(iter(loader)).targets[0]
        assert loader.stats()["streams"]["train"]["dropped_boxes"] == 3
    assert (target["boxes"].tolist(), target["keypoints"].tolist()) == ([[30, 20, 40, 30]], [[[33, 21, 2]]])
    assert (target["iscrowd"].tolist(), target["masks"].shape) == ([1], (1, 30, 40))


def test_images_without_objects_are_kept_or_filtered(written):
    source = written(
        images=[{"id": 0, "file_name": "sub/b.png"}, {"id": 1, "file_name": "a.png"}], annotations=[SQUARE]
    )
    assert (whole(source).ids, whole(source | {"keep_empty": False}).ids) == ([0, 1], [1])


def test_a_size_that_disagrees_names_the_file_and_the_likely_cause(written, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 30)).save(tmp_path / "turned.jpg", exif=exif)
    source = written(images=[{"id": 1, "file_name": "turned.jpg", "width": 40, "height": 30}])
    with pytest.raises(SampleError, match=r"turned\.jpg: it is 30 wide and 40 high.*EXIF orientation"):
        whole(source)
    assert whole(source | {"exif": "ignore"}).sizes.tolist() == [[30, 40]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"annotations": [SQUARE | {"image_id": 2}]}, "annotation of image '2', which it does not list"),
        ({"annotations": [SQUARE | {"bbox": [1, 2, 3]}]}, "annotation 0, of image 1"),
        ({"images": [{"id": 1, "file_name": "a.png"}] * 2}, "image id 1 twice"),
        ({"images": [{"id": 1}]}, "not a COCO annotation file.*file_name"),
    ],
    ids=range(4),
)
def test_a_broken_file_names_the_fault(written, content, message):
    with pytest.raises(ConfigError, match=message):
        whole(written(**content))


def test_flipped_keypoints_swap_left_and_right(coco):
    source = coco | {"annotations": coco["annotations"].replace("instances", "person_keypoints")}
    source["targets"] = ["boxes", "keypoints"]
    plain, flipped = (whole(source, transforms=[{"type": "flip", "horizontal": h}], output=RAW) for h in (0, 1))
    partners, seen = [0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15], 0
    for before, after, (_, width) in zip(plain.targets, flipped.targets, plain.sizes, strict=True):
        expected = before["keypoints"][:, partners]
        expected[..., 0] = np.where(expected[..., 2] > 0, width - expected[..., 0], 0)
        assert after["keypoints"] == pytest.approx(expected, abs=1e-3)
        seen += np.count_nonzero(expected[..., 2])
    assert seen > 100


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_masks_match_pycocotools(coco):
    reference = pytest.importorskip("pycocotools.coco").COCO(coco["annotations"])
    overlaps, crowds = [], 0
    for batch in epoch(config(coco | {"targets": ["boxes", "masks"]}, 1, output=RAW)):
        for mask, annotation in zip(batch.targets[0]["masks"], reference.imgToAnns[batch.ids[0]], strict=True):
            expected = reference.annToMask(annotation)
            if annotation["iscrowd"]:
                crowds += 1
                assert (mask == expected).all()
            elif expected.sum() > 200:
                overlaps.append((mask & expected).sum() / (mask | expected).sum())
    assert crowds and min(overlaps) > 0.9 and np.median(overlaps) > 0.98


def test_compressed_runs_match_pycocotools(written):
    mask = (np.random.default_rng(0).random((30, 40)) < 0.1).astype(np.uint8)
    mask[:, 5:20] = 1
    runs = pytest.importorskip("pycocotools.mask").encode(np.asfortranarray(mask))
    annotation = SQUARE | {"segmentation": runs | {"counts": runs["counts"].decode()}}
    assert (whole(written(targets=["boxes", "masks"], annotations=[annotation])).targets[0]["masks"] == mask).all()
