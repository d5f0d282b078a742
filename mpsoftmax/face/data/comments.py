"""Tell a list's comments from its entries, since a name may start with `#` too."""

import re
from functools import cached_property
from pathlib import Path

from mpsoftmax.face.data.decode import has_image_suffix

is_spreadsheet_error = re.compile(r"#(N/A|[A-Z/0]+[!?])").match  # Such as #DIV/0!
_starts_with_name = re.compile(r'#[^\s#"]').match


class Comment(list[str]):
    """The cells of a comment. They are kept because one may be the heading."""


class Comments:
    """`folder` holds the list's images, or a folder that does. `entries` are some plain lines."""

    def __init__(self, folder: Path, entries: list[str]) -> None:
        self._folder = folder
        self._start_with_numbers = 2 * sum(x[:1].isdecimal() for x in entries) > len(entries)

    def is_comment(self, cells: list[str], line: str) -> bool:
        """`line` is the row as it was written."""
        first, *others = filter(None, cells)
        if not first.startswith("#") or is_spreadsheet_error(first):
            return False
        if line.partition("#")[0].endswith('"'):  # Spreadsheets also quote a remark with a comma.
            return not others and not has_image_suffix(first)
        if not _starts_with_name(first):
            return True
        if " ".join([first, *others]).startswith(self._names_on_disk):
            return False
        images = list(filter(has_image_suffix, others))
        is_number = self._start_with_numbers and first[1].isdecimal()
        if len(images) != 1 or has_image_suffix(first) or is_number:
            return True
        # A label and its image, or else those behind a comment's mark.
        folders = re.split(r"[/\\]", images[0])
        if first in folders or first[1:] in folders:
            return first not in folders
        raise ValueError(
            f"{first[:200]!r} may be a label or start a comment: "
            "put a label in quotes, or a space after a comment's #"
        )

    @cached_property
    def _names_on_disk(self) -> tuple[str, ...]:
        return tuple({x.name for pattern in ("#?*", "*/#?*") for x in self._folder.glob(pattern)})
