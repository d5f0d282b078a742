"""MXNet's RecordIO: frames, and the image records inside them."""

import os
import struct
import weakref
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from mpsoftmax.face.data.decode import DamagedImage

MAGIC = 0xCED7230A
MAGIC_BYTES = MAGIC.to_bytes(4, "little")
LENGTH_BITS = 29
FRAME = struct.Struct("<II")  # magic, part << LENGTH_BITS | length
HEADER = struct.Struct("<IfQQ")  # number of labels that follow, label if none do, two ids

# A payload is cut wherever it holds the magic number at a multiple of four bytes.
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)


class BrokenRecord(DamagedImage):
    """The frames themselves are wrong, whatever the image inside is like."""


def read_record(descriptor: int, offset: int) -> tuple[bytes, int]:
    """Return the payload at `offset`, and the next record's offset."""
    pieces: list[bytes] = []
    while True:
        magic, word = FRAME.unpack(_read_exactly(descriptor, FRAME.size, offset))
        part, length = divmod(word, 1 << LENGTH_BITS)
        if magic != MAGIC or part not in ((_MIDDLE, _LAST) if pieces else (_WHOLE, _FIRST)):
            raise BrokenRecord(f"damaged or not RecordIO: no record starts at byte {offset}")
        pieces.append(_read_exactly(descriptor, length, offset + FRAME.size))
        offset += FRAME.size + length + -length % 4
        if part in (_WHOLE, _LAST):
            return MAGIC_BYTES.join(pieces), offset


def _read_exactly(descriptor: int, length: int, offset: int) -> bytes:
    data = os.pread(descriptor, length, offset)
    if len(data) < length:
        raise BrokenRecord(f"truncated: it ends inside a record, at byte {offset + len(data)}")
    return data


def split_payload(payload: bytes) -> tuple[Sequence[float], bytes]:
    """Return a record's labels and its image."""
    try:
        count, label, _, _ = HEADER.unpack_from(payload)
        labels = struct.unpack_from(f"<{count}f", payload, HEADER.size) if count else (label,)
    except struct.error:
        raise BrokenRecord("not a file of images: a record has no room for its labels") from None
    return labels, payload[HEADER.size + 4 * count :]


def encode_record(key: int, label: int | tuple[int, int], image: bytes = b"") -> bytes:
    """The frames of one record."""
    if isinstance(label, tuple):
        payload = HEADER.pack(2, 0, key, 0) + struct.pack("<2f", *label) + image
    else:
        payload = HEADER.pack(0, label, key, 0) + image
    if len(payload) >> LENGTH_BITS:
        raise ValueError(f"a record holds under 512 MiB, but record {key} has {len(payload)} bytes")
    cuts = 4 * np.flatnonzero(np.frombuffer(payload, "<u4", len(payload) // 4) == MAGIC)
    starts, ends = [0, *(cuts + 4).tolist()], [*cuts.tolist(), len(payload)]
    parts = [_FIRST, *[_MIDDLE] * (len(cuts) - 1), _LAST] if len(cuts) else [_WHOLE]
    frames = [
        FRAME.pack(MAGIC, part << LENGTH_BITS | end - start) + payload[start:end]
        for part, start, end in zip(parts, starts, ends, strict=True)
    ]
    return b"".join(frames) + bytes(-len(payload) % 4)


class RecordImages:
    def __init__(self, path: str, offsets: np.ndarray) -> None:
        self.path, self.offsets = path, offsets

    def __reduce__(self) -> tuple[type, tuple[str, np.ndarray]]:
        return RecordImages, (self.path, self.offsets)  # A descriptor means nothing elsewhere.

    @cached_property
    def _descriptor(self) -> int:
        descriptor = os.open(self.path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def select(self, indices: np.ndarray) -> "RecordImages":
        return RecordImages(self.path, self.offsets[indices])

    def read(self, index: int) -> bytes:
        payload, _ = read_record(self._descriptor, int(self.offsets[index]))
        return split_payload(payload)[1]

    def name(self, index: int) -> str:
        offset = int(self.offsets[index])
        try:
            key = HEADER.unpack_from(read_record(self._descriptor, offset)[0])[2]
        except (BrokenRecord, struct.error):
            return f"{self.path}, byte {offset}"
        return f"{self.path}, record {key} at byte {offset}"
