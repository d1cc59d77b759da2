"""A classifier in Lightning, on any number of devices. Its checkpoints hold the Loader's position.

python examples/with_lightning.py CONFIG [DEVICES [CHECKPOINT]]
"""

import sys

import lightning
import torch
from torch import nn

from prefetch.torch import Batch, Loader


class Classifier(lightning.LightningModule):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(256, classes)
        )

    def training_step(self, batch: Batch) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(batch.images), batch.labels)

    def validation_step(self, batch: Batch) -> None:
        right = self.layers(batch.images).argmax(dim=1) == batch.labels
        self.log("accuracy", right.float().mean(), batch_size=len(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 0.01)


def main(config: str, devices: str = "1", checkpoint: str | None = None) -> None:
    trainer = lightning.Trainer(max_epochs=5, devices=int(devices), logger=False, enable_progress_bar=False)
    train, val = Loader(config, "train"), Loader(config, "val")
    trainer.fit(Classifier(len(train.classes)), train, val, ckpt_path=checkpoint)
    if trainer.is_global_zero:
        print(f"accuracy {trainer.callback_metrics['accuracy']:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
