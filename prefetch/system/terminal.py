"""File names and class names are users' text. They must not steer a terminal, nor forge a line of output."""

import re

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """One line, with control characters written as escapes."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def printable_lines(text: str) -> str:
    """The same for text whose line breaks are its own, such as a traceback."""
    return "\n".join(map(printable, text.split("\n")))
