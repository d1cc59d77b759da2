"""What our loader gives Ultralytics' trainer, against Ultralytics' own."""

import json
from types import SimpleNamespace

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
        return dataset, ours._TrainingLoader(SimpleNamespace(args=args, world_size=1, offload=None), dataset, 8)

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
