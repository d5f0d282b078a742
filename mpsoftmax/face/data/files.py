"""Images that are files of their own."""

import os
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from mpsoftmax.face.data.decode import DamagedImage


@dataclass(frozen=True, eq=False)
class Strings:
    """Millions of paths as two arrays, which can be mapped from a file; a list cannot."""

    text: np.ndarray
    ends: np.ndarray

    @classmethod
    def join(cls, strings: Iterable[str]) -> "Strings":
        text, ends = bytearray(), array("q")
        for string in strings:
            text += os.fsencode(string)
            ends.append(len(text))
        return cls(np.frombuffer(text, np.uint8), np.asarray(ends))

    def __getitem__(self, index: int) -> str:
        start = self.ends[index - 1] if index else 0
        return os.fsdecode(self.text[start : self.ends[index]].tobytes())


@dataclass(frozen=True)
class ImageFiles:
    root: str
    paths: Strings | list[str]  # Absolute, or relative to the root.
    prefix: str = ""  # The start of the paths on the machine that listed them.

    def select(self, indices: np.ndarray) -> "ImageFiles":
        return replace(self, paths=[self.paths[index] for index in indices.tolist()])

    def read(self, index: int) -> bytes:
        try:
            with open(self.name(index), "rb", buffering=0) as file:
                return file.read()
        except OSError as error:
            raise DamagedImage(error.strerror) from None
        except ValueError:
            raise DamagedImage("not a possible file name") from None

    def name(self, index: int) -> str:
        return os.path.join(self.root, self.paths[index].removeprefix(self.prefix))
