"""Tells how a user's text file is encoded."""

from pathlib import Path

import charset_normalizer

# In Windows-1252, a few pairs of characters are valid UTF-8 by chance, such as German's ß“.
_CHANCE_SHARE = 0.1


def text_encoding(path: Path) -> str:
    with open(path, "rb") as file:
        if file.read(4) == b"PK\x03\x04":
            raise ValueError(
                f"{path} is an archive or a workbook: unzip it, or save it as CSV or text"
            )
    content = Path(path).read_bytes()
    encoding = _best_guess(content)
    if encoding != "utf_16":
        _refuse_broken_utf8(path, content)
    if encoding is None:
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252")
    return encoding


def _best_guess(content: bytes) -> str | None:
    """Only the name is returned, since a match keeps a decoded copy of the whole file."""
    match = charset_normalizer.from_bytes(
        content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0
    ).best()
    return None if match is None else match.encoding


def _refuse_broken_utf8(path: Path, content: bytes) -> None:
    """Reading such a file as Windows-1252 would garble all of its sound characters."""
    try:
        content.decode()
    except UnicodeDecodeError as error:
        readable = content.decode(errors="ignore")
        sound = len(readable) - len(readable.encode("ascii", errors="ignore"))
        broken = len(content) - len(readable.encode())
        if sound >= _CHANCE_SHARE * broken:
            line = content.count(b"\n", 0, error.start) + 1
            raise ValueError(
                f"{path} is not text in one encoding: it has UTF-8, but a broken character at "
                f"byte offset {error.start} (line {line})"
            ) from None
