"""Pairs of faces, from a list of files or from a `.bin` file that holds the images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mpsoftmax.face.data.decode import ImageSource
from mpsoftmax.face.verification.bin_file import read_bin
from mpsoftmax.face.verification.metrics import FOLDS
from mpsoftmax.face.verification.pair_list import ListedPair, read_pair_list


@dataclass(frozen=True, eq=False)
class Pairs:
    """Distinct images, the (P, 2) indices of each pair's two, and whether it is one person."""

    images: Sequence[ImageSource]
    names: Sequence[str]
    indices: np.ndarray
    same: np.ndarray


def read_pairs(file: str | Path, images: str | Path | None = None) -> Pairs:
    """A list's paths start at `images`: by default its own folder, or `images` in that folder."""
    file = Path(file)
    sources: Sequence[bytes | Path]
    if file.suffix.lower() == ".bin":
        sources, same = read_bin(file)
        names = [f"image {index} of {file}" for index in range(len(sources))]
    else:
        listed = read_pair_list(file)
        sources = _find_images(file, listed, images)
        names = [str(source) for source in sources]
        same = np.array([pair.same for pair in listed], bool)
    if len(same) < FOLDS:
        raise ValueError(f"{file} has {len(same)} pairs, but {FOLDS} folds need at least {FOLDS}")
    name_of = dict(zip(sources, names))
    index_of = {source: index for index, source in enumerate(name_of)}
    indices = np.array([index_of[source] for source in sources]).reshape(-1, 2)
    return Pairs(list(name_of), list(name_of.values()), indices, same)


def _find_images(file: Path, listed: list[ListedPair], images: str | Path | None) -> list[Path]:
    roots = [file.parent, file.parent / "images"] if images is None else [Path(images)]
    if not roots[0].is_dir():
        raise ValueError(f"{roots[0]} is not a folder of images")
    found = []
    for pair in listed:
        for candidates in pair.candidates:
            paths = (root / candidate for candidate in candidates for root in roots)
            path = next((path for path in paths if path.is_file()), None)
            if path is None:
                hint = "; give the folder of the images" if images is None else ""
                raise ValueError(
                    f"{file}, line {pair.line}: {roots[0] / candidates[0]} does not exist{hint}"
                )
            found.append(path)
    return found
