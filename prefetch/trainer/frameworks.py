"""Keeps Lightning's and Accelerate's figures right where the ranks get unequal shards, as under `tail: short`.

Both take for granted that every rank has as many samples as the others. Neither is imported here. No rank skips a step,
since it would leave the others waiting in any collective that the step makes.
"""

import sys
from collections.abc import Callable
from functools import cache, wraps
from types import FrameType
from typing import Any

_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")


def is_lightning(caller: FrameType) -> bool:
    return str(caller.f_globals.get("__name__")).startswith(_LIGHTNING)


def preparation_for(caller: FrameType) -> Callable[[], None] | None:
    """What every rank has to call before its first unequal shard. None if neither framework runs the loop."""
    if is_lightning(caller):
        return _prepare_lightning
    accelerate = sys.modules.get("accelerate")
    has_accelerator = accelerate and accelerate.PartialState._shared_state
    return _prepare_accelerate if has_accelerator else None


def _prepare_lightning() -> None:
    for package in _LIGHTNING:
        if results := sys.modules.get(f"{package}.trainer.connectors.logger_connector.result"):
            _weigh_means_exactly(results._ResultMetric)


@cache
def _weigh_means_exactly(logged_value: Any) -> None:
    """Lightning averages the ranks' numbers of samples as integers, so that 9 on two ranks count as 8."""
    original = logged_value.forward  # and not `update`, which each value binds as it is made

    @wraps(original)
    def forward(self: Any, value: Any, batch_size: int) -> None:
        if not (self.is_tensor and self.meta.on_epoch and self.meta.is_mean_reduction):
            original(self, value, batch_size)
            return
        total = self.value
        original(self, value, batch_size * 1.0)
        if not batch_size:  # the mean of no samples is NaN, which a weight of 0 does not cancel
            self.value = total

    logged_value.forward = forward


@cache
def _prepare_accelerate() -> None:
    """`gather`, which `gather_for_metrics` calls, fails or hangs on tensors of unequal lengths."""
    accelerate, torch = sys.modules["accelerate"], sys.modules["torch"]
    original = accelerate.Accelerator.gather

    @wraps(original)
    def gather(self: Any, tensor: Any) -> Any:
        def gathered(local_tensor: Any) -> Any:
            if not local_tensor.ndim:
                return original(self, local_tensor)
            lengths = original(self, torch.tensor([len(local_tensor)], device=local_tensor.device)).tolist()
            padding = local_tensor.new_zeros((max(lengths) - len(local_tensor), *local_tensor.shape[1:]))
            parts = original(self, torch.cat([local_tensor, padding])).tensor_split(len(lengths))
            return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

        return accelerate.utils.recursively_apply(gathered, tensor, error_on_other_type=True)

    accelerate.Accelerator.gather = gather
