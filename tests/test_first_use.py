"""Datasets in the forms in which people have them."""

import json

import numpy as np
import pyarrow as pa
import pytest

from prefetch import ConfigError, Loader
from prefetch.config.loading import load_config
from tests.kit import config, epoch, noise, said, whole, write
from tests.test_init import download, encoded, parquet

POSE = "train: images\nnames: [cat]\nkpt_shape: [3, {}]\n"


def pose(folder, description, line):
    files = {"data.yaml": description, "images/a.jpg": None, "labels/a.txt": f"0 .5 .5 .8 .8 {line}"}
    return {"type": "yolo", "path": write(folder, files), "targets": ["boxes", "keypoints"]}


@pytest.mark.parametrize(
    ("description", "line"),
    [
        (POSE.format(3) + "flip_idx: [0, 2, 1]", ".4 .25 2 .2 .5 2 0 0 0"),
        (POSE.format(2) + "kpt_names: {0: [nose, left_eye, right_eye]}", ".4 .25 .2 .5 0 0"),
    ],
    ids=["flip_idx", "names"],
)
def test_yolo_keypoints_change_sides_in_a_mirror(tmp_path, description, line):
    source = pose(tmp_path, description, line)
    plain, mirrored = (whole(source, transforms=[{"type": "flip", "horizontal": chance}]) for chance in (0, 1))
    assert plain.targets[0]["keypoints"][0] == pytest.approx(np.array([[40, 20, 2], [20, 40, 2], [0, 0, 0]]))
    assert mirrored.targets[0]["keypoints"][0] == pytest.approx(np.array([[60, 20, 2], [0, 0, 0], [80, 40, 2]]))


@pytest.mark.parametrize(
    ("description", "line", "message"),
    [
        ("train: images\nnames: [cat]", ".4 .25 2", "needs a kpt_shape"),
        (POSE.format(3), ".4 .25 2", "line 1 has 3 numbers after its box, and kpt_shape calls for 9"),
        (POSE.format(2), "40 25 20 50 0 0", "shares of the image's size"),
        (POSE.format(2) + "flip_idx: [0, 1]", ".4 .25 .2 .5 0 0", "each number from 0 to 2 once"),
    ],
    ids=range(4),
)
def test_yolo_keypoints_that_do_not_fit_are_refused(tmp_path, description, line, message):
    with pytest.raises(ConfigError, match=message):
        whole(pose(tmp_path, description, line))


@pytest.mark.parametrize(
    "description", [{}, {"data.yaml": "train: images/train\nval: images/val"}], ids=["bare", "yaml"]
)
def test_yolo_classes_without_names_are_numbered_over_all_splits(tmp_path, description):
    files = dict.fromkeys(["images/train/a.jpg", "images/val/b.jpg"])
    files |= {"labels/train/a.txt": "1 .5 .5 .2 .2", "labels/val/b.txt": "3 .5 .5 .2 .2"}
    with Loader(config({"type": "YOLO", "path": write(tmp_path, files | description)})) as loader:
        assert loader.classes == ["0", "1", "2", "3"] and next(iter(loader)).targets[0]["labels"].tolist() == [1]


def test_numbers_may_be_quoted():
    runtime = load_config(
        config({"type": "folder", "path": "."}, workers="0", runtime={"picture_cache_gb": "1.5"})
    ).runtime
    assert (runtime.workers, runtime.picture_cache_gb) == (0, 1.5)


def test_cocos_nan_is_read_where_it_does_no_harm_and_a_panoptic_file_is_named(tmp_path):
    def load(**annotation):
        content = {"images": [{"id": 1, "file_name": "NaN.jpg"}], "annotations": [{"image_id": 1} | annotation]}
        write(tmp_path, {"NaN.jpg": None, "a.json": json.dumps(content)})
        return whole({"type": "coco", "images": str(tmp_path), "annotations": str(tmp_path / "a.json")})

    assert load(category_id=1, bbox=[1, 2, 3, 4], area=np.nan, score=-np.inf).targets[0]["area"].tolist() == [12]
    with pytest.raises(ConfigError, match=r"NaN or Infinity.*annotations\[0\].bbox\[2\]"):
        load(category_id=1, bbox=[1, 2, np.nan, 4])
    with pytest.raises(ConfigError, match="is a COCO panoptic file"):
        load(file_name="a.png", segments_info=[])


def test_blank_label_cells_are_nan(tmp_path):
    write(tmp_path, {"a.jpg": None, "b.jpg": None, "a.csv": "image,x,y\na.jpg,1,\nb.jpg,,0"})
    batch = said(config({"type": "table", "path": str(tmp_path / "a.csv"), "label": ["x", "y"]}), "delivered as NaN: 2")
    np.testing.assert_array_equal(batch.labels, [[1, np.nan], [np.nan, 0]])


@pytest.mark.parametrize("header", ["", "file,a,b,c,d,kind\n"], ids=["bare", "header"])
def test_columns_by_number(tmp_path, header):
    write(
        tmp_path, {"a.jpg": None, "b.jpg": None, "a.csv": header + "a.jpg,1,2,30,40,cow\nb.jpg,,,,,\na.jpg,5,6,7,8,ant"}
    )
    source = {"type": "table", "path": str(tmp_path / "a.csv")}
    keys = {"image": 0, "label": 5, "boxes": {"columns": [1, 2, 3, 4], "format": "xyxy"}}
    first, second = whole(source | keys).targets
    assert first["boxes"].tolist() == [[1, 2, 30, 40], [5, 6, 7, 8]] and first["labels"].tolist() == [1, 0]
    assert not len(second["boxes"]) and whole(source | keys | {"keep_empty": False}).names == ["a.jpg"]
    with pytest.raises(ConfigError, match="no header with the column" if header else "by its number"):
        whole(source)


@pytest.mark.parametrize("form", ["parquet", "arrow", "two files"])
def test_a_column_may_mix_bytes_and_paths(tmp_path, form):
    pixels = noise(3, 8, 8, 3)
    cells = [{"bytes": encoded(pixels[0]), "path": "gone.png"}, {"bytes": None, "path": "x/b.png"}]
    cells.append({"bytes": encoded(pixels[2]), "path": None})
    download(tmp_path, {"x/b.png": pixels[1]})
    if form == "arrow":
        with pa.ipc.new_stream(tmp_path / "a.arrow", (table := pa.table({"image": cells})).schema) as file:
            file.write(table)
    else:
        parts = [cells] if form == "parquet" else [[cell] for cell in cells]
        kind = pa.array(cells).type
        download(tmp_path, {f"{n}.parquet": parquet(image=pa.array(part, kind)) for n, part in enumerate(parts)})
    batch = whole({"type": "table", "path": str(tmp_path)}, output={"dtype": "uint8", "layout": "HWC"})
    assert np.array_equal(batch.images, pixels)


def test_hive_partitions_are_columns(tmp_path):
    write(tmp_path, dict.fromkeys(["a.jpg", "b.jpg", "c.jpg"]))
    places = {"a": "split=train/kind=red%20fox", "b": "split=train/kind=ant", "c": "split=test/kind=ant"}
    download(tmp_path, {f"{at}/part-0.parquet": parquet(image=[f"{name}.jpg"]) for name, at in places.items()})
    source = {"type": "table", "path": str(tmp_path), "label": "kind"}
    with Loader(config(source | {"where": {"split": "train"}})) as loader:
        assert loader.classes == ["ant", "red fox"] and next(iter(loader)).names == ["b.jpg", "a.jpg"]
    with pytest.raises(ConfigError, match="several splits"):
        whole(source)


def test_subfolders_need_not_be_classes(photos, tmp_path):
    cameras = {"type": "folder", "path": write(tmp_path, dict.fromkeys(["cam1/a.jpg", "cam2/a.jpg", "b.jpg"]))}
    settings = config(photos)
    settings["streams"]["new"] = {"source": cameras | {"labels": "none"}, "batch_size": 4}
    (batch,) = epoch(settings, "new")
    assert batch.names == ["b.jpg", "cam1/a.jpg", "cam2/a.jpg"] and batch.labels is None
    with pytest.raises(ConfigError, match="set labels: none"):
        whole(cameras)
