"""Tells how a user's text file is encoded."""

from pathlib import Path

import charset_normalizer


def text_encoding(path: Path) -> str:
    """Only the name is returned, since a match keeps a decoded copy of the whole file."""
    match = charset_normalizer.from_path(
        path,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        preemptive_behaviour=False,  # A corpus may quote a web page's `charset=`.
    ).best()
    if match is None:
        raise ValueError(
            f"{path} is not text that reads cleanly as UTF-8, UTF-16 or Windows-1252: repair any "
            "broken characters, and save it (or the workbook's sheet) as plain text in UTF-8"
        )
    return match.encoding
