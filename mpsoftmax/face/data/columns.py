"""Tell which columns of an image list hold the paths and the labels.

The user's word comes first, then the heading, then the values. What they leave open is an error.
"""

import re
from collections import Counter
from collections.abc import Callable
from itertools import pairwise

from mpsoftmax.face.data.decode import has_image_suffix
from mpsoftmax.face.data.text import heading_key, is_number, is_path_heading, quote

Choice = str | int | None  # A heading, or a number from 1.

_LABEL_HEADING = re.compile(
    r"(label|class|identity|person|subject|individual|target)s?(id|name|index|idx|no|number)?|pid"
)
_OTHER_HEADING = re.compile(
    r"index|idx|unnamed\d*|row|aligned|split|set|subset|fold|width|height|size|score|age|gender|sex"
    r"|race|cam|camera|camid|cameraid|date|notes?|comments?"
)
_is_whole = re.compile(r"\d+([.,]0*)?|\d\.\d+[eE]\+\d+").fullmatch


def is_other_heading(cell: str) -> bool:
    """Whether it is known to name something other than a label."""
    return bool(_OTHER_HEADING.fullmatch(heading_key(cell)))


def image_position(cells: list[str]) -> int | None:
    return next((place for place, cell in enumerate(cells) if has_image_suffix(cell)), None)


class Columns:
    """The first rows of a list, by column. `heading` is empty if the list has none."""

    def __init__(self, heading: list[str], rows: list[list[str]]) -> None:
        self.first_row = rows[0]
        self.width = Counter(map(len, rows)).most_common(1)[0][0]
        self.values = [[_cell(row, place) for row in rows] for place in range(self.width)]
        self.images = [x for x in range(self.width) if self._mostly(has_image_suffix, x)]
        # R and pandas may leave out the heading of the row names.
        is_aligned = any(is_path_heading(_cell(heading, place)) for place in self.images)
        self.heading = [""] * (len(heading) == self.width - 1 and not is_aligned) + heading

    def title(self, place: int) -> str:
        name = _cell(self.heading, place)
        return f"{place + 1} ({name[:40]})" if name else str(place + 1)

    def path(self, choice: Choice) -> int:
        if choice is not None:
            return self._chosen(choice, "--path-column")
        headed = [place for place, cell in enumerate(self.heading) if is_path_heading(cell)]
        words = [place for place in self._filled() if not self._mostly(is_number, place)]
        for places in ([x for x in self.images if x in headed], self.images, headed, words):
            if len(places) == 1:
                return places[0]
        raise self._unclear("paths", self.images or headed or self._filled(), "--path-column")

    def label(self, choice: Choice, path: int) -> int | None:
        """None if no column holds labels."""
        if choice is not None:
            if self._chosen(choice, "--label-column") == path:
                raise ValueError(f"--label-column {choice} names the column of paths")
            return self._chosen(choice, "--label-column")
        keys = dict(enumerate(map(heading_key, self.heading)))
        places = [x for x, key in keys.items() if x != path and _LABEL_HEADING.fullmatch(key)]
        if places:
            return self._one_of(places)
        places = [
            place
            for place in self._filled()
            if place != path
            and place not in self.images
            and not is_other_heading(keys.get(place, ""))
            and not is_path_heading(keys.get(place, ""))
        ]
        return self._label_by_values(places, path)

    def aligned(self, path: int, label: int | None) -> int | None:
        """InsightFace's first column: 1 for an aligned image, else 0."""
        flags = set(self.values[0]) <= {"0", "1", "0.0", "1.0"}
        return 0 if (path, label) == (1, 2) and flags else None

    def _label_by_values(self, places: list[int], path: int) -> int | None:
        # Labels put images into groups. An index, a constant or a measurement does not.
        groups = [place for place in places if self._groups_images(place)]
        published = self._published_label(path)
        if published in places and (published in groups or not groups):
            return published
        if groups:
            return self._one_of(groups)
        places = [place for place in places if not self._is_index(place, path)]
        return self._one_of(places) if places else None

    def _published_label(self, path: int) -> int | None:
        """Its place in im2rec's `index label path` or InsightFace's `aligned path label`."""
        filled = self._filled()
        numbers = [place for place in filled if place != path and self._mostly(is_number, place)]
        if len(filled) < 3 or len(numbers) != len(filled) - 1 or path == filled[0]:
            return None
        first = self.values[filled[0]]
        is_index = all(a != b for a, b in pairwise(first))  # Joined lists repeat an index.
        if path == filled[-1] and (is_index or len(set(first)) == 1):
            return filled[1]
        if path == filled[1] and (is_index or set(first) <= {"0", "1"}):
            return filled[2]
        return None

    def _groups_images(self, place: int) -> bool:
        is_measurement = self._mostly(lambda x: is_number(x) and not _is_whole(x), place)
        return 1 < len(set(self.values[place])) < len(self.values[place]) and not is_measurement

    def _is_index(self, place: int, path: int) -> bool:
        """Numbers that never repeat. After the path, they may label one image of each person."""
        cells = self.values[place]
        folders = {name.replace("\\", "/").rpartition("/")[0] for name in self.values[path]}
        is_distinct = all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells) > 1
        return is_distinct and (place < path or 1 < len(folders) < len(cells))

    def _one_of(self, places: list[int]) -> int:
        """Columns that group the images alike, such as a number and a name, are as good as one."""
        columns = [self.values[place] for place in places if place < self.width]
        if len(places) > 1 and {len(set(x)) for x in columns} != {len(set(zip(*columns)))}:
            raise self._unclear("labels", places, "--label-column")
        return min(places, key=lambda x: x >= self.width or not self._mostly(is_number, x))

    def _chosen(self, choice: str | int, flag: str) -> int:
        names = [name.casefold() for name in self.heading]
        name = str(choice).strip().casefold()
        if names.count(name) == 1 and not name.isdecimal():
            return names.index(name)
        if name.isdecimal() and 1 <= int(name) <= self.width:
            return int(name) - 1
        titles = ", ".join(map(self.title, range(self.width)))
        raise ValueError(f"{flag} {choice} does not name one of its columns: {titles[:400]}")

    def _unclear(self, what: str, places: list[int], flag: str) -> ValueError:
        titles = " or ".join(map(self.title, places[:8]))
        return ValueError(
            f"the {what} may be in column {titles} of rows such as {quote(self.first_row)}; "
            f"choose with {flag}"
        )

    def _filled(self) -> list[int]:
        return [place for place in range(self.width) if self._mostly(bool, place)]

    def _mostly(self, test: Callable[[str], object], place: int) -> bool:
        cells = self.values[place]
        return 2 * sum(bool(test(cell)) for cell in cells) > len(cells)


def _cell(cells: list[str], place: int) -> str:
    return cells[place] if place < len(cells) else ""
