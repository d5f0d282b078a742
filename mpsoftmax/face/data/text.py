"""Read the rows of a list, as a script, Notepad or a spreadsheet saved it."""

import csv
import re
from collections.abc import Iterator
from decimal import Decimal, InvalidOperation
from itertools import chain, dropwhile, islice, tee
from pathlib import Path

from mpsoftmax.face.data.comments import Comment, Comments
from mpsoftmax.face.data.decode import has_image_suffix
from mpsoftmax.run.text import text_encoding

Row = tuple[int, list[str]]  # The line's number and its cells.

is_number = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?").fullmatch
_PATH_HEADING = re.compile(
    r"(im|img|image|file|photo|picture)(id|name|file|filename|path|filepath)?"
    r"|(rel|relative|full)?path"
)
MAX_NAME_LENGTH = 1024
_SAMPLE_LINES = 50
_LARGEST_NUMBER = 2**63 - 1


def read_table(path: Path, images: Path | None = None) -> tuple[str, Iterator[Row]]:
    """The separator, and every row that is not blank, with each cell in its own column.

    `images` is where the files that it names are, if not beside it.
    """
    encoding = text_encoding(path)
    with open(path, encoding=encoding, newline="") as file:
        sample = [line.lstrip("\ufeff") for line in islice(file, _SAMPLE_LINES)]
        stripped = filter(None, map(str.strip, chain(sample, file)))
        plain = list(islice((line for line in stripped if line[0] != "#"), _SAMPLE_LINES))
    separator, comments = _separator(plain or sample), Comments(images or path.parent, plain)

    def rows() -> Iterator[Row]:
        with open(path, encoding=encoding, newline="") as file:
            lines, written = tee(chain(sample, islice(file, len(sample), None)))
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
            taken = 0
            try:
                for row in reader:
                    line = next(written)
                    for _ in range(taken + 1, reader.line_num):  # A quoted cell spans lines.
                        next(written)
                    taken = reader.line_num
                    cells = [cell.strip() for cell in row]
                    while cells and not cells[-1]:
                        cells.pop()
                    if cells:
                        is_remark = "#" in line and comments.is_comment(cells, line)
                        yield taken, Comment(cells) if is_remark else cells
            except (csv.Error, ValueError) as error:
                raise ValueError(f"{path}, line {reader.line_num}: {error}") from None

    return separator, rows()


def read_rows(path: Path) -> Iterator[Row]:
    """The rows without comments and without empty cells at either end."""
    for line, cells in read_table(path)[1]:
        if not is_comment(cells):
            yield line, trimmed(cells)


def trimmed(cells: list[str]) -> list[str]:
    return list(dropwhile(lambda cell: not cell, cells))


def is_comment(cells: list[str]) -> bool:
    return isinstance(cells, Comment)


def check_name(name: str) -> str:
    """Returns the label or path `name`, if it is within the limit."""
    if len(name) > MAX_NAME_LENGTH:
        raise ValueError(
            f"{name[:40]!r}... has {len(name):,} characters, "
            f"over the limit of {MAX_NAME_LENGTH:,} for a name or a path"
        )
    return name


def quote(cells: list[str]) -> str:
    return repr(", ".join(cells)[:200])


def heading_key(cell: str) -> str:
    """`Class ID`, `class_id` and `classId` are one heading."""
    return re.sub(r"[\W_]", "", cell.lower())


def is_path_heading(cell: str) -> bool:
    return bool(_PATH_HEADING.fullmatch(heading_key(cell)))


def _separator(sample: list[str]) -> str:
    """A path may hold any of them, so a heading's gets the first try, and then the rarer ones."""
    lines = [line.strip() for line in sample]
    first = "".join(lines[:1])
    headed = [x for x in "\t;," if x in first and any(map(is_path_heading, first.split(x)))]
    marks = [*headed, *"\t;, "]
    # A title or a count with no separator says nothing. A bare path says that there is none.
    lines = [line for line in lines if set(line) & set(marks) or has_image_suffix(line)]
    return next((x for x in marks if 2 * sum(x in line for line in lines) >= len(lines)), " ")


def whole_number(text: str) -> int:
    """Parse 7, 7.000000 or 7,0. Refuse whatever a spreadsheet may have changed."""
    digits = text.removesuffix(".000000")
    if digits.isdecimal() and len(digits) < 19:
        return int(digits)
    if "," in text and len(text.rpartition(",")[2]) == 3:
        raise ValueError(f"{text!r} is ambiguous: write it with digits only")
    try:
        number = Decimal(text.replace(",", "."))
    except InvalidOperation:
        number = Decimal("NaN")
    if not (number.is_finite() and 0 <= number <= _LARGEST_NUMBER and number % 1 == 0):
        raise ValueError(f"{text!r} is not a whole number from 0 to 2^63 - 1")
    if int(number.as_tuple().exponent) > 0:
        raise ValueError(f"{text!r} may have lost its last digits: write it in full")
    return int(number)
