"""A list may name the images inside a `.rec`, each as `train.rec#OFFSET`."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mpsoftmax.face.data.dataset import Images
from mpsoftmax.face.data.files import Strings
from mpsoftmax.face.data.recordio import RecordImages

_record = re.compile(r"(.+\.rec)#([0-9]{1,18})", re.IGNORECASE).fullmatch
_CHUNK = 1 << 14


def listed_names(images: Images, indices: np.ndarray) -> Iterator[str]:
    """What a list calls these images."""
    for start in range(0, len(indices), _CHUNK):
        chosen = images.select(some := indices[start : start + _CHUNK])
        if isinstance(chosen, RecordImages):
            yield from (f"{chosen.path}#{offset}" for offset in chosen.offsets.tolist())
        else:
            yield from map(chosen.name, range(len(some)))


def listed_records(path: Path, paths: Strings, folder: Path | None) -> RecordImages | None:
    """None if the list `path` names files. With a `folder`, the `.rec` is in that."""
    if not (first := _record(paths[0])):
        return None
    offsets = np.empty(len(paths.ends), np.int64)
    for row in range(len(offsets)):
        match = _record(paths[row])
        if not match or match[1] != first[1]:
            raise ValueError(f"{path} lists records of {first[1]}, so it cannot list {paths[row]}")
        offsets[row] = int(match[2])
    file = folder / Path(first[1]).name if folder else path.parent / first[1]
    if not file.is_file():
        raise ValueError(f"{path} lists records of {file}, which does not exist; see --images")
    return RecordImages(str(file), offsets)
