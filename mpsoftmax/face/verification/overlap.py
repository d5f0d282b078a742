"""Names the people and the files of a validation set that were trained on too."""

import hashlib
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from mpsoftmax.convert.labels import find_head, names_of
from mpsoftmax.core.checkpoint import Checkpoint
from mpsoftmax.face.data.dataset import Dataset
from mpsoftmax.face.data.listed_records import listed_names

# Looking for copies reads every training file's size. In larger sets, only paths are compared.
_COPIES_UP_TO = 100_000
_NAMED = 5


def trained_people(model: Path) -> list[str]:
    """Those of a run or of one of its models. Other models do not say."""
    head = find_head(model) if model.is_dir() else None
    names = head and names_of(head, Checkpoint(head, "head").shapes["weight"][0])
    return names.people if names else []


def shared_people(trained: Iterable[str], people: Iterable[str], name: object) -> list[str]:
    """A note, if there are any. Every set has a person 7, so numbers do not count."""
    shared = {x for x in set(people).intersection(trained) if not x.isdecimal()}
    return _note(shared, f"people of {name}")


def shared_files(training: Dataset, files: Collection[str], name: object) -> list[str]:
    paths = {os.path.abspath(file) for file in files}
    sizes = set(map(_size, paths)) - {None} if len(training) <= _COPIES_UP_TO else set()
    shared, contents = set(), set()
    for file in listed_names(training.images, np.arange(len(training))):
        if file in paths:
            shared.add(file)
        elif sizes and _size(file) in sizes:
            contents.add(_digest(file))
    if contents := contents - {None}:
        shared.update(file for file in paths if _digest(file) in contents)
    return _note(shared, f"images of {name}")


def _size(file: str) -> int | None:
    with suppress(OSError, ValueError):
        return os.path.getsize(file)
    return None


def _digest(file: str) -> bytes | None:
    with suppress(OSError, ValueError):
        return hashlib.sha256(Path(file).read_bytes()).digest()
    return None


def _note(shared: set[str], what: str) -> list[str]:
    first = sorted(shared)[:_NAMED]
    more = f" and {len(shared) - len(first):,} more" if len(shared) > len(first) else ""
    text = f"{what} that are in the training set too, so its scores are too good"
    return [f"{text}: {', '.join(first)}{more}"] if shared else []
