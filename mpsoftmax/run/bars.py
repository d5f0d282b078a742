"""Shows progress on standard error: a bar on a terminal, and a line now and then in a log."""

import sys
from typing import Any

from tqdm import tqdm

BAR_DELAY_SECONDS = 2
LINE_SECONDS = 30


def progress_bar(action: str, total: int | None, unit: str, **options: Any) -> "tqdm[Any]":
    """A tqdm that shows nothing until the work has proved slow. `options` are tqdm's."""
    shown: dict[str, Any] = {"desc": action, "total": total, "unit": unit, "leave": False}
    shown |= {"unit_scale": True, "delay": BAR_DELAY_SECONDS, **options}
    if not sys.stderr.isatty():
        # No columns means the figures without the bar, and position 0 no moves of the cursor.
        shown |= {"file": _Lines(), "ncols": 0, "position": 0, "leave": False}
        shown |= {"delay": LINE_SECONDS, "mininterval": LINE_SECONDS, "miniters": 1}
    return tqdm(**shown)


class _Lines:
    """A file that gives each of tqdm's redrawings a line of its own."""

    def write(self, text: str) -> None:
        if line := text.strip():
            print(line, file=sys.stderr, flush=True)
