"""Real model classes take the batches, and pycocotools takes the results."""

import json

import numpy as np
import pytest
import yaml

import prefetch
from prefetch import ConfigError
from tests.kit import ROOT, config, epoch


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("preset", ["detection", "lsj", "detr", "yolo", "torchvision"])
def test_ground_truth_sent_through_a_validation_stream_and_back_scores_an_ap_of_1(coco, tmp_path, preset, ranks):
    api, evaluation = (pytest.importorskip(f"pycocotools.{module}") for module in ("coco", "cocoeval"))
    stream = yaml.safe_load((ROOT / f"config/{preset}.yaml").read_text())["streams"]["val"]
    records = []
    with prefetch.SplitLoader(config(**stream | {"source": coco, "batch_size": 6}), gpus=ranks) as loader:
        for batch in (batch for step in loader for batch in step):
            targets = [{key: rows[one["iscrowd"] == 0] for key, rows in one.items()} for one in batch.targets]
            predictions = [one | {"scores": np.ones(len(one["boxes"]))} for one in targets]
            records += prefetch.coco_results(batch, predictions, loader.category_ids)
    (tmp_path / "results.json").write_text(json.dumps(records))
    truth = api.COCO(coco["annotations"])
    scorer = evaluation.COCOeval(truth, truth.loadRes(str(tmp_path / "results.json")), "bbox")
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    assert scorer.stats[0] == pytest.approx(1.0) and len(records) == len(truth.getAnnIds(iscrowd=False))


def test_filler_gives_no_results(shapes):
    batch = epoch(config(shapes, 8, tail="pad"))[-1]
    predictions = [one | {"scores": np.ones(len(one["boxes"]))} for one in batch.targets]
    assert {record["image_id"] for record in prefetch.coco_results(batch, predictions, [1, 2, 3])} == {48, 49}


def first_batch(source, **output):
    torch_layer = pytest.importorskip("prefetch.torch")
    with torch_layer.Loader(config(source, 3, output=output)) as loader:
        return next(iter(loader))


def losses_over_steps(model, loss_of, steps=4):
    import torch

    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-4), []
    for _ in range(steps):
        torch.manual_seed(0)
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.slow
def test_torchvisions_mask_rcnn_learns_from_a_batch(shapes):
    detection = pytest.importorskip("torchvision.models.detection")
    batch = first_batch(shapes | {"targets": ["masks"]}, dtype="uint8")
    images, targets = batch.for_torchvision()
    assert [list(image.shape[1:]) for image in images] == batch.sizes.tolist()
    assert 0.5 < max(image.max() for image in images) <= 1 and min(t["labels"].min() for t in targets) >= 1
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    model = detection.MaskRCNN(backbone, 4, min_size=96, max_size=128, box_batch_size_per_image=8)
    losses = losses_over_steps(model, lambda: sum(model(images, targets).values()))
    assert losses[-1] < losses[0]


@pytest.mark.slow
def test_hugging_faces_detr_learns_from_a_batch(shapes):
    transformers = pytest.importorskip("transformers")
    batch = first_batch(shapes, normalize="imagenet", pad_to_multiple=64)
    inputs = batch.for_detr()
    assert inputs["pixel_mask"].sum((1, 2)).tolist() == batch.sizes.prod(1).tolist()
    height, width = batch.sizes[0].tolist()
    corners = transformers.image_transforms.center_to_corners_format(inputs["labels"][0]["boxes"])
    np.testing.assert_allclose(corners.numpy() * [width, height, width, height], batch.targets[0]["boxes"], atol=1e-3)
    backbone = transformers.ResNetConfig(hidden_sizes=[16] * 4, depths=[1] * 4, out_features=["stage4"])
    layers = {"encoder_layers": 1, "decoder_layers": 1, "num_queries": 10}
    model = transformers.DetrForObjectDetection(
        transformers.DetrConfig(backbone_config=backbone, num_labels=3, **layers)
    )
    losses = losses_over_steps(model, lambda: model(**inputs).loss)
    assert losses[-1] < losses[0]


@pytest.mark.slow
def test_a_model_is_not_handed_pixels_that_it_would_misread(shapes):
    with pytest.raises(ConfigError, match="torchvision would do it again"):
        first_batch(shapes, normalize="imagenet").for_torchvision()
    with pytest.raises(ConfigError, match="takes normalised"):
        first_batch(shapes).for_detr()
    with pytest.raises(ConfigError, match="takes RGB"):
        first_batch(shapes, channels="BGR").for_torchvision()
