"""Trains a small detector with DistributedDataParallel, scores it, and resumes from its checkpoint after a kill.

    prefetchd demo --keep shapes
    torchrun --nproc-per-node 2 examples/train_detector.py shapes/demo.yaml shapes/val.json

It needs torch and pycocotools.
"""

import argparse
import contextlib
import io
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor, nn
from torch.nn import functional

import prefetch
from prefetch.torch import Batch, Loader

STRIDE = 16


class Detector(nn.Module):
    """For each cell of a grid: how likely the centre of an object of each class is in it, and that object's box."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.AvgPool2d(2)]
        for before, after, stride in [(3, 16, 2), (16, 32, 2), (32, 48, 2), *[(48, 48, 1)] * 4]:
            layers += [nn.Conv2d(before, after, 3, stride, 1), nn.GroupNorm(4, after), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Conv2d(48, classes + 4, 1))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Logits, (N, classes, H, W), and xyxy boxes, (N, H, W, 4)."""
        output = self.layers(images)
        centres = cell_centres(output)
        reach = (output[:, -4:].permute(0, 2, 3, 1) + 3) * STRIDE
        return output[:, :-4] - 4, torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], dim=-1)


def cell_centres(grid: Tensor) -> Tensor:
    rows, columns = (torch.arange(side, device=grid.device) for side in grid.shape[-2:])
    return (torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1) + 0.5) * STRIDE


def loss_of(logits: Tensor, boxes: Tensor, batch: Batch) -> Tensor:
    heat, centres, box_loss = torch.zeros_like(logits), cell_centres(logits), 0 * boxes.sum()
    for i, target in enumerate(batch.targets):
        for box, label in zip(target["boxes"], target["labels"], strict=True):
            nearness = torch.exp(-((centres - (box[:2] + box[2:]) / 2) / STRIDE).square().sum(dim=-1) / 2)
            heat[i, label] = torch.maximum(heat[i, label], nearness)
            box_loss = box_loss + (nearness * (boxes[i] - box).abs().mean(dim=-1)).sum() / STRIDE
    return (functional.binary_cross_entropy_with_logits(logits, heat, reduction="sum") + box_loss) / len(batch)


def detections(logits: Tensor, boxes: Tensor) -> list[dict[str, Tensor]]:
    scores, labels = logits.sigmoid().max(dim=1)
    peaks = (scores == functional.max_pool2d(scores, 3, 1, 1)) & (scores > 0.01)
    return [{"boxes": boxes[i, at], "labels": labels[i, at], "scores": scores[i, at]} for i, at in enumerate(peaks)]


@torch.no_grad()
def ap50(model: nn.Module, loader: Loader, annotations: Path) -> float:
    own = []
    for batch in loader:
        if len(batch):  # the last step may leave a rank nothing
            own += prefetch.coco_results(batch, detections(*model(batch.images)), loader.category_ids)
    parts: list[Any] = [None] * loader.world_size
    distributed.all_gather_object(parts, own)
    results = [record for part in parts for record in part]
    if not results:
        return 0.0
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(annotations)
        judge = COCOeval(truth, truth.loadRes(results), "bbox")
        judge.evaluate()
        judge.accumulate()
        judge.summarize()
    return float(judge.stats[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", type=Path, help="with the streams train and val")
    parser.add_argument("annotations", type=Path, help="the COCO file of val")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--checkpoint", type=Path, default=Path("detector.pt"))
    options = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        torch.backends.cudnn.deterministic = True
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)

    with Loader(options.config, "train", device=device) as train, Loader(options.config, "val", device=device) as val:
        model = Detector(len(train.classes)).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=options.epochs * len(train))
        parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": train}
        if options.checkpoint.exists():
            for name, state in torch.load(options.checkpoint, map_location=device).items():
                parts[name].load_state_dict(state)
        train.check_ranks()
        parallel = nn.parallel.DistributedDataParallel(model)

        for epoch in range(train.epoch, options.epochs):
            for batch in train:
                optimizer.zero_grad()
                loss_of(*parallel(batch.images), batch).backward()
                optimizer.step()
                schedule.step()
                if train.rank == 0 and (batch.step % 10 == 9 or train.epoch > epoch):
                    unfinished = options.checkpoint.with_suffix(".part")
                    torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
                    unfinished.replace(options.checkpoint)
            score = ap50(model, val, options.annotations)
            if train.rank == 0:
                print(f"epoch {epoch}: AP50 {score:.3f}", flush=True)
    del parallel  # it would keep the group's threads, which can abort the process while Python ends
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
