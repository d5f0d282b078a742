"""Writes tables that a spreadsheet may open, and lists that `open_dataset` reads back."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from mpsoftmax.face.data.dataset import Images
from mpsoftmax.face.data.escapes import escape_name, escape_path
from mpsoftmax.face.data.listed_records import listed_names

_reads_back_as_number = re.compile(r"0|[1-9][0-9]{0,17}").fullmatch


def write_table(file: Path, heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # File names need not be UTF-8.
    with open(file, "w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(heading)
        writer.writerows(rows)


def write_list(file: Path, images: Images, labels: np.ndarray, names: Sequence[str]) -> None:
    """`labels` are places in `names`. An image whose label is negative is left out."""
    kept = np.flatnonzero(labels >= 0)
    texts = {person: names[person] for person in np.unique(labels[kept]).tolist()}
    if not all(map(_reads_back_as_number, texts.values())):
        texts = {person: escape_name(name) for person, name in texts.items()}
    paths = map(escape_path, listed_names(images, kept))
    write_table(file, ("path", "label"), zip(paths, map(texts.get, labels[kept].tolist())))
