"""Hugging Face's Trainer with our loaders. It needs `accelerate`, and `transformers` 4.52 or later."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers

import prefetch
from prefetch.config.loading import ConfigLike, load_config
from prefetch.errors import ConfigError
from prefetch.ipc.protocol import ShardRequest
from prefetch.ipc.serialize import Memory
from prefetch.shard.unfinished import Offload
from prefetch.torch.batch import Batch
from prefetch.torch.conversion.converter import convert
from prefetch.torch.conversion.loaders import rebuilt
from prefetch.torch.dataloader import Collate, DataLoader
from prefetch.torch.device_stage import Ask, OnDevice
from prefetch.torch.offload.painting import Finish
from prefetch.torch.sampled_stream import SampledStream
from prefetch.trainer.data_warnings import DataWarnings
from prefetch.workers.sources.dataloader_stream import Collation

__all__ = ["StreamDataset", "Trainer"]


class StreamDataset(torch.utils.data.Dataset[Any]):
    """A stream as a Trainer's dataset. The Trainer, and not the config, sets the batch size and the order."""

    def __init__(self, config: ConfigLike, stream: str | None = None) -> None:
        loaded = load_config(config)
        self._sampled_stream = SampledStream.for_stream(loaded, loaded.stream_name(stream), DataWarnings())
        self.classes = list(self._sampled_stream.index.info.classes)

    def __len__(self) -> int:
        return self._sampled_stream.index.info.samples

    def __getitem__(self, index: int) -> int:
        return index


class _EpochCounter(transformers.TrainerCallback):  # type: ignore[misc]
    """The Trainer's epoch. Its `state.epoch` lags behind once an epoch has been stopped early."""

    def __init__(self) -> None:
        self._current = self._next = 0

    def current(self) -> int:
        return self._current

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._current = self._next = int(state.epoch or 0)  # above 0 after a resume

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._current, self._next = self._next, self._next + 1


def _is_a_default(collator: Any) -> bool:
    """Whether it is a collator that a Trainer chooses by itself. Our batches are already what it would make."""
    kinds = transformers.DefaultDataCollator, transformers.DataCollatorWithPadding
    return collator is transformers.default_data_collator or type(collator) in kinds


def _inputs(batch: prefetch.Batch, memory: Memory) -> dict[str, Any]:
    return Batch.of(batch, lambda tensor: tensor).as_dict()


def _through_collator(collator: Callable[..., Any], batch: prefetch.Batch, memory: Memory) -> Any:
    """A `data_collator` takes a list with a dict for each sample."""
    inputs = _inputs(batch, memory)
    return collator([{name: rows[row] for name, rows in inputs.items()} for row in range(len(batch))])


def _inputs_on_device(on_device: OnDevice, ask: Ask, requests: Iterator[ShardRequest]) -> Generator[Any, None, None]:
    with closing(on_device.values(ask, requests)) as batches:
        yield from map(Batch.as_dict, batches)


def _first_rows(value: Any, count: int, batch_size: int) -> Any:
    """Of an input that has a row for each sample. Any other stays as it is."""
    has_rows = isinstance(value, list | tuple) or (isinstance(value, torch.Tensor) and value.ndim > 0)
    return value[:count] if has_rows and len(value) == batch_size else value


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """It takes a `StreamDataset`, or any dataset that the original takes. `offload` is that of a Loader."""

    def __init__(self, *arguments: Any, offload: Offload | None = None, **options: Any) -> None:
        if not hasattr(transformers.Trainer, "_get_dataloader"):
            raise ConfigError(
                f"transformers is {transformers.__version__}, whose Trainer cannot be given our loaders. "
                "Install transformers 4.52 or later."
            )
        self._finish = Finish.checked(offload, None, False)
        self._epoch_counter = _EpochCounter()
        super().__init__(*arguments, **options)
        self.add_callback(self._epoch_counter)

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
            if isinstance(dataset, StreamDataset):
                return prepare(self._stream_loader(loader, dataset))
            offload = self._finish.offload
            return prepare(convert(loader, offload=offload, device=self.args.device if offload else None))

        self.accelerator.prepare = ours
        try:
            return super()._get_dataloader(dataset, *arguments, **options)
        finally:
            del self.accelerator.prepare

    def _stream_loader(self, loader: Any, dataset: StreamDataset) -> DataLoader[Any]:
        """With a `data_collator` nothing is offloaded, since it gets the finished samples."""
        info, has_collator = dataset._sampled_stream.index.info, not _is_a_default(self.data_collator)
        if not info.gives_batches and (has_collator or self._finish.offload):
            raise ConfigError(
                f"The stream {info.name} gives no prefetch.Samples, so it takes no data_collator or offload. "
                "Give its dataset to the Trainer directly."
            )
        on_device = None
        if has_collator:
            collation = Collation(partial(_through_collator, loader.collate_fn), keeps_images=False)
        elif self._finish.offload:
            collation = Collation(lambda batch, memory: batch, keeps_images=True)
            on_device = partial(_inputs_on_device, OnDevice(self.args.device, self._finish))
        else:
            collation = Collation(_inputs, keeps_images=True)
        epoch = self._epoch_counter.current
        sampled_stream = replace(dataset._sampled_stream, collation=collation, training_epoch=epoch)
        return rebuilt(loader, Collate(loader.collate_fn, lambda _: sampled_stream, on_device))
