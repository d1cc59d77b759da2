"""What it takes to repeat a DataLoader's epoch: the state of everything that its samplers draw from."""

import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def samplers_of(loader: Any) -> Iterator[Any]:
    """Its samplers, and those that they wrap."""
    seen, waiting = set(), [loader.batch_sampler, loader.sampler]
    while waiting:
        sampler = waiting.pop(0)
        if sampler is not None and id(sampler) not in seen:
            seen.add(id(sampler))
            waiting += [getattr(sampler, name, None) for name in ("batch_sampler", "sampler")]
            yield sampler


def _state_of(holder: Any, is_sampler: bool) -> dict[str, Any]:
    state: dict[str, Any] = {}
    if isinstance(generator := getattr(holder, "generator", None), torch.Generator):
        state["generator"] = generator.get_state()
    if is_sampler and isinstance(getattr(holder, "epoch", None), int):
        state["epoch"] = holder.epoch
    if is_sampler and hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict"):
        state["own"] = copy.deepcopy(holder.state_dict())
    return state


def capture(loader: Any) -> dict[str, Any]:
    """Tensors and built-in types only, so that `torch.load` takes them with `weights_only`."""
    numpy_state: Any = np.random.get_state()
    return {
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": (numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]),
        "holders": [_state_of(holder, holder is not loader) for holder in (loader, *samplers_of(loader))],
    }


def restore(loader: Any, state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"].cpu())
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(tuple(state["numpy"]))
    for holder, saved in zip((loader, *samplers_of(loader)), state["holders"], strict=False):
        if "generator" in saved and holder.generator is not None:
            holder.generator.set_state(saved["generator"].cpu())
        if "epoch" in saved:
            holder.epoch = saved["epoch"]
        if "own" in saved:
            holder.load_state_dict(copy.deepcopy(saved["own"]))
