"""Polygons that only serve the boxes."""

from prefetch.system.arrays import Array


class BoxOutlines(list[Array]):
    """As a Sample's `masks`, these polygons keep its boxes tight when it is rotated, and no masks are delivered."""
