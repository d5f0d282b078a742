"""Random changes to a training image. The loader's workers import this, so it stays light."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image

MAX_TURN = math.radians(10)
MAX_ZOOM = 0.1
MAX_SHIFT = 0.06  # of a side
MAX_GAIN = 0.2
MAX_OFFSET = 20  # grey levels


def flip(image: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    return image[:, ::-1] if generator.random() < 0.5 else image


def jitter(image: np.ndarray, generator: np.random.Generator, flips: bool = True) -> np.ndarray:
    """Flips, turns, zooms, shifts and brightens: for faces that are few, or not aligned."""
    limits = (MAX_TURN, MAX_ZOOM, MAX_SHIFT, MAX_SHIFT, MAX_GAIN, MAX_OFFSET)
    turn, zoom, right, down, gain, offset = generator.uniform(-1, 1, len(limits)) * limits
    height, width = image.shape[:2]
    border = max(height, width) // 4 + 1  # Repeated edges, so that no black corner comes in.
    image = flip(image, generator) if flips else image
    padded = np.pad(image, [(border, border), (border, border), (0, 0)], "edge")
    cos, sin = (1 + zoom) * math.cos(turn), (1 + zoom) * math.sin(turn)
    x = border + width * (0.5 + right) - (cos * width - sin * height) / 2
    y = border + height * (0.5 + down) - (sin * width + cos * height) / 2
    moved = Image.fromarray(padded).transform(
        (width, height),
        Image.Transform.AFFINE,
        (cos, -sin, x, sin, cos, y),
        Image.Resampling.BILINEAR,
    )
    return (np.asarray(moved, np.float32) * (1 + gain) + offset).clip(0, 255).astype(np.uint8)


def augmenter(name: str, flips: bool) -> Callable[..., np.ndarray] | None:
    if name == "jitter":
        return partial(jitter, flips=flips)
    return flip if name == "flip" and flips else None
