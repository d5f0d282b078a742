"""Images that are files of their own."""

import os
import re
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np

from mpsoftmax.face.data.decode import DamagedImage, has_image_suffix

_is_absolute = re.compile(r"/|[A-Za-z]:/").match
_PROBES = 32


class ImagesNotFound(ValueError):
    """None of the images that a list names is where it was looked for."""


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
    suffix: str = ""  # For paths that were listed without one.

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
        path = os.path.join(self.root, self.paths[index].removeprefix(self.prefix))
        return path + self.suffix if self.suffix and not has_image_suffix(path) else path


def locate_images(
    path: Path, paths: Strings, folder: Path | None, flag: str = "--images"
) -> ImageFiles:
    """Find where a list's paths start: in `folder`, else beside the list or one folder down.

    Absolute paths from another machine lose as little of their common start as it takes.
    Errors name `flag` as the way to give `folder`.
    """
    places = np.unique(np.linspace(0, len(paths.ends) - 1, _PROBES).astype(int))
    probes = [paths[place] for place in places]
    prefixes, first = [""], probes[0]
    if _is_absolute(first):
        starts = (first[: end + 1] for end, letter in enumerate(first) if letter == "/")
        prefixes += [start for start in starts if all(x.startswith(start) for x in probes)]
    suffixes = ("",) if has_image_suffix(first) else ("", ".jpg", ".png", ".jpeg", ".JPEG", ".bmp")

    base = folder or path.parent
    below = [] if folder else sorted(child for child in base.iterdir() if child.is_dir())
    for suffix, roots, prefix in product(suffixes, ([base], below), prefixes):
        guesses = (ImageFiles(str(root), paths, prefix, suffix) for root in roots)
        found = [x for x in guesses if any(os.path.isfile(x.name(place)) for place in places)]
        if len(found) > 1:
            raise ValueError(
                f"the images of {path} may be in {found[0].root} or {found[1].root}; "
                f"choose with {flag}"
            )
        if found:
            return found[0]
    example = first if has_image_suffix(first) else f"{first}, {first}.jpg or {first}.png"
    raise ImagesNotFound(
        f"the images of {path}, such as {example}, are not in {base}; give their folder with {flag}"
    )
