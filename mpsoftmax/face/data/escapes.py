"""How a list holds a name or a path that its reader, or a spreadsheet, would change."""

import os
import re
from pathlib import Path
from urllib.parse import quote, unquote, unquote_to_bytes

from mpsoftmax.face.data.comments import is_spreadsheet_error
from mpsoftmax.face.data.text import is_number

# Spreadsheets skip leading spaces, and some take the full-width signs too. -1 is only a number.
_could_be_formula = re.compile(r"(?!-[0-9]+\Z)(\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n])").match
# Control characters, a file name's bytes that are not UTF-8, and a space at either end.
_UNWRITABLE = r"[\x00-\x1f\udc80-\udcff]|\A\s|\s\Z"
# A reader takes a backslash for Windows' separator.
_is_odd_path = re.compile(rf"\\|{_UNWRITABLE}").search
_FILE_URI = "file://"


def as_text(label: int | str) -> str:
    """For a table that is only shown. A spreadsheet would run a name such as =A1."""
    text = str(label)
    return f"'{text}" if _could_be_formula(text) else text


def escape_name(name: str) -> str:
    """As in a spreadsheet, an apostrophe marks text: `'007`. Odd characters become `%0A`."""
    misread = is_number(name) or _could_be_formula(name) or is_spreadsheet_error(name)
    if not (misread or re.search(f"\\A'|{_UNWRITABLE}", name)):
        return name
    return "'" + re.sub(f"%|{_UNWRITABLE}", lambda odd: quote(os.fsencode(odd[0])), name)


def unescape_name(label: str) -> str:
    """An apostrophe that `escape_name` would not have put there is part of the name: `'t Hart`."""
    if not label.startswith("'"):
        return label
    name = unquote(label[1:], errors="surrogateescape")
    return name if escape_name(name) == label else label


def escape_path(path: str) -> str:
    return Path(path).absolute().as_uri() if _is_odd_path(path) else path


def unescape_path(cell: str) -> str:
    if cell.startswith(f"{_FILE_URI}/"):
        return os.fsdecode(unquote_to_bytes(cell.removeprefix(_FILE_URI)))
    return cell.replace("\\", "/")
