"""What the loops of `blockwise.py` hand to an engine's steps, and take from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from mpsoftmax.core.ops import Array, Index, Ops
from mpsoftmax.core.passes import BackwardPass, Gradient


class Exponentials(NamedTuple):
    """One block's `exp(logit - shift)`, with zeros at the targets."""

    # (rows, B) in the products' type, each times its logit's slope for the product of that row.
    # The slope is 1, but for sub-centres, filtering, soft-capping and CurricularFace.
    values: Array
    total: Array  # (B,) the sum, without the slopes
    shift: Array  # (B,), or None where the logits are small enough to need none
    highest: Array = None  # (B,) the largest logit, if the pass `finds_highest`


class DrawnTerms(NamedTuple):
    """Row `rows[i]` of the gradient gains `ExtraTerms.x[picks[i]]` times `slopes[i]`."""

    rows: Index
    picks: Index
    slopes: Array


class ExtraTerms:
    """What the weight gradient of some backward passes has besides the exponentials' product.

    The passes' rows, one for each label, stand one after another. Each term is made on first use,
    so that a waiting device gets a product sooner.
    """

    def __init__(self, ops: Ops, backwards: Sequence[BackwardPass]) -> None:
        self._ops, self.forwards = ops, [backward.forward for backward in backwards]
        # For each pass, the objective's derivatives by column of `ForwardPass.slopes`.
        self.slopes = [
            b.forward.split_slopes(ops, b.forward.slopes * b.grad_output) for b in backwards
        ]
        # The numbers of the passes that have exponentials to multiply.
        self.exact = [n for n, forward in enumerate(self.forwards) if forward.draws is None]
        # Each pass's weighted embeddings, and the shift that they are for.
        self.operands: dict[int, tuple[Array, Array]] = {}
        # The pass with the shortest blocks sets them. One with other blocks is computed again.
        self.lead = min(self.forwards, key=lambda forward: len(forward.blocks[0]))

    @cached_property
    def x(self) -> Array:
        return self._ops.concat([forward.labelled.x for forward in self.forwards])

    @cached_property
    def targets(self) -> Index:
        return self._ops.index_concat([forward.targets for forward in self.forwards])

    @cached_property
    def centers(self) -> Array:
        centers = [forward.labelled.centers for forward in self.forwards]
        return None if centers[0] is None else self._ops.concat(centers)

    @cached_property
    def target_slopes(self) -> Array:
        """Row `targets[i]` of the gradient (or of its closest centre) gains `x[i]` times this."""
        return self._ops.concat([slopes[0] for slopes in self.slopes])

    @cached_property
    def drawn(self) -> DrawnTerms | None:
        """What takes the place of the product, for the passes with draws."""
        ops, parts, first = self._ops, [], 0
        for forward, slopes in zip(self.forwards, self.slopes):
            if (draws := forward.draws) is not None:
                (batch, count), step = draws.rows.shape, forward.labels_per_row
                factors = forward.softmax_factor(ops, draws.log_total) * slopes[1]
                picks = ops.index_range(batch * count) // count * step + first
                weights = ops.scale_rows(draws.weights, factors)
                parts.append((draws.rows.reshape(-1), picks, weights.reshape((-1,))))
            first += forward.labelled.x.shape[0]
        if not parts:
            return None
        rows, picks, weights = zip(*parts)
        return DrawnTerms(ops.index_concat(rows), ops.index_concat(picks), ops.concat(weights))

    @cached_property
    def smoothing(self) -> Gradient | None:
        """What label smoothing adds to every class's gradient: (D,) and (1,)."""
        ops = self._ops
        smoothed = [(f.batch.x, s[2]) for f, s in zip(self.forwards, self.slopes) if len(s) > 2]
        if not smoothed:
            return None
        x, slopes = (ops.concat(arrays) for arrays in zip(*smoothed))
        total = ops.column_sum(slopes.reshape((-1, 1)))
        return Gradient(ops.column_sum(ops.scale_rows(x, slopes)), total)

    def add_smoothing(self, out: Array, block: range, row: Array) -> None:
        in_use, row = self.lead.in_use(block), row.reshape((1, -1))
        out += row if in_use is None else in_use.reshape((-1, 1)) * row


class Workspace:
    """Buffers that one loop over the blocks reuses. The first block is the largest."""

    def __init__(self, allocate: Callable[[int, int, str], Array]) -> None:
        self._allocate = allocate
        self._buffers: dict[tuple[str, int, str], Array] = {}

    def get(self, name: str, block: range, columns: int, dtype: str = "float32") -> Array:
        key = (name, columns, dtype)
        if key not in self._buffers:
            self._buffers[key] = self._allocate(len(block), columns, dtype)
        return self._buffers[key][: len(block)]
