"""A few shared bytes in which a worker says what it is doing.

The daemon reads them to tell a slow worker from a stuck one, and to name the sample that a dead one was on.
"""

import struct

from prefetch.ipc.arena import PROGRESS_SLOT, Arena

_LAYOUT = struct.Struct("<Q1016s")  # a count of changes, and the text
_SEATS = 4096


class ProgressSlot:
    def __init__(self, arena: Arena, seat: int) -> None:
        self._memory = arena.view(PROGRESS_SLOT, _SEATS * _LAYOUT.size)[seat * _LAYOUT.size :]
        self._changes = 0

    def show(self, text: str) -> None:
        self._changes += 1
        _LAYOUT.pack_into(self._memory, 0, self._changes, text.encode(errors="backslashreplace"))

    def read(self) -> tuple[int, str]:
        changes, text = _LAYOUT.unpack_from(self._memory)
        return changes, text.rstrip(b"\0").decode(errors="replace")
