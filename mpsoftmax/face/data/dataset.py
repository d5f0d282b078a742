"""A data set: images, a class for each, and what each class was called in the source."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np


class Images(Protocol):
    """Where the images are. A selection is small, so it can be sent to a worker."""

    def select(self, indices: np.ndarray) -> "Images": ...

    def read(self, index: int) -> bytes | np.ndarray:
        """The encoded image or its pixels. Raises `DamagedImage`."""

    def name(self, index: int) -> str:
        """How a user would find the image."""


@dataclass(frozen=True, eq=False)
class Dataset:
    images: Images
    labels: np.ndarray  # The class of each image, from 0 with no gaps.
    classes: np.ndarray  # The number or name that each class has in the source, sorted.
    format: str
    notes: tuple[str, ...] = ()  # Oddities that do not prevent training.

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def num_classes(self) -> int:
        return len(self.classes)


def name_array(names: Iterable[str]) -> np.ndarray:
    """NumPy's own strings would give every name the room of the longest."""
    return np.array(list(names), object)


def renumber(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Close the gaps: return labels from 0, and the original label of each class."""
    classes = np.unique(labels)
    return np.searchsorted(classes, labels).astype(np.int32), classes


@dataclass(frozen=True)
class PixelArrays:
    arrays: Sequence[np.ndarray]

    def select(self, indices: np.ndarray) -> "PixelArrays":
        return PixelArrays([self.arrays[index] for index in indices])

    def read(self, index: int) -> np.ndarray:
        return self.arrays[index]

    def name(self, index: int) -> str:
        return f"image {index}"


def from_arrays(
    images: Sequence[np.ndarray] | np.ndarray, labels: Sequence[int] | np.ndarray
) -> Dataset:
    """A data set held in memory. Images are uint8, (height, width) or (height, width, 3)."""
    if len(images) != len(labels):
        raise ValueError(f"got {len(images)} images but {len(labels)} labels")
    return Dataset(PixelArrays(list(images)), *renumber(np.asarray(labels)), format="memory")
