import numpy as np
import pytest
import yaml

from prefetch import ConfigError, Loader
from tests.kit import RAW, config, picture, whole


def objects_by_image(source):
    found = {}
    with Loader(config(source, output=RAW)) as loader:
        for batch in loader:
            for name, target in zip(batch.names, batch.targets, strict=True):
                rows = zip(target["labels"], target["boxes"].tolist(), strict=True)
                found[name] = sorted(
                    ((loader.classes[n], box) for n, box in rows), key=lambda r: (r[0], *np.round(r[1]))
                )
    return found


def test_three_forms_of_one_dataset_give_the_same_objects(data, tmp_path):
    voc, forms = data / "voc", data / "voc/other_formats"
    (tmp_path / "images").symlink_to(voc / "JPEGImages")
    (tmp_path / "labels").symlink_to(forms / "yolo_format/obj_train_data")
    names = (forms / "yolo_format/obj.names").read_text().split()
    (tmp_path / "data.yaml").write_text(yaml.safe_dump({"train": "images", "names": names}))
    expected = objects_by_image({"type": "voc", "path": str(voc)})
    assert (len(expected), sum(map(len, expected.values()))) == (100, 273)
    for source in (
        {"type": "yolo", "path": str(tmp_path)},
        *(
            {"type": "coco", "images": str(voc / "JPEGImages"), "annotations": str(f)}
            for f in forms.glob("coco*/*.json")
        ),
    ):
        found = objects_by_image(source)
        assert found.keys() == expected.keys()
        for name, rows in found.items():
            for (label, box), (expected_label, expected_box) in zip(rows, expected[name], strict=True):
                assert label == expected_label and box == pytest.approx(expected_box, abs=0.001)


@pytest.mark.parametrize(("split", "folder"), [("train", "train"), ("val", "valid"), ("test", "test")])
def test_a_roboflow_export_is_read_as_it_is(data, split, folder):
    found = objects_by_image({"type": "yolo", "path": str(data / "yolo/data.yaml"), "split": split})
    lines = {file.stem: len(file.read_text().splitlines()) for file in (data / "yolo" / folder / "labels").iterdir()}
    assert {name.rpartition(".")[0]: len(rows) for name, rows in found.items()} == lines


def voc_object(name, corners, more=""):
    box = "".join(
        f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    )
    return f"<name>{name}</name>{more}<bndbox>{box}</bndbox>"


def test_voc_corners_are_used_as_written_and_parts_are_no_objects(tmp_path):
    part = f"<part>{voc_object('hand', [1, 1, 2, 2])}</part>"
    objects = [
        voc_object("person", [0, 0.5, 20.25, 10], part),
        voc_object("cat", [30, 20, 10, 5], "<difficult>1</difficult>"),
    ]
    xml = (
        "<annotation><size><width>0</width><height>0</height></size><object>{}</object><object>{}</object></annotation>"
    )
    for folder in ("Annotations", "ImageSets/Main"):
        (tmp_path / folder).mkdir(parents=True)
    for stem in "ab":
        picture(tmp_path / f"JPEGImages/{stem}.png")
        (tmp_path / f"Annotations/{stem}.xml").write_text(xml.format(*objects))
    (tmp_path / "ImageSets/Main/val.txt").write_bytes(b"b -1\r\n")
    batch = whole({"type": "voc", "path": str(tmp_path), "split": "val"})
    assert (batch.ids, batch.sizes.tolist()) == (["b"], [[30, 40]])
    assert batch.targets[0]["boxes"].tolist() == [[0, 0.5, 20.25, 10], [10, 5, 30, 20]]
    assert (batch.targets[0]["labels"].tolist(), batch.targets[0]["difficult"].tolist()) == ([1, 0], [False, True])


@pytest.fixture
def yolo(tmp_path):
    (tmp_path / "data.yaml").write_text("train: images\nnames: {0: zebra, 1: ant}\n")
    (tmp_path / "labels").mkdir()
    for stem in "abc":
        picture(tmp_path / f"images/{stem}.png")
    (tmp_path / "labels/b.txt").touch()

    def source(text):
        (tmp_path / "labels/a.txt").write_text(text)
        return {"type": "yolo", "path": str(tmp_path), "targets": ["boxes", "masks"]}

    return source


def test_yolo_has_boxes_and_polygons_and_images_without_either(yolo):
    first, empty, absent = whole(yolo("1 0.5 0.5 0.5 0.2\r\n0 0 0 1 0 0 1\r\n") | {"targets": ["boxes"]}).targets
    assert first["boxes"] == pytest.approx(np.array([[10, 12, 30, 18], [0, 0, 40, 30]]), abs=1e-4)
    assert first["labels"].tolist() == [1, 0]
    assert whole(yolo("0 0 0 1 0 0 1")).targets[0]["masks"].sum(axis=(1, 2)).tolist() == [600]
    assert empty["boxes"].shape == absent["boxes"].shape == (0, 4)


@pytest.mark.parametrize(
    ("line", "message"),
    [("2 .5 .5 .1 .1", "the class is 2"), ("0 20 15 5 5", "shares of the image"), ("0 0,5 0,5 0,1 0,1", "not numbers")],
)
def test_a_bad_yolo_line_is_named(yolo, line, message):
    with pytest.raises(ConfigError, match=f"a.txt, line 1.*{message}"):
        whole(yolo(line))
