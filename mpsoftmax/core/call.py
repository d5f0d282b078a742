"""What a shard keeps of one batch between the forward and the backward pass."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from mpsoftmax.core.ops import Array, Index, Ops
from mpsoftmax.core.options import ITEM_BYTES
from mpsoftmax.core.partition import as_slice
from mpsoftmax.core.sampling import Sample

# The shift of an empty sum: finite, so that differences of shifts are never NaN.
FLOOR = -1e30
# Float16 exponentials peak at e^10, not at 1, to keep small ones out of its subnormal range.
LIFT = {"float32": 0.0, "bfloat16": 0.0, "float16": 10.0}
# Unshifted logits are above -64, so a larger exponent belongs to a row without any negative.
LARGEST_EXPONENT = 65.0


class Exponentials(NamedTuple):
    """One block's `exp(logit - shift)`, with zeros at the targets."""

    values: Array  # (classes, B), in the products' type
    total: Array  # (B,)
    shift: Array | None  # (B,); None where the logits are bounded


@dataclass(eq=False)
class Call:
    """What a shard knows about one batch. Classes are counted within the sample, if any."""

    x: Array  # (B, D) float32, already normalised and scaled
    operand: Array  # x in the products' type
    dtype: str
    targets: Index  # (B,) each row's class, or -1 if it is not here
    sample: Sample | None
    blocks: list[range]
    kept: dict[range, Exponentials] = field(default_factory=dict)
    # Each block's shift, so that computing it again gives the same bits.
    shifts: dict[range, Array] = field(default_factory=dict)
    # Of each block's class rows, in the native engine.
    inverse_norms: dict[range, Array] = field(default_factory=dict)
    # Each row's softmax terms over all shards, once they are known. See `batch.py`.
    log_total: Array = None
    target_slope: Array = None
    uniform_slope: Array = None

    def live(self, block: range) -> Array | None:
        """1 for the block's real classes and 0 for a sample's spare places; None without those."""
        if self.sample is None or self.sample.live is None:
            return None
        return self.sample.live[as_slice(block)]

    def exponential_bytes(self, block: range) -> int:
        return len(block) * self.x.shape[0] * ITEM_BYTES[self.dtype]

    def probability_factor(self, ops: Ops, shift: Array | None) -> Array:
        """What turns each row's `exp(logit - shift)` into probabilities."""
        exponent = -self.log_total if shift is None else shift - self.log_total
        return ops.exp(ops.clip(exponent, -math.inf, LARGEST_EXPONENT))


@dataclass
class Sums:
    """Running sums over a shard's blocks. The first two are relative to `shift`."""

    total: Array = None  # (B,) the exponentials
    pull: Array = None  # (B, D) the class rows, weighted by their exponentials
    shift: Array = None
    # For label smoothing: (D,) the class rows, and (1,) the biases.
    rows: Array = 0.0
    biases: Array = 0.0


@dataclass
class Backward:
    """A call whose backward pass has run."""

    call: Call
    upstream: Array  # (B,) or one for all: the objective's derivative for each row's loss


class Workspace:
    """Buffers that one walk over the blocks reuses. The first block is the largest."""

    def __init__(self, allocate: Callable[[int, int, str], Array]) -> None:
        self._allocate = allocate
        self._buffers: dict[tuple[str, int, str], Array] = {}

    def get(self, name: str, block: range, columns: int, dtype: str = "float32") -> Array:
        key = (name, columns, dtype)
        if key not in self._buffers:
            self._buffers[key] = self._allocate(len(block), columns, dtype)
        return self._buffers[key][: len(block)]
