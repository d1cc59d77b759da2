"""Applies a source's `keypoint_flip`, which says how keypoints change places in a mirror image."""

from dataclasses import replace

import numpy as np

from prefetch.errors import ConfigError
from prefetch.workers.index.table import Table
from prefetch.workers.sources.base import BuiltInSource


def with_keypoint_flip(table: Table, source: BuiltInSource) -> Table:
    partners = source.keypoint_flip
    if partners is None:
        return table
    if table.objects and "keypoints" in table.objects.columns:
        count = table.objects.columns["keypoints"].shape[1]
        if len(partners) != count:
            raise ConfigError(f"keypoint_flip has {len(partners)} numbers, and each object has {count} keypoints.")
    if any(partner >= len(partners) or partners[partner] != point for point, partner in enumerate(partners)):
        raise ConfigError(
            f"keypoint_flip is {list(partners)}. Keypoints count from 0, and change places in pairs, as in [0, 2, 1]."
        )
    parts = tuple(with_keypoint_flip(part, source) for part in table.parts)
    return replace(table, parts=parts, mirrored_keypoints=np.tile(partners, (max(len(table.classes), 1), 1)))
