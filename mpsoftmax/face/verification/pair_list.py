"""Reads LFW's pair lists and `path path 1|0` lists, also as a spreadsheet saves them."""

import csv
import math
import re
from pathlib import Path
from typing import NamedTuple

from mpsoftmax.face.data.decode import SUFFIXES

_DELIMITERS = "\t,; "
_LABELS = {"1": True, "true": True, "0": False, "-1": False, "false": False}
_FORMS = "`name i j`, `name i name j` or `path path 1|0`"


class ListedPair(NamedTuple):
    line: int
    candidates: tuple[list[str], list[str]]
    """For each of the two images, the paths that it may have, the usual one first."""
    same: bool


def read_pair_list(path: Path) -> list[ListedPair]:
    pairs: list[ListedPair] = []
    announced = None
    for number, line in enumerate(_lines(path), 1):
        words = re.findall(r'[^\s,;"]+', line)
        if not words or line.lstrip().startswith("#"):
            continue
        parsed = (_parse(number, _split(line, delimiter)) for delimiter in _DELIMITERS)
        counts = [_whole(word) for word in words]
        if pair := next(filter(None, parsed), None):
            pairs.append(pair)
        elif not pairs and len(words) <= 2 and all(counts):
            announced = math.prod(filter(None, counts))
        elif pairs or not _is_heading(words):
            raise ValueError(f"{path}, line {number}: {line.strip()[:120]!r} is not {_FORMS}")
    # LFW's count is of the pairs of each kind; other lists give the total.
    if announced is not None and len(pairs) not in (announced, 2 * announced):
        raise ValueError(
            f"{path} has {len(pairs)} pairs, but its count line announces {2 * announced}: "
            "if it was shortened on purpose, remove that line"
        )
    return pairs


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8 ({error})") from error


def _split(line: str, delimiter: str) -> list[str]:
    text = line.replace("\t", " ") if delimiter == " " else line
    try:
        fields = next(csv.reader([text], delimiter=delimiter))
    except csv.Error:
        return []
    return [field.strip() for field in fields if field.strip()]


def _parse(line: int, fields: list[str]) -> ListedPair | None:
    match fields:
        case [name, i, j] if _whole(i) is not None and _whole(j) is not None:
            return ListedPair(line, (_lfw_paths(name, i), _lfw_paths(name, j)), True)
        case [name, i, other, j] if _whole(i) is not None and _whole(j) is not None:
            return ListedPair(line, (_lfw_paths(name, i), _lfw_paths(other, j)), name == other)
        case [first, second, label] if _is_image(first) and _is_image(second):
            same = _LABELS.get(re.sub(r"\.0+$", "", label.lower()))
            paths = [first.replace("\\", "/")], [second.replace("\\", "/")]
            return None if same is None else ListedPair(line, paths, same)
    return None


def _lfw_paths(name: str, number: str) -> list[str]:
    return [f"{name}/{name}_{_whole(number):04d}{suffix}" for suffix in SUFFIXES]


def _whole(field: str) -> int | None:
    """A whole number; pandas writes 4.0 in a column that has gaps, as LFW's fourth does."""
    match = re.fullmatch(r"([0-9]{1,18})(\.0+)?", field)
    return int(match[1]) if match else None


def _is_image(field: str) -> bool:
    return field.lower().endswith(SUFFIXES)


def _is_heading(words: list[str]) -> bool:
    """A title or column names. What could be a damaged pair is not skipped."""
    ends_like_a_pair = len(words) <= 5 and any(_whole(word) is not None for word in words[1:])
    return not ends_like_a_pair and not any(map(_is_image, words))
