"""Reads InsightFace's pickled `(images, same)` without calling anything that the file names.

NumPy's own constructors trust their arguments, so arrays are rebuilt by stand-ins.
"""

import pickle
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

MAX_UNPACKED_BYTES = 8 << 30
_TYPE_CODES = ("b1", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f4", "f8")
# The unpickler raises these without words.
_REASONS: dict[type, str] = {EOFError: "it ends too soon", KeyError: "it is not a pickle"}


def read_bin(path: Path) -> tuple[list[bytes], list[bool]]:
    """The encoded images, two for each pair, and whether each pair is one person."""
    _check_size(path, path.stat().st_size)
    with path.open("rb") as stream:
        try:
            unpickler = _Unpickler(stream)
            images, same = unpickler.load()
            images = [unpickler.as_bytes(_encoded(image)) for image in images]
            flags = [_flag(flag) for flag in (same.values if isinstance(same, _Array) else same)]
        except Exception as error:  # A damaged pickle can raise anything.
            reason = _REASONS.get(type(error), error)
            raise ValueError(f"{path} is not a whole verification .bin file: {reason}") from error
    _check_size(path, sum(map(len, images)))
    if len(images) != 2 * len(flags):
        raise ValueError(f"{path} has {len(images)} images for {len(flags)} pairs")
    return images, flags


def _check_size(path: Path, size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise ValueError(
            f"{path} unpacks to {size / 2**30:.1f} GiB, over the limit of "
            f"{MAX_UNPACKED_BYTES >> 30} GiB: give its images as files, with a pair list"
        )


class _Type:
    def __init__(self, code: str | bytes, *_: object) -> None:
        self.code = _text(code)
        if self.code not in _TYPE_CODES:
            raise ValueError(f"it holds an array of type {self.code!r}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = np.dtype(self.code).newbyteorder(">" if _text(state[1]) == ">" else "<")


class _Array:
    """An array's elements, flattened: both (N,) and (N, 1) occur."""

    data: bytes
    values: np.ndarray

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, kind, _, self.data = state
        self.values = np.frombuffer(self.data, kind.dtype)


def _from_buffer(data: bytes, kind: _Type, *_: object) -> _Array:
    array = _Array()
    array.data, array.values = data, np.frombuffer(data, kind.dtype)
    return array


def _scalar(kind: _Type, data: bytes) -> object:
    return np.frombuffer(data, kind.dtype).item()


_STAND_INS = {
    "numpy.dtype": _Type,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
}
_BYTES_MAKERS = ("_codecs.encode", "builtins.bytearray", "__builtin__.bytearray")


class _Unpickler(pickle._Unpickler):
    """The one written in Python, since C's fills a memo as long as any index that a file names."""

    # A bytearray is filled to its stated length before it is read, so take it as bytes.
    dispatch = pickle._Unpickler.dispatch | {
        pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]]
    }

    def __init__(self, stream: BinaryIO) -> None:
        super().__init__(stream, encoding="bytes")
        self._copies: dict[int, tuple[object, bytes]] = {}  # Each source is kept, for its id.

    def as_bytes(self, data: str | bytes = b"", _encoding: object = None) -> bytes:
        """A pickle can name one value any number of times, so each is copied at most once."""
        if isinstance(data, bytes):
            return data
        if id(data) not in self._copies:
            # Protocols 0 to 2 spell bytes as Latin-1 text.
            copy = data.encode("latin-1") if isinstance(data, str) else memoryview(data).tobytes()
            self._copies[id(data)] = data, copy
        return self._copies[id(data)][1]

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in _BYTES_MAKERS:
            return self.as_bytes
        stand_in = _STAND_INS.get(f"{module}.{name}".replace("numpy._core.", "numpy.core."))
        if stand_in is None:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which is refused")
        return stand_in


def _text(value: str | bytes) -> str:
    return value.decode("ascii") if isinstance(value, bytes) else value


def _encoded(image: object) -> Any:
    if isinstance(image, _Array):
        return image.data
    if isinstance(image, bytes | bytearray):
        return image
    raise ValueError(f"an image is of type {type(image).__name__}, not bytes or an array")


def _flag(flag: object) -> bool:
    if not isinstance(flag, int | float | np.generic):
        raise ValueError(f"a pair's label is of type {type(flag).__name__}")
    if flag not in (1, 0, -1):
        raise ValueError(f"a pair's label is {flag}, not 1, 0 or -1")
    return bool(flag == 1)
