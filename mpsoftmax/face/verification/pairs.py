"""Pairs of faces, from a list of files, CFP's folders or a `.bin` file that holds the images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mpsoftmax.face.data.decode import ImageSource
from mpsoftmax.face.verification.bin_file import read_bin
from mpsoftmax.face.verification.cfp import read_cfp
from mpsoftmax.face.verification.metrics import FOLDS, is_unbalanced, needs_dealing
from mpsoftmax.face.verification.pair_list import read_pair_list


@dataclass(frozen=True, eq=False)
class Pairs:
    """Distinct images, the (P, 2) indices of each pair's two, and whether it is one person."""

    images: Sequence[ImageSource]
    names: Sequence[str]
    indices: np.ndarray
    same: np.ndarray
    notes: tuple[str, ...] = ()  # What the user should know about how they are scored.


def read_pairs(file: str | Path, images: str | Path | None = None, flag: str = "--images") -> Pairs:
    """A list's paths start at `images`: by default its own folder, or one folder down."""
    file = Path(file)
    sources: Sequence[bytes | str]
    if file.suffix.lower() == ".bin":
        sources, same = read_bin(file)
        names = [f"image {index} of {file}" for index in range(len(sources))]
    else:
        read = read_cfp if file.is_dir() else read_pair_list
        names, same = read(file, None if images is None else Path(images), flag)
        sources = names
    if len(same) < FOLDS:
        raise ValueError(f"{file} has {len(same)} pairs, but {FOLDS} folds need at least {FOLDS}")
    name_of: dict[bytes | str, str] = dict(zip(sources, names))
    index_of = {source: index for index, source in enumerate(name_of)}
    indices = np.array([index_of[source] for source in sources]).reshape(-1, 2)
    dealt = (
        f"in the order of {file.name}, a fold would hold only one kind of pair, "
        f"so each kind is dealt out to the {FOLDS} folds in turn"
    )
    weighed = (
        f"{sum(same):,} of the {len(same):,} pairs of {file.name} show one person, "
        "so the accuracy is the mean over the two kinds of pair"
    )
    kinds = np.array(same)
    notes: tuple[str, ...] = (dealt,) if needs_dealing(kinds) else ()
    notes += (weighed,) if is_unbalanced(kinds) else ()
    return Pairs(list(name_of), list(name_of.values()), indices, kinds, notes)
