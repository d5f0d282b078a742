"""Reads LFW's pair lists and `path path 1|0` lists, and finds their images."""

import math
import os
from pathlib import Path
from typing import NamedTuple

from mpsoftmax.face.data.decode import SUFFIXES
from mpsoftmax.face.data.files import ImageFiles, Strings
from mpsoftmax.face.data.lists import locate_images
from mpsoftmax.face.data.text import read_rows, whole_number

_LABELS = {
    **dict.fromkeys(("1", "true", "yes"), True),
    **dict.fromkeys(("0", "-1", "false", "no"), False),
}
_FORMS = "`name i j`, `name i name j` or `path path 1|0`"


class _Pair(NamedTuple):
    first: str
    second: str
    same: bool


def read_pair_list(path: Path, folder: Path | None, flag: str) -> tuple[list[str], list[bool]]:
    """The image files, two for each pair, and whether each pair is one person."""
    pairs = _read_pairs(path)
    if not pairs:
        raise ValueError(f"{path} holds no pairs: its lines should be {_FORMS}")
    images = _locate(path, [name for pair in pairs.values() for name in pair[:2]], folder, flag)
    files = [images.name(index) for index in range(2 * len(pairs))]
    lines = list(pairs)
    for index, file in enumerate(files):
        if not os.path.isfile(file):
            raise ValueError(f"{path}, line {lines[index // 2]}: {file!r} does not exist")
    return files, [pair.same for pair in pairs.values()]


def _read_pairs(path: Path) -> dict[int, _Pair]:
    """The pairs by line number. Names in LFW's form have no suffix yet."""
    pairs: dict[int, _Pair] = {}
    announced = 0
    for line, fields in read_rows(path):
        if pair := _parse(fields):
            pairs[line] = pair
        elif not pairs and not announced and (count := _count(fields)):
            announced = count
        elif pairs or not _is_heading(fields):
            raise ValueError(f"{path}, line {line}: {' '.join(fields)[:200]!r} is not {_FORMS}")
    # LFW's count is of the pairs of each kind; other lists give the total.
    if announced and len(pairs) not in (announced, 2 * announced):
        raise ValueError(
            f"{path} has {len(pairs)} pairs, but its count line announces {2 * announced}: "
            "if it was changed on purpose, remove that line"
        )
    return pairs


def _parse(fields: list[str]) -> _Pair | None:
    match fields:
        case [first, second, label, *notes] if _is_image(first) and _is_image(second):
            same = _LABELS.get(label.lower().removesuffix(".0"))
            # A further number could be the label just as well.
            if same is not None and all(_number(note) is None for note in notes):
                return _Pair(first.replace("\\", "/"), second.replace("\\", "/"), same)
        case [name, i, j]:
            return _parse([name, i, name, j])
        case [name, i, other, j] if _number(i) is not None and _number(j) is not None:
            first, second = f"{name}/{name}_{_number(i):04}", f"{other}/{other}_{_number(j):04}"
            return _Pair(first, second, name == other)
    return None


def _count(fields: list[str]) -> int:
    """What a line of `pairs` or `folds pairs` announces; 0 for any other line."""
    words = " ".join(fields).split()
    return math.prod(_number(word) or 0 for word in words) if len(words) <= 2 else 0


def _locate(path: Path, names: list[str], folder: Path | None, flag: str) -> ImageFiles:
    def ending_in(suffix: str) -> ImageFiles:
        paths = Strings.join(name if _is_image(name) else name + suffix for name in names)
        return locate_images(path, paths, folder, flag)

    try:
        return ending_in(".jpg")
    except ValueError as error:
        try:
            return ending_in(".png")  # Face aligners often save LFW's crops as PNG.
        except ValueError:
            raise error from None


def _number(field: str) -> int | None:
    try:
        return whole_number(field)
    except ValueError:
        return None


def _is_image(field: str) -> bool:
    return field.lower().endswith(SUFFIXES)


def _is_heading(fields: list[str]) -> bool:
    """A title or column names. What could be a damaged pair is not skipped."""
    words = " ".join(fields).split()
    could_be_lfw = len(words) <= 5 and any(_number(field) is not None for field in fields)
    return not could_be_lfw and not any(map(_is_image, words))
