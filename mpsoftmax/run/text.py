"""Tells how a user's text file is encoded."""

from pathlib import Path

import charset_normalizer


def text_encoding(path: Path) -> str:
    with open(path, "rb") as file:
        if file.read(4) == b"PK\x03\x04":
            raise ValueError(
                f"{path} is an archive or a workbook: unzip it, or save it as CSV or text"
            )
    match = charset_normalizer.from_path(
        path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0
    ).best()
    if match is None:
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252")
    return match.encoding
