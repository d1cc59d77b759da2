"""Every source, transform and order keeps the same promises. A new one gets them by a row in `streams`."""

import gzip
import json
import re
import struct
from collections import Counter
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image

from prefetch import Loader, orders, sources, transforms
from tests.kit import (
    PREFETCHD,
    cli,
    cli_json,
    config,
    each_sample,
    free_port,
    noise,
    npz,
    python_source,
    python_transform,
    saved,
    take,
    undisturbed,
    wait_for,
    write,
)
from tests.packed import listed, parquet, shards, tar
from tests.test_exports import xml
from tests.videos import class_folders

STEPS = 5
SHUFFLE = {"type": "shuffle"}


def chain(*kinds, **keyed):
    return [*({"type": kind} for kind in kinds), *({"type": kind, **keys} for kind, keys in keyed.items())]


def view(count, size, *kinds):
    return {"count": count, "transforms": chain(random_resized_crop={"size": size}) + chain(*kinds)}


@pytest.fixture(scope="module")
def streams(photos, mapped, shapes, tmp_path_factory):
    folder, stems = tmp_path_factory.mktemp("promises"), "abcdefghi"
    write(folder, {f"images/{stem}.jpg": None for stem in stems} | {"data.yaml": "{train: images, names: [cat]}"})
    write(folder, {f"labels/{stem}.txt": f"0 .5 .5 .{n + 1} .2" for n, stem in enumerate(stems)})
    write(folder, {f"Annotations/{stem}.xml": xml([n, 9, 60, 70]) for n, stem in enumerate(stems)})
    write(folder, {"list.txt": "".join(f"images/{stem}.jpg {n % 4}\n" for n, stem in enumerate(stems))})
    write(
        folder, {f"labelTxt/{stem}.txt": f"{20 + n} 10 90 40 80 65 {10 + n} 35 ship 0" for n, stem in enumerate(stems)}
    )
    with h5py.File(folder / "a.h5", "w") as file:
        file["images"], file["labels"] = noise(14, 16, 16, 3), np.arange(14) % 4
    (folder / "mnist.gz").write_bytes(
        gzip.compress(struct.pack(">4I", 0x803, 10, 28, 28) + noise(10, 28, 28).tobytes())
    )
    (folder / "cifar").mkdir()
    (folder / "cifar/test_batch.bin").write_bytes((noise(10, 3073) % 10).tobytes())
    (folder / "bands").mkdir()
    for number, stem in enumerate(stems):
        bands = np.tile(np.linspace(0, 900, 80 * 70, dtype=np.float32).reshape(80, 70, 1), 5) + noise(80, 70, 5) / 9
        bands[number, :9] = np.nan
        tifffile.imwrite(
            folder / f"bands/{stem}.tif", bands, photometric="minisblack", planarconfig="contig", compression="zlib"
        )
    masks = shapes | {"targets": ["boxes", "masks"]}
    described = python_source("Described", images=shapes["images"], annotations=shapes["annotations"])
    small = npz(folder, noise(24, 16, 16, 3), labels=np.arange(24) % 4)
    jitter = {"contrast": 0.4, "hue": 0.1}
    tars, table = (
        shards(folder / "tars", listed(photos["path"]), 5),
        parquet(folder / "a.parquet", listed(photos["path"]), 4),
    )
    (folder / "tiffs").mkdir()
    for stem, pixels in zip(stems, noise(len(stems), 80, 100, 3), strict=True):
        tifffile.imwrite(folder / f"tiffs/{stem}.tif", pixels, tile=(32, 32), compression="zlib")
    members = {f"{n}.jpg": data for n, (_, _, data) in enumerate(listed(photos["path"]))}
    map_files = sorted(Path(mapped["maps"]["mask"]["path"]).glob("*/*"))
    members |= {f"{n}.seg.png": file.read_bytes() for n, file in enumerate(map_files)}
    with_maps = tar(folder / "maps.tar", members) | {"maps": {"mask": {"column": "seg.png"}}}
    videos = class_folders(folder / "videos")
    rows = {
        "tar": (tars, SHUFFLE | {"window": 2}, chain("flip")),
        "table": (table | {"part": [0.2, 1]}, {"type": "weighted", "weights": {"a": 2}}, chain("mixup")),
        "mix": (
            {"type": "mix", "sources": {"loose": photos, "packed": tars}},
            {"type": "weighted", "by": "source"},
            chain(resize={"size": 48}, materialize={}, flip={}),
        ),
        "maps": (mapped, SHUFFLE, chain("flip", scale_jitter={"size": 80}, color_jitter=jitter, erase={})),
        "cached_maps": (mapped, SHUFFLE, chain(letterbox={"size": 64}, materialize={}, mosaic={"size": 72})),
        "coco": (
            masks,
            {"type": "repeat_factor"},
            chain(random_resized_crop={"size": 64}, filter_boxes={"min_size": 3}),
        ),
        "voc": ({"type": "voc", "path": str(folder)}, {"type": "sequential"}, chain(center_crop={"size": 90})),
        "yolo": (
            {"type": "yolo", "path": str(folder)},
            SHUFFLE,
            chain(one_of={"choices": [chain(mosaic={"size": 64}), []]}),
        ),
        "dota": (
            {"type": "dota", "images": str(folder / "images"), "annotations": str(folder / "labelTxt")},
            SHUFFLE,
            chain(mosaic={"size": 64, "degrees": 20}, flip={}),
        ),
        "tiles": (mapped | {"tiles": {"size": 64}, "part": [0, 0.5]}, SHUFFLE, chain("flip")),
        "tiff_tiles": (
            {"type": "dota", "images": str(folder / "tiffs"), "annotations": str(folder / "labelTxt")}
            | {"tiles": {"size": 48}, "keep_empty": False},
            SHUFFLE,
            chain(mosaic={"size": 64}),
        ),
        "map_column": (with_maps, SHUFFLE, chain("flip")),
        "list": (
            {"type": "list", "path": str(folder / "list.txt")},
            SHUFFLE,
            [python_transform("noisy") | {"chance": 0.5}],
        ),
        "hdf5": (
            {"type": "hdf5", "path": str(folder / "a.h5"), "labels": "labels"},
            {"type": "identity", "instances": 2},
            [],
        ),
        "npz": (small, {"type": "pairs"}, chain(random_crop={"size": 16, "padding": 2})),
        "triplets": (small, {"type": "triplets"}, []),
        "mnist": (
            {"type": "mnist", "images": str(folder / "mnist.gz")},
            SHUFFLE,
            chain(resize={"short_edge": [20, 70]}),
        ),
        "cifar": ({"type": "cifar", "path": str(folder / "cifar"), "split": "test"}, SHUFFLE, chain("flip")),
        "samples": (
            described,
            SHUFFLE | {"group_by_aspect": True},
            chain(mosaic={"size": 64, "interpolation": "antialias"}),
        ),
        "cached_samples": (described, SHUFFLE, chain(resize={"short_edge": 48}, materialize={}, flip={})),
        "classification": (
            mapped,
            SHUFFLE | {"repeats": 3},
            chain("rand_augment", "trivial_augment", "erase", one_of={"choices": [chain("mixup"), chain("cutmix")]}),
        ),
        "ssd": (
            masks,
            SHUFFLE,
            chain("shuffle_channels", "zoom_out", "iou_crop", resize={"short_edge": [48, 64], "per": "step"}),
        ),
        "recent": (masks, SHUFFLE, chain(mosaic={"size": 64, "recent": 12, "degrees": 9}, copy_paste={"chance": 0.7})),
        "turned": (
            shapes,
            SHUFFLE,
            chain(
                "rotate90", resize={"size": 48, "interpolation": "cubic"}, pad={"padding": 3}, affine={"degrees": 30}
            ),
        ),
        "views": (
            mapped,
            SHUFFLE,
            chain("flip"),
            {"big": view(2, 72, "blur", "solarize"), "small": view(3, 24, "grayscale")},
        ),
        "deep": (
            {"type": "folder", "path": str(folder / "bands"), "value_range": [0, 1000]},
            SHUFFLE,
            chain(mosaic={"size": 72, "recent": 6}, color_jitter={"contrast": 0.1}, flip={}, mixup={"chance": 0.5}),
        ),
        "clips": (
            videos | {"video": {"frames": 3, "stride": 4}},
            SHUFFLE,
            chain("flip", "mixup", color_jitter=jitter),
            {"big": view(1, 72), "small": view(2, 24)},
        ),
        "every_frame": (videos | {"video": {"frames": 1, "stride": 2, "start": "all"}}, {"type": "sequential"}, []),
        "subclasses": (
            {"type": "tests.user_code:Listed", "path": photos["path"]},
            SHUFFLE,
            chain("tests.user_code:Half"),
        ),
    }
    return {
        name: {
            "source": source,
            "batch_size": 8,
            "order": order,
            "transforms": steps,
            "tail": "wrap",
            "views": dict(*views),
            "output": {"channels": [4, 2, 1, 0]} if name == "deep" else {},
        }
        for name, (source, order, steps, *views) in rows.items()
    }


NAMES = [
    "tar", "table", "mix",
    "maps", "cached_maps", "coco", "voc", "yolo", "dota", "tiles", "tiff_tiles", "map_column",
    "list", "hdf5", "npz", "triplets", "mnist", "cifar",
    "samples", "cached_samples", "classification", "ssd", "recent", "turned", "views", "deep",
    "clips", "every_frame", "subclasses",
]  # fmt: skip
HEAVY = [
    "clips",
    "every_frame",
    "cached_maps",
    "samples",
    "cached_samples",
    "classification",
    "recent",
    "views",
    "deep",
]
HEAVY += ["dota", "tiles", "tiff_tiles", "map_column"]


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.slow] * (name in HEAVY)) for name in NAMES])
def settings(request, streams):
    return {"runtime": {"workers": 0}, "streams": {"train": streams[request.param]}}


def test_every_type_has_a_row(streams):
    used = set(re.findall(r'"type": "(\w+)"', json.dumps(streams)))
    assert {
        getattr(kind, name).__struct_config__.tag for kind in (sources, transforms, orders) for name in kind.__all__
    } <= used
    assert list(streams) == NAMES


def test_any_number_of_ranks_gives_the_same_samples(settings):
    def samples(ranks):
        steps = zip(*(Loader(settings, rank=rank, world_size=ranks).steps(3) for rank in range(ranks)), strict=True)
        return each_sample(batch for step in steps for batch in step)

    order = settings["streams"]["train"]["order"]["type"]
    if order in ("pairs", "triplets"):
        pytest.skip("this order is made for each rank's shard")
    assert samples(1) == samples(2) == samples(4 if order == "identity" else 8)


def test_a_checkpoint_resumes_at_every_step(settings):
    loader = Loader(settings)
    states, batches = zip(*((json.dumps(loader.state_dict()), *take(loader, 1)) for _ in range(STEPS)), strict=True)
    for state, batch in zip(states, batches, strict=True):
        (resumed := Loader(settings)).load_state_dict(json.loads(state))
        assert take(resumed, 1) == [batch]


@pytest.mark.slow
def test_threads_change_no_byte(settings):
    with Loader(settings | {"runtime": {"workers": 2, "backend": "threads"}}) as loader:
        assert take(loader, STEPS) == undisturbed(settings, STEPS)


def test_a_cache_changes_no_byte_and_then_serves_everything(settings, tmp_path):
    cached = settings | {"streams": {"train": settings["streams"]["train"] | {"cache": {"path": str(tmp_path)}}}}
    for _ in range(2):
        loader = Loader(cached)
        assert take(loader, STEPS) == undisturbed(settings, STEPS)
    figures = loader.stats()["streams"]["train"]
    assert figures["cache_hits"] and not figures["cache_misses"]


def test_the_picture_cache_changes_no_byte(settings):
    with Loader(settings | {"runtime": {"workers": 0, "picture_cache_gb": 1}}) as loader:
        start, expected = loader.state_dict(), undisturbed(settings, STEPS)
        assert take(loader, STEPS) == expected
        decodes = loader.stats()["streams"]["train"]["decodes"]
        loader.load_state_dict(start)
        assert take(loader, STEPS) == expected
        assert loader.stats()["streams"]["train"]["decodes"] == decodes


@pytest.mark.slow
def test_preview_draws_the_batch_that_a_loader_gives(settings, tmp_path):
    arguments = "--epoch", 1, "--rank", 1, "--world-size", 2, "--out", tmp_path / "p.png"
    assert cli("preview", saved(settings, tmp_path), *arguments).code == 0
    (loader := Loader(settings, rank=1, world_size=2)).set_epoch(1)
    (batch,), sheet = loader.steps(1), np.asarray(Image.open(tmp_path / "p.png"))
    assert np.array_equal(sheet, batch.show())
    # The first image is the top left tile, which is a white margin away from the corner.
    bare = replace(batch, maps={}, targets=[{}] * len(batch), views={})
    tile = np.asarray(bare.show(), float)[6:, 6:]
    assert np.array_equal(bare.show(), sheet) != bool(batch.maps or any(batch.targets) or batch.views)
    width = (tile[:50] == 255).all(axis=(0, 2)).argmax()
    first = np.concatenate(batch.images[0], axis=2) if batch.images.ndim == 5 else batch.images[0]  # a clip's strip
    image = Image.fromarray(np.nan_to_num(first[:3]).transpose(1, 2, 0).round().astype(np.uint8))
    expected = np.asarray(image.resize((width, width * image.height // image.width), Image.NEAREST))
    assert np.corrcoef(tile[: len(expected), :width].ravel(), expected.ravel())[0, 1] > 0.9


@pytest.mark.slow
def test_check_passes_and_counts_what_a_loader_gives(settings, tmp_path):
    found = cli_json("check", saved(settings, tmp_path))["train"]
    stream = settings["streams"]["train"]
    with Loader(config(stream["source"], 1000, output=stream["output"])) as loader:
        (batch,) = loader
    labels = np.concatenate([one["labels"] for one in batch.targets]) if any(batch.targets) else batch.labels
    names = dict(enumerate(loader.classes))
    expected = Counter(str(names.get(label, label)) for label in ([] if labels is None else labels.tolist()))
    assert (found["samples"], found["errors"]) == (len(batch), {})
    assert {name: count for name, count in found["classes"].items() if count} == expected


@pytest.mark.slow
def test_local_and_remote_workers_change_no_byte(streams, spawn, tmp_path):
    assert cli("keys", tmp_path / "keys").code == 0
    remote = {"listen": f"127.0.0.1:{free_port()}", "keys": str(tmp_path / "keys")}
    objects = streams["maps"] | {"transforms": [lambda image: 255 - image, transforms.Flip()]}
    settings = {
        "runtime": {"workers": 1, "remote": remote},
        "reference": None,
        "streams": streams | {"objects": objects},
    }
    first = Loader(settings)
    spawn(*PREFETCHD, "worker", remote["listen"], "--keys", remote["keys"], "--workers", 1)

    def remote_shards():
        return sum(worker["shards"] for worker in first.stats()["workers"] if worker["kind"] == "remote")

    wait_for(lambda: len(first.stats()["workers"]) == 2, 60)
    for name in settings["streams"]:
        with Loader(settings, name) as loader:
            before, seen = remote_shards(), take(loader, STEPS)
            while remote_shards() < before + 2:
                seen += take(loader, 1)
        assert seen == undisturbed(settings, len(seen), name), name
    assert not first.stats()["remote_trouble"]
