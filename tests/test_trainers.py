"""Lightning, Accelerate, Hugging Face's Trainer and Ultralytics, for real."""

import json
import sys
from contextlib import suppress

import numpy as np
import pytest

from tests.kit import TORCHRUN, config, free_port, run
from tests.yolo_shapes import as_yolo

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.slow

LIBRARIES = {"lightning": "lightning", "accelerate": "accelerate", "hugging_face": "transformers"}


@pytest.mark.parametrize(("ranks", "offload"), [(1, ""), (2, ""), (1, "decode")])
@pytest.mark.parametrize(
    "name", ["lightning:loader", "lightning:datamodule", "accelerate", "hugging_face:resnet", "hugging_face:detr"]
)
def test_an_interrupted_run_resumes_on_the_next_batch_and_evaluation_counts_each_sample_once(
    photos, shapes, tmp_path, name, ranks, offload, monkeypatch
):
    monkeypatch.setenv("OFFLOAD", offload)
    pytest.importorskip(LIBRARIES[name.partition(":")[0]])
    launcher = [*TORCHRUN, "--master-port", free_port(), "--nproc-per-node", 2] if ranks > 1 else [sys.executable]
    run(*launcher, "-m", "tests.trainers", name, json.dumps(shapes if "detr" in name else photos), tmp_path)
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(ranks)]
    for own in results:
        assert len(own["first"]["train"]) == 7 and own["first"]["train"] + own["rest"]["train"] == own["whole"]["train"]
    batches = [batch for own in results for batch in own["whole"]["train"]]
    assert len(set(batches)) == len(batches) >= 12 * ranks
    evaluated = sorted(index for own in results for index in own["whole"]["val"])
    assert evaluated == list(range(0 if name == "lightning:loader" else 50 if "detr" in name else 21))


def test_lightning_resumes_a_converted_loader_at_the_end_of_an_epoch(photos, tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    monkeypatch.setenv("STOP", "6")
    run(
        *TORCHRUN,
        "--master-port",
        free_port(),
        "--nproc-per-node",
        2,
        "-m",
        "tests.trainers",
        "lightning:datamodule",
        json.dumps(photos),
        tmp_path,
    )
    own = json.loads((tmp_path / "1.json").read_text())
    assert own["first"]["train"] + own["rest"]["train"] == own["whole"]["train"]


def test_a_plain_loop_can_take_tuples_or_dicts(photos, shapes):
    from prefetch.torch import Loader

    stream = {"transforms": [{"type": "resize", "size": 8}], "output": {"normalize": "imagenet"}}
    images, labels = next(iter(Loader(config(photos, **stream), form="tuple")))
    inputs = next(iter(Loader(config(photos, **stream), form="dict")))
    assert torch.equal(inputs["pixel_values"], images) and inputs["labels"].tolist() == labels.tolist() == [0] * 4
    assert "class_labels" in next(iter(Loader(config(shapes, **stream), form="dict")))["labels"][0]


@pytest.fixture
def train(demo, tmp_path):
    """Trains a tiny model on 24 pictures. Gives the trainer, and the batches that it has taken."""
    ultralytics = pytest.importorskip("ultralytics")
    ours = pytest.importorskip("prefetch.integrations.ultralytics")
    data = as_yolo(demo.parent, tmp_path / "data", 24)

    def start(model, stop_after=None, level=None, **options):
        yolo, batches = ultralytics.YOLO(model), []

        class Recording(ours.SegmentationTrainer if yolo.task == "segment" else ours.DetectionTrainer):
            offload = level

            def preprocess_batch(self, batch):
                if self.epoch == stop_after:
                    raise KeyboardInterrupt
                batches.append(batch | {"img": batch["img"].clone()})
                return super().preprocess_batch(batch)

        settings = {"data": data, "epochs": 3, "close_mosaic": 1, "imgsz": 64, "batch": 8, "plots": False, "amp": False}
        yolo.add_callback(
            "on_pretrain_routine_start", lambda trainer: setattr(trainer.args, "workers", 1)
        )  # it sets 0 on a CPU
        with suppress(KeyboardInterrupt):
            yolo.train(
                trainer=Recording,
                **{"resume": True} if options.get("resume") else settings | {"project": tmp_path} | options,
            )
        return yolo.trainer, batches

    return start


@pytest.mark.parametrize("model", ["yolo11n.yaml", "yolo11n-seg.yaml"])
def test_ultralytics_trains_validates_closes_the_mosaic_and_resumes(train, model):
    trainer, batches = train(model, mixup=0.3, degrees=5.0)
    assert (
        len(batches) == 9
        and "metrics/mAP50(B)" in trainer.metrics
        and type(trainer.test_loader).__module__.startswith("prefetch")
    )
    most = [int(batch["batch_idx"].long().bincount().max()) for batch in batches]
    assert max(most[:6]) > 4 >= max(most[6:])  # a picture has at most four shapes
    first = batches[-1]
    for number, (image, (x, y, _, _)) in enumerate(zip(first["batch_idx"].long(), first["bboxes"] * 64, strict=True)):
        if "masks" in first and first["bboxes"][number, 2:].min() > 0.2:
            assert first["masks"][image, int(y / 4), int(x / 4)] == 1 + (first["batch_idx"][:number] == image).sum()
    stopped, before = train(model, stop_after=1, mixup=0.3, degrees=5.0, name="stopped")
    after = train(str(stopped.last), resume=True)[1]
    assert all(torch.equal(one["img"], other["img"]) for one, other in zip(before + after, batches, strict=True))


def test_ultralytics_takes_offload(train):
    runs = (
        train("yolo11n-seg.yaml", level=level, epochs=1, imgsz=96, name=str(level))[1] for level in (None, "resize")
    )
    for plain, ours in zip(*runs, strict=True):
        assert all(torch.equal(plain[key], ours[key].cpu()) for key in ("img", "bboxes", "masks"))


def test_ultralytics_own_loader_is_used_for_a_setting_that_is_not_honoured(train, monkeypatch):
    said = []
    monkeypatch.setattr("ultralytics.utils.LOGGER.warning", said.append)
    trainer, _ = train("yolo11n.yaml", epochs=1, bgr=0.5)
    assert type(trainer.train_loader).__module__.startswith("ultralytics") and any(
        "cannot honour bgr" in line for line in said
    )


@pytest.mark.parametrize("model", ["yolo11n.yaml", "yolo11n-seg.yaml"])
def test_ultralytics_on_two_ranks_shares_each_epoch_and_resumes(demo, tmp_path, model):
    pytest.importorskip("ultralytics")
    data = as_yolo(demo.parent, tmp_path / "data", 24)
    for phase in ("whole", "first", "rest"):
        launcher = [*TORCHRUN, "--master-port", free_port(), "--nproc-per-node", 2]
        run(*launcher, "-m", "tests.yolo_ranks", model, data, tmp_path, phase)
    whole, first, rest = (
        [json.loads((tmp_path / f"{phase}{rank}.json").read_text()) for rank in range(2)]
        for phase in ("whole", "first", "rest")
    )
    for rank in range(2):
        assert len(first[rank]["pixels"]) == 3 and first[rank]["pixels"] + rest[rank]["pixels"] == whole[rank]["pixels"]
        most = whole[rank]["most_objects"]
        assert max(most[:6]) > 4 >= max(most[6:])  # the mosaic has closed, and a picture has at most four shapes
        assert whole[rank]["loaders"] == ["prefetch", "prefetch"]
    names = np.array([own["names"] for own in whole]).reshape(2, 3, 12)  # ranks, epochs and their samples
    assert all(len(np.unique(names[:, epoch])) == 24 for epoch in range(3))
    assert whole[0]["weights"] == whole[1]["weights"]
    assert whole[0]["validated"] == 24 > whole[1]["validated"] > 0  # rank 0 gathers the other's
