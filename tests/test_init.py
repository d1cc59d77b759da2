"""`prefetchd init` on folders as they are downloaded."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
import yaml
from PIL import Image

from prefetch import Loader
from tests.kit import cli, noise, write
from tests.packed import tar
from tests.test_exports import xml

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::prefetch.DataWarning")]

N = range(10)
BOX = "0 .5 .5 .2 .2"
LABELS = (np.arange(80)[:, None] // 30 + np.arange(100) // 60).astype(np.uint8)
DEPTH = (1000 + 7 * np.arange(8000)).astype(np.uint16).reshape(80, 100)
PAINTED = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0], [9, 9, 200]], np.uint8)[LABELS]
COCO = json.dumps(
    {
        "images": [{"id": n, "file_name": f"{n}.jpg"} for n in N],
        "annotations": [{"image_id": n, "category_id": 1, "bbox": [9, 9, 30, 30]} for n in N],
    }
)


def encoded(pixels, kind="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


PHOTO = encoded(noise(80, 100, 3), "JPEG")


def each(pattern, content=PHOTO):
    return {pattern.format(n): content for n in N}


def rows(header, line):
    return header + "".join(f"\n{line.format(n, 'ab'[n % 2], n % 2)}" for n in N)


def parquet(**columns):
    pq.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


def held(data):
    return [{"bytes": data, "path": f"{n}.png"} for n in N]


def download(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = encoded(content) if isinstance(content, np.ndarray) else content
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def first_batches(result):
    assert result.code == 0, result.err
    settings = yaml.safe_load(result.out) | {"runtime": {"workers": 0}}
    for stream in settings["streams"].values():
        stream |= {"batch_size": 1, "transforms": []}
    return settings, {name: next(iter(Loader(settings, name))) for name in settings["streams"]}


def delivers(batch):
    found = {*batch.targets[0], *batch.maps, *["label"] * (batch.labels is not None)}
    return " ".join(sorted(found - {"labels", "iscrowd", "area", "difficult"}))


def both(make, splits=("train", "val")):
    return {name: content for split in splits for name, content in make(split).items()}


def cityscapes(split):
    name = f"{split}/ulm/ulm_00000{{}}_000019"
    maps = {"labelIds": LABELS, "color": PAINTED, "instanceIds": LABELS * np.uint16(1000)}
    files = each(f"leftImg8bit/{name}_leftImg8bit.png", noise(80, 100, 3)) | each(f"gtFine/{name}_polygons.json", "{}")
    return files | {
        k: v for kind, one in maps.items() for k, v in each(f"gtFine/{name}_gtFine_{kind}.png", one).items()
    }


IMAGES = each("images/{}.jpg")
VOC = each("JPEGImages/{}.jpg") | each("Annotations/{}.xml", xml())
POSE = "train: images\nnames: [cat]\nkpt_shape: [2, 3]"
# The type of source, what its batches deliver, whether it has splits of its own, and the files.
LAYOUTS = {
    "classes": ("folder", "label", False, each("cat/{}.jpg") | each("dog/{}.jpg") | {"README.txt": "", "job.yaml": ""}),
    "classes named mask": ("folder", "label", False, each("with_mask/{}.jpg") | each("without_mask/{}.jpg")),
    "classes of drawings": ("folder", "label", False, each("a/{}.png", LABELS) | each("b/{}.png", LABELS)),
    "a class named train": ("folder", "label", False, each("train/{}.jpg") | each("bus/{}.jpg") | each("car/{}.jpg")),
    "split classes": (
        "folder",
        "label",
        True,
        both(lambda s: each(f"x/{s}/cat/{{}}.jpg") | each(f"x/{s}/dog/{{}}.jpg"), ("train", "valid")),
    ),
    "a test without classes": (
        "folder",
        "label",
        False,
        each("train/a/{}.jpg") | each("train/b/{}.jpg") | each("test/{}.jpg"),
    ),
    "no labels": ("folder", "", False, each("{}.jpg")),
    "list": ("list", "label", False, IMAGES | {"train.txt": rows("", "{}.jpg {}")}),
    "coco": (
        "coco",
        "boxes",
        True,
        both(
            lambda s: (
                each(f"{s}2017/{{}}.jpg")
                | {f"annotations/instances_{s}2017.json": COCO, f"annotations/captions_{s}2017.json": "{}"}
            )
        ),
    ),
    "roboflow coco": (
        "coco",
        "boxes",
        True,
        both(lambda s: each(f"{s}/{{}}.jpg") | {f"{s}/_annotations.coco.json": COCO}, ("train", "valid")),
    ),
    "cvat coco": ("coco", "boxes", False, IMAGES | {"annotations/instances_default.json": COCO}),
    "voc": ("voc", "boxes", False, VOC | {"training/notes.txt": ""}),
    "vocdevkit": (
        "voc",
        "boxes",
        True,
        {
            f"VOCdevkit/VOC2012/{k}": v
            for k, v in (VOC | {"ImageSets/Main/train.txt": "0\n1", "ImageSets/Main/val.txt": "2"}).items()
        },
    ),
    "yolo": (
        "yolo",
        "boxes",
        False,
        IMAGES | each("labels/{}.txt", BOX) | {"data.yaml": "train: images\nnames: [cat]"},
    ),
    "yolo without a yaml": ("yolo", "boxes", False, IMAGES | each("labels/{}.txt", "2 .5 .5 .2 .2")),
    "split yolo without a yaml": (
        "yolo",
        "boxes",
        True,
        both(lambda s: each(f"{s}/images/{{}}.jpg") | each(f"{s}/labels/{{}}.txt", BOX)),
    ),
    "yolo polygons": ("yolo", "boxes masks", False, IMAGES | each("labels/{}.txt", "0 .1 .1 .9 .2 .5 .8")),
    "yolo obb": ("yolo", "boxes corners", False, IMAGES | each("labels/{}.txt", "0 .3 .1 .7 .5 .5 .75 .1 .35")),
    "yolo pose": (
        "yolo",
        "boxes keypoints",
        False,
        IMAGES | each("labels/{}.txt", f"{BOX} .5 .5 2 .4 .4 1") | {"a.yaml": POSE},
    ),
    "dota": (
        "dota",
        "boxes corners",
        True,
        both(
            lambda s: (
                each(f"{s}/images/{{}}.jpg") | each(f"{s}/labelTxt/{{}}.txt", "gsd:0.1\n30 10 70 50 50 70 10 30 ship 0")
            )
        ),
    ),
    "voc segmentation": (
        "voc",
        "mask",
        False,
        each("JPEGImages/{}.jpg")
        | each("JPEGImages/x{}.jpg")
        | each("SegmentationClass/{}.png", LABELS)
        | each("SegmentationObject/{}.png", LABELS),
    ),
    "cityscapes": ("folder", "mask", True, both(cityscapes)),
    "image and label": (
        "folder",
        "mask",
        True,
        both(lambda s: each(f"{s}/image/{{}}.jpg") | each(f"{s}/label/{{}}.png", LABELS)),
    ),
    "folders that tell nothing": ("folder", "mask", False, each("a/{}.jpg") | each("b/{}.png", LABELS)),
    "masks beside": ("folder", "mask", False, each("n{}.jpg") | each("n{}_mask.png", (LABELS > 1) * np.uint8(255))),
    "a folder a sample": ("folder", "mask", False, each("{}/image.jpg") | each("{}/mask.png", LABELS)),
    "split folders of samples": (
        "folder",
        "depth mask",
        True,
        both(
            lambda s: (
                each(f"{s}/{{}}/rgb.jpg") | each(f"{s}/{{}}/label.png", LABELS) | each(f"{s}/{{}}/depth.png", DEPTH)
            )
        ),
    ),
    "masks below": ("folder", "mask", False, each("{}.jpg") | each("masks/{}.png", LABELS)),
    "painted masks": ("folder", "mask", False, IMAGES | each("gt/{}_L.png", PAINTED)),
    "masks and depth": (
        "folder",
        "depth mask",
        False,
        IMAGES | each("masks/{}.png", LABELS) | each("depth/{}.png", DEPTH),
    ),
    "pfm": ("folder", "depth", False, IMAGES | each("disp/{}.pfm", encoded(DEPTH / np.float32(9), "PPM"))),
    "train.csv": (
        "table",
        "label",
        False,
        each("train_images/p{}.jpg")
        | each("test_images/t{}.jpg")
        | {
            "train.csv": rows("id,kind", "p{},{}"),
            "test.csv": rows("id", "t{}"),
            "sample_submission.csv": rows("id,kind", "t{},a"),
        },
    ),
    "_annotations.csv": (
        "table",
        "boxes",
        True,
        both(
            lambda s: (
                each(f"{s}/{{}}.jpg")
                | {
                    f"{s}/_annotations.csv": rows(
                        "filename,width,height,class,xmin,ymin,xmax,ymax", "{}.jpg,100,80,{},5,6,50,60"
                    )
                }
            )
        ),
    ),
    "boxes without a header": (
        "table",
        "boxes",
        False,
        IMAGES | {"boxes.csv": rows("", "images/{}.jpg,5,6,50,60,{}").strip()},
    ),
    "a column of splits": (
        "table",
        "label",
        True,
        IMAGES | {"all.csv": rows("file,label,split", "{}.jpg,{},train") + "\n0.jpg,a,val"},
    ),
    "metadata.jsonl": (
        "table",
        "label",
        False,
        each("train/{}.jpg") | {"train/metadata.jsonl": rows("", '{{"file_name": "{}.jpg", "label": "{}"}}')},
    ),
    "jsonl with objects": (
        "table",
        "boxes",
        False,
        each("{}.jpg")
        | {
            "metadata.jsonl": rows(
                "", '{{"file_name": "{0}.jpg", "objects": {{"bbox": [[50, 40, 9, 9]], "categories": [{2}]}}}}'
            )
        },
    ),
    "colour and depth paths": (
        "table",
        "depth",
        False,
        IMAGES | each("d/{}.png", DEPTH) | {"a.csv": rows("", "images/{0}.jpg,d/{0}.png").strip()},
    ),
    "fine_label": (
        "table",
        "label",
        True,
        both(
            lambda s: {
                f"cifar100/{s}-00000-of-00001.parquet": parquet(img=held(PHOTO), coarse_label=[0] * 10, fine_label=N)
            }
        ),
    ),
    "captions": ("table", "", False, {"a.parquet": parquet(image=held(PHOTO), text=[f"a photo of a {n}" for n in N])}),
    "annotation": (
        "table",
        "mask",
        False,
        {"data/train.parquet": parquet(image=held(PHOTO), annotation=held(encoded(LABELS)))},
    ),
    "hive": (
        "table",
        "label",
        True,
        {f"split={s}/label={c}/part-0.parquet": parquet(image=held(PHOTO)) for s in ("train", "test") for c in "ab"},
    ),
}


@pytest.mark.parametrize(("kind", "delivered", "has_splits", "files"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout_gives_what_it_holds_for_training_and_validation(tmp_path, kind, delivered, has_splits, files):
    result = cli("init", download(tmp_path / "my data", files))
    settings, batches = first_batches(result)
    source = settings["streams"]["train"]["source"]
    assert (source["type"], "part" not in source) == (kind, has_splits) and result.err.startswith("Found ")
    assert [delivers(batch) for batch in batches.values()] == [delivered] * 2
    if "mask" in batches["val"].maps:
        mask = batches["val"].maps["mask"][0, :80, :100]
        assert len(np.unique(mask)) == mask.max() + 1 in (2, 4)


def test_large_images_with_maps_are_cut_into_tiles(tmp_path):
    for name, pixels in {"images": noise(80, 100, 3), "masks": LABELS}.items():
        (tmp_path / name).mkdir()
        large = np.tile(pixels, (26, 42, 1)[: pixels.ndim])
        tifffile.imwrite(tmp_path / name / "a.tif", large, tile=(256, 256))
    assert first_batches(cli("init", tmp_path))[1]["train"].maps["mask"].shape == (1, 1024, 1024)


def test_a_tar_with_label_maps(tmp_path):
    tar(tmp_path / "a.tar", each("{}.jpg") | each("{}.seg.png", encoded(LABELS)))
    assert np.array_equal(first_batches(cli("init", tmp_path))[1]["val"].maps["mask"][0, :80, :100], LABELS)


@pytest.mark.parametrize(
    ("folder", "kind", "delivered"),
    [
        ("coco", "coco", "boxes"),
        ("frames", "coco", "boxes"),
        ("voc", "voc", "boxes"),
        ("yolo", "yolo", "boxes"),
        ("arrays", "mnist", "label"),
        ("tars", "tar", ""),
        ("maps/camvid", "folder", "mask"),
        ("deep/nuclei", "folder", "mask"),
        ("maps/rgbd", "folder", "depth"),
        ("tables/trees", "table", "boxes"),
        ("tables/eggs", "table", "label"),
    ],
)
def test_real_datasets(data, folder, kind, delivered):
    settings, batches = first_batches(cli("init", data / folder))
    assert (settings["streams"]["train"]["source"]["type"], delivers(batches["train"])) == (kind, delivered)


def test_a_preset_is_fitted_to_the_reading_that_suits_it(tmp_path):
    folder = download(tmp_path, VOC | each("SegmentationClass/{}.png", LABELS))
    assert "`prefetchd init segmentation`" in cli("init", folder).err
    settings, batches = first_batches(cli("init", "torchvision", folder))
    assert batches["val"].images.dtype == np.uint8 and settings["streams"]["train"]["source"]["keep_empty"] is False
    assert delivers(first_batches(cli("init", "segmentation", folder))[1]["train"]) == "mask"
    assert "does not suit" in cli("init", "yolo_pose", folder).err


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": ""}, "no dataset of a known layout"),
        (each("a/{}.jpg") | each("b/{}.jpg") | each("b/{}.json", "{}"), "No known layout explains b/0.json"),
        (each("img_{}.jpg") | each("mask_{}.png", LABELS), "mask_0.png sound like maps"),
        (each("{0}/img{0}.jpg") | each("{0}/mask{0}.png", LABELS), "0/mask0.png sound like maps"),
        (each("raw/img_{}.jpg") | each("masks/mask_{}.png", LABELS), "masks/mask_0.png sound like maps"),
        (each("{0}/images/{0}.jpg") | each("{}/masks/cell.png", LABELS), "0/masks/cell.png sound like maps"),
        (IMAGES | each("masks/other{}.png", LABELS), "do not pair up"),
        (IMAGES | {"a.csv": rows("file,colour,shape", "{0}.jpg,{1},{1}")}, "any of the columns colour, shape"),
        (each("a/{}.jpg", "damaged") | each("b/{}.jpg", "damaged"), "not an image"),
    ],
    ids=range(9),
)
def test_it_prints_no_config_that_it_is_not_sure_of(tmp_path, files, message):
    result = cli("init", download(tmp_path, files))
    assert (result.code, result.out) == (1, "") and message in result.err


def test_naming_the_preset_overrules_unexplained_files(tmp_path):
    write(tmp_path, {"a/0.jpg": None, "b/0.jpg": None, "stats.json": "{}"})
    assert delivers(first_batches(cli("init", "classification", tmp_path))[1]["train"]) == "label"
