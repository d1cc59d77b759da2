"""The orders. Each is a `type` of the config, with the same keys."""

from prefetch.sampling.identity_orders import Identity, Pairs, Triplets
from prefetch.sampling.orders import RepeatFactor, Sequential, Shuffle, Weighted

__all__ = ["Identity", "Pairs", "RepeatFactor", "Sequential", "Shuffle", "Triplets", "Weighted"]
