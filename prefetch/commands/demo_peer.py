"""The demo's work as it is usually written for PyTorch's DataLoader."""

import json
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

_MEAN, _DEVIATION = (
    torch.tensor(values).view(3, 1, 1) * 255 for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
)


class _Shapes(torch.utils.data.Dataset[Any]):
    def __init__(self, folder: Path) -> None:
        content = json.loads((folder / "train.json").read_text())
        self.files, self.boxes = (
            [folder / "train" / image["file_name"] for image in content["images"]],
            defaultdict(list),
        )
        for one in content["annotations"]:
            self.boxes[one["image_id"]].append(one["bbox"])

    def __getitem__(self, index: int) -> tuple[torch.Tensor, Any]:
        image = Image.open(self.files[index]).convert("RGB")
        scale = random.choice([320, 352, 384]) / min(image.size)
        image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BILINEAR)
        boxes = np.array(self.boxes[index]) * scale
        if random.random() < 0.5:
            image, boxes[:, 0] = ImageOps.mirror(image), image.width - boxes[:, 0] - boxes[:, 2]
        planes = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
        return planes.float().sub_(_MEAN).div_(_DEVIATION), boxes


def _padded(samples: list[Any]) -> tuple[torch.Tensor, list[Any]]:
    height, width = (-(-max(image.shape[axis] for image, _ in samples) // 32) * 32 for axis in (1, 2))
    images = torch.zeros(len(samples), 3, height, width)
    for out, (image, _) in zip(images, samples, strict=True):
        out[:, : image.shape[1], : image.shape[2]] = image
    return images, [boxes for _, boxes in samples]


def batches_of_pytorch(folder: Path, workers: int) -> Iterator[torch.Tensor]:
    """Endless, and grouped by aspect as ours are."""
    dataset, groups = _Shapes(folder), defaultdict[bool, list[int]](list)
    for index, file in enumerate(dataset.files):
        with Image.open(file) as image:
            groups[image.height > image.width].append(index)
    batches = iter(lambda: random.sample(groups[random.randrange(len(dataset.files)) < len(groups[True])], 8), None)
    for images, _ in torch.utils.data.DataLoader(
        dataset, batch_sampler=batches, num_workers=workers, collate_fn=_padded
    ):
        yield images
