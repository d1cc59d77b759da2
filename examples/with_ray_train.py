"""A classifier under Ray Train. Each node starts a daemon of its own, so the config and the data must be on all.

python examples/with_ray_train.py CONFIG [WORKERS]
"""

import os
import sys

import ray.train
import ray.train.torch
from torch import cuda, nn, optim

from prefetch.torch import Loader


def train(options: dict[str, str]) -> None:
    # Ray Train sets RANK and WORLD_SIZE, as torchrun does.
    with Loader(options["config"], "train", device=ray.train.torch.get_device()) as loader:
        loader.check_ranks()
        layers = [nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten()]
        model = ray.train.torch.prepare_model(nn.Sequential(*layers, nn.Linear(256, len(loader.classes))))
        optimizer = optim.AdamW(model.parameters(), 0.01)
        for _ in range(5):
            right = seen = 0
            for batch in loader:
                logits = model(batch.images)
                optimizer.zero_grad()
                nn.functional.cross_entropy(logits, batch.labels).backward()
                optimizer.step()
                right, seen = right + int((logits.argmax(dim=1) == batch.labels).sum()), seen + len(batch)
        print(f"rank {loader.rank} of {loader.world_size}: {seen} images an epoch, accuracy {right / seen:.3f}")


def main(config: str, workers: str = "2") -> None:
    scaling = ray.train.ScalingConfig(num_workers=int(workers), use_gpu=cuda.is_available())
    options = {"config": os.path.abspath(config)}
    ray.train.torch.TorchTrainer(train, train_loop_config=options, scaling_config=scaling).fit()


if __name__ == "__main__":
    main(*sys.argv[1:])
