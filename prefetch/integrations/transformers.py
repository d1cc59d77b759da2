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


def _first_rows(value: Any, count: int, batch_size: int) -> Any:
    """Of an input that has a row for each sample. Any other stays as it is."""
    has_rows = isinstance(value, list | tuple) or (isinstance(value, torch.Tensor) and value.ndim > 0)
    return value[:count] if has_rows and len(value) == batch_size else value


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """It takes a `StreamDataset`, or any dataset that the original takes. `offload` is that of a Loader."""

    def __init__(self, *arguments: Any, offload: Offload | None = None, **options: Any) -> None:
        self._finish = Finish.checked(offload, None, False)
        super().__init__(*arguments, **options)

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, *more: Any, **options: Any) -> Any:
        """On several ranks the last batches are filled up with samples from the start. The loss leaves those out."""
        loss, logits, labels = super().prediction_step(model, inputs, prediction_loss_only, *more, **options)
        state, size = self.accelerator.gradient_state, self.args.eval_batch_size
        is_filled_up = self.accelerator.num_processes > 1 and state.end_of_dataloader and state.remainder > 0
        if loss is not None and is_filled_up and state.remainder % size:
            # Every rank runs the model again, since that may hold collectives. One with only filler is not counted.
            real = max(state.remainder - self.accelerator.process_index * size, 1)
            without_filler = {name: _first_rows(value, real, size) for name, value in inputs.items()}
            loss = super().prediction_step(model, without_filler, True, *more, **options)[0]
        return loss, logits, labels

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
