"""The training accuracy in the log. It is taken on few images, so that it costs next to nothing."""

from collections.abc import Sequence

import numpy as np

from mpsoftmax.run.devices import Devices

ACCURACY = "train_accuracy"
_IMAGES = 128


def rows_judged(devices: Devices) -> int:
    """How many of each device's first rows."""
    return max(1, _IMAGES // devices.total)


def accuracy(found: Sequence[np.ndarray], labels: Sequence[np.ndarray], devices: Devices) -> float:
    """`found` has `predict`'s classes for those rows, for each device of this process."""
    hits = np.concatenate([top[:, 0] == own[: len(top)] for top, own in zip(found, labels)])
    return float(np.concatenate(devices.team.allgather(hits)).mean())
