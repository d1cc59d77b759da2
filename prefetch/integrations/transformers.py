"""Hugging Face's Trainer with our loaders. It needs `transformers` and `accelerate`."""

from functools import partial
from typing import Any

import torch
import transformers

from prefetch.config.loading import ConfigLike, load_config
from prefetch.ipc.serialize import Memory
from prefetch.shard.unfinished import Offload
from prefetch.torch.batch import Batch
from prefetch.torch.conversion.converter import convert, rebuilt
from prefetch.torch.conversion.fast_path import BatchMaker
from prefetch.torch.dataloader import Collate
from prefetch.torch.offload.finisher import OnDevice
from prefetch.torch.offload.painting import Finish

__all__ = ["StreamDataset", "Trainer"]


class StreamDataset(torch.utils.data.Dataset[Any]):
    """A stream as a Trainer's dataset. The Trainer, and not the config, sets the batch size and the order."""

    def __init__(self, config: ConfigLike, stream: str | None = None) -> None:
        loaded = load_config(config)
        self._make = BatchMaker(loaded, loaded.stream_name(stream))
        self.classes = list(self._make.info.classes)

    def __len__(self) -> int:
        return self._make.info.samples

    def __getitem__(self, index: int) -> int:
        return index

    def _batch(self, keys: list[int], memory: Memory) -> dict[str, Any]:
        return Batch.of(self._make(keys, memory), lambda same: same).as_dict()


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """It takes a `StreamDataset`, or any dataset that the original takes. `offload` is that of a Loader."""

    def __init__(self, *arguments: Any, offload: Offload | None = None, **options: Any) -> None:
        self._finish = Finish.checked(offload, None, False)
        super().__init__(*arguments, **options)

    def _get_dataloader(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        prepare = self.accelerator.prepare

        def ours(loader: Any) -> Any:
            offload, device = self._finish.offload, self.args.device
            if not isinstance(dataset, StreamDataset):
                return prepare(convert(loader, offload=offload, device=device if offload else None))
            make = partial(dataset._make, offload=offload) if offload else dataset._batch
            on_device = OnDevice(self._finish, device, Batch.as_dict) if offload else None
            return prepare(rebuilt(loader, Collate(partial(dataset._batch, memory=Memory()), lambda: make, on_device)))

        self.accelerator.prepare = ours
        try:
            return super()._get_dataloader(dataset, *arguments, **options)
        finally:
            del self.accelerator.prepare
