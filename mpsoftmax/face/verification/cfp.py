"""Reads a protocol of Celebrities in Frontal-Profile: `Protocol/Split/FF` or `FP`."""

import os
import re
from contextlib import suppress
from pathlib import Path

from mpsoftmax.face.data.files import ImageFiles, ImagesNotFound, Strings, locate_images
from mpsoftmax.face.data.text import check_name, quote, read_rows
from mpsoftmax.face.verification.metrics import FOLDS

_KINDS = {"same.txt": True, "diff.txt": False}


def split_files(split: Path) -> list[Path]:
    files = [split / f"{fold:02}" / name for fold in range(1, FOLDS + 1) for name in _KINDS]
    if split.resolve().name.upper() not in ("FF", "FP"):
        raise ValueError(f"{split} is a folder: give a pair list, or CFP's Protocol/Split/FF or FP")
    if missing := [file for file in files if not file.is_file()]:
        raise ValueError(f"{missing[0]} does not exist")
    return files


def read_cfp(split: Path, folder: Path | None, flag: str) -> tuple[list[str], list[bool]]:
    """The image files, two for each pair, and whether each pair is one person."""
    files, split = split_files(split), split.resolve()
    poses = split.name.upper()
    images = {pose: _numbered_images(split.parents[1], pose, folder, flag) for pose in set(poses)}
    names, same = [], []
    for file in files:
        for line, cells in read_rows(file):
            pair = [images[pose].get(cell.lstrip("0")) for pose, cell in zip(poses, cells)]
            if len(cells) != 2 or None in pair:
                raise ValueError(f"{file}, line {line}: {quote(cells)} is not two images' numbers")
            for name in filter(None, pair):
                if not os.path.isfile(name):
                    raise ValueError(f"{file}, line {line}: {name!r} does not exist")
                names.append(name)
            same.append(_KINDS[file.name])
    return names, same


def _numbered_images(protocol: Path, pose: str, folder: Path | None, flag: str) -> dict[str, str]:
    lists = [protocol / f"{start}_list_{pose}.txt" for start in ("Pair", "image")]
    file = next((file for file in lists if file.is_file()), None)
    if file is None:
        raise ValueError(f"{lists[0]} does not exist")
    paths = {}
    for line, cells in read_rows(file):
        if len(cells) < 2 or not cells[0].isdecimal():
            raise ValueError(f"{file}, line {line}: {quote(cells)} is not a number and a path")
        paths[cells[0].lstrip("0")] = check_name(" ".join(cells[1:])).replace("\\", "/")
    if not paths:
        raise ValueError(f"{file} lists no images")
    found = _locate(file, list(paths.values()), folder, flag)
    return {number: found.name(row) for row, number in enumerate(paths)}


def _locate(file: Path, paths: list[str], folder: Path | None, flag: str) -> ImageFiles:
    """The lists lead to `../Data/Images`. A `folder` of aligned copies stands for that."""
    if folder is not None:
        with suppress(ImagesNotFound):
            inside = (re.sub(r"^(\.\./)*Data/Images/", "", path) for path in paths)
            return locate_images(file, Strings.join(inside), folder, flag)
    return locate_images(file, Strings.join(paths), folder, flag)
