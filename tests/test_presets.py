"""The presets give the targets of the recipes that they are named for."""

import numpy as np
import pytest
import yaml

from prefetch import Loader
from tests.kit import cli, config, epoch, whole, write


def targets_of(preset, source, steps=4):
    stream = yaml.safe_load(cli("init", preset).out)["streams"]["train"]
    with Loader(
        config(source, 10, transforms=stream["transforms"], order=stream["order"], output={"dtype": "uint8"})
    ) as loader:
        return [target for batch in loader.steps(steps) for target in batch.targets]


@pytest.mark.slow
def test_lsj_boxes_are_the_bounds_of_their_masks(shapes):
    targets = targets_of("lsj", shapes | {"targets": ["boxes", "masks"]}, 2)
    pairs = [pair for target in targets for pair in zip(target["boxes"], target["masks"], strict=True)]
    for box, mask in pairs:
        rows, columns = mask.nonzero()
        assert box.tolist() == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1e-3)
    assert len(pairs) > 20


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["detection", "detr", "lsj", "torchvision"])
def test_training_presets_leave_crowds_out(coco, preset):
    assert any(target["iscrowd"].any() for batch in epoch(config(coco)) for target in batch.targets)
    targets = targets_of(preset, coco | {"targets": ["boxes", "masks"][: 1 + (preset == "lsj")]}, 5)
    assert not any(target["iscrowd"].any() for target in targets) and sum(len(one["boxes"]) for one in targets) > 100


def test_the_yolo_preset_drops_slivers(coco):
    sides = np.concatenate([target["boxes"][:, 2:] - target["boxes"][:, :2] for target in targets_of("yolo", coco, 10)])
    assert len(sides) > 500 and sides.min() > 2


@pytest.mark.parametrize(
    ("limits", "kept"),
    [
        ({}, [0, 1, 2]),
        ({"min_visibility": 0.1}, [0, 2]),
        ({"min_size": 4}, [0]),
        ({"min_area": 170}, [0]),
        ({"max_aspect": 12}, [0, 1]),
    ],
    ids=str,
)
def test_filter_boxes_judges_boxes_as_the_earlier_transforms_left_them(tmp_path, limits, kept):
    # After the crop to x from 30 to 70: 20 x 16 and whole, 2 x 16 of 30 x 16, and 1 x 20 and whole. Then all double.
    labels = "0 .5 .5 .2 .2\n1 .17 .5 .3 .2\n2 .5 .5 .01 .25"
    files = {"data.yaml": "{train: images, names: [a, b, c]}", "images/a.jpg": None, "labels/a.txt": labels}
    source = {"type": "yolo", "path": write(tmp_path, files)}
    before = [{"type": "center_crop", "size": 40}, {"type": "resize", "size": 80}]
    after = [{"type": "center_crop", "size": [60, 100]}]
    (target,) = whole(source, transforms=[*before, {"type": "filter_boxes", **limits}, *after]).targets
    (unfiltered,) = whole(source, transforms=before + after).targets
    assert target["labels"].tolist() == kept and target["boxes"] == pytest.approx(unfiltered["boxes"][kept], abs=1e-4)
