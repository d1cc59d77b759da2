"""What our loader gives Ultralytics' trainer, against Ultralytics' own."""

import json
import os
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from tests.kit import picture

pytestmark = pytest.mark.slow


@pytest.fixture
def loaders(tmp_path):
    """Gives Ultralytics' dataset and our loader, for 32 images with one disc each, labelled as a polygon."""
    ours = pytest.importorskip("prefetch.integrations.ultralytics")
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset

    angles = np.linspace(0, 2 * np.pi, 32, endpoint=False)
    disc = 0.5 + 0.2 * np.column_stack([np.cos(angles), np.sin(angles)])
    (tmp_path / "labels").mkdir()
    for number in range(32):
        picture(tmp_path / f"images/{number}.png", 64, 64)
        (tmp_path / f"labels/{number}.txt").write_text(" ".join(["0", *map(json.dumps, disc.ravel().tolist())]))

    def make(**settings):
        args = get_cfg(overrides={"imgsz": 64, "workers": 0, "scale": 0.0, "translate": 0.0} | settings)
        dataset = build_yolo_dataset(args, str(tmp_path / "images"), 8, {"names": {0: "disc"}, "channels": 3})
        return dataset, ours._TrainingLoader(
            SimpleNamespace(args=args, world_size=1, offload=None, device="cpu"), dataset, 8
        )

    return make


def test_rotated_boxes_are_fitted_to_polygon_labels_and_no_masks_are_made(loaders):
    theirs, ours = loaders(mosaic=0.0, degrees=45.0)
    their_areas = np.concatenate([theirs[index]["bboxes"][:, 2:].prod(1) for index in range(32)])
    our_areas = np.concatenate([batch["bboxes"][:, 2:].prod(1) for batch in ours])
    assert our_areas == pytest.approx(their_areas, abs=0.003) and their_areas == pytest.approx(0.16, abs=0.003)
    assert "masks" not in next(iter(ours._loader)).targets[0]


def test_an_iterator_that_was_made_before_the_mosaic_closed_has_none(loaders):
    loader = loaders(mosaic=1.0)[1]
    assert any(len(batch["cls"]) > 8 for batch in loader)
    batches = enumerate(loader)  # the order of Ultralytics' loop on ranks above 0
    loader.open(mixes=False)
    loader.reset()
    assert [len(batch["cls"]) for _, batch in batches] == [8] * 4


STILL = {"mosaic": 0.0, "scale": 0.0, "translate": 0.0, "hsv_h": 0.0, "hsv_s": 0.0, "hsv_v": 0.0, "imgsz": 64}


def our_loader(dataset, args, batch_size=8):
    ours = pytest.importorskip("prefetch.integrations.ultralytics")
    return ours._TrainingLoader(
        SimpleNamespace(args=args, world_size=1, offload=None, device="cpu"), dataset, batch_size
    )


@pytest.mark.parametrize("flip", [0.0, 1.0])
@pytest.mark.parametrize("task", ["pose", "obb"])
def test_keypoints_and_oriented_boxes_are_those_of_their_loader(tmp_path, task, flip):
    pytest.importorskip("ultralytics")
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset

    write_task(tmp_path, task)
    args = get_cfg(overrides=STILL | {"task": task, "workers": 0, "fliplr": flip})
    data = {"names": {0: "a", 1: "b"}, "channels": 3, "kpt_shape": [3, 3], "flip_idx": [0, 2, 1]}
    dataset = build_yolo_dataset(args, str(tmp_path / "images"), 8, data)
    (ours,) = our_loader(dataset, args)
    theirs = dataset.collate_fn([dataset[dataset.im_files.index(name)] for name in ours["im_file"]])
    if task == "pose":
        theirs["keypoints"] *= theirs["keypoints"][..., 2:] > 0
    for key in ("cls", "batch_idx", "bboxes", *["keypoints"] * (task == "pose")):
        assert ours[key].dtype == theirs[key].dtype and len(ours[key]) == 7
        np.testing.assert_allclose(ours[key], theirs[key], atol=2e-3)


def test_classes_and_pixels_are_those_of_their_loader(tmp_path):
    pytest.importorskip("ultralytics")
    from ultralytics.cfg import get_cfg
    from ultralytics.data import ClassificationDataset

    for number in range(8):
        picture(tmp_path / f"train/{number % 2}/{number}.png", 64, 64)
    args = get_cfg(overrides=STILL | {"task": "classify", "fliplr": 1.0, "erasing": 0.0, "workers": 999})
    args.auto_augment = None
    dataset = ClassificationDataset(str(tmp_path / "train"), args, augment=True)
    count = pytest.importorskip("prefetch.integrations.ultralytics")._worker_count
    assert count(SimpleNamespace(device="cpu"), 999, 5000) == os.cpu_count()
    loader = our_loader(dataset, args)
    (ours,), theirs = loader, dataset[0]["img"]
    assert loader.num_workers == 0 and sorted(ours["cls"].tolist()) == [0] * 4 + [1] * 4
    assert ours["img"].dtype == theirs.dtype and (ours["img"] - theirs).abs().amax((1, 2, 3)).median() < 0.01


def write_task(folder, task):
    """Eight images that are wider than high, of which the last is background."""
    (folder / "labels").mkdir()
    for number in range(8):
        picture(folder / f"images/{number}.png", 128, 96)
        corners = cv2.boxPoints(((60, 50), (60, 24), 10 + 25 * number)) / (128, 96)
        values = (
            corners.ravel() if task == "obb" else [0.5, 0.5, 0.6, 0.5, 0.4, 0.3, 2, 0.3, 0.1 * number + 0.1, 1, 0, 0, 0]
        )
        (folder / f"labels/{number}.txt").write_text(" ".join(map(str, [number % 2, *values])) * (number < 7))


@pytest.mark.parametrize(("task", "trainer"), {"pose": "Pose", "obb": "OBB", "cls": "Classification"}.items())
def test_the_further_trainers_train_and_validate(tmp_path, task, trainer):
    ultralytics, ours = map(pytest.importorskip, ("ultralytics", "prefetch.integrations.ultralytics"))
    if task == "cls":
        for number in range(16):
            picture((data := tmp_path / "data") / f"{('train', 'val')[number // 8]}/{number % 2}/{number}.png")
    else:
        write_task(tmp_path, task)
        description = {
            "train": "images",
            "val": "images",
            "names": ["a", "b"],
            "kpt_shape": [3, 3],
            "flip_idx": [0, 2, 1],
        }
        (data := tmp_path / "data.yaml").write_text(json.dumps(description | {"path": str(tmp_path)}))
    model = ultralytics.YOLO(f"yolo11n-{task}.yaml")
    options = {"epochs": 1, "imgsz": 64, "batch": 8, "plots": False, "amp": False, "project": tmp_path}
    model.train(data=str(data), trainer=getattr(ours, f"{trainer}Trainer"), close_mosaic=0, **options)
    loaders = model.trainer.train_loader, model.trainer.test_loader
    assert all(type(loader).__module__.startswith("prefetch") for loader in loaders)
    assert np.isfinite(float(model.trainer.loss.detach())) and model.trainer.metrics
