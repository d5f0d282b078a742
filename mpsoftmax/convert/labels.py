"""Finds a saved head, and the names that say whose class weights its rows are."""

from pathlib import Path

from mpsoftmax.run import checkpoints
from mpsoftmax.run.class_names import ClassNames
from mpsoftmax.run.folder import BEST, HEAD, LABEL_MAP, LAST, UNTRAINED_HEAD


def find_head(path: Path) -> Path | None:
    """The head's folder, given that, the folder above it or a run.

    A run stands for its best model if that head has trained, else its last or newest checkpoint.
    """
    best = () if (path / BEST / UNTRAINED_HEAD).exists() else (path / BEST,)
    models = (path, *best, path / LAST, *reversed(checkpoints.stored(path)))
    folders = (path, *(model / HEAD for model in models))
    return next((folder for folder in folders if (folder / "head.json").is_file()), None)


def labels_beside(matrix_file: Path) -> Path:
    return matrix_file.with_suffix(f".{LABEL_MAP}")


def names_of(head: Path, rows: int) -> ClassNames | None:
    """A converted head holds its own. In a run, the model or the checkpoint around it has them."""
    if (head / LABEL_MAP).is_file():
        return ClassNames.read(head / LABEL_MAP, rows)
    for model in (place.parent for place in (head, head.resolve()) if place.name == HEAD):
        if (model / LABEL_MAP).is_file():
            return ClassNames.read(model / LABEL_MAP, rows)
        if (model / "run.json").is_file() and (names := checkpoints.describe(model)[1]):
            if len(names.classes) != rows:
                raise ValueError(f"{head} has {rows:,} classes, but its run names another number")
            return names
    return None
