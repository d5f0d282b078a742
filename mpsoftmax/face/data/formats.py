"""Open a data set in whichever format it has."""

import os
from pathlib import Path

import numpy as np

from mpsoftmax.face.data.dataset import Dataset, renumber
from mpsoftmax.face.data.decode import SUFFIXES
from mpsoftmax.face.data.files import ImageFiles, Strings


def open_dataset(path: str | os.PathLike) -> Dataset:
    root = Path(path).absolute()
    paths = sorted(
        file.relative_to(root)
        for file in root.glob("[!.]*/**/[!.]*")
        if file.suffix.lower() in SUFFIXES
    )
    if not paths:
        raise ValueError(f"{path} has no folders of images")
    images = ImageFiles(str(root), Strings.join(map(str, paths)))
    return Dataset(images, *renumber(np.array([file.parts[0] for file in paths])), "folders")
