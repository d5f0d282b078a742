"""The classes that each row may not get, which ranking hides from the logits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mpsoftmax.core.checks import Classes
from mpsoftmax.core.ops import Array
from mpsoftmax.core.passes import ForwardPass
from mpsoftmax.core.shard import Shard


class Exclusions(NamedTuple):
    """Pairs of a row and a class, on the host, for a batch of `size` rows."""

    size: int
    rows: np.ndarray = np.zeros(0, np.int64)
    classes: np.ndarray = np.zeros(0, np.int64)

    @classmethod
    def of(cls, table: np.ndarray, embeddings: tuple[int, ...], num_classes: int) -> Exclusions:
        """From a user's (..., E) classes, padded with -1, for embeddings of this shape."""
        if table.ndim == 0 or table.shape[:-1] != tuple(embeddings[:-1]):
            raise ValueError(
                f"embeddings of shape {tuple(embeddings)} need exclude of shape "
                f"({', '.join(map(str, embeddings[:-1]))}, E), not {table.shape}"
            )
        table = table.reshape(np.prod(embeddings[:-1]), table.shape[-1])
        rows, columns = np.nonzero(table != -1)
        classes = table[rows, columns]
        if len(bad := np.flatnonzero(Classes(num_classes).bad(classes))):
            raise ValueError(
                f"exclude has {classes[bad[0]]} in row {rows[bad[0]]} of the batch: it must hold "
                f"whole numbers from 0 to {num_classes - 1}, or -1 for padding"
            )
        return cls(len(table), rows, classes.astype(np.int64))

    @classmethod
    def joined(cls, parts: Sequence[Exclusions]) -> Exclusions:
        """For the parts' batches, one after another."""
        starts = np.cumsum([0, *(part.size for part in parts)])
        rows = np.concatenate([part.rows + start for part, start in zip(parts, starts)])
        return cls(int(starts[-1]), rows, np.concatenate([part.classes for part in parts]))


def allowed_logits(
    shard: Shard, forward: ForwardPass, excluded: Exclusions | None
) -> Iterator[tuple[int, Array]]:
    """Each block's first class, and its (classes, B) logits with -inf at the excluded pairs."""
    centers, (_, rows, classes) = forward.options.sub_centers, excluded or Exclusions(0)
    mine = np.flatnonzero((classes >= shard.classes.start) & (classes < shard.classes.stop))
    numbers = (classes[mine] - shard.classes.start) // (len(forward.blocks[0]) // centers)
    # NumPy sorts short integers in linear time.
    order = np.argsort(numbers.astype(np.min_scalar_type(len(forward.blocks))), kind="stable")
    ends = np.cumsum(np.bincount(numbers, minlength=len(forward.blocks)))
    for (block, logits), pairs in zip(shard.engine.logits(forward), np.split(mine[order], ends)):
        first = shard.classes.start + block.start // centers
        if len(pairs):
            shard.ops.hide_pairs(logits, classes[pairs] - first, rows[pairs])
        yield first, logits
