"""The demo's dataset in YOLO's form."""

import json

import numpy as np
from PIL import Image


def as_yolo(demo, folder, most=1000):
    """Gives the data.yaml."""
    for split in ("train", "val"):
        content = json.loads((demo / f"{split}.json").read_text())
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for image in content["images"][:most]:
            file = folder / "images" / split / image["file_name"]
            file.write_bytes((demo / split / image["file_name"]).read_bytes())
            own = [one for one in content["annotations"] if one["image_id"] == image["id"]]
            rows = [
                [one["category_id"] - 1, *(np.reshape(one["segmentation"], (-1, 2)) / Image.open(file).size).flat]
                for one in own
            ]
            (folder / "labels" / split / f"{file.stem}.txt").write_text(
                "\n".join(" ".join(map(str, row)) for row in rows)
            )
    description = {
        "path": str(folder),
        "train": "images/train",
        "val": "images/val",
        "names": ["triangle", "square", "disc"],
    }
    (folder / "data.yaml").write_text(json.dumps(description))
    return str(folder / "data.yaml")
