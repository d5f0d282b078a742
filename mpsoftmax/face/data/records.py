"""Scan a `.rec` file, and check its `.idx` and `property` against what it really holds."""

import os
import struct
import warnings
from array import array
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpsoftmax.face.data import recordio
from mpsoftmax.face.data.dataset import renumber
from mpsoftmax.face.data.scan import Scan, Watch
from mpsoftmax.face.data.text import read_rows, whole_number
from mpsoftmax.run.bars import progress_bar

FLOAT32_EXACT = 2**24

_CHUNK = 4 << 20
_RECORD_START = struct.Struct("<IIIf16xf")  # A frame, a header and the first label after it.
_SMALLEST_IMAGE = 16


class _Records(NamedTuple):
    offsets: np.ndarray
    labels: np.ndarray  # float32: the first of each record
    is_image: np.ndarray  # False for InsightFace's header and identity records


def scan_records(path: Path, watch: Watch) -> Scan:
    index = path.with_suffix(".idx")
    watch.add(path)
    watch.add(index)
    try:
        records = _walk(path)
    except recordio.BrokenRecord as error:
        raise ValueError(f"{path} is {error}") from None
    if index.exists():
        _check_index(index, path, records.offsets)
    offsets, labels = records.offsets[records.is_image], records.labels[records.is_image]
    if len(labels) == 0:
        raise ValueError(f"{path} holds no images")
    # The header's first number is the key after the last image; identities' numbers are smaller.
    end_key = records.labels[~records.is_image].max(initial=0)
    if end_key > np.float32(len(labels) + 1):
        raise ValueError(
            f"{path} is truncated: its header counts {end_key - 1:.0f} images, "
            f"but it holds {len(labels)}"
        )
    valid = (labels >= 0) & (labels < 2.0**63) & (labels == np.floor(labels))
    if not valid.all():
        first = int(valid.argmin())
        name = recordio.RecordImages(str(path), offsets).name(first)
        raise ValueError(f"{name}: the label {labels[first]:g} is not a whole number from 0")
    scan = Scan("recordio", *renumber(labels.astype(np.int64)), offsets)
    if scan.classes[-1] > FLOAT32_EXACT:
        scan.notes.append(
            f"labels reach {scan.classes[-1]}, but a .rec rounds those above {FLOAT32_EXACT}: "
            "people may have been merged when it was written"
        )
    return scan


def _walk(path: Path) -> _Records:
    """Follow the frames from first to last. That needs no index, and finds any break."""
    offsets, labels, is_image = array("q"), array("f"), bytearray()
    size, offset = path.stat().st_size, 0
    chunk, chunk_start = b"", 0
    unpack, start_size = _RECORD_START.unpack_from, _RECORD_START.size
    frame_size, header_size = recordio.FRAME.size, recordio.HEADER.size
    longest = 1 << recordio.LENGTH_BITS
    with open(path, "rb") as file, progress_bar("scanning", size, "B") as bar:
        while offset < size:
            if offset + start_size > chunk_start + len(chunk):
                bar.update(offset - chunk_start)
                chunk = os.pread(file.fileno(), _CHUNK, offset).ljust(start_size, b"\0")
                chunk_start = offset
            magic, length, count, label, first_label = unpack(chunk, offset - chunk_start)
            end, image_size = offset + frame_size + length, length - header_size - 4 * count
            offsets.append(offset)
            if magic == recordio.MAGIC and length < longest and image_size >= 0 and end <= size:
                labels.append(first_label if count else label)
                offset = end + -length % 4
            else:  # A record in several frames, or a broken one.
                payload, offset = recordio.read_record(file.fileno(), offset)
                all_labels, image = recordio.split_payload(payload)
                labels.append(all_labels[0])
                count, image_size = recordio.HEADER.unpack_from(payload)[0], len(image)
            is_image.append(count != 2 or image_size >= _SMALLEST_IMAGE)
    return _Records(np.asarray(offsets), np.asarray(labels), np.frombuffer(is_image, bool))


def _check_index(index: Path, path: Path, offsets: np.ndarray) -> None:
    remedy = "restore it, or remove it: it is not needed"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # An empty index is reported below.
            listed = np.loadtxt(index, np.int64, usecols=1, ndmin=1, encoding="utf-8-sig")
    except ValueError as error:
        raise ValueError(f"{index} is not lines of key and offset ({error}); {remedy}") from None
    listed = np.unique(listed)
    if np.array_equal(listed, offsets):
        return
    size = path.stat().st_size
    if np.array_equal(listed[listed < size], offsets) and size in listed:
        raise ValueError(
            f"{path} is truncated: it holds {len(offsets)} records, "
            f"but {index.name} lists {len(listed)}"
        )
    strangers = np.setdiff1d(listed, offsets, assume_unique=True)
    if len(strangers):
        raise ValueError(
            f"{index} belongs to another file: no record of {path.name} starts at byte "
            f"{strangers[0]}; {remedy}"
        )
    raise ValueError(
        f"{index} is incomplete or belongs to another file: it lists {len(listed)} of the "
        f"{len(offsets)} records in {path.name}; {remedy}"
    )


def check_property(path: Path, classes: np.ndarray) -> None:
    """Check the `property` beside a `.rec`. It may count the labels in use, or up to the last."""
    file = path.with_name("property")
    if not file.is_file() or (path.stem != "train" and path.with_stem("train").exists()):
        return
    remedy = "correct it, or remove it: it is not needed"
    try:
        fields = next(fields for _, fields in read_rows(file) if fields[0][0].isdigit())
        declared, _, _ = map(whole_number, ",".join(fields).replace(";", ",").split(",")[:3])
    except (StopIteration, ValueError):
        raise ValueError(f"{file} must start with classes,height,width; {remedy}") from None
    if declared not in (len(classes), classes[-1] + 1):
        raise ValueError(
            f"{file} says {declared} classes, but the labels in {path.name} make {len(classes)}, "
            f"from {classes[0]} to {classes[-1]}; unless {path.name} is incomplete, {remedy}"
        )
