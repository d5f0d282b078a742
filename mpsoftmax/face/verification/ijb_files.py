"""Reads IJB-B or IJB-C in InsightFace's layout: `loose_crop/` and three tables in `meta/`."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mpsoftmax.face.data.align import AlignedImages
from mpsoftmax.face.data.dataset import Dataset, renumber
from mpsoftmax.face.data.files import ImageFiles
from mpsoftmax.face.data.text import quote, read_rows

_PAIRS, _FACES, _LANDMARKS = "template_pair_label.txt", "face_tid_mid.txt", "name_5pts_score.txt"


@dataclass(frozen=True, eq=False)
class Ijb:
    faces: Dataset  # Aligned as they are read. A class is a template: images of one person.
    weights: np.ndarray  # Each image's part in its template.
    pairs: np.ndarray  # (P, 2) classes
    same: np.ndarray


def read_ijb(path: Path, images: Path | None = None) -> Ijb:
    """`path` is the set's folder, or its list of pairs. `images` replaces `loose_crop/`."""
    pair_file = _find_pair_file(path)
    face_file, landmark_file = (
        pair_file.with_name(pair_file.name.removesuffix(_PAIRS) + name)
        for name in (_FACES, _LANDMARKS)
    )
    listed, groups = _read_images(face_file, "name template media", 2, np.int64)
    names, numbers = _read_images(landmark_file, "name, five x y pairs and a score", 11, np.float64)
    if len(names) != len(listed):
        raise ValueError(
            f"{landmark_file} has {len(names)} rows, but {face_file.name} has {len(listed)}"
        )
    if names != listed and set(names) == set(listed):
        raise ValueError(
            f"{landmark_file} and {face_file.name} list the images in different orders"
        )
    files = ImageFiles(str(images or pair_file.absolute().parent.parent / "loose_crop"), names)
    for file in map(files.name, range(len(names))):
        if not os.path.isfile(file):
            raise ValueError(f"{landmark_file} names {file!r}, which does not exist")

    aligned = AlignedImages(files, numbers[:, :10].reshape(-1, 5, 2))
    faces = Dataset(aligned, *renumber(groups[:, 0]), format="ijb")
    # A video's frames count as much as one photograph.
    _, media, frames = np.unique(groups, axis=0, return_inverse=True, return_counts=True)
    weights = numbers[:, 10] / frames[media.ravel()]
    return Ijb(faces, weights, *_read_pairs(pair_file, faces.classes))


def _find_pair_file(path: Path) -> Path:
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    if path.is_file() and path.name.endswith(_PAIRS):
        return path
    found = sorted([*path.glob(f"meta/[!.]*{_PAIRS}"), *path.glob(f"[!.]*{_PAIRS}")])
    if len(found) > 1:
        raise ValueError(f"{path} holds several sets: give --ijb {found[0]} or {found[1]}")
    if not found:
        raise ValueError(f"{path} is not IJB-B or IJB-C: it has no meta/*_{_PAIRS}")
    return found[0]


def _read_images(path: Path, form: str, count: int, kind: Any) -> tuple[list[str], np.ndarray]:
    """Each row's name, and the `count` numbers after it."""
    names, numbers = [], []
    for line, (name, *cells) in read_rows(path):
        try:
            row = np.array(cells).astype(kind).reshape(count)
        except (ValueError, OverflowError):
            row = np.array(np.nan)
        if not np.isfinite(row).all():
            raise ValueError(f"{path}, line {line}: expected {form}: {quote([name, *cells])}")
        names.append(name.replace("\\", "/"))
        numbers.append(row)
    if not names:
        raise ValueError(f"{path} is empty")
    return names, np.array(numbers)


def _read_pairs(path: Path, templates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    form = "`template template 1|0`, with spaces between"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # An empty file is reported below.
            table = np.loadtxt(path, np.int64, ndmin=2, encoding="utf-8-sig")
    except ValueError as error:
        raise ValueError(f"{path} is not lines of {form}: {error}") from None
    if table.shape[1] != 3:
        raise ValueError(f"{path} is not lines of {form}")
    ids, labels = table[:, :2], table[:, 2]
    pairs = np.searchsorted(templates[:-1], ids).astype(np.int32)
    faults = {
        "has a label other than 1 or 0": (labels != 0) & (labels != 1),
        f"names a template that *_{_FACES} lacks": (templates[pairs] != ids).any(axis=1),
    }
    for fault, is_faulty in faults.items():
        if is_faulty.any():
            row = int(is_faulty.argmax())
            raise ValueError(f"{path}: pair {row + 1}, {table[row].tolist()}, {fault}")
    if labels.all() or not labels.any():
        raise ValueError(f"{path} needs both pairs of one person and pairs of two people")
    return pairs, labels == 1
