"""Tells a look at a batch, `next(iter(loader))`, from a `for` that ends with `break`.

A look must not cost the rest of the epoch, and a `break` ends the epoch on purpose. A loader gets the same calls from
both, so only the caller's instruction can tell them apart.
"""

import dis
from types import CodeType, FrameType

from prefetch.trainer.frameworks import is_lightning

CallSite = tuple[CodeType, int]  # and the place of an instruction in it


def look_from(caller: FrameType) -> CallSite | None:
    """Where the program asks for a batch with a call such as `next`. None for a loop, be it its own or Lightning's."""
    while _instruction(caller) == "SEND" and caller.f_back:  # `yield from` only passes the batch on
        caller = caller.f_back
    if _instruction(caller) == "FOR_ITER" or is_lightning(caller):
        return None
    return caller.f_code, caller.f_lasti


def _instruction(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]
