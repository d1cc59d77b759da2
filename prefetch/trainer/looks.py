"""Tells a look at a batch, `next(iter(loader))`, from a `for` that ends with `break`.

A look must not cost the rest of the epoch, and a `break` ends the epoch on purpose. A loader gets the same calls from
both, so only the caller's instruction can tell them apart.
"""

import dis
from itertools import islice
from types import CodeType, FrameType

from prefetch.trainer.frameworks import is_lightning

CallSite = tuple[CodeType, tuple[int | None, ...]]  # and an expression's first and last line and column


def look_from(caller: FrameType) -> CallSite | None:
    """Where the program asks for a batch with a call such as `next`. None for a loop, be it its own or Lightning's."""
    while _instruction(caller) == "SEND" and caller.f_back:  # `yield from` only passes the batch on
        caller = caller.f_back
    if _instruction(caller) == "FOR_ITER" or is_lightning(caller):
        return None
    return site_of(caller)


def site_of(caller: FrameType) -> CallSite:
    """Not by its instruction, which changes once Python has specialised a call."""
    return caller.f_code, next(islice(caller.f_code.co_positions(), caller.f_lasti // 2, None))


def is_next_of_iter(site: CallSite) -> bool:
    """Whether it reads `next(iter(...))`, and so cannot be the start of a loop, as `list(loader)` is."""
    code, (line, _, column, _) = site
    loads = [one for one in dis.get_instructions(code) if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    places = sorted(
        ((one.positions.lineno or 0, one.positions.col_offset or 0), one.argval) for one in loads if one.positions
    )
    return [name for place, name in places if place >= (line or 0, column or 0)][:2] == ["next", "iter"]


def _instruction(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]
