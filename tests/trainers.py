"""Short runs under other projects' trainers. Each rank writes down the batches that its model has seen.

python -m tests.trainers TRAINER DATA OUTPUT makes a whole run, one that stops at step 7, and one that resumes that.
"""

import json
import os
import sys
from pathlib import Path

import torch
from torchvision import datasets
from torchvision.transforms import v2

import prefetch.torch
from tests.kit import config, fingerprint, leave_group

STOP, EPOCHS = int(os.environ.get("STOP", 7)), 3
OFFLOAD = os.environ.get("OFFLOAD") or None
SIDE = 72 if OFFLOAD else 32  # the workers finish smaller images themselves
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
CROP = {
    "order": {"type": "shuffle"},
    "transforms": [{"type": "random_resized_crop", "size": SIDE}],
    "output": {"normalize": "imagenet"},
}

seen = {"train": [], "val": []}


def converted(data, **options):
    chain = v2.Compose([v2.RandomResizedCrop(SIDE), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    return prefetch.torch.convert(
        torch.utils.data.DataLoader(datasets.ImageFolder(data["path"], chain), 4 // RANKS, num_workers=1, **options),
        offload=OFFLOAD,
    )


def lightning(data, output, phase, kind):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 3)

        def training_step(self, batch):
            images, labels = (batch.images, batch.labels) if kind == "loader" else batch
            seen["train"].append(fingerprint(images))
            loss = torch.nn.functional.cross_entropy(self.layer(images.mean(dim=(2, 3))), labels)
            self.log("loss", loss, on_epoch=True)
            return loss

        def validation_step(self, batch):
            seen["val"] += batch.indices.tolist() if self.current_epoch == EPOCHS - 1 else []

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return converted(data, shuffle=True, generator=torch.Generator().manual_seed(1))

        def val_dataloader(self):
            return prefetch.torch.Loader(config(data, transforms=CROP["transforms"]))

    lightning.seed_everything(0)
    saving = lightning.pytorch.callbacks.ModelCheckpoint(output, "{step}", every_n_train_steps=STOP, save_top_k=-1)
    options = {
        "devices": RANKS,
        "accelerator": "cpu",
        "logger": False,
        "enable_progress_bar": False,
        "callbacks": [saving],
    }
    trainer = lightning.Trainer(max_epochs=EPOCHS, max_steps=STOP if phase == "first" else -1, **options)
    loaders = (
        Data() if kind == "datamodule" else prefetch.torch.Loader(config(data, workers=1, **CROP), offload=OFFLOAD)
    )
    trainer.fit(Model(), loaders, ckpt_path=output / f"step={STOP}.ckpt" if phase == "rest" else None)


def accelerate(data, output, phase):
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(
        cpu=True, dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True, data_seed=1)
    )
    train, val = accelerator.prepare(
        converted(data, shuffle=True), prefetch.torch.DataLoader(range(21), 2, num_workers=1)
    )
    assert type(train.base_dataloader) is type(val.base_dataloader) is prefetch.torch.DataLoader
    first, skipped = divmod(STOP, len(train)) if phase == "rest" else (0, 0)
    for epoch in range(first, EPOCHS):
        train.set_epoch(epoch)
        for images, _ in accelerator.skip_first_batches(train, skipped) if epoch == first else train:
            seen["train"].append(fingerprint(images))
            if phase == "first" and len(seen["train"]) == STOP:
                return
    gathered = [index for batch in val for index in accelerator.gather_for_metrics(batch).tolist()]
    seen["val"] = gathered[RANK::RANKS]


def hugging_face(data, output, phase, kind):
    import transformers

    from prefetch.integrations.transformers import StreamDataset, Trainer

    small = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic", num_labels=3)
    if kind == "detr":
        sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
        model = transformers.DetrForObjectDetection(
            transformers.DetrConfig(backbone_config=small, num_queries=5, num_labels=3, **sizes)
        )
    else:
        model = transformers.ResNetForImageClassification(small)
    model.register_forward_pre_hook(
        lambda module, _, inputs: seen["train"].extend([fingerprint(inputs["pixel_values"])] * module.training),
        with_kwargs=True,
    )

    class Stop(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            control.should_training_stop = phase == "first"

    def count(prediction):
        batches = prediction.label_ids if kind == "detr" else [prediction.label_ids]
        seen["val"] = list(range(sum(map(len, batches))))[RANK::RANKS]
        return {}

    arguments = transformers.TrainingArguments(
        output,
        max_steps=12,
        save_steps=STOP,
        per_device_train_batch_size=4 // RANKS,
        per_device_eval_batch_size=4,
        dataloader_num_workers=1,
        eval_do_concat_batches=kind != "detr",
        eval_use_gather_object=kind == "detr" and RANKS > 1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    dataset = StreamDataset(config(data, **CROP))
    trainer = Trainer(
        model,
        arguments,
        train_dataset=dataset,
        eval_dataset=dataset,
        compute_metrics=count,
        callbacks=[Stop()],
        offload=OFFLOAD,
    )
    trainer.train(str(output / f"checkpoint-{STOP}") if phase == "rest" else None)
    if phase == "whole":
        trainer.evaluate()


def main(name, data, output):
    """The three phases in one process, since importing a trainer takes longer than they do."""
    trainer, _, kind = name.partition(":")
    results = {}
    for phase in ("whole", "first", "rest"):
        seen.update(train=[], val=[])
        globals()[trainer](
            json.loads(data), Path(output, "whole" if phase == "whole" else "parts"), phase, *[kind] * bool(kind)
        )
        results[phase] = dict(seen)
    Path(output, f"{RANK}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
    leave_group()
