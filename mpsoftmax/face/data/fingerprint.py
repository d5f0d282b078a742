"""Tells whether a data set's images have changed, without decoding them."""

import os
import zlib
from contextlib import suppress

import numpy as np

from mpsoftmax.face.data.dataset import Dataset
from mpsoftmax.face.data.files import ImageFiles
from mpsoftmax.face.data.recordio import RecordImages

_CHUNK = 4096


def images_checksum(dataset: Dataset) -> int:
    """Of the files' names, sizes and times, in the data's order. Labels do not count."""
    crc = 0
    for start in range(0, len(dataset), _CHUNK):
        rows = range(min(_CHUNK, len(dataset) - start))
        images = dataset.images.select(start + np.array(rows))
        if isinstance(images, RecordImages):
            parts = [_status(images.path), images.offsets.tobytes()]
        elif isinstance(images, ImageFiles):
            parts = [_status(images.name(row)) for row in rows]
        else:
            parts = [bytes(images.read(row)) for row in rows]
        crc = zlib.crc32(b"".join(parts), crc)
    return crc


def _status(path: str) -> bytes:
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return b"%s %d %d," % (os.fsencode(path), status.st_size, status.st_mtime_ns)
    return b"absent,"
