"""One of two ranks that validate under another project's trainer. It writes down each mean, and the samples it saw.

Sample n is an image whose pixels are all n * n.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch

from prefetch.torch import Loader
from tests.kit import config, leave_group, npz

RANK = int(os.environ.get("RANK", 0))
# Samples, and the size of a step. The last two cannot give each rank a sample in each step.
CASES = [(15, 4), (9, 8), (11, 8), (13, 8), (9, 2), (1, 8)]


def settings(folder, samples, batch_size):
    images = np.tile(np.arange(samples, dtype=np.uint8)[:, None, None, None] ** 2, (1, 2, 2, 3))
    source = npz(folder, images, f"{RANK}-{samples}", labels=np.arange(samples))
    return config(source, batch_size, output={"dtype": "uint8"})


def losses_of(images):
    return images.float().flatten(1).mean(dim=1)


def lightning(stream, folder):
    import lightning

    steps = []

    class Model(lightning.LightningModule):
        def validation_step(self, batch):
            steps.append(batch.indices.tolist())
            self.log("val_loss", losses_of(batch.images).mean(), sync_dist=True)
            self.log("size", float(len(batch)), on_step=True, sync_dist=True)  # a rank that skipped a step would hang

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(devices=2, accelerator="cpu", default_root_dir=folder, **quiet)
    return trainer.validate(Model(), Loader(stream), verbose=False)[0]["val_loss"], steps


def accelerate(stream, folder):
    from accelerate import Accelerator

    accelerator, losses, steps = Accelerator(cpu=True), [], []
    loader = accelerator.prepare(Loader(stream))
    if accelerator.is_main_process:
        next(iter(loader))
    assert accelerator.gather(torch.tensor([RANK])).tolist() == [0, 1]
    for batch in loader:
        steps.append(batch.indices.tolist())
        losses.append(accelerator.gather_for_metrics({"loss": losses_of(batch.images)})["loss"])
    return torch.cat(losses).mean().item(), steps


def transformers(stream, folder):
    from transformers import TrainingArguments

    from prefetch.integrations.transformers import StreamDataset, Trainer

    class Model(torch.nn.Linear):
        def forward(self, pixel_values, labels):
            return {"loss": losses_of(pixel_values).mean(), "logits": labels.float()}

    size = stream["streams"]["train"]["batch_size"] // 2
    arguments = TrainingArguments(folder, per_device_eval_batch_size=size, use_cpu=True, report_to=[])
    result = Trainer(Model(1, 1), arguments).predict(StreamDataset(stream), metric_key_prefix="val")
    return result.metrics["val_loss"], [result.label_ids.tolist()[RANK::2]]


if __name__ == "__main__":
    validate, folder = globals()[sys.argv[1]], Path(sys.argv[2])
    results = [validate(settings(folder, *case), folder) for case in CASES]
    (folder / f"{RANK}.json").write_text(json.dumps(results))
    leave_group()
