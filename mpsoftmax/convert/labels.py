"""Finds a saved head, and the `labels.json` that says whose class weights its rows are."""

from pathlib import Path

from mpsoftmax.core.json_file import read_json
from mpsoftmax.run.folder import CHECKPOINTS, LAST

LABEL_MAP = "labels.json"
_VERSION = 1


def find_head(path: Path) -> Path | None:
    """The head's folder, given that, the folder above it or a finished run."""
    folders = (path, path / "head", path / LAST / "head")
    return next((folder for folder in folders if (folder / "head.json").is_file()), None)


def labels_beside(matrix_file: Path) -> Path:
    return matrix_file.with_suffix(f".{LABEL_MAP}")


def label_file(head: Path) -> Path | None:
    """A converted head holds its own. A run keeps one for its last head and its checkpoints."""
    head = head.resolve()
    places = [head]
    if head.name == "head":
        in_checkpoint = head.parent.parent.name == CHECKPOINTS
        places.append(head.parents[2] / LAST if in_checkpoint else head.parent)
    return next((place / LABEL_MAP for place in places if (place / LABEL_MAP).is_file()), None)


def read_labels(file: Path, rows: int) -> list[str | int]:
    try:
        content = read_json(file)
        version, names = content["format_version"], content["classes"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{file} is not JSON with a format_version and classes: {error}"
        ) from error
    if version != _VERSION:
        raise ValueError(f"{file} has format version {version!r}, which needs a newer mpsoftmax")
    if not isinstance(names, list) or not rows == len(names) == len(set(map(str, names))):
        raise ValueError(f"{file} does not list {rows:,} different names, one for each class")
    return names
