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
            f"{path} is not text in one of UTF-8, UTF-16 and Windows-1252: repair its broken "
            "characters or, if it is a workbook or an archive, save it as plain text"
        )
    return match.encoding
