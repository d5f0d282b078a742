"""Writes `findings.csv`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from mpsoftmax.face.cleaning.findings import DAMAGED, DUPLICATE, NO_ONE, TESTED, Cleaned
from mpsoftmax.face.data.dataset import Dataset
from mpsoftmax.face.data.escapes import as_text
from mpsoftmax.face.data.listed_records import listed_names
from mpsoftmax.face.data.write_list import write_table


def write_findings(
    file: Path, dataset: Dataset, names: Sequence[str], test_names: Sequence[str], cleaned: Cleaned
) -> None:
    def rows() -> Iterator[tuple[str, ...]]:
        for kind, findings in cleaned.findings.items():
            images = np.array([one.image for one in findings], int)
            others = np.array([one.other for one in findings], int)
            people = test_names if kind == TESTED else names
            named = ("" if other == NO_ONE else as_text(people[other]) for other in others)
            described = listed_names(dataset.images, others) if kind == DUPLICATE else named
            for one, path, other in zip(findings, listed_names(dataset.images, images), described):
                cosine = "" if kind == DAMAGED else f"{one.cosine:.4f}"
                yield kind, path, as_text(names[dataset.labels[one.image]]), other, cosine

    write_table(file, ("kind", "path", "label", "other", "cosine"), rows())
