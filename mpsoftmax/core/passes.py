"""What a shard records of a forward or backward pass. B is the global batch and D the width."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from mpsoftmax.core.budget import Lease
from mpsoftmax.core.draws import Draws
from mpsoftmax.core.ops import Array, Index, Ops
from mpsoftmax.core.options import Options
from mpsoftmax.core.partition import as_slice
from mpsoftmax.core.sampling import Sample

# The logarithm of an empty sum. It is finite, so that differences of shifts are never NaN.
FLOOR = -1e30
# Unshifted logits are above -64, so a larger exponent belongs to a row with no other class.
LARGEST_EXPONENT = 65.0


class ShardBatch(NamedTuple):
    """The global batch on one shard. Where another shard owns a label, its floats are 0."""

    x: Array  # (B, D) float32: the embeddings, normalised and scaled as they enter the logits
    operand: Array  # x in the products' type
    x_factors: Array  # (B,) what normalising and scaling multiplied each by; None if not normalised
    label_rows: Index  # (B,) the first of the label's rows in the weight, or -1
    owned: Array  # (B,) 1 where this shard owns the label
    target: Array  # (B,) the label's logit, from float32 operands and without the margin
    target_vectors: Array = None  # (B, D) the labels' class rows, if the engine keeps them
    centers: Array = None  # with sub-centres: which is the closest, in the engine's own form
    operand_scales: Array = None  # (B,) what an int8 operand's rows must be multiplied by


@dataclass
class Sums:
    """What a scan adds up over the blocks. The sums of exponentials are relative to `shift`."""

    # Which gradients will follow.
    for_embeddings: bool
    for_weight: bool
    report: Array = None  # (B, k): the result, in the columns of `sharded_call.Report`
    total: Array = None  # (B,) of the exponentials
    weighted_rows: Array = None  # (B, D) of the class rows, weighted by their exponentials
    shift: Array = None
    highest: Array = None  # (B,) the largest other logit, if the pass `finds_highest`
    # For label smoothing: of the class rows (D,), and of the biases (1,).
    rows: Array = 0.0
    biases: Array = 0.0


@dataclass(eq=False)
class ForwardPass:
    """One call of the head on one shard, with the options and the weights that it used."""

    options: Options
    dtype: str  # of the products' operands
    classes: range
    weight: Array  # (rows, D), with a row for each sub-centre
    bias: Array
    sample: Sample | None = None
    # Ranges of the weight's rows, or of the sample's places.
    blocks: list[range] = field(init=False)
    batch: ShardBatch = field(init=False)
    # For (B, K) labels: a batch of B · K rows, in which each embedding stands once for each label.
    pairs: ShardBatch | None = None
    # With `gradient_samples`, a (1,) key that chooses the draws, and then the draws.
    draw_key: Index = None
    draws: Draws | None = None
    # By block: the exponentials that wait for the weight gradient, the shift (so that computing
    # them again gives the same bits), and the class rows' inverse norms (or int8 scales) if the
    # engine keeps them.
    kept: dict[range, Lease] = field(default_factory=dict)
    shifts: dict[range, Array] = field(default_factory=dict)
    inverse_norms: dict[range, Array] = field(default_factory=dict)
    # Whether the products read the weight itself, and the exponentials carry its inverse norms.
    raw_rows: bool = False
    finds_highest: bool = False
    # For CurricularFace, (B, 2): the logit above which a class is hard, and the mean cosine.
    curriculum: Array = None
    # (B,) the log-sum-exp of all shards' non-target logits.
    others: Array = None
    # (B, 2) the result's derivatives for the target's logit and for `others`. With label
    # smoothing, a third column holds that for the sum of all logits. K labels take K columns.
    slopes: Array = None

    def shallow_copy(self) -> ForwardPass:
        """A copy whose kept blocks can be dropped without harm to this one."""
        twin = object.__new__(ForwardPass)
        vars(twin).update(vars(self), kept=dict(self.kept))
        return twin

    @property
    def labelled(self) -> ShardBatch:
        """The batch with a row for each label."""
        return self.batch if self.pairs is None else self.pairs

    @property
    def labels_per_row(self) -> int:
        return self.labelled.x.shape[0] // self.batch.x.shape[0]

    @property
    def targets(self) -> Index:
        """(B · K,) where each label stands in the blocks, or -1."""
        return self.labelled.label_rows if self.sample is None else self.sample.targets

    @property
    def shifted(self) -> bool:
        """Whether exponentials of the raw logits could leave the range of their type."""
        bounded = self.options.unit_embeddings and self.options.scale <= 64
        return not bounded or self.curriculum is not None or self.dtype == "float16"

    @property
    def peak(self) -> float:
        """The largest shifted logit. In float16 it is high, to keep small terms from vanishing."""
        if self.dtype != "float16":
            return 0.0
        # CurricularFace's slopes, of up to 3, multiply the stored exponentials.
        return 10.0 if self.curriculum is None else 9.0

    def in_use(self, block: range) -> Array:
        """1 for each of the block's classes and 0 for a sample's padding; None without padding."""
        if self.sample is None or self.sample.in_use is None:
            return None
        return self.sample.in_use[as_slice(block)]

    def log_weights(self, block: range) -> Array:
        """The block's part of `Sample.log_weights`, or None."""
        if self.sample is None or self.sample.log_weights is None:
            return None
        return self.sample.log_weights[as_slice(block)]

    def rows_of(self, ops: Ops, array: Array, block: range, out: Array = None) -> Array:
        """A block's rows of the weight or the bias: a view, or a copy when sampling."""
        if self.sample is None:
            return array[as_slice(block)]
        return ops.take(array, self.sample.rows[as_slice(block)], out)

    def offsets(self, ops: Ops, block: range) -> Array:
        """What to add to each class's logits: its bias, and -inf at a sample's padding."""
        bias = None if self.bias is None else self.rows_of(ops, self.bias, block)
        if (in_use := self.in_use(block)) is None:
            return bias
        return ops.log(in_use) if bias is None else ops.log(in_use) + bias

    def split_slopes(self, ops: Ops, slopes: Array) -> list[Array]:
        """An array like `self.slopes` by column, with the targets' as one (B · K,) vector."""
        if self.pairs is None:
            return ops.split_columns(slopes)
        return [slopes[:, :-1].reshape((-1,)), slopes[:, -1]]

    def softmax_factor(self, ops: Ops, shift: Array) -> Array:
        """(B,) what turns `exp(logit - shift)` into the derivative of `others` for that logit."""
        exponent = -self.others if shift is None else shift - self.others
        return ops.exp(ops.clip(exponent, -math.inf, LARGEST_EXPONENT))


@dataclass(eq=False)
class BackwardPass:
    """A forward pass, and the objective's derivative for its result."""

    forward: ForwardPass
    grad_output: Array  # broadcasts against `forward.slopes`


@dataclass(eq=False)
class LookupPass:
    """A lookup of tokens in the weight, and the objective's derivative for its vectors."""

    rows: Index  # (B,) each token's row in the shard, or -1
    grad_output: Array  # (B, D)


Pass = BackwardPass | LookupPass


class Gradient(NamedTuple):
    weight: Array
    bias: Array  # None without a bias
