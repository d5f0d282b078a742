"""Some of a data set's images, as a data set of their own."""

from dataclasses import dataclass, replace

import numpy as np

from mpsoftmax.face.data.dataset import Dataset, Images, renumber


@dataclass(frozen=True, eq=False)
class _SomeImages:
    images: Images
    indices: np.ndarray

    def select(self, indices: np.ndarray) -> Images:
        return self.images.select(self.indices[indices])

    def read(self, index: int) -> bytes | np.ndarray:
        return self.images.read(self.indices[index])

    def name(self, index: int) -> str:
        return self.images.name(self.indices[index])


def subset(dataset: Dataset, chosen: np.ndarray) -> Dataset:
    """The images for which `chosen` is true, with their classes numbered afresh."""
    labels, classes = renumber(dataset.labels[chosen])
    images = _SomeImages(dataset.images, np.flatnonzero(chosen))
    return replace(dataset, images=images, labels=labels, classes=dataset.classes[classes])
