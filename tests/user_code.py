"""Datasets and functions as users write them, some of them badly."""

import ctypes
import errno
import json
import os
import random
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from prefetch import Sample, Source, Transform


class Numbers:
    def __init__(self, count=40, size=20_000):
        self.count, self.size = count, size

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return np.full(self.size, index, np.float32), index


class Random(Numbers):
    def __getitem__(self, index):
        return random.random(), np.random.rand()


class Nested:
    num_samples = 10

    def get_sample(self, index):
        return index

    def collect_batch(self, samples):
        return {
            "large": [np.full((300, 100 + index), index, np.float32) for index in samples],
            "strided": np.arange(100_000).reshape(100, -1)[:, :: samples[0] + 1].T,
            "odd": [np.arange(5, dtype=">i4")[::-1], np.array(1.5), np.ones((2, 3), np.complex64, order="F")],
            "mixed": (samples, "é", 1.5, None, {"empty": np.zeros((0, 4))}),
        }


def in_a_sets_order():
    return [int(text) for text in set(map(str, range(8)))]


def split_by_torch():
    import torch

    return torch.randperm(8).tolist()


class Faulty(Numbers):
    """Sample 13 misbehaves, on its first `times` readings."""

    def __init__(self, fault, marks, times=1000):
        super().__init__()
        self.fault, self.marks, self.times = fault, Path(marks), times

    def __getitem__(self, index):
        if index == 13 and (seen := len(list(self.marks.glob("mark*")))) < self.times:
            (self.marks / f"mark{seen}").write_text(str(os.getpid()))
            getattr(self, self.fault)()
        return super().__getitem__(index)

    def segfault(self):
        ctypes.string_at(0)

    def exit(self):
        os._exit(3)

    def hang(self):
        os.read(os.pipe()[0], 1)

    def stop(self):
        os.kill(os.getpid(), signal.SIGSTOP)

    def bug(self):
        raise ZeroDivisionError("a bug of the user's")

    def io_error(self):
        raise OSError(errno.EIO, "Input/output error")

    def time_out(self):
        raise TimeoutError("the server is slow")

    def missing(self):
        raise FileNotFoundError(errno.ENOENT, "No such file")


class Leaky(Numbers):
    kept = ()

    def __getitem__(self, index):
        self.kept += (np.ones(2 << 20, np.uint8),)
        time.sleep(0.002)
        return super().__getitem__(index)


class Costly(Numbers):
    """Every `every`th sample takes `ms`, of sleep or of computing."""

    def __init__(self, ms, every=1, computes=False):
        super().__init__(count=4096, size=16)
        self.seconds, self.every, self.computes = ms / 1000, every, computes

    def __getitem__(self, index):
        if index % self.every == 0:
            end = time.process_time() + self.seconds
            while self.computes and time.process_time() < end:
                pass
            time.sleep(0 if self.computes else self.seconds)
        return super().__getitem__(index)


def _count(log, index):
    with open(log, "a") as file:
        file.write(f"{index}\n")


class Counted(Numbers):
    def __init__(self, log, count=40):
        super().__init__(count)
        self.log = log

    def __getitem__(self, index):
        _count(self.log, index)
        return super().__getitem__(index)


class Gated(Counted):
    """Sample `at` waits until the file `gate` exists."""

    def __init__(self, log, gate, at):
        super().__init__(log, count=200)
        self.gate, self.at = gate, at

    def __getitem__(self, index):
        while index == self.at and not os.path.exists(self.gate):
            time.sleep(0.01)
        return super().__getitem__(index)


class Flipping(Numbers):
    def __getitem__(self, index):
        return np.arange(4)[:: -1 if random.random() < 0.3 else 1]


class WithItsOwnGenerator(Numbers):
    def __getitem__(self, index):
        return np.random.default_rng().random(4)


def first(samples):
    return samples[0]


def expensive(image, target, log):
    _count(log, target["index"])
    return 255 - image, target | {"rows": image[: 1 + target["index"]].copy(), "mean": image.mean(axis=0)}


def noisy(image, target):
    return image // 2 + np.random.randint(0, 100, image.shape, np.uint8), target


def returns_floats(image, target):
    return image / 255, target


def forgets_labels(image, target):
    return image, target | {"boxes": target["boxes"][:0]}


class Described:
    """The samples of a COCO file, with a label and a map. `form` is how it gives their images."""

    def __init__(self, images, annotations, form="path"):
        content = json.loads(Path(annotations).read_text())
        self.folder, self.images, self.annotations, self.form = (
            Path(images),
            content["images"],
            content["annotations"],
            form,
        )
        self.categories = sorted(category["id"] for category in content["categories"])

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        own, path = (
            [one for one in self.annotations if one["image_id"] == image["id"]],
            self.folder / image["file_name"],
        )
        forms = {
            "path": Path,
            "bytes": Path.read_bytes,
            "pillow": Image.open,
            "array": lambda at: np.asarray(Image.open(at)),
        }
        return Sample(
            forms[self.form](path),
            label=index % 5,
            boxes=[[x, y, x + width, y + height] for x, y, width, height in (one["bbox"] for one in own)],
            labels=[self.categories.index(one["category_id"]) for one in own],
            masks=[one["segmentation"] for one in own],
            maps={"rows": np.indices(Image.open(path).size[::-1])[0] // 40},
            extras={"objects": len(own)},
            name=image["file_name"],
            id=image["id"],
        )


@dataclass
class Listed(Source):
    path: Path
    every: int = 1

    def samples(self):
        return (Sample(file, file.parent.name) for file in sorted(self.path.glob("*/*.jpg"))[:: self.every])


@dataclass
class Half(Transform):
    """The left or the right half, by chance."""

    right: float = 0.5

    def place(self, geometry, draws):
        size = geometry.size // (2, 1)
        return geometry.window(size * (1, 0) * (draws.uniform(1) < self.right), size)


def relabels(image, target):
    return image, target | {"label": target["label"] + 10}


def adds_red(image, target, as_map):
    (target["maps"] if as_map else target)["red"] = image[..., 0]
    return image, target


def drops(image, target, key):
    return image, {name: value for name, value in target.items() if name != key}
