"""A progress bar for a long listing of samples. It shows on a terminal's standard error, and nowhere else."""

import sys
import time
from typing import TYPE_CHECKING, Self

from prefetch.system.terminal import printable

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET = 1.0  # seconds before it appears


class ListingBar:
    def __init__(self) -> None:
        self._shows_from = time.monotonic() + _QUIET if sys.stderr and sys.stderr.isatty() else float("inf")
        self._bar: Progress | None = None

    def show(self, text: str) -> None:
        if not text or time.monotonic() < self._shows_from:
            return
        if self._bar is None:
            from rich import console, progress

            columns = (
                progress.BarColumn(20),
                progress.TimeElapsedColumn(),
                progress.TextColumn("{task.description}", markup=False),
            )
            self._bar = progress.Progress(
                *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False
            )
            self._task = self._bar.add_task("", total=None)
            self._bar.start()
        self._bar.update(self._task, description=f"Listing {printable(text)}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._shows_from = float("inf")
        if self._bar:
            self._bar.stop()
