"""`classify` from tars and Parquet, on local disk and on S3."""

import itertools
import json
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.classify import classify_stream
from benchmarks.contenders import Batches, dataloader, prefetchd
from benchmarks.data import DEVIATION, MEAN, coco_photos, shuffled_batches
from benchmarks.race import WORKERS, Referee
from benchmarks.report import standings
from tests.object_server import MINIO, object_storage
from tests.packed import parquet, shards

_BATCH, _SHARD = 32, 200
_BUDGET_GB = 0.25  # of local disk for each loader, so that all keep downloading


def _rows(copies: int) -> list[tuple[str, int, bytes]]:
    photos = [Path(photo.path).read_bytes() for photo in coco_photos()]
    return [(f"{number:06}.jpg", number % 10, data) for number, data in enumerate(photos * copies)]


def _finish() -> Any:
    """From a JPEG's bytes to the sample, in the quickest way that torchvision has."""
    import torch
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    floats = v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, DEVIATION, inplace=True)
    chain = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), *floats])
    return lambda data: chain(decode_image(torch.frombuffer(bytearray(data), dtype=torch.uint8), mode="RGB"))


def _webdataset(pattern: str) -> Batches:
    import webdataset

    # The server cuts a download that stalls while the others run.
    samples = webdataset.WebDataset(pattern, resampled=True, shardshuffle=False, handler=webdataset.ignore_and_continue)
    return dataloader(samples.shuffle(400).to_tuple("jpg", "cls").map_tuple(_finish(), int), None, batch_size=_BATCH)


def _datasets(file: str, cache: str) -> Batches:
    """Converted to Arrow and mapped, which is its best case."""
    import datasets

    finish, rows = _finish(), datasets.Dataset.from_parquet(file, cache_dir=cache)
    rows.set_transform(lambda some: {0: [finish(one["bytes"]) for one in some["image"]], 1: some["label"]})
    return dataloader(rows, shuffled_batches(len(rows), _BATCH))


def _litdata(url: str, cache: str) -> Batches:
    import litdata
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # or its quickest client refuses a server without TLS
    finish = _finish()
    samples = litdata.StreamingDataset(
        url,
        cache,
        shuffle=True,
        max_cache_size=int(_BUDGET_GB * 1e9),
        transform=lambda one: (finish(one["image"]), one["label"]),
    )
    loader = litdata.StreamingDataLoader(samples, batch_size=_BATCH, num_workers=WORKERS, persistent_workers=True)
    for _ in itertools.count():
        for images, _ in loader:
            yield images


def _for_litdata(folder: Path, rows: list[tuple[str, int, bytes]]) -> None:
    from litdata.streaming.cache import Cache

    folder.mkdir(parents=True)
    writer = Cache(str(folder), chunk_size=_SHARD)
    for number, (_, label, data) in enumerate(rows):
        writer[number] = {"image": data, "label": label}
    writer.done()
    writer.merge()


def _quiet() -> None:
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", LITDATA_DISABLE_VERSION_CHECK="1")


def packed(referee: Referee, folder: Path) -> None:
    """The work of `classify` from loose files, from tars and from Parquet."""
    _quiet()
    rows, loose = _rows(8), classify_stream(folder)
    tars, table = shards(folder / "tars", rows, _SHARD), parquet(folder / "a.parquet", rows, 100)
    rates = referee.race(
        {
            "loose files": partial(prefetchd, loose),
            "tars": partial(prefetchd, loose | {"source": tars}),
            "Parquet": partial(prefetchd, loose | {"source": table}),
            "webdataset": partial(_webdataset, tars["path"]),
            "datasets": partial(_datasets, table["path"], str(folder / "datasets")),
        }
    )
    for ours, peer in (("tars", "webdataset"), ("Parquet", "datasets")):
        standings({name: rates[name] for name in (ours, peer, "loose files")}, {"loose files": 0.95, peer: 1.5}, ours)


def _with_a_folder_of_its_own(folder: Path, stream: dict[str, Any]) -> Batches:
    os.environ.update(PREFETCH_CACHE_DIR=str(folder), PREFETCH_UNPACK_GB=str(_BUDGET_GB))
    return prefetchd(stream)


def s3(referee: Referee, folder: Path) -> None:
    """The same on 1 GB in MinIO, with 50 ms of latency. The server and the proxy share the loaders' cores."""
    if not MINIO:
        print("Skipped: MinIO's server, `minio`, is not on the path.\n")
        return
    _quiet()
    rows, stream = _rows(64), classify_stream(folder)
    tars = shards(folder / "set/tars", rows, _SHARD)
    for first in range(0, len(rows), 4 * _SHARD):
        table = parquet(folder / f"set/tables/{first:05}.parquet", rows[first : first + 4 * _SHARD], _SHARD)
    _for_litdata(folder / "set/litdata", rows)
    with object_storage(folder / "minio") as storage:
        url = storage.upload(folder / "set", "set")
        public = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::data/*"}
        storage.client.call_s3(
            "put_bucket_policy", Bucket="data", Policy=json.dumps({"Version": "2012-10-17", "Statement": [public]})
        )
        os.environ.update(storage.variables)
        storage.proxy.latency, window = 0.05, {"order": {"type": "shuffle", "window": 2}}
        ours = {
            "tars, window": stream | window | {"source": tars | {"path": f"{url}/tars"}},
            "Parquet, window": stream | window | {"source": table | {"path": f"{url}/tables"}},
            "tars, full shuffle": stream | {"source": tars | {"path": f"{url}/tars"}},
        }
        over_http = tars["path"].replace(str(folder), f"{storage.variables['AWS_ENDPOINT_URL']}/data")
        contenders = {name: partial(_with_a_folder_of_its_own, folder / name, one) for name, one in ours.items()} | {
            "local tars": partial(prefetchd, stream | {"source": tars}),
            "webdataset": partial(_webdataset, over_http),
            "LitData": partial(_litdata, f"{url}/litdata", str(folder / "litdata")),
        }
        # Long rounds, so that what a loader downloads while the others run counts for little.
        rates = replace(referee, rounds=min(referee.rounds, 5), seconds=6).race(contenders)
    for name in ours:
        peers = {"local tars": 0.8, "webdataset": 1, "LitData": 1}
        standings({one: rates[one] for one in (name, *peers)}, peers, name)
