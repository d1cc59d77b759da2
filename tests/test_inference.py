"""Predictions find their way back to the original images. pycocotools is the judge."""

import contextlib
import io
import json

import cv2
import numpy as np
import pytest

from prefetch import Loader, coco_results, merge_results
from prefetch.shard.masks import Patch
from prefetch.shard.run_lengths import encoded, united
from tests.kit import RAW, config, epoch, noise, picture, whole, write

MOVES = [{"type": "flip", "horizontal": 1}, {"type": "rotate90"}, {"type": "letterbox", "size": [300, 420]}]
TILES = {"tiles": {"size": 200, "overlap": 0.2}}


def truths(batch):
    """As predictions, without crowds and without people who have no keypoints."""
    predictions = []
    for target in batch.targets:
        kept = target["iscrowd"] == 0
        predictions.append({key: rows[kept] for key, rows in target.items()} | {"scores": np.ones(kept.sum())})
    return predictions


def records_of(source, transforms):
    with Loader(config(source, 8, transforms=transforms, output={"dtype": "uint8"})) as loader:
        records = [one for batch in loader for one in coco_results(batch, truths(batch), loader.category_ids)]
    return json.loads(json.dumps(merge_results(records) if "tiles" in source else records))


def average_precision(source, records, kind):
    api, evaluation = (pytest.importorskip(f"pycocotools.{module}") for module in ("coco", "cocoeval"))
    with contextlib.redirect_stdout(io.StringIO()):
        truth = api.COCO(source["annotations"])
        judge = evaluation.COCOeval(truth, truth.loadRes(records), kind)
        judge.evaluate(), judge.accumulate(), judge.summarize()
    return judge.stats[0]


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, TILES], ids=["whole", "tiles"])
def test_true_boxes_and_masks_come_back(coco, keys):
    source = coco | keys | {"targets": ["boxes", "masks"]}
    records = records_of(source, [*MOVES[:2], {"type": "letterbox", "size": 300 if keys else 900}])
    assert average_precision(source, records, "bbox") == pytest.approx(1)
    assert average_precision(source, records, "segm") > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, TILES], ids=["whole", "tiles"])
def test_true_keypoints_come_back_on_their_own_sides(coco, keys):
    annotations = coco["annotations"].replace("instances", "person_keypoints")
    source = coco | keys | {"annotations": annotations, "targets": ["boxes", "keypoints"]}
    records = [record for record in records_of(source, MOVES) if any(record["keypoints"])]
    assert average_precision(source, records, "keypoints") == pytest.approx(1)


@pytest.mark.parametrize("overlap", [0, 0.3])
def test_oriented_boxes_come_back_whole_from_their_pieces(tmp_path, overlap):
    ships = [cv2.boxPoints(((60 + 22 * n, 70), (130, 9), 55)) for n in range(4)]
    picture(tmp_path / "images/a.png", 200, 150)
    write(tmp_path, {"texts/a.txt": "\n".join(f"{' '.join(map(str, ship.ravel()))} ship" for ship in ships)})
    source = {"type": "dota", "images": str(tmp_path / "images"), "annotations": str(tmp_path / "texts")}
    records = records_of(source | {"tiles": {"size": 50, "overlap": overlap}}, MOVES[:2])
    large = [one for one in records if overlap or min(one["bbox"][2:]) > 10]  # a seam may leave a tip by itself
    found = sorted(np.reshape([one["corners"] for one in large], (-1, 4, 2)), key=np.sum)
    np.testing.assert_allclose(found, ships, atol=0.05)


def record(box, score, tile=None):
    return {"image_id": 1, "category_id": 1, "bbox": box, "score": score} | ({"tile": tile} if tile else {})


def test_the_tile_that_saw_all_of_an_object_decides_its_box():
    left, right = [0, 0, 100, 100], [60, 0, 160, 100]
    pieces = [record([90, 10, 10, 20], 0.9, left), record([91, 11, 40, 20], 0.6, right)]
    neighbours = [record([10, 10, 20, 20], 0.5, left), record([11, 10, 20, 20], 0.4, left)]
    assert merge_results(pieces + neighbours) == [
        record([91, 11, 40, 20], 0.9),
        record([10, 10, 20, 20], 0.5),
        record([11, 10, 20, 20], 0.4),
    ]
    assert merge_results([record([0, 0, 9, 9], 0.4), record([1, 0, 9, 9], 0.5)]) == [record([1, 0, 9, 9], 0.5)]


def test_run_lengths_are_those_of_pycocotools():
    library, masks = pytest.importorskip("pycocotools.mask"), []
    for x, y, pixels in [
        (0, 0, np.ones((60, 90))),
        (3, 0, noise(60, 9) > 99),
        (50, 20, noise(40, 40) > 9),
        (0, 0, np.ones((0, 0))),
    ]:
        masks.append(mask := np.zeros((60, 90), np.uint8, order="F"))
        mask[y : y + len(pixels), x : x + pixels.shape[1]] = pixels
        assert encoded(Patch(x, y, pixels), 60, 90)["counts"] == library.encode(mask)["counts"].decode()
    both = [library.encode(mask) for mask in masks[1:]]
    assert united(both)["counts"] == library.merge(both)["counts"].decode()


@pytest.fixture(scope="module")
def batch(mapped):
    steps = [{"type": "flip"}, {"type": "resize", "short_edge": 300}, {"type": "pad", "padding": 7}]
    return epoch(config(mapped | {"part": [0, 0.3]}, 4, transforms=steps, output={"pad_to_multiple": 32}))[0]


def test_the_shape_tells_boxes_from_points_and_keypoints(batch):
    (box,) = batch.to_original(1, [[20, 30, 50, 70]])
    points = batch.to_original(1, [[[20, 30], [50, 70]]])
    assert np.sort(points[0], axis=0).ravel() == pytest.approx(box)
    assert batch.to_original(1, [[[20, 30, 0.5], [0, 0, 0]]]).tolist() == [[[*points[0, 0], 0.5], [0, 0, 0]]]
    assert batch.to_original(1, []).shape == (0, 4)
    for shape in [(2, 6), (4, 3), (8,), (3, 5, 4), (40, 40)]:
        with pytest.raises(ValueError, match="to_original takes boxes"):
            batch.to_original(1, np.ones(shape))


def test_a_label_map_comes_back_as_it_was_stored(mapped, batch):
    stored = whole(mapped | {"part": [0, 0.3]})
    for i, ((height, width), (rows, columns)) in enumerate(zip(batch.original_sizes, batch.sizes, strict=True)):
        padded, expected = batch.maps["mask"][i], stored.maps["mask"][i, :height, :width]
        for given in (padded, padded[:rows, :columns]):
            assert np.array_equal(batch.mask_to_original(i, given), expected)
        logits = np.float32(padded[1::2, 1::2] == np.arange(4)[:, None, None])
        assert (batch.mask_to_original(i, logits).argmax(axis=0) == expected).mean() > 0.95
    with pytest.raises(ValueError, match="A mask has the shape"):
        batch.mask_to_original(0, np.ones((28, 99)))


@pytest.mark.parametrize(
    ("size", "multiple", "shape", "stride"),
    [
        ((500, 375), 32, (12, 16), 32),
        ((500, 375), 32, (23, 31), 16),
        ((320, 320), 640, (160, 160), 4),
        ((320, 320), 640, (320, 320), 1),
        ((296, 296), 518, (37, 37), 14),
    ],
)
def test_a_mask_that_fits_two_strides_gets_the_models(tmp_path, size, multiple, shape, stride):
    picture(tmp_path / "a.bmp", *size)
    batch = whole({"type": "folder", "path": str(tmp_path)}, output=RAW | {"pad_to_multiple": multiple})
    columns = batch.mask_to_original(0, np.indices(shape)[1])[0]
    assert np.array_equal(columns, np.minimum(np.arange(size[0]) // stride, shape[1] - 1))


def test_what_a_rotated_crop_did_not_show_is_filled(mapped):
    source, steps = (
        mapped | {"part": [0, 0.1]},
        [{"type": "affine", "degrees": 40}, {"type": "center_crop", "size": 40}],
    )
    batch, stored = whole(source, transforms=steps), whole(source)
    back = batch.mask_to_original(0, batch.maps["mask"][0], fill=9)
    expected = stored.maps["mask"][0, : len(back), : back.shape[1]]
    assert (back != 9).sum() == pytest.approx(1600, abs=30) and (back == expected)[back != 9].mean() > 0.9


def test_labels_that_start_at_1_are_taken_if_that_is_said_and_else_refused(shapes):
    (batch,), categories = epoch(config(shapes | {"part": [0, 0.2]}, 50)), [1, 2, 3]
    shifted = [one | {"labels": one["labels"] + 1} for one in truths(batch)]
    assert coco_results(batch, shifted, categories, first_label=1) == coco_results(batch, truths(batch), categories)
    assert coco_results(batch, shifted, [None, *categories]) == coco_results(batch, truths(batch), categories)
    with pytest.raises(ValueError, match=r"1 above the true one.*first_label=1"):
        coco_results(batch, shifted, categories)
    for label in (-1, 3):
        with pytest.raises(ValueError, match=f"has the label {label}"):
            coco_results(batch, [{"boxes": [[0, 0, 1, 1]], "labels": [label], "scores": [1]}] * len(batch), categories)


@pytest.mark.slow
def test_models_take_images_without_targets(photos):
    torch_layer, detection = map(pytest.importorskip, ("prefetch.torch", "torchvision.models.detection"))
    source = photos | {"labels": "none"}
    batch = next(iter(torch_layer.Loader(config(source, 2, output={"dtype": "uint8"}))))
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    model = detection.MaskRCNN(
        backbone, 3, min_size=64, max_size=64, box_detections_per_img=2, rpn_post_nms_top_n_test=9
    )
    records = coco_results(batch, model.eval()(*batch.for_torchvision()), ["cat", "dog"], first_label=1)
    assert [one["file_name"] for one in records] == ["a/00.jpg"] * 2 + ["a/01.jpg"] * 2
    assert records[0]["segmentation"]["size"] == batch.original_sizes[0].tolist()
    batch = next(iter(torch_layer.Loader(config(source, 2, output={"normalize": "imagenet"}))))
    assert batch.for_detr().keys() == {"pixel_values", "pixel_mask"}
