"""One of two ranks of Ultralytics' DDP, on CPUs. It writes down what it has seen.

Ultralytics starts ranks only on GPUs. So torchrun starts these, and gloo takes the place of NCCL. All else is its own.
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

from prefetch.integrations.ultralytics import DetectionTrainer, SegmentationTrainer
from tests.kit import fingerprint, leave_group


class OnTheCpu(DistributedDataParallel):
    def __init__(self, model, device_ids, **options):
        super().__init__(model, **options)


def main(model, data, output, phase):
    seen = {"pixels": [], "names": [], "most_objects": [], "validated": 0}

    class Trainer(SegmentationTrainer if "seg" in model else DetectionTrainer):
        def _setup_ddp(self):
            torch.distributed.init_process_group("gloo")

        def preprocess_batch(self, batch):
            if phase == "first" and self.epoch == 1:
                torch.distributed.barrier()
                raise KeyboardInterrupt
            seen["pixels"].append(fingerprint(batch["img"]))
            seen["names"].append(batch["im_file"])
            seen["most_objects"].append(int(batch["batch_idx"].long().bincount().max()))
            return super().preprocess_batch(batch)

        def final_eval(self):
            """It would choose a GPU by the rank."""

    torch.nn.parallel.DistributedDataParallel = OnTheCpu
    folder = Path(output, "whole" if phase == "whole" else "parts")
    settings = {"model": model, "data": data, "epochs": 3, "close_mosaic": 1, "imgsz": 64, "batch": 8, "device": "cpu"}
    settings |= {"plots": False, "amp": False, "save_dir": str(folder)}
    last = str(folder / "weights/last.pt")
    trainer = Trainer(overrides=settings | ({"model": last, "resume": last} if phase == "rest" else {}))
    trainer.world_size, trainer.args.workers = 2, 1
    with suppress(KeyboardInterrupt):
        trainer.train()
    loaders = trainer.train_loader, trainer.test_loader
    seen |= {
        "loaders": [type(loader).__module__.partition(".")[0] for loader in loaders],
        "weights": fingerprint([weights.detach() for weights in trainer.model.parameters()]),
        "validated": trainer.validator.seen,
    }
    Path(output, f"{phase}{os.environ['RANK']}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
    leave_group()
