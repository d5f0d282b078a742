"""Read the rows of a list, as a script, Notepad or a spreadsheet saved it."""

import csv
import re
from collections.abc import Iterator
from decimal import Decimal, InvalidOperation
from itertools import chain, islice
from pathlib import Path

from mpsoftmax.run.text import text_encoding

_is_comment = re.compile(r"#(?!N/A|[A-Z/0]+[!?])").match  # Not a spreadsheet's #DIV/0!
_SAMPLE_LINES = 50
_LARGEST_NUMBER = 2**63 - 1


def read_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield (line number, fields), without blank rows, comments and empty cells at either end."""
    with open(path, encoding=text_encoding(path), newline="") as file:
        sample = [line.lstrip("\ufeff") for line in islice(file, _SAMPLE_LINES)]
        rows = csv.reader(chain(sample, file), delimiter=_separator(sample), skipinitialspace=True)
        try:
            for row in rows:
                fields = [field.strip() for field in row]
                while fields and not fields[-1]:
                    fields.pop()
                while fields and not fields[0]:
                    del fields[0]
                if fields and not _is_comment(fields[0]):
                    yield rows.line_num, fields
        except csv.Error as error:
            raise ValueError(f"{path}, line {rows.line_num}: {error}") from None


def _separator(sample: list[str]) -> str:
    """A path may hold commas or spaces, so the rarer separators get the first try."""
    marks = "\t;, "
    found = [set(line.strip()) & set(marks) for line in sample if not _is_comment(line)]
    found = list(filter(None, found))
    return next((x for x in marks if 2 * sum(x in line for line in found) >= len(found)), " ")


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
