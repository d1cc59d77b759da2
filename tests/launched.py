"""Training scripts for real launchers: `python launched.py HOW CONFIG FOLDER`. Each process saves what it was given."""

import json
import os
import sys
from pathlib import Path

import prefetch
from tests.kit import leave_group


def save(folder, batches):
    indices = [index for batch in batches for index in batch.indices.tolist()]
    Path(folder, f"{os.getpid()}.json").write_text(json.dumps(indices))


def without_group(config, folder):
    save(folder, prefetch.Loader(config))


def in_group(rank, config, folder):
    import torch.distributed

    loader = config if isinstance(config, prefetch.Loader) else prefetch.Loader(config)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    save(folder, loader)
    torch.distributed.destroy_process_group()


def spawned(config, folder):
    import torch.multiprocessing

    torch.multiprocessing.spawn(in_group, (config, folder), 2)


def spawned_with_the_loader(config, folder):
    spawned(prefetch.Loader(config), folder)


def accelerated(config, folder):
    import accelerate

    loader = prefetch.Loader(config)
    save(folder, accelerate.Accelerator(cpu=True).prepare(loader))


def lightning(config, folder, strategy):
    from lightning import Trainer

    from prefetch.torch import Loader
    from tests.launched_model import Model

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, **options).fit(Model(folder), Loader(config))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    leave_group()
