"""Classes drawn by their probability during the scan, for `gradient_samples`.

The gradient of `others` is a mean under the softmax, so a mean over classes drawn from it has no
bias. A scan cuts the classes into small groups. For each row and group it keeps the sum of the
exponentials, and one candidate: the class with the largest logit plus Gumbel noise, which is a
draw by probability within the group. Each row then draws k groups by their sums.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from mpsoftmax.core.checks import whole_number
from mpsoftmax.core.ops import Array, Index, Ops
from mpsoftmax.core.sampling import scramble

MOST_GRADIENT_SAMPLES = 1024
# Beyond so many candidates in all rows together, draws from them take their place.
KEPT_CANDIDATES = 2**23
_STEPS = 2**23


def check_gradient_samples(value: Any) -> int | None:
    if value is None:
        return None
    if whole_number("gradient_samples", value, 1) > MOST_GRADIENT_SAMPLES:
        raise ValueError(f"gradient_samples must be at most {MOST_GRADIENT_SAMPLES}, not {value}")
    return int(value)


class Candidates(NamedTuple):
    """Both are (B, groups)."""

    log_sums: Array
    classes: Array  # int32, counted from the shard's first


class Draws(NamedTuple):
    """What a pass keeps in place of its exponentials."""

    rows: Index  # (B, k) of the weight: the drawn classes' closest centres
    # (B, k) what each stands for in the derivative of `log_total`: 1 / k, times its logit's slope.
    weights: Array
    log_total: Array  # (B,) the log-sum-exp of the shard's other logits, if the engine keeps it


def uniform(ops: Ops, key: Index, first: int, count: int) -> Array:
    """So many of a key's random numbers, strictly between 0 and 1. Classes use those from 0 on."""
    bits = scramble(ops.index_range(count) + (key + first)) % _STEPS
    return ops.floats(2 * bits + 1) / (2 * _STEPS)


class Reservoir:
    """Collects the blocks' candidates, in memory that does not grow with the number of classes."""

    def __init__(self, ops: Ops, count: int, key: Index) -> None:
        self._ops, self._count, self._key = ops, count, key
        self._kept: list[Candidates] = []
        self._rounds = 0

    def add(self, candidates: Candidates) -> None:
        size = sum(math.prod(part.classes.shape) for part in [*self._kept, candidates])
        if len(self._kept) > 1 and size > KEPT_CANDIDATES:
            log_total, classes = self.draw()
            each = self._ops.full(classes.shape, -math.log(self._count))
            self._kept = [Candidates(each + log_total.reshape((-1, 1)), classes)]
        self._kept.append(candidates)

    def draw(self) -> tuple[Array, Array]:
        """The (B,) log-sum-exp of all that were added, and (B, k) int32 classes.

        The points are evenly spaced from a random start, which varies less than free draws do.
        """
        ops, batch = self._ops, self._kept[0].classes.shape[0]
        self._rounds += 1
        starts = uniform(ops, self._key, -self._rounds * batch, batch).reshape((-1, 1))
        points = (ops.floats(ops.index_range(self._count)).reshape((1, -1)) + starts) / self._count
        log_sums, classes = (ops.beside(parts) for parts in zip(*self._kept))
        return ops.draw(log_sums, classes, points)
