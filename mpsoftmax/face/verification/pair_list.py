"""Reads a list of pairs, in whichever form it has, and finds its images."""

import math
import os
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median_low

from mpsoftmax.face.data.decode import has_image_suffix
from mpsoftmax.face.data.files import Strings, locate_images
from mpsoftmax.face.data.text import Row, check_name, is_comment, read_table, trimmed
from mpsoftmax.face.verification.pair_forms import (
    FORMS,
    Pair,
    has_people_and_files,
    is_label_heading,
    number,
    read_entries,
)


def read_pair_list(path: Path, folder: Path | None, flag: str) -> tuple[list[str], list[bool]]:
    """The image files, two for each pair, and whether each pair is one person."""
    rows = [row for row in read_table(path, folder)[1] if not is_comment(row[1])]
    start, heading, announced = _read_top(rows)
    if start == len(rows):
        raise ValueError(f"{path} holds no pairs: its lines should be {FORMS}")
    try:
        pairs = read_entries(*_without_margin(heading, rows[start:]))
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from None
    # LFW's count is of the pairs of each kind; other lists give the total.
    if announced and len(pairs) not in (announced, 2 * announced):
        raise ValueError(
            f"{path} has {len(pairs)} pairs, but its count line announces {2 * announced}: "
            "if it was changed on purpose, remove that line"
        )
    images = locate_images(path, Strings.join(_paths(path, pairs)), folder, flag)
    files = [images.name(index) for index in range(2 * len(pairs))]
    for file, line in zip(files, (line for pair in pairs for line in pair.lines)):
        if not os.path.isfile(file):
            raise ValueError(f"{path}, line {line}: {file!r} does not exist")
    return files, [pair.same for pair in pairs]


def _paths(path: Path, pairs: list[Pair]) -> Iterator[str]:
    for pair in pairs:
        for name, line in zip(pair.images, pair.lines):
            try:
                yield check_name(name).replace("\\", "/")
            except ValueError as error:
                raise ValueError(f"{path}, line {line}: {error}") from None


def _read_top(rows: list[Row]) -> tuple[int, list[str], int]:
    """Where the entries start, the heading above them, and what a count line announces."""
    heading: list[str] = []
    announced = 0
    for place, (_, cells) in enumerate(rows):
        if not announced and (count := _count(cells)):
            announced = count
        elif _is_heading(cells):
            if len(heading) < 3 or not any(map(is_label_heading, heading)):
                heading = cells  # Otherwise these are units or remarks below it.
        else:
            return place, heading, announced
    return len(rows), heading, announced


def _count(cells: list[str]) -> int:
    """What a line of `pairs` or `folds pairs` announces; 0 for any other line."""
    words = " ".join(cells).split()
    return math.prod(number(word) or 0 for word in words) if len(words) <= 2 else 0


def _is_heading(cells: list[str]) -> bool:
    """A title or column names. What could be a damaged pair is not skipped."""
    if cells[0] == "" and cells[1:] in (["0", "1", "2"], ["0", "1", "2", "3"]):
        return True  # pandas numbers columns that have no names.
    words = " ".join(cells).split()
    could_be_pair = len(words) <= 5 and any(number(cell) is not None for cell in cells)
    return not could_be_pair and not any(map(has_image_suffix, words))


def _without_margin(heading: list[str], rows: list[Row]) -> tuple[list[str], list[Row]]:
    """Drop empty columns on the left, and then an index."""
    margin = min(len(cells) - len(trimmed(cells)) for _, cells in rows)
    width = median_low(len(cells) for _, cells in rows)
    # Most rows decide, so that an error names the one bad row and not the first.
    firsts = [number(cells[margin]) for _, cells in rows]
    counts_up = 2 * sum(a is not None and b == a + 1 for a, b in pairwise(firsts)) > len(rows)
    if len(heading) == width - 1 and firsts[0] is not None:
        heading = ["", *heading]  # R and pandas may leave out the index's heading.
    is_headed = heading[margin : margin + 1] in ([""], ["index"], ["Unnamed: 0"])
    # Where every cell is a number, so are the names, and those may count up too.
    first_row = rows[0][1][margin:]
    is_named = any(number(cell) is None for cell in first_row[1:])
    has_room = len(first_row) > 3 or any(map(has_image_suffix, first_row))
    has_room &= not has_people_and_files([(line, cells[margin:]) for line, cells in rows])
    margin += has_room and firsts[0] is not None and (is_headed or (counts_up and is_named))
    return heading[margin:], [(line, cells[margin:] or cells) for line, cells in rows]
