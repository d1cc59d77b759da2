"""Random numbers as a pure function of a key.

The arithmetic (SplitMix64's finaliser) is spelled out because checkpoints rely on it: NumPy does not promise that
its generators give the same numbers in its next release.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from prefetch.sampling.pieces import Pieces
from prefetch.system.arrays import Array

_CHUNK = 1 << 15  # so that temporary arrays stay small
_PIECE = 1 << 20
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_PLAIN_ROUNDS = [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]
_ROUNDS = [tuple(np.array(one, np.uint64)) for one in _PLAIN_ROUNDS]
_ALL_BITS = (1 << 64) - 1


class Topic(IntEnum):
    """Keeps the uses of one (seed, epoch) apart. Checkpoints rely on these values."""

    ORDER = 0
    TRANSFORMS = 1
    SUBSTITUTE = 2
    TABLES = 3
    SUBSET = 4
    STEP = 5
    PART = 6


def _absorb(state: Array, value: int | Array) -> Array:
    if state.size == 1 and type(value) is int and value >= 0:  # several times as fast in Python's own integers
        number = (state.item() + (value + 1) * int(_GOLDEN)) & _ALL_BITS
        for bits, multiplier in _PLAIN_ROUNDS:
            number = (number ^ number >> bits) * multiplier & _ALL_BITS
        return np.array(number, np.uint64, ndmin=state.ndim)
    mixed: Array = state + (np.array(value, np.uint64, ndmin=1) + np.uint64(1)) * _GOLDEN
    for shift, factor in _ROUNDS:
        mixed ^= mixed >> shift
        mixed *= factor
    return mixed


@dataclass(frozen=True)
class Draws:
    """N independent keys. Drawing changes nothing: for other numbers, take a `child`."""

    keys: Array  # (N,) uint64

    @classmethod
    def keyed(cls, *parts: int | Array) -> "Draws":
        """One key for a tuple of numbers. An array among them gives one key for each of its elements."""
        keys = np.zeros(1, np.uint64)
        for part in parts:
            keys = _absorb(keys, part)
        return cls(keys)

    def __getitem__(self, rows: Array) -> "Draws":
        return Draws(self.keys[rows])

    def child(self, part: int | Array) -> "Draws":
        return Draws(_absorb(self.keys, part))

    def uniform(self, columns: int) -> Array:
        """(N, columns) float64 in [0, 1)."""
        return (_absorb(self.keys[:, None], np.arange(columns)) >> np.uint64(11)) * 2.0**-53

    def integers(self, stop: int | Array, columns: int = 1) -> Array:
        """(N, columns) int64 in [0, stop)."""
        return (self.uniform(columns) * stop).astype(np.int64)

    def normal(self, columns: int) -> Array:
        """(N, columns) with mean 0 and deviation 1 (Box and Muller)."""
        radius, angle = np.split(self.uniform(2 * columns), 2, axis=1)
        return np.asarray(np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * angle))

    def beta(self, alpha: float) -> Array:
        """(N,) from Beta(alpha, alpha): the share of one in the sum of two gamma numbers."""
        return np.asarray(0.5 + 0.5 * np.tanh((self.child(0)._log_gamma(alpha) - self.child(1)._log_gamma(alpha)) / 2))

    def _log_gamma(self, alpha: float) -> Array:
        """Marsaglia and Tsang's method for alpha + 1, with eight tries of which 95% succeed, scaled down to alpha."""
        shape, normal, logs = alpha + 2 / 3, self.child(0).normal(8), np.log1p(-self.child(1).uniform(9))
        cubes = np.maximum(1 + normal / np.sqrt(9 * shape), 1e-30) ** 3
        fits = logs[:, :8] < normal**2 / 2 + shape * (1 - cubes + np.log(cubes))
        return np.asarray(np.log(shape * cubes[np.arange(len(cubes)), fits.argmax(axis=1)]) + logs[:, 8] / alpha)

    def permutation(self, count: int) -> Array:
        """A shuffle of range(count), from a single key."""
        # Each place rides in the low bits of its random number: sorting these is several times faster than argsort.
        numbers, low = np.arange(count, dtype=np.uint64), np.uint64((1 << int(count).bit_length()) - 1)
        for places in np.split(numbers, range(_CHUNK, count, _CHUNK)):
            places |= _absorb(self.keys, places) & ~low
        numbers.sort()
        numbers &= low
        return numbers.view(np.int64)

    def permutation_in_pieces(self, count: int) -> Pieces:
        """The same shuffle. A piece is the places whose random numbers begin with the same bits."""
        low, bits = np.uint64((1 << int(count).bit_length()) - 1), (count // _PIECE).bit_length()
        if not bits:
            return Pieces.of(self.permutation(count))

        def chunks() -> Iterator[tuple[Array, Array]]:
            for first in range(0, count, _CHUNK):
                places = np.arange(first, min(first + _CHUNK, count), dtype=np.uint64)
                yield places, _absorb(self.keys, places)

        def piece(number: int) -> Array:
            found = np.empty(sizes[number], np.uint64)
            end = 0
            for places, numbers in chunks():
                rows = np.flatnonzero(numbers >> shift == number)
                found[end : (end := end + len(rows))] = places[rows] | numbers[rows] & ~low
            found.sort()
            found &= low
            return found

        shift, sizes = np.uint64(64 - bits), np.zeros(1 << bits, np.int64)
        for _, numbers in chunks():
            sizes += np.bincount((numbers >> shift).view(np.int64), minlength=len(sizes))
        return Pieces(sizes, piece)
