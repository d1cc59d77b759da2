"""Keeps our DataLoader under Accelerate, whose `prepare` builds a new one of PyTorch's from the old one's arguments."""

import sys
from functools import cache, wraps
from typing import Any


def install(loader_class: type, mark: type) -> None:
    """From now on, Accelerate builds a `loader_class` where the collate function is a `mark`. Others are left alone."""
    if module := sys.modules.get("accelerate.data_loader"):
        _wrap(module.DataLoaderAdapter, loader_class, mark)


@cache
def _wrap(adapter: Any, loader_class: Any, mark: type) -> None:
    original = adapter.__init__

    @wraps(original)
    def build(
        self: Any, dataset: Any, use_stateful_dataloader: bool = False, batch_sampler: Any = None, **options: Any
    ) -> None:
        is_ours = isinstance(options.get("collate_fn"), mark)
        original(self, dataset, use_stateful_dataloader and not is_ours, batch_sampler, **options)
        if is_ours:
            self.base_dataloader = loader_class(dataset, batch_sampler=batch_sampler, **options)
            self.use_stateful_dataloader, self.dl_state_dict = (
                use_stateful_dataloader,
                self.base_dataloader.state_dict(),
            )

    adapter.__init__ = build
