"""What an engine does: the arithmetic on one shard's device. It never calls back into the core."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from mpsoftmax.core.ops import Array, Index
from mpsoftmax.core.passes import BackwardPass, ForwardPass, Gradient, Sums

BlockGradients = Iterator[tuple[range, Gradient]]
BlockLogits = Iterator[tuple[range, Array]]


class FusedMargin(NamedTuple):
    """The target is `cos(θ + m)` above a cosine of `threshold`, and `cos θ - drop` below."""

    cos_m: float = 1.0
    sin_m: float = 0.0
    threshold: float = math.inf
    drop: float = 0.0


class Update(Protocol):
    """One optimizer step of a weight or a bias."""

    def apply(self, array: Array, gradient: Array, rows: slice | Index) -> None:
        """Step `array[rows]`, overwriting `gradient`. A row may repeat with the same gradient."""


class Engine(Protocol):
    def prepare(self, forward: ForwardPass, embeddings: Array, labels: Index, key: Index) -> None:
        """Set the pass's `batch` and `blocks`, and its `sample` unless `key` is None.

        For (B, K) labels, `batch` has the first of each row, and `pairs` has all.
        """

    def scan(self, forward: ForwardPass, sums: Sums) -> Iterator[None]:
        """Fill `sums`, yielding after each block so that a caller can serve devices in turn.

        If the pass has a `draw_key`, its gradients come from drawn classes.
        """

    def fused_loss(
        self, reports: Array, margin: FusedMargin, scale: float
    ) -> tuple[Array, Array, Array] | None:
        """The losses, `others` and slopes from (S, B, 3) reports. None leaves it to `loss.py`."""

    def embedding_gradient(self, forward: ForwardPass, sums: Sums, slopes: Array) -> Array:
        """(B, D): this shard's part of the gradient for the raw embeddings, given (B, k) slopes."""

    def pair_gradients(self, forward: ForwardPass, slopes: Array) -> Array:
        """(B · K, D): the same for each of `pairs` and its target alone, given (B · K,) slopes."""

    def weight_gradient(self, passes: Sequence[BackwardPass], out: Array = None) -> BlockGradients:
        """Each block's gradient: in its rows of `out`, or in a buffer that the next overwrites.

        It is the sum over the passes, which are all unsampled, or just one.
        """

    def update(self, passes: Sequence[BackwardPass], weight: Update, bias: Update | None) -> bool:
        """Apply that gradient as it is finished, or return False to leave it to `Update.apply`."""

    def logits(self, forward: ForwardPass, rows: np.ndarray | None = None) -> BlockLogits:
        """Each block's float32 (classes, B) logits, with no margin or cap, for ranking.

        With `rows`, the blocks are of those rows of the weight.
        """
