"""The test set whose people must not be trained on, from labelled images or from pairs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpsoftmax.face.cleaning.people import joined
from mpsoftmax.face.data import Dataset, open_dataset
from mpsoftmax.face.data.dataset import Images, name_array, renumber
from mpsoftmax.face.data.files import ImageFiles
from mpsoftmax.face.verification.pairs import read_pairs


def open_test_set(data: str | None, pairs_file: str | None, images: str | None) -> Dataset | None:
    if data is not None:
        return open_dataset(data, images)
    if pairs_file is None:
        if images is not None:
            raise ValueError("--test-images goes with --test-data or --test-pairs")
        return None
    pairs = read_pairs(pairs_file, images, "--test-images")
    # Images that a chain of one-person pairs connects are one person, who is named by the first.
    labels, firsts = renumber(joined(len(pairs.names), pairs.indices[pairs.same].tolist()))
    encoded = [image for image in pairs.images if isinstance(image, bytes)]
    store: Images = (
        _EncodedImages(encoded, pairs.names) if encoded else ImageFiles("", list(pairs.names))
    )
    names = ("/".join(pairs.names[first].split("/")[-2:]) for first in firsts)
    return Dataset(store, labels, name_array(names), "pairs")


@dataclass(frozen=True)
class _EncodedImages:
    images: Sequence[bytes]
    names: Sequence[str]

    def select(self, indices: np.ndarray) -> "_EncodedImages":
        return _EncodedImages([self.images[x] for x in indices], [self.names[x] for x in indices])

    def read(self, index: int) -> bytes:
        return self.images[index]

    def name(self, index: int) -> str:
        return self.names[index]
