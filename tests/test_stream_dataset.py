"""A `StreamDataset` under Hugging Face's Trainer behaves as its stream does in a Loader."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import prefetch
from prefetch import ConfigError, DataWarning, SampleError
from tests.kit import config, fingerprint

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.slow

with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])
SMALL = [{"type": "resize", "size": 8}]


class Model(torch.nn.Module):
    """It keeps its inputs."""

    def __init__(self):
        super().__init__()
        self.weight, self.images, self.labels = torch.nn.Parameter(torch.ones(())), [], []

    def forward(self, pixel_values, labels=None):
        self.images.append(pixel_values.clone())
        self.labels.append(labels)
        return {"loss": self.weight * pixel_values.float().mean()}


@pytest.fixture
def transformers():
    pytest.importorskip("accelerate")
    return pytest.importorskip("transformers")


@pytest.fixture
def trainer_for(transformers, tmp_path):
    from prefetch.integrations.transformers import StreamDataset, Trainer

    def make(settings, workers=0, epochs=1, arguments=(), **options):
        arguments = transformers.TrainingArguments(
            tmp_path / "runs",
            num_train_epochs=epochs,
            per_device_train_batch_size=7,
            dataloader_num_workers=workers,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
            **{"save_strategy": "no", **dict(arguments)},
        )
        return Trainer(Model(), arguments, train_dataset=StreamDataset(settings), **options)

    return make


def trained(trainer, checkpoint=None):
    trainer.train(checkpoint)
    return trainer.model


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (1, True)])
def test_a_schedule_follows_the_trainers_epoch_also_after_a_resume(trainer_for, photos, tmp_path, workers, persistent):
    settings = config(photos, transforms=[*SMALL, {"type": "resize", "size": 4, "epochs": [1, 2]}])
    arguments = {"save_strategy": "steps", "save_steps": 1, "dataloader_persistent_workers": persistent}

    def sides(step=None):
        checkpoint = step and str(tmp_path / f"runs/checkpoint-{step}")
        return [images.shape[-1] for images in trained(trainer_for(settings, workers, 3, arguments), checkpoint).images]

    whole = [8] * 3 + [4] * 3 + [8] * 3
    assert sides() == whole and sides(4) == whole[4:] and sides(3) == whole[3:]


class Levels:
    """Plain images, whose level is in a file."""

    def __init__(self, file):
        self.level = int(Path(file).read_text())

    def __len__(self):
        return 7

    def __getitem__(self, index):
        return prefetch.Sample(np.full((8, 8, 3), self.level, np.uint8), 0)


def levels(file):
    return {"type": "python", "factory": "tests.test_stream_dataset:Levels", "args": {"file": str(file)}}


@with_and_without_workers
def test_a_cache_whose_input_has_changed_is_not_used(trainer_for, tmp_path, workers):
    file = tmp_path / "level.txt"
    settings = config(levels(file), cache={"path": str(tmp_path / "cache")}, output={"dtype": "uint8"})
    for level in (7, 200):
        file.write_text(str(level))
        assert trained(trainer_for(settings, workers)).images[0].unique().tolist() == [level]
        assert any((tmp_path / "cache").iterdir())


def test_a_python_source_leaves_the_trainers_generators_alone(trainer_for, tmp_path):
    from prefetch.integrations.transformers import StreamDataset

    def states():
        return fingerprint([random.getstate(), np.random.get_state(), torch.get_rng_state()])

    (file := tmp_path / "level.txt").write_text("7")
    batches = iter(trainer_for(config(levels(file)), epochs=1).get_train_dataloader().base_dataloader)
    before = states()
    assert len(StreamDataset(config(levels(file)))) == len(next(batches)["pixel_values"]) == 7
    assert states() == before


@with_and_without_workers
def test_a_substitution_is_warned_of_once_in_the_trainer_and_counts_against_the_budget(
    trainer_for, photos, tmp_path, workers
):
    folder = shutil.copytree(photos["path"], tmp_path / "photos")
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    source, stream = photos | {"path": str(folder)}, {"transforms": SMALL, "on_error": "substitute", "tail": "drop"}
    files[0].write_bytes(b"no image")
    with pytest.warns(DataWarning, match=files[0].name) as caught:
        assert len(trained(trainer_for(config(source, **stream), workers, epochs=2)).images) == 6
    assert [one.category for one in caught].count(DataWarning) == 1
    files[-1].write_bytes(b"no image")
    trainer = trainer_for(config(source, error_budget=1, **stream), workers)
    trainer.args.per_device_train_batch_size = trainer._train_batch_size = 1
    with pytest.warns(DataWarning), pytest.raises(SampleError, match="error_budget of 1"):
        trainer.train()


@pytest.mark.parametrize(("workers", "offload"), [(0, None), (2, None), (0, "normalize")])
def test_a_data_collator_gets_the_samples_and_makes_the_batch(trainer_for, photos, workers, offload):
    def collator(samples):
        images, labels = (torch.stack([sample[name] for sample in samples]) for name in ("pixel_values", "labels"))
        return {"pixel_values": -images, "labels": labels + 10}

    settings = config(photos, transforms=SMALL)
    plain = trained(trainer_for(settings, workers))
    collated = trained(trainer_for(settings, workers, data_collator=collator, offload=offload))
    assert torch.equal(torch.cat(collated.images), -torch.cat(plain.images))
    assert torch.equal(torch.cat(collated.labels), torch.cat(plain.labels) + 10)


def test_a_dataset_that_collates_itself_refuses_a_data_collator(trainer_for):
    settings = config({"type": "python", "factory": [{"pixel_values": np.zeros(3)}] * 7})
    assert next(iter(trainer_for(settings).get_train_dataloader()))["pixel_values"].shape == (7, 3)
    with pytest.raises(ConfigError, match="takes no data_collator"):
        trainer_for(settings, data_collator=list).get_train_dataloader()


def test_a_default_collator_leaves_detection_targets_whole(trainer_for, transformers, shapes):
    settings = config(shapes, transforms=SMALL, output={"normalize": "imagenet"})
    for collator in (None, transformers.DefaultDataCollator()):
        inputs = next(iter(trainer_for(settings, data_collator=collator).get_train_dataloader()))
        assert inputs["pixel_mask"].shape == (7, 8, 8)
        assert [target["boxes"].shape[1] for target in inputs["labels"]] == [4] * 7


def test_a_stream_with_views_gives_its_first_view(trainer_for, photos):
    views = {"small": {"count": 2, "transforms": SMALL}}
    assert trained(trainer_for(config(photos, views=views))).images[0].shape == (7, 3, 8, 8)


def test_a_transformers_without_the_method_that_we_override_is_refused(trainer_for, transformers, photos, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_get_dataloader")
    with pytest.raises(ConfigError, match=r"transformers 4\.52 or later"):
        trainer_for(config(photos))
