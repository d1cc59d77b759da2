import lightning
import torch

from tests.launched import save


class Model(lightning.LightningModule):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.layer, self.batches = folder, torch.nn.Linear(1, 1), []

    def training_step(self, batch):
        self.batches.append(batch)
        return self.layer(batch.images.mean().view(1)).sum()

    def on_train_end(self):
        save(self.folder, self.batches)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)
