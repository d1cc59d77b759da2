"""What Windows lacks, so that every module can at least be imported there."""

import os
from typing import Any

try:
    import fcntl as _fcntl
except ImportError:
    _fcntl = None  # type: ignore[assignment]

fcntl: Any = _fcntl
register_at_fork = getattr(os, "register_at_fork", lambda **_: None)
