"""Scan a list of images: a table with a column of paths, and perhaps one of labels."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np

from mpsoftmax.face.data.columns import Choice, Columns, image_position
from mpsoftmax.face.data.comments import is_spreadsheet_error
from mpsoftmax.face.data.decode import has_image_suffix
from mpsoftmax.face.data.escapes import unescape_path
from mpsoftmax.face.data.files import ImagesNotFound, Strings, locate_images
from mpsoftmax.face.data.labels import Labels
from mpsoftmax.face.data.landmarks import landmark_columns, read_landmarks
from mpsoftmax.face.data.people import is_person_row, scan_people
from mpsoftmax.face.data.scan import Scan, Watch
from mpsoftmax.face.data.text import (
    MAX_NAME_LENGTH,
    Row,
    check_name,
    is_comment,
    is_number,
    is_path_heading,
    quote,
    read_table,
    trimmed,
)
from mpsoftmax.run.bars import progress_bar

_MOST_HEADINGS = 10
# Enough for labels to repeat, unlike an index, in a shuffled list of millions of classes.
_SAMPLE_ROWS = 20_000


@dataclass(frozen=True)
class ListOptions:
    """As `open_dataset` describes them."""

    images: Path | None = None
    path_column: Choice = None
    label_column: Choice = None
    needs_labels: bool = True
    align: bool = False


def scan_list(path: Path, watch: Watch, options: ListOptions) -> Scan:
    watch.add(path)
    separator, table = read_table(path, options.images)
    first_rows = list(islice(table, _SAMPLE_ROWS))
    left_out = array("q")

    def entries(rows: Iterable[Row]) -> Iterator[Row]:
        for line, cells in rows:
            if not is_comment(cells):
                yield line, cells
            elif image_position(cells) is not None:
                left_out.append(line)

    sample, rest = list(entries(first_rows)), entries(table)
    start, lists_people = _first_entry(path, [cells for _, cells in sample], options)
    titles = [row for row in sample[:start] if not _is_count(row[1])]
    if lists_people and options.align:
        raise ValueError(f"--align needs landmarks, but {path} lists people")
    if lists_people:
        scan = scan_people(path, chain((row for row in sample if row not in titles), rest))
    else:
        above = [row for row in first_rows if row[0] < sample[start][0]]
        heading = _heading(titles or above, separator, options)
        sample = sample[start:]
        if separator == " ":
            path_start = _path_start(path, sample, options.images)
            sample, rest = list(_rejoined(sample, path_start)), _rejoined(rest, path_start)
        rows = [cells for _, cells in sample]
        places = landmark_columns(rows) or []
        if options.align and not places:
            raise ValueError(f"--align needs five landmarks in ten columns, which {path} lacks")
        if places:  # So that none is taken for the label.
            rows = [["" if at in places else x for at, x in enumerate(cells)] for cells in rows]
        columns = Columns(heading, rows)
        scan = _scan_images(path, chain(sample, rest), columns, heading, options, places)
        titles = [row for row in titles if row[1] != heading]
    scan.notes[:0] = [
        f"line {line} was skipped as a heading: {quote(trimmed(cells))}" for line, cells in titles
    ]
    if left_out:
        scan.notes.append(f"images in comments: {len(left_out)}, such as on line {left_out[0]}")
    return scan


def _first_entry(path: Path, rows: list[list[str]], options: ListOptions) -> tuple[int, bool]:
    """How many rows come before the entries, and whether those are LFW's people."""
    top = list(enumerate(rows[: _MOST_HEADINGS + 1]))
    for place, cells in top:
        numbers = [bool(is_number(cell)) for cell in trimmed(cells)]
        is_lst_row = len(numbers) > 2 and numbers[0] and numbers.count(False) == 1
        if is_lst_row or image_position(cells) is not None:
            return place, False
    # So the paths have no suffix, if there are any.
    for place, cells in reversed(top[: len(rows) - 1]):
        if any(is_path_heading(cell) or cell == options.path_column for cell in cells):
            return place + 1, False
    for place, cells in top:
        if is_person_row(cells) and options.path_column is options.label_column is None:
            return place, True
    for place, cells in top:
        if options.path_column is not None or any("/" in cell for cell in cells):
            return place, False
    raise ValueError(f"{path} is not a list of images: no image is named in its first lines")


def _is_count(cells: list[str]) -> bool:
    return len(trimmed(cells)) == 1 and bool(is_number(cells[-1]))


def _heading(above: list[Row], separator: str, options: ListOptions) -> list[str]:
    """The row above the entries that names their columns, if any. NumPy writes it as a comment."""
    # A row of units or remarks may stand below it.
    named = [cells for _, cells in above if len(cells) > 1 and any(map(is_path_heading, cells))]
    cells = named[-1] if named else above[-1][1] if above else [""]
    is_prose = separator == " " or is_comment(cells)
    if separator == " " and cells[0] == "#":
        cells = cells[1:]
    cells = [cell.removeprefix("#").strip() for cell in cells]
    chosen = (options.path_column, options.label_column)
    if any(is_path_heading(cell) or cell in chosen for cell in cells):
        return cells
    return cells if len(trimmed(cells)) > 1 and not is_prose else []


def _path_start(path: Path, sample: list[Row], images: Path | None) -> int:
    """`Bo Li/1.jpg` may be a path, or a label and a path. Only the files can tell."""
    ends = Counter(image_position(cells) or 0 for _, cells in sample)
    usual_end = ends.most_common(1)[0][0]
    for start in range(usual_end, -1, -1) if usual_end else ():
        paths = (cells[start] for _, cells in _rejoined(sample, start) if start < len(cells))
        paths = (x[:MAX_NAME_LENGTH] for x in paths)  # A longer one is refused with its line.
        with suppress(ImagesNotFound):
            locate_images(path, Strings.join(map(unescape_path, paths)), images)
            return start
    return min(ends)


def _rejoined(rows: Iterable[Row], start: int) -> Iterator[Row]:
    """Mend paths that hold spaces, in a list that spaces separate."""
    for line, cells in rows:
        if more := image_position(cells[start:]):
            end = start + more + 1
            cells = [*cells[:start], " ".join(cells[start:end]), *cells[end:]]
        yield line, cells


class _RowReader:
    def __init__(self, columns: Columns, options: ListOptions) -> None:
        self.path = columns.path(options.path_column)
        self.label = columns.label(options.label_column, self.path)
        self.aligned = columns.aligned(self.path, self.label)
        self._width = max(columns.width, len(columns.heading))
        self._needs_labels = options.needs_labels
        self._has_suffixes = self.path in columns.images
        roles = {0: "index", self.aligned: "aligned", self.path: "path", self.label: "label"}
        places = range(min(self._width, 12))
        self.layout = ", ".join(roles.get(place, "other") for place in places)

    def read(self, cells: list[str]) -> tuple[str, str]:
        """The row's path, and its label or else its folder."""
        name = cells[self.path] if self.path < len(cells) else ""
        if self._has_suffixes and not has_image_suffix(name):
            if len(cells) > 2 and all(map(is_number, cells[:-1])):
                name = cells[-1]  # im2rec allows each row its own number of labels.
            if is_number(name) or not ("." in name or "/" in name):
                name = ""
        if "\n" in name or "\r" in name or "\0" in name:
            raise ValueError(f"{quote([name])} is not a path; is a quotation mark left open?")
        name = unescape_path(name)
        if self.label is None:
            label = name.rpartition("/")[0] or "."
        else:
            # Exports with fields of a fixed width pad them with zero bytes.
            label = cells[self.label].rstrip("\0") if self.label < len(cells) else ""
        lacks_label = not label or is_spreadsheet_error(label)
        if not name or "\n" in label or (lacks_label and self._needs_labels):
            lack = "no path" if not name else "no usable label"
            raise ValueError(f"expected {self.layout}, but {quote(cells)} has {lack}")
        if len(cells) > self._width and self.label is not None and not is_number(label):
            raise ValueError(f"{quote(cells)} has too many cells; does a name need quotes?")
        return check_name(name), check_name(label)

    def landmarks(self, cells: list[str], places: list[int]) -> list[float]:
        if self.aligned is not None and cells[self.aligned][:1] == "1":
            return [math.nan] * len(places)
        if (numbers := read_landmarks(cells, places)) is None:
            where = f"columns {min(places) + 1} to {max(places) + 1}"
            raise ValueError(f"{quote(cells)} lacks five landmarks in {where}")
        return numbers


def _scan_images(
    path: Path,
    rows: Iterable[Row],
    columns: Columns,
    heading: list[str],
    options: ListOptions,
    landmark_places: list[int],
) -> Scan:
    try:
        reader = _RowReader(columns, options)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    labels, hashes, landmarks = Labels(), array("q"), array("f")
    unaligned = 0

    def paths() -> Iterator[str]:
        nonlocal unaligned
        with progress_bar("scanning", None, "line") as bar:
            for line, cells in rows:
                if cells == heading:  # Tables were joined.
                    continue
                try:
                    name, label = reader.read(cells)
                    if options.align:
                        landmarks.extend(reader.landmarks(cells, landmark_places))
                except ValueError as error:
                    raise ValueError(f"{path}, line {line}: {error}") from None
                labels.add(label, line)
                hashes.append(hash(name))
                unaligned += reader.aligned is not None and cells[reader.aligned][:1] == "0"
                bar.update()
                yield name

    names = Strings.join(paths())
    try:
        if reader.label is None:
            classes = labels.as_folders(options.needs_labels)
        else:
            classes = labels.as_classes(reader.layout, may_mix=options.label_column is not None)
    except ValueError as error:
        if options.needs_labels:
            raise ValueError(f"{path}, {error}") from None
        classes = labels.as_names()  # Nothing is trained on them, so -1 or a blank does no harm.
    oddities = {
        "images marked as not aligned, which are used whole": unaligned * (not options.align),
        "lines that repeat an earlier line's image": _count_repeats(hashes),
    }
    notes = [f"{what}: {count}" for what, count in oddities.items() if count]
    if landmark_places and not options.align:
        notes.append("the list's landmarks are not used: `mpsoftmax pack --align` crops by them")
    if reader.label is None and columns.width > 1:
        notes.append("no column holds labels, so each image's folder is its label")
    elif reader.label is not None and heading:
        notes.append(f"the labels are those of column {columns.title(reader.label)}")
    return Scan("list", *classes, names.ends, names.text, notes, np.reshape(landmarks, (-1, 5, 2)))


def _count_repeats(numbers: "array[int]") -> int:
    ordered = np.asarray(numbers)
    ordered.sort()  # In place, as there may be tens of millions.
    return np.count_nonzero(ordered[1:] == ordered[:-1])
