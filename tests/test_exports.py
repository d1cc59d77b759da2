"""Annotations as tools export them are read rightly, or said. Each picture is 100 wide and 80 high."""

import json

import numpy as np
import pytest

from prefetch import ConfigError, Loader, SampleError
from tests.kit import cli, cli_json, config, epoch, picture, python_transform, said, saved, whole, write

B, BOX = "0 .5 .5 .2 .2", [40, 32, 60, 48]
DATA = {"data.yaml": "train: images\nnames: [cat]"}
ROTATED = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"


def boxes(batch):
    return [np.round(target["boxes"], 3).tolist() for target in batch.targets]


def xml(corners=BOX, more="", root="annotation"):
    box = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*corners)
    return f"<{root}><object><name>cat</name><bndbox>{box}</bndbox>{more}</object></annotation>"


@pytest.fixture
def source(tmp_path):
    return lambda kind, files, **keys: {"type": kind, "path": write(tmp_path / "set", files), **keys}


@pytest.fixture
def coco(tmp_path):
    def make(annotation, images=({"file_name": "b.jpg"},), files=("b.jpg",), **keys):
        content = {
            "images": [{"id": number, "width": 100, "height": 80} | image for number, image in enumerate(images)],
            "annotations": [{"image_id": 0, "category_id": 1, "bbox": [40, 32, 20, 16]} | annotation],
        }
        path = write(tmp_path / "set", {"coco.json": json.dumps(content)} | dict.fromkeys(files))
        return {"type": "coco", "images": path, "annotations": f"{path}/coco.json", **keys}

    return make


@pytest.mark.parametrize(
    "files",
    [
        {"data.yaml": "train: train/Images\nnames: [cat]", "train/Images/b.jpg": None, "train/Labels/b.txt": B},
        DATA | {"images/b.jpg": None, "images/b.txt": B, "labels/.keep": ""},
        DATA | {"images/b.jpg": None, "labels/b.TXT": B},
        {"data.yaml": "train: images\nnc: 1", "images/b.jpg": None, "labels/b.txt": B},
        {"data.yaml": "Train: images\nnames: [cat]\ntest:", "images/b.jpg": None, "labels/b.txt": B},
        {"classes.txt": "cat", "images/b.jpg": None, "labels/b.txt": B},
        {"classes.txt": "cat", "b.jpg": None, "b.txt": B},
        {"labels/classes.txt": "cat", "images/train/b.jpg": None, "labels/train/b.txt": B},
        {
            "data.yaml": "train: t.txt\nnames: [cat]",
            "t.txt": "data/images/b.jpg",
            "images/b.jpg": None,
            "labels/b.txt": B,
        },
        {"obj.names": "cat", "train.txt": "data/obj/b.jpg", "obj/b.jpg": None, "obj/b.txt": B},
    ],
    ids=lambda files: " ".join(files),
)
def test_yolo_labels_are_found(source, files):
    assert boxes(whole(source("yolo", files))) == [[BOX]]


@pytest.mark.parametrize(
    ("labels", "message", "expected"),
    [
        ({"labels/b.txt": B, "labels/day2/c.txt": B}, r"match no image, skipped: 1 .*day2/c\.txt", [BOX]),
        ({"labels/b.txt": f"{B} .45 .45 2 .55 .55 2"}, r"keypoints.*: 1 .*b\.txt, line 1", [BOX]),
        ({"labels/b.txt": f"{B} .45 .45 .9"}, "keypoints.*only the box", [BOX]),
        ({"labels/b.txt": f"{B}\n" * 3}, r"duplicate boxes.*: 2 .*b\.jpg", [BOX] * 3),
        ({"labels/b.txt": f"{B}\n0 .5 .5 0 .2"}, "empty or outside their image, dropped: 1", [BOX]),
        ({"labels/b.txt": B, "images/c.xcf": ""}, r"no images of a known kind, skipped: 1 .*c\.xcf", [BOX]),
    ],
    ids=["orphan", "pose", "scores", "duplicates", "empty box", "xcf"],
)
def test_doubtful_yolo_labels_are_said(source, labels, message, expected):
    assert boxes(said(config(source("yolo", DATA | {"images/b.jpg": None} | labels)), message)) == [expected]


@pytest.mark.parametrize(
    ("names", "number", "classes", "ids", "label"),
    [
        ("[no, yes, 010]", 2, ["no", "yes", "010"], [0, 1, 2], 2),
        ("{1: a, 2: b}", 2, ["a", "b"], [1, 2], 1),
        ("{0: a, 15: b}", 15, ["a", "b"], [0, 15], 1),
    ],
)
def test_yolo_classes_are_as_written(source, names, number, classes, ids, label):
    files = {"data.yaml": f"train: images\nnames: {names}", "images/b.jpg": None, "labels/b.txt": f"{number}{B[1:]}"}
    with Loader(config(source("yolo", files))) as loader:
        assert (loader.classes, loader.category_ids) == (classes, ids)
        assert next(iter(loader)).targets[0]["labels"].tolist() == [label]


def test_yolo_names_from_one_with_labels_from_zero_are_said(source):
    files = {"data.yaml": "train: images\nnames: {1: a, 2: b}", "images/b.jpg": None, "labels/b.txt": B}
    assert said(config(source("yolo", files)), "count from 1").targets[0]["labels"].tolist() == [0]


@pytest.mark.parametrize(
    "files",
    [
        {"annotations/b.xml": xml(), "images/b.jpg": None},
        {"Annotations/b.XML": xml(), "JPEGImages/b.jpg": None},
        {"Annotations/day2/b.xml": xml(), "JPEGImages/day2/b.jpg": None},
        {"Annotations/day2/b.xml": xml(), "JPEGImages/b.jpg": None},
        {"b.xml": xml(root='annotation xmlns="urn:voc"'), "b.jpg": None},
        {"Annotations/b.xml": xml(), "JPEGImages/b.jpg": None, "ImageSets/Main/val.txt": "b.jpg 1"},
    ],
    ids=lambda files: " ".join(files),
)
def test_voc_annotations_are_found(source, files):
    split = {"split": "val"} if "ImageSets/Main/val.txt" in files else {}
    assert boxes(whole(source("voc", files, **split))) == [[BOX]]


def test_a_voc_image_that_a_split_names_twice_comes_once(source):
    files = {"Annotations/a.xml": xml(), "JPEGImages/a.jpg": None, "ImageSets/Main/val.txt": "a -1\na 1"}
    assert said(config(source("voc", files, split="val")), "again, skipped: 1 .*line 2").names == ["a.jpg"]


def test_a_voc_image_without_annotation_is_said(source):
    files = {"a.xml": xml(), "a.jpg": None, "b.jpg": None}
    assert said(config(source("voc", files)), r"without an XML file, skipped: 1 .*b\.jpg").names == ["a.jpg"]


def test_a_rotated_box_arrives_as_the_upright_box_around_it(source, coco):
    assert boxes(whole(coco({"bbox": [20, 35, 60, 10], "attributes": {"rotation": 90}}))) == [[[45, 10, 55, 70]]]
    assert boxes(whole(source("voc", {"b.xml": xml([20, 35, 80, 45], ROTATED)}))) == [[[45, 10, 55, 70]]]
    with pytest.raises(ConfigError, match="5 numbers, as a rotated box has"):
        whole(coco({"bbox": [20, 35, 60, 10, 90]}))


@pytest.mark.parametrize(("stated", "error"), [({}, ConfigError), ({"width": None, "height": None}, SampleError)])
def test_a_mask_with_swapped_sides_is_an_error(coco, stated, error):
    annotation = {"segmentation": {"size": [100, 80], "counts": [10, 7990]}}
    with pytest.raises(error, match=r"RLE size \[100, 80\].*swapped"):
        whole(coco(annotation, [{"file_name": "b.jpg"} | stated], targets=["boxes", "masks"]))


def test_lvis_and_objects365_name_their_files_in_their_own_ways(coco):
    lvis = [{"coco_url": f"http://images.invalid/{name}"} for name in ("val2017/a.jpg", "train2017/b.jpg")]
    objects365 = [{"file_name": name} for name in ("images/v1/patch0/a.jpg", "images/v2/patch16/b.jpg")]
    for images, files in (
        (lvis, ["val2017/a.jpg", "train2017/b.jpg"]),
        (objects365, ["patch0/a.jpg", "patch16/b.jpg"]),
    ):
        assert whole(coco({}, images, files)).names == files


def test_two_names_are_never_cut_down_to_one_file(coco):
    with pytest.raises(ConfigError, match="could be either"):
        whole(coco({}, [{"file_name": "left/b.jpg"}, {"file_name": "right/b.jpg"}]))


def test_a_class_that_vanishes_is_said(source):
    said(config(source("folder", {"a/1.xcf": "", "b/1.jpg": None})), r"skipped: 1 .*1\.xcf.*no classes: 1 .*/a\)")


def test_messages_name_the_real_cause(coco, photos, tmp_path):
    with pytest.raises(ConfigError, match=r"only crowds \(iscrowd\), left out by keep_empty"):
        whole(coco({"iscrowd": 1}, keep_empty=False))
    with pytest.raises(SampleError, match="width and height are swapped") as error:
        whole(coco({}, [{"file_name": "b.jpg", "width": 80, "height": 100}]))
    assert "EXIF" not in error.value.message
    settings = config(photos)
    settings["streams"]["val"] = {
        "source": {"type": "folder", "path": write(tmp_path / "val", {"images/0.JPEG": None})},
        "batch_size": 1,
    }
    with pytest.raises(ConfigError, match=r"one subfolder, 'images'.*list source") as error:
        epoch(settings, "val")
    assert "reference: null" not in error.value.message


def test_check_lists_what_is_normal_too_and_doubts_a_set_without_boxes(source, tmp_path):
    files = DATA | {"images/a.jpg": None, "images/b.jpg": None, "images/.DS_Store": "", "labels/a.txt": ""}
    found = cli_json("check", saved(config(source("yolo", files)), tmp_path))["train"]
    assert [tally["count"] for tally in found["counts"].values()] == [1, 1]
    assert found["warnings"] == ["There are no boxes at all, so every image is background."]


def test_check_finds_a_single_class_and_images_that_are_in_two_streams(photos, tmp_path):
    (copy := tmp_path / "val/a/copy.jpg").parent.mkdir(parents=True)
    copy.write_bytes(open(f"{photos['path']}/a/03.jpg", "rb").read())  # noqa: SIM115
    picture(tmp_path / "val/a/new.jpg")
    settings = config(photos)
    settings["streams"]["val"] = {"source": {"type": "folder", "path": "val"}, "batch_size": 1}
    result = cli("check", saved(settings, tmp_path))
    assert result.code == 0 and "only one class in use, 'a'" in result.out
    assert f"in both train and val: 1 (first: {photos['path']}/a/03.jpg and {copy})" in result.out


def test_check_runs_the_transforms_of_every_epoch(photos, tmp_path):
    late = python_transform("returns_floats") | {"epochs": [290, None]}
    errors = cli_json("check", saved(config(photos, transforms=[late]), tmp_path))["train"]["errors"]
    assert len(errors) == 21 and all("must return a uint8 image" in why for why in errors.values())


def test_yolo_splits_agree_on_whether_classes_count_from_zero(source):
    files = {"data.yaml": "train: images/train\nval: images/val\nnames: {1: a, 2: b, 3: c}"}
    for split, number in (("train", 0), ("val", 1)):
        files |= {f"images/{split}/b.jpg": None, f"labels/{split}/b.txt": f"{number}{B[1:]}"}
    assert said(config(source("yolo", files, split="val")), "count from 1").targets[0]["labels"].tolist() == [1]


def test_an_image_never_takes_a_text_that_is_not_its_label_file(source):
    files = DATA | {"images/A.jpg": None, "images/a.jpg": None, "images/b.jpg": None, "labels/a.txt": B}
    batch = said(config(source("yolo", files | {"images/b.txt": "A cat on a mat."})), r"match no image.*b\.txt")
    assert boxes(batch) == [[], [BOX], []]


def test_a_test_split_is_not_trained_on(source):
    with pytest.raises(ConfigError, match="none of these for train"):
        whole(source("yolo", {"classes.txt": "cat", "images/a.jpg": None, "images/test/b.jpg": None}))


@pytest.mark.parametrize("stray", ["Annotations/old/a.xml", "Annotations/tool/settings.xml"])
def test_a_stray_xml_file_takes_no_image(source, stray):
    files = {"Annotations/a.xml": xml(), "JPEGImages/a.jpg": None, stray: xml([1, 1, 9, 9])}
    assert boxes(said(config(source("voc", files)), "without an image of their own, skipped: 1")) == [[BOX]]


def test_no_other_image_stands_in_for_a_missing_folder(coco):
    images = [{"file_name": "day/1.jpg"}, {"file_name": "night/2.jpg"}]
    with pytest.raises(SampleError, match=r"night/2\.jpg"):
        whole(coco({}, images, ["day/1.jpg", "2.jpg"]))
