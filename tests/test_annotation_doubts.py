"""Objects never turn into background, and what is absent never arrives as blank. Images are 100 wide and 80 high."""

import json

import h5py
import numpy as np
import pytest

from prefetch import ConfigError, Loader, SampleError
from tests.kit import RAW, config, noise, said, whole, write

BOX, TRIANGLE = "0 .5 .5 .2 .2", "0 0 0 1 0 0 1"
MASKS = {"targets": ["boxes", "masks"]}
CORNERS = [[50, 40, 90, 70], [60, 10, 80, 30], [10, 50, 30, 70], [5, 5, 20, 20]]


@pytest.fixture
def yolo(tmp_path):
    def source(files, **keys):
        description = {"data.yaml": "train: images\ntest: images\nnames: [cat]"}
        return {"type": "yolo", "path": write(tmp_path / "yolo", description | files), **keys}

    return source


@pytest.fixture
def voc(tmp_path):
    return lambda files: {"type": "voc", "path": write(tmp_path / "voc", files)}


@pytest.fixture
def coco(tmp_path):
    def source(annotations, **keys):
        content = {
            "images": [{"id": 0, "file_name": "a.jpg", "width": 100, "height": 80}],
            "annotations": [{"image_id": 0, "category_id": 1, "bbox": [1, 2, 30, 40]} | one for one in annotations],
        }
        path = write(tmp_path / "coco", {"coco.json": json.dumps(content), "a.jpg": None})
        return {"type": "coco", "images": path, "annotations": f"{path}/coco.json", **keys}

    return source


def xml(boxes=CORNERS, more=""):
    box = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = "".join(f"<object><name>cat</name><bndbox>{box.format(*one)}</bndbox></object>" for one in boxes)
    return f"<annotation>{more}<size><width>100</width><height>80</height></size>{objects}</annotation>"


def object_counts(batch):
    return [len(target["boxes"]) for target in batch.targets]


def bad_samples(source):
    """The error of each sample that has one."""
    errors = {}
    with Loader(config(source, 1, output=RAW)) as loader:
        state = loader.state_dict()
        for step in range(len(loader)):
            loader.load_state_dict(state | {"step": step})
            try:
                next(iter(loader))
            except SampleError as error:
                errors[step] = error.message
    return errors


@pytest.mark.parametrize("name", ["labels/a.jpg.txt", "labels/other.txt"])
def test_label_files_of_which_none_matches_are_refused(yolo, name):
    with pytest.raises(ConfigError, match=r"match no image.*must be \S*labels/a\.txt"):
        whole(yolo({"images/a.jpg": None, name: BOX}))


@pytest.mark.parametrize(
    "name", ["labels/b_7.jpg.txt", "labels/b-007.txt", "labels/b_7 (1).txt", "labels/day2/b_7.txt", "images/b_7.txt"]
)
def test_a_label_file_that_just_misses_its_image_is_refused(yolo, name):
    with pytest.raises(ConfigError, match=r"have no label file, such as \S*b_7\.jpg"):
        whole(yolo({"images/a.jpg": None, "labels/a.txt": BOX, "images/b_7.jpg": None, name: BOX}))


def test_background_images_beside_the_labels_of_a_deleted_one_are_used(yolo):
    files = {"images/a.jpg": None, "labels/a.txt": BOX, "images/b_7.jpg": None, "labels/b_70.txt": BOX}
    assert object_counts(said(config(yolo(files)), "match no image, skipped: 1")) == [1, 0]


def test_only_a_test_split_or_one_without_targets_may_lack_all_label_files(yolo):
    files = {"images/a.jpg": None, "annotations/a.txt": BOX}
    with pytest.raises(ConfigError, match=r"no image has a label file.*targets: \[\]"):
        whole(yolo(files))
    assert whole(yolo(files, targets=[])).names == ["a.jpg"]
    assert object_counts(said(config(yolo(files, split="test")), "without a label file")) == [0]


@pytest.mark.parametrize("more", [".93 1", ".45 .45 .55 .55"])
def test_yolo_lines_that_may_be_boxes_or_polygons_are_refused_until_a_key_says(yolo, more):
    files = {"images/a.jpg": None, "labels/a.txt": f"{BOX} {more}"}
    with pytest.raises(ConfigError, match=r"line 1 could be a polygon.*`targets`.*`kpt_shape`"):
        whole(yolo(files))
    assert whole(yolo(files, **MASKS)).targets[0]["boxes"][0, :2].tolist() == pytest.approx([20, 16])
    pose = {"data.yaml": "train: images\nnames: [cat]\nkpt_shape: [2, 2]"}
    assert whole(yolo(files | pose)).targets[0]["boxes"][0].tolist() == pytest.approx([40, 32, 60, 48])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jpg.xml": xml()}, "No XML file matches an image"),
        ({"a.xml": '<annotations><image><box xtl="1"/></image></annotations>'}, "Export it as Pascal VOC"),
        ({"a.xml": xml(), "a.png": None}, r"could be a\.jpg or a\.png"),
    ],
    ids=["no match", "another format", "two images"],
)
def test_voc_files_that_do_not_pair_up_are_refused(voc, files, message):
    with pytest.raises(ConfigError, match=message):
        whole(voc({"a.jpg": None} | files))


def test_a_voc_file_chooses_among_images_of_one_name(voc):
    files = {"a.jpg": None, "a.png": None, "a.xml": xml(more="<filename>a.jpg</filename>")}
    assert said(config(voc(files)), r"without an XML file.*a\.png").names == ["a.jpg"]


def test_boxes_of_which_most_overrun_their_image_are_refused(coco, voc, yolo):
    shares = "".join("0 {} {} {} {}\n".format(*np.divide(box, [100, 80, 100, 80])) for box in CORNERS)
    for source, form in [
        (coco([{"bbox": box} for box in CORNERS]), "bbox is x, y, width and height"),
        (voc({"a.jpg": None, "a.xml": xml(2 * np.array(CORNERS))}), "are corners"),
        (yolo({"images/a.jpg": None, "labels/a.txt": shares}), "its centre"),
    ]:
        with pytest.raises(ConfigError, match=rf"of 4 boxes overrun their image, first in \S*a\.jpg.*{form}"):
            whole(source)


@pytest.mark.parametrize(
    ("rows", "keys"),
    [
        (np.divide(CORNERS, [100, 80, 100, 80]), {"format": "xywh", "relative": True}),
        ([[x1, y1, x2 - x1, y2 - y1] for x1, y1, x2, y2 in CORNERS], {"format": "xyxy"}),
    ],
    ids=["corners as sides", "sides as corners"],
)
def test_a_tables_boxes_in_another_format_are_refused(tmp_path, rows, keys):
    pytest.importorskip("pyarrow")
    text = "image,p,q,r,s\n" + "".join("a.jpg,{},{},{},{}\n".format(*row) for row in rows)
    source = {"type": "table", "path": write(tmp_path, {"a.jpg": None, "a.csv": text}) + "/a.csv"}
    with pytest.raises(ConfigError, match=r"boxes\.format"):
        whole(source | {"boxes": {"columns": list("pqrs"), **keys}})


def test_coco_boxes_in_shares_of_the_size_are_refused(coco):
    with pytest.raises(ConfigError, match="as shares of the size would"):
        whole(coco([{"bbox": [0.1 * number, 0.2, 0.3, 0.4]} for number in range(3)]))


def test_boxes_that_pass_the_edge_a_little_are_clipped(coco):
    batch = whole(coco([{"bbox": [number, -1, 101 - number, 82]} for number in range(4)]))
    assert batch.targets[0]["boxes"].tolist() == [[number, 0, 100, 80] for number in range(4)]


@pytest.mark.parametrize(
    "segmentation", [None, [], [[1, 2, 3, 4]], {"size": [40, 50], "counts": [10, 1990]}], ids=json.dumps
)
def test_an_object_without_a_fitting_mask_is_a_bad_sample_only_if_masks_are_asked_for(coco, segmentation):
    annotations = [{"segmentation": [[0, 0, 50, 0, 0, 50]], "bbox": [0, 0, 50, 50]}, {"segmentation": segmentation}]
    with pytest.raises(SampleError, match=r"a\.jpg"):
        whole(coco(annotations, **MASKS))
    assert object_counts(whole(coco(annotations), transforms=[{"type": "affine", "degrees": 1}])) == [2]


def test_a_yolo_box_among_polygons_is_no_mask(yolo):
    files = {"images/a.jpg": None, "labels/a.txt": TRIANGLE, "images/b.jpg": None, "labels/b.txt": f"{TRIANGLE}\n{BOX}"}
    assert list(bad_samples(yolo(files, **MASKS))) == [1]
    assert object_counts(whole(yolo(files))) == [1, 2]


IMAGES = noise(8, 6, 5, 3)


@pytest.mark.parametrize(
    ("chunks", "written", "bad"),
    [
        ((1, 6, 5, 3), [np.s_[:3], np.s_[4:]], [3]),
        ((3, 6, 5, 3), [np.s_[:4]], [4, 5, 6, 7]),
        ((1, 3, 5, 3), [np.s_[:7], np.s_[7, :3]], [7]),
        (None, [], list(range(8))),
    ],
    ids=["one image", "within a chunk", "half an image", "contiguous"],
)
def test_hdf5_images_that_were_never_written_are_bad_samples(tmp_path, chunks, written, bad):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        images = file.create_dataset("images", IMAGES.shape, np.uint8, chunks=chunks)
        for place in written:
            images[place] = IMAGES[place]
    errors = bad_samples({"type": "hdf5", "path": str(tmp_path / "a.h5")})
    assert list(errors) == bad and all(f"[{row}]: it was never written" in why for row, why in errors.items())


def test_hdf5_labels_that_were_never_written_make_bad_samples(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["images"] = IMAGES
        file.create_dataset("labels", (8,), int, chunks=(2,))[:6] = 0
    assert list(bad_samples({"type": "hdf5", "path": str(tmp_path / "a.h5"), "labels": "labels"})) == [6, 7]


def test_rows_that_no_written_part_of_a_virtual_dataset_covers_are_bad_samples(tmp_path):
    with h5py.File(tmp_path / "part.h5", "w") as file:
        file.create_dataset("images", IMAGES.shape, np.uint8, chunks=(1, 6, 5, 3))[:7] = IMAGES[:7]
    part, layout = h5py.VirtualSource("part.h5", "images", IMAGES.shape), h5py.VirtualLayout(IMAGES.shape, np.uint8)
    layout[::2] = part[4:]
    layout[1] = part[0]
    layout[3, :3] = part[1, :3]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("images", layout)
    assert list(bad_samples({"type": "hdf5", "path": str(tmp_path / "a.h5")})) == [3, 5, 6, 7]
