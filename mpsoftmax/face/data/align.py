"""Align faces by five landmarks, as InsightFace crops them."""

from dataclasses import dataclass

import numpy as np

from mpsoftmax.face.data.dataset import Images
from mpsoftmax.face.data.decode import DamagedImage, decode_image

_SIDE = 112
# Where the eyes, the nose and the mouth's corners go, as x + iy.
_TEMPLATE = np.array(
    [
        38.2946 + 51.6963j,
        73.5318 + 51.5014j,
        56.0252 + 71.7366j,
        41.5493 + 92.3655j,
        70.7299 + 92.2041j,
    ]
)
# OpenCV's warp finds positions to 1/1024 of a pixel and samples at 1/32. Published scores come
# from it, and exact positions would move a pair's cosine by up to 0.01.
_FINE, _STEPS = 1024, 32


@dataclass(frozen=True, eq=False)
class AlignedImages:
    images: Images
    landmarks: np.ndarray  # (images, 5, 2): x and y. NaN for an image that is aligned already.

    def select(self, indices: np.ndarray) -> "AlignedImages":
        return AlignedImages(self.images.select(indices), self.landmarks[indices])

    def read(self, index: int) -> bytes | np.ndarray:
        source, landmarks = self.images.read(index), self.landmarks[index]
        return source if np.isnan(landmarks).any() else align(decode_image(source), landmarks)

    def name(self, index: int) -> str:
        return self.images.name(index)


def align(image: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """The 112×112 crop, under the least-squares similarity from `landmarks` to the template."""
    # Among complex numbers, a rotation with a scaling is one factor.
    points = landmarks[:, 0] + 1j * landmarks[:, 1]
    centred = points - points.mean()
    if not centred.any():
        raise DamagedImage("its five landmarks are one point")
    factor = np.vdot(centred, _TEMPLATE) / np.vdot(centred, centred)
    along_row = np.arange(_SIDE) / factor
    row_starts = (1j * np.arange(_SIDE)[:, None] - _TEMPLATE.mean()) / factor + points.mean()
    fine = np.round(along_row * _FINE) + np.round(row_starts * _FINE)
    x, y = (np.floor(part * _STEPS / _FINE + 0.5) for part in (fine.real, fine.imag))
    return _sample(image, x, y)


def misfit(landmarks: np.ndarray) -> np.ndarray:
    """For (N, 5, 2) landmarks: from 0, for the template's shape, to 1. NaN for one point."""
    points, template = landmarks @ [1, 1j], _TEMPLATE - _TEMPLATE.mean()
    points = points - points.mean(1, keepdims=True)
    with np.errstate(invalid="ignore"):
        fit = np.abs(points.conj() @ template) / np.linalg.norm(points, axis=1)
    return 1 - (fit / np.linalg.norm(template)) ** 2


def _sample(image: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Bilinear, with a black border, at positions that count `_STEPS` to a pixel."""
    height, width, _ = image.shape
    planes = np.pad(image.transpose(2, 0, 1), ((0, 0), (1, 2), (1, 2))).reshape(3, -1)
    column, right = np.divmod((x + _STEPS).clip(0, (width + 1) * _STEPS).astype(np.int32), _STEPS)
    row, down = np.divmod((y + _STEPS).clip(0, (height + 1) * _STEPS).astype(np.int32), _STEPS)

    def blend_row(row: np.ndarray) -> np.ndarray:
        left = row * (width + 3) + column
        return planes.take(left, 1) * (_STEPS - right) + planes.take(left + 1, 1) * right

    blend = blend_row(row) * (_STEPS - down) + blend_row(row + 1) * down
    return ((blend + _STEPS**2 // 2) // _STEPS**2).astype(np.uint8).transpose(1, 2, 0)
