"""The forms of a pair list's entries: LFW's, a table of two images and a label, and CALFW's."""

import re
from typing import NamedTuple

from mpsoftmax.face.data.columns import is_other_heading
from mpsoftmax.face.data.decode import has_image_suffix
from mpsoftmax.face.data.text import Row, heading_key, whole_number

FORMS = (
    "`name i j` or `name i name j` with numbers or files, `path path 1|0` or two lines of "
    "`path label`"
)

_LABELS = {
    **dict.fromkeys(("1", "+1", "true", "yes", "same", "match", "genuine"), True),
    **dict.fromkeys(("0", "-1", "false", "no", "different", "diff", "mismatch", "impostor"), False),
}
_LABEL_HEADING = re.compile(r"(is)?(same|match|genuine)(person|identity|id)?|label|target")
_REVERSED_HEADING = re.compile(r"(is)?(diff|different|mismatch|impostor|notsame)(person|people)?")


class Pair(NamedTuple):
    images: tuple[str, str]  # As the list has them, which may be without a suffix.
    lines: tuple[int, int]
    same: bool


def read_entries(heading: list[str], rows: list[Row]) -> list[Pair]:
    """Errors start with the line's number."""
    if has_people_and_files(rows):
        return [_read_lfw_row(row) for row in rows]
    first = rows[0][1]
    images = [place for place, cell in enumerate(first) if has_image_suffix(cell)]
    if len(images) == 2:
        return _read_table(heading, rows, images)
    if len(images) == 1 and len(first) == 2:
        return _read_two_lines(rows, images[0])
    # LFW's last column numbers images from 1, so it holds no label for two people.
    if all(len(cells) == 3 for _, cells in rows):
        for label in (2, 0):
            if False in (labels := [_label(cells, label) for _, cells in rows]) and _fits(labels):
                return _read_table(heading, rows, [x for x in range(3) if x != label])
    return [_read_lfw_row(row) for row in rows]


def has_people_and_files(rows: list[Row]) -> bool:
    """Whether these are LFW's rows with files for the numbers, as `Ann a.jpg Bo b.jpg` shows."""
    wide = [cells for _, cells in rows if len(cells) == 4]
    two_people = [x for x in wide if list(map(has_image_suffix, x)) == [False, True, False, True]]
    return 2 * len(two_people) > len(wide) and not any(
        _fits([_label(cells, place) for cells in two_people]) for place in (0, 2)
    )


def is_label_heading(cell: str) -> bool:
    return bool(_LABEL_HEADING.fullmatch(heading_key(cell)))


def number(cell: str) -> int | None:
    try:
        return whole_number(cell)
    except ValueError:
        return None


def _read_lfw_row(row: Row) -> Pair:
    line, cells = row
    match [*cells[:2], cells[0], cells[2]] if len(cells) == 3 else cells:
        case [name, i, other, j] if name and other and not has_image_suffix(name):
            if (first := _image_of(name, i)) and (second := _image_of(other, j)):
                return Pair((first, second), (line, line), name == other)
    raise _bad(row, FORMS)


def _image_of(person: str, cell: str) -> str | None:
    """A number or a bare file name stands for an image in the person's folder."""
    if has_image_suffix(cell):
        return cell if "/" in cell or "\\" in cell else f"{person}/{cell}"
    return None if number(cell) is None else f"{person}/{person}_{number(cell):04}"


def _read_table(heading: list[str], rows: list[Row], images: list[int]) -> list[Pair]:
    label = _label_column(heading, rows, images)
    has_suffixes = has_image_suffix(rows[0][1][images[0]])
    pairs = []
    for line, cells in rows:
        first, second = (cells[place] if place < len(cells) else "" for place in images)
        is_image = has_image_suffix if has_suffixes else bool
        same = _label(cells, label)
        if same is None or not (is_image(first) and is_image(second)):
            raise _bad((line, cells), f"two images with 1 or 0 in column {label + 1}")
        pairs.append(Pair((first, second), (line, line), same))
    return pairs


def _label_column(heading: list[str], rows: list[Row], images: list[int]) -> int:
    keys = dict(enumerate(map(heading_key, heading)))
    others = [
        place
        for place in range(max(len(heading), len(rows[0][1])))
        if place not in images and not is_other_heading(keys.get(place, ""))
    ]
    if not others:
        raise _bad(rows[0], "followed by a label: 1 for one person, 0 for two")
    headed = [place for place in others if is_label_heading(keys.get(place, ""))]
    fitting = [
        place
        for place in headed or others
        if _fits([_label(cells, place) for _, cells in rows if any(cells[place : place + 1])])
    ]
    if len(fitting) > 1:
        doubt = f"column {fitting[0] + 1} or {fitting[1] + 1} may be the label"
        raise _bad(rows[0], f"clear: {doubt}; give just one of them the heading `same`")
    label = (fitting or headed or others)[0]
    if _REVERSED_HEADING.fullmatch(keys.get(label, "")):
        raise _bad(rows[0], f"clear under the heading {heading[label]!r}: 1 must mean one person")
    return label


def _read_two_lines(rows: list[Row], image: int) -> list[Pair]:
    """Both lines of a pair have one number, which is 0 for two people."""
    marks = []
    for line, cells in rows:
        marks.append(number(cells[1 - image]) if len(cells) == 2 else None)
        if marks[-1] is None or not has_image_suffix(cells[image]):
            raise _bad((line, cells), "an image and a number, as the first line is")
    pairs = []
    for place in range(0, len(rows), 2):
        if marks[place + 1 : place + 2] != [marks[place]]:
            raise _bad(rows[place], "followed by the pair's other image, with the same label")
        (line, cells), (next_line, next_cells) = rows[place : place + 2]
        pairs.append(Pair((cells[image], next_cells[image]), (line, next_line), marks[place] != 0))
    if marks.count(0) <= 2:
        raise _bad(rows[0], "half of a pair: the labels seem to number people, as few are 0")
    return pairs


def _label(cells: list[str], place: int) -> bool | None:
    cell = cells[place] if place < len(cells) else ""
    return _LABELS.get(re.sub(r"[.,]0+$", "", cell.lower()))


def _fits(labels: list[bool | None]) -> bool:
    """Whether a column holds labels. A few bad cells are then named by their lines."""
    return labels.count(None) < 0.1 * len(labels)


def _bad(row: Row, expected: str) -> ValueError:
    line, cells = row
    return ValueError(f"line {line}: {' '.join(cells)[:200]!r} is not {expected}")
