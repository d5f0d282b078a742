"""Tells which pixels a graph was trained on, which neither ONNX nor MXNet files record.

Each function runs a start of the graph, which must be linear, on images of one flat colour.
"""

from collections.abc import Callable

import numpy as np

Range = tuple[float, float]  # The values of black and white.
Run = Callable[[np.ndarray], np.ndarray]
"""Takes the level of each of the three channels, and gives the output for that flat colour."""

RAW, UNIT, CENTRED, RAW_CENTRED = (0.0, 255.0), (0.0, 1.0), (-1.0, 1.0), (-127.5, 127.5)
_FAR_PAST_ONE = 16
# Grey, then two small tints: a fit with too few equations prefers grey.
_COLOURS = np.array([[1, 1, 1], [0.1, 0, -0.1], [-0.05, 0.1, -0.05]], np.float32)


def from_scaling(run: Run) -> Range | None:
    """The range that the operators before the first layer would bring to about -1 to 1."""
    black, grey = (run(np.full(3, level, np.float32)).astype(np.float64) for level in (0, 1))
    slope, offset = float(np.median(grey - black)), float(np.median(black))
    if abs(slope) < 1 / _FAR_PAST_ONE or -offset / slope > _FAR_PAST_ONE:
        return RAW  # It divides by about 128, or subtracts a mean of that size.
    return UNIT if 0.25 < -offset / slope < 0.75 else None


def from_statistics(run: Run, mean: np.ndarray, variance: np.ndarray) -> Range | None:
    """The range that explains the running statistics of the BatchNorm that `run` feeds.

    A linear layer's mean output is its output for the mean colour, so that colour can be solved
    for. In photographs it is near the middle of the range.
    """
    mean, deviation = mean.astype(np.float64), np.sqrt(variance.astype(np.float64).clip(1e-12))
    if not mean.any() or not np.isfinite([mean, deviation]).all():  # It was never trained.
        return None

    def by_channel(colour: np.ndarray) -> np.ndarray:
        maps = run(colour)[0].astype(np.float64)
        return maps.reshape(len(maps), -1).mean(1)

    black = by_channel(np.zeros(3, np.float32))
    if black.shape != mean.shape:
        return None
    # In units of each channel's deviation.
    slopes = np.stack([(by_channel(colour) - black) / deviation for colour in _COLOURS], 1)
    target = (mean - black) / deviation
    if not (np.isfinite(slopes).all() and slopes[:, 0].any()):
        return None
    colour = np.linalg.lstsq(slopes, target, rcond=1e-4)[0]
    if np.median(np.abs(slopes @ colour - target)) > 0.5:
        return None
    # The channel that follows the brightness most closely shows how much the pixels vary.
    level, spread = colour[0], 1 / np.abs(slopes[:, 0]).max()
    if 3 * _FAR_PAST_ONE < level < 255:
        return RAW
    if spread > _FAR_PAST_ONE:
        return RAW_CENTRED if abs(level) < 64 and spread < 255 else None
    if -0.5 < level < 0.8:
        return UNIT if level > 0.25 else CENTRED
    return None
