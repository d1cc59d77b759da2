"""A Loader's position as a few JSON values, with enough about the stream to tell when it no longer applies."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from prefetch.errors import ConfigError
from prefetch.sampling.plan import Position
from prefetch.shard.stream_info import StreamInfo
from prefetch.system.differences import differences
from prefetch.system.settings import Count, Natural

FORMAT = 1


class _Checkpoint(msgspec.Struct):
    format: int
    epoch: Natural
    step: Natural  # batches consumed in that epoch
    world_size: Count
    stream: dict[str, Any]


def _read(state: Mapping[str, Any]) -> _Checkpoint:
    if isinstance(state, Mapping) and state.get("format", FORMAT) != FORMAT:
        raise ConfigError(
            f"The checkpoint has format {state['format']!r}, and this release reads {FORMAT}. Upgrade prefetchd."
        )
    try:
        return msgspec.convert(state, _Checkpoint)
    except msgspec.ValidationError as error:
        raise ConfigError(f"This is not what state_dict() gave: {error}.") from None


def save(info: StreamInfo, position: Position, world_size: int) -> dict[str, Any]:
    return msgspec.structs.asdict(_Checkpoint(FORMAT, *position, world_size, info.identity()))


def restore(state: Mapping[str, Any], info: StreamInfo, world_size: int, strict: bool) -> Position:
    saved = _read(state)
    then, now = saved.stream, info.identity()
    if info.order.follows_world_size:
        then, now = then | {"world_size": saved.world_size}, now | {"world_size": world_size}
    # Before there was a `part_by`, every part was cut by class.
    unstated = [
        key
        for key in now
        if key.endswith(".part_by") and key not in then and key.replace(".part_by", ".part.0") in then
    ]
    then = then | dict.fromkeys(unstated, "class")
    if strict and (changed := [key.removesuffix(".part_by") for key in unstated if now[key] != "class"]):
        raise ConfigError(
            f"The checkpoint is from a release that cut each part by class, so the stream {info.name} now has other "
            f"samples. To resume exactly, add `part_by: class` to its {' and '.join(changed)}, and to the other "
            "streams that take a part of the same data."
        )
    if strict and (changes := differences(then, now, "in the checkpoint", "now")):
        raise ConfigError(
            f"The checkpoint does not fit the stream {info.name}: {changes}. To go on from its epoch and step anyway, "
            "pass strict=False."
        )
    return Position(saved.epoch, saved.step)


def check_agreement(states: Sequence[Mapping[str, Any]]) -> None:
    """Raises ConfigError unless all ranks have the same data, settings and position.

    `states` holds each rank's `state_dict()`, gathered by your framework.
    """
    ranks = [_read(state) for state in states]
    facts = [one.stream | {"epoch": one.epoch, "step": one.step, "world_size": one.world_size} for one in ranks]
    for rank, rank_facts in enumerate(facts):
        if changes := differences(facts[0], rank_facts, "on rank 0", f"on rank {rank}"):
            raise ConfigError(f"The ranks disagree: {changes}.")
