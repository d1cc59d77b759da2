"""An epoch that is worked out a piece at a time, so that no worker holds all of a long one."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from prefetch.system.arrays import Array


def _narrowed(samples: Array) -> Array:
    return samples.astype(np.min_scalar_type(int(samples.max(initial=0))), copy=False)


class Pieces:
    def __init__(self, sizes: Sequence[int] | Array, piece: Callable[[int], Array]) -> None:
        """`piece` gives the samples of the piece with that number."""
        self._bounds = np.concatenate([[0], np.cumsum(sizes)])
        self._piece = lru_cache(maxsize=3)(lambda number: _narrowed(piece(number)))

    @classmethod
    def of(cls, samples: Array) -> "Pieces":
        narrow = _narrowed(samples)
        return cls([len(narrow)], lambda _: narrow)

    def __getitem__(self, positions: Array) -> Array:
        numbers = np.searchsorted(self._bounds, positions, side="right") - 1
        samples = np.empty(len(positions), np.int64)
        for number in sorted(set(numbers.tolist())):
            is_in_piece = numbers == number
            samples[is_in_piece] = self._piece(number)[positions[is_in_piece] - self._bounds[number]]
        return samples

    def whole(self) -> Array:
        return np.concatenate([self._piece(number) for number in range(len(self._bounds) - 1)], dtype=np.int64)
