"""COCO's run-length encoding of a mask. Runs go down the columns, and start with the background."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from prefetch.shard.masks import Patch
from prefetch.system.arrays import Array


def expand_runs(text: str) -> list[int]:
    """COCO's compressed form: signed numbers in groups of 5 bits, from the fourth on relative to the last but one."""
    runs: list[int] = []
    value = shift = 0
    for character in text:
        group = ord(character) - 48
        value |= (group & 0x1F) << shift
        shift += 5
        if not group & 0x20:
            value -= (1 << shift) if group & 0x10 else 0
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


def _compressed(runs: list[int]) -> str:
    characters = []
    for number, run in enumerate(runs):
        value, goes_on = run - (runs[number - 2] if number > 2 else 0), True
        while goes_on:
            group, value = value & 0x1F, value >> 5
            goes_on = value != (-1 if group & 0x10 else 0)
            characters.append(chr(48 + group + 0x20 * goes_on))
    return "".join(characters)


def _of_spans(spans: Array, height: int, width: int) -> dict[str, Any]:
    """From the start and the stop of some stretches of the object, (n, 2), which may touch or overlap."""
    starts, stops = spans[np.argsort(spans[:, 0])].T
    stops = np.maximum.accumulate(stops)
    is_gap = starts[1:] > stops[:-1]
    edges = np.column_stack([np.append(starts[:1], starts[1:][is_gap]), np.append(stops[:-1][is_gap], stops[-1:])])
    runs = np.diff(edges.ravel(), prepend=0, append=height * width).tolist()
    return {"size": [height, width], "counts": _compressed(runs if runs[-1] else runs[:-1])}


def encoded(patch: Patch, height: int, width: int) -> dict[str, Any]:
    """The mask of a whole image that is empty but for this patch. Its cost does not grow with the image."""
    columns, rows = np.nonzero(np.diff(patch.pixels.T != 0, prepend=False, append=False))
    return _of_spans(((columns + patch.x) * height + rows + patch.y).reshape(-1, 2), height, width)


def united(masks: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    spans = []
    for counts in (mask["counts"] for mask in masks):
        text = counts.decode() if isinstance(counts, bytes) else counts
        edges = np.cumsum(expand_runs(text) if isinstance(text, str) else text)
        spans.append(edges[: len(edges) // 2 * 2].reshape(-1, 2))
    return _of_spans(np.concatenate(spans), *masks[0]["size"])
