"""Scan LFW's list of people: `name count` lines, for files `name/name_0001.jpg` onwards."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from mpsoftmax.face.data.dataset import name_array, renumber
from mpsoftmax.face.data.files import Strings
from mpsoftmax.face.data.scan import Scan
from mpsoftmax.face.data.text import Row, check_name, is_number, quote, trimmed, whole_number

_MOST_IMAGES_OF_A_PERSON = 9999  # LFW numbers them with four digits.


def is_person_row(cells: list[str]) -> bool:
    fields = trimmed(cells)
    return [bool(is_number(x)) for x in fields] == [False, True] and "/" not in fields[0]


def scan_people(path: Path, rows: Iterable[Row]) -> Scan:
    counts: dict[str, int] = {}
    promised = None
    for line, cells in rows:
        fields = trimmed(cells)
        try:
            if len(fields) == 1 and is_number(fields[0]):  # How many people follow.
                promised = len(counts) + whole_number(fields[0])
                continue
            count = whole_number(fields[1]) if len(fields) == 2 else 0
            if not 1 <= count <= _MOST_IMAGES_OF_A_PERSON:
                raise ValueError(
                    f"expected a name and 1 to {_MOST_IMAGES_OF_A_PERSON} images: {quote(fields)}"
                )
            if check_name(fields[0]) in counts:
                raise ValueError(f"{fields[0]} is listed twice")
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
        counts[fields[0]] = count
    agrees = promised in (None, len(counts))
    notes = [] if agrees else [f"the list announces {promised} people but names {len(counts)}"]
    names = Strings.join(
        f"{name}/{name}_{number:04}.jpg"
        for name, count in counts.items()
        for number in range(1, count + 1)
    )
    labels, classes = renumber(name_array(counts))
    labels = np.repeat(labels, list(counts.values()))
    return Scan("people", labels, classes, names.ends, names.text, notes)
