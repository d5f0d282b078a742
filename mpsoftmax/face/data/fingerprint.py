"""Tells whether a data set's images have changed, without decoding them."""

import os
import zlib
from contextlib import suppress

import numpy as np

from mpsoftmax.face.data.dataset import Dataset
from mpsoftmax.face.data.decode import DamagedImage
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


def contents_checksum(dataset: Dataset) -> int:
    """Of the encoded images, so it is the same for a copy of the data."""
    crc = 0
    for row in range(len(dataset)):
        with suppress(DamagedImage):
            crc = zlib.crc32(bytes(dataset.images.read(row)), crc)
    return crc


def _status(path: str) -> bytes:
    with suppress(OSError, ValueError):
        status = os.stat(path)
        # Unlike the time of modification, this one shows that another file has taken the name.
        return b"%s %d %d," % (os.fsencode(path), status.st_size, status.st_ctime_ns)
    return b"absent,"
