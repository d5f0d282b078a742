"""Writes tables that a spreadsheet may open, and lists that `open_dataset` reads back."""

import csv
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from mpsoftmax.face.data.comments import is_spreadsheet_error
from mpsoftmax.face.data.dataset import Images
from mpsoftmax.face.data.labels import Labels
from mpsoftmax.face.data.listed_records import listed_names
from mpsoftmax.face.data.text import is_number

# Spreadsheets skip leading spaces, and some take the full-width signs too. -1 is only a number.
_could_be_formula = re.compile(r"(?!-[0-9]+\Z)(\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n])").match


def as_text(label: int | str) -> str:
    """A spreadsheet would run a name such as =A1."""
    text = str(label)
    return f"'{text}" if _could_be_formula(text) else text


def write_table(file: Path, heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # File names need not be UTF-8.
    with open(file, "w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(heading)
        writer.writerows(rows)


def write_list(file: Path, images: Images, labels: np.ndarray, names: Sequence[str]) -> None:
    """`labels` are places in `names`. An image whose label is negative is left out."""
    kept = np.flatnonzero(labels >= 0)
    texts = _listed_labels(names, np.unique(labels[kept]).tolist())
    rows = zip(listed_names(images, kept), map(texts.get, labels[kept].tolist()))
    write_table(file, ("path", "label"), rows)


def _listed_labels(names: Sequence[str], people: list[int]) -> dict[int, str]:
    """Labels that a list's reader keeps apart. Folders may be named `7`, `007` and `Ann`."""
    labels = {person: as_text(names[person]) for person in people}
    for person, label in labels.items():
        if label != label.strip() or "\n" in label or is_spreadsheet_error(label):
            labels[person] = repr(label)
    reader = Labels()
    for label in labels.values():
        reader.add(label, line=0)
    with suppress(ValueError):
        if len(reader.as_classes("", may_mix=False)[1]) == len(labels):
            return labels
    return {person: repr(x) if is_number(x) else x for person, x in labels.items()}
