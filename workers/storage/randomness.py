"""Sees the user's code draw random numbers, also where the draw has not changed the result."""

import gc
import pickle
import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from prefetch.sampling.draws import Draws
from prefetch.system.tracing import is_installed
from prefetch.system.user_code import before_seeding, globals_were_drawn_from

_MOST_OBJECTS, _MOST_PARTS = 20_000, 500  # that are searched for generators: in all, and of one container
_UNSEEDED = (random.Random.__init__.__code__, random.SystemRandom.getrandbits.__code__)  # NumPy calls the second


@contextmanager
def global_draws() -> Iterator[list[bool]]:
    """For each seeding of the global generators, whether they were then drawn from. It is complete at the end."""
    drawn: list[bool] = []
    is_seeded = False

    def look() -> None:
        nonlocal is_seeded
        if is_seeded:
            is_seeded = False  # the look itself seeds
            drawn.append(globals_were_drawn_from())
        is_seeded = True

    before_seeding.append(look)
    try:
        yield drawn
        look()
    finally:
        before_seeding.remove(look)


@contextmanager
def signs_of_chance() -> Iterator[list[str]]:
    """The calls that make a new generator, or that a user's transform makes of its `Draws`. It slows the code down."""
    signs: list[str] = []

    def hear(frame: FrameType, event: str, argument: object) -> None:
        if event == "call" and frame.f_back and not frame.f_back.f_globals.get("__name__", "").startswith("prefetch."):
            is_of_draws = frame.f_globals.get("__name__") == Draws.__module__
            if is_of_draws or frame.f_code in _UNSEEDED:
                signs.append(frame.f_code.co_name)

    profiler = sys.getprofile()
    if profiler is None:
        sys.setprofile(hear)
    try:
        yield signs
    finally:
        if profiler is None:
            sys.setprofile(None)


def generator_states(roots: list[object]) -> list[bytes]:
    """Of the generators that these objects hold, at any depth."""
    states = []
    waiting, seen = deque(roots), set[int]()
    while waiting and len(seen) < _MOST_OBJECTS:
        holder = waiting.popleft()
        if id(holder) not in seen:
            seen.add(id(holder))
            if (state := _state(holder)) is not None:
                states.append(pickle.dumps(state))
            else:
                waiting.extend(part for part in _parts(holder)[:_MOST_PARTS] if not isinstance(part, str | int | float))
    return states


def _state(value: Any) -> object:
    kind, torch = type(value), sys.modules.get("torch")
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return value.getstate()
    if issubclass(kind, np.random.Generator):
        return value.bit_generator.state
    if issubclass(kind, np.random.RandomState):
        return value.get_state(legacy=False)
    return value.get_state().tolist() if torch and issubclass(kind, torch.Generator) else None


def _parts(holder: Any) -> list[Any]:
    kind = type(holder)
    if issubclass(kind, type | ModuleType) or (kind is FunctionType and is_installed(holder.__code__.co_filename)):
        return []
    if any(base.__module__.startswith("albumentations.core") for base in kind.__mro__) and hasattr(holder, "p"):
        # A Compose draws even if all its steps are certain, so only the generator of an uncertain one counts.
        return [*getattr(holder, "transforms", ()), getattr(holder, "py_random", None) if 0 < holder.p < 1 else None]
    return gc.get_referents(holder)
