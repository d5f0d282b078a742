"""The loops over a shard's blocks and their three products, for the native and Triton engines."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from mpsoftmax.core.budget import MemoryBudget
from mpsoftmax.core.draws import Candidates, Draws, Reservoir
from mpsoftmax.core.engine import BlockGradients, BlockLogits, FusedMargin, Update
from mpsoftmax.core.ops import Array, Index, Ops
from mpsoftmax.core.options import Options
from mpsoftmax.core.partition import as_slice, blocks_of
from mpsoftmax.core.passes import FLOOR, BackwardPass, ForwardPass, Gradient, ShardBatch, Sums
from mpsoftmax.core.sampling import Sample, draw_sample, local_rows
from mpsoftmax.engines.blocks import Exponentials, ExtraTerms, Workspace

# Unshifted exponentials reach e^64, so their factor is tiny. It is raised this much while it
# multiplies the embeddings, which could otherwise underflow.
_HEADROOM = 4096.0


class BlockwiseEngine(ABC):
    """A `core.engine.Engine`, once a subclass supplies the steps between the products."""

    def __init__(self, ops: Ops, budget: MemoryBudget) -> None:
        self.ops, self.budget = ops, budget

    @abstractmethod
    def matrix(self, rows: int, columns: int, dtype: str) -> Array:
        """Room for an operand of the products."""

    @abstractmethod
    def block_size(self, batch: int, options: Options, dtype: str) -> int:
        """How many of the weight's rows to take at a time."""

    @abstractmethod
    def batch(self, forward: ForwardPass, embeddings: Array, labels: Index) -> ShardBatch:
        """Normalise the (B, D) embeddings, and score each against its label's class."""

    @abstractmethod
    def class_rows(self, forward: ForwardPass, block: range, space: Workspace) -> Array:
        """The block's (rows, D) classes in the products' type, as unit vectors under a margin."""

    @abstractmethod
    def exponentials(
        self, forward: ForwardPass, block: range, rows: Array, out: Array, space: Workspace
    ) -> Exponentials:
        """Fill `out` (rows, B). The shift is at least `forward.shifts[block]`, if that is set."""

    @abstractmethod
    def candidates(
        self, forward: ForwardPass, block: range, rows: Array, space: Workspace
    ) -> tuple[Candidates, Array]:
        """The block's groups, and `Exponentials.highest`."""

    @abstractmethod
    def drawn_rows(
        self, forward: ForwardPass, classes: Array, weight: Array
    ) -> tuple[Index, Array, Array]:
        """For (B, k) int32 classes: `Draws.rows`, `Draws.weights` and their (B, D) weighted sum.

        `weight` is (B,), what each draw stands for before its logit's slope.
        """

    @abstractmethod
    def raise_shift(self, sums: Sums, shift: Array) -> None:
        """Make the running sums relative to `shift`, which for most rows they are already."""

    @abstractmethod
    def weighted_embeddings(
        self, forward: ForwardPass, slopes: Array, shift: Array, earlier: tuple[Array, Array] | None
    ) -> Array:
        """(B, D) in the products' type: `x` times `softmax_factor` times the (B,) slopes.

        `earlier` is the result and the shift for the block before, which may be overwritten.
        """

    @abstractmethod
    def finish_gradient(self, terms: ExtraTerms, products: BlockGradients) -> BlockGradients:
        """Add the extra terms to each float32 product and undo the normalisation, in place."""

    def prepare(self, forward: ForwardPass, embeddings: Array, labels: Index, key: Index) -> None:
        options, classes, centers = forward.options, forward.classes, forward.options.sub_centers
        if key is not None:
            rows = local_rows(self.ops, labels.reshape(-1), classes, options.ignore_index)
            rate, weighted = options.sample_rate, options.weighs_samples
            sample = draw_sample(self.ops, rows, classes, rate, key, weighted)
            forward.sample = sample.with_centers(self.ops, centers)
        size = (forward.weight if forward.sample is None else forward.sample.rows).shape[0]
        block_size = self.block_size(embeddings.shape[0], options, forward.dtype)
        forward.blocks = blocks_of(range(size), max(1, block_size // centers) * centers)
        if labels.ndim == 2:
            repeats = self.ops.index_range(math.prod(labels.shape)) // labels.shape[1]
            repeated = self.ops.take(embeddings, repeats)
            forward.pairs, labels = self.batch(forward, repeated, labels.reshape(-1)), labels[:, 0]
        forward.batch = self.batch(forward, embeddings, labels)

    def scan(self, forward: ForwardPass, sums: Sums) -> Iterator[None]:
        yield from (self._exact_scan if forward.draw_key is None else self._drawing_scan)(
            forward, sums
        )
        sums.report = self._report(forward, sums)

    def _exact_scan(self, forward: ForwardPass, sums: Sums) -> Iterator[None]:
        batch, space, keep = forward.batch.x.shape[0], Workspace(self.matrix), sums.for_weight
        for block in forward.blocks:
            layout = (len(block), batch, forward.dtype)
            lease = self.budget.lease(layout, self.matrix) if keep else None
            if lease is None:
                out, keep = space.get("exponentials", block, batch, forward.dtype), False
            else:
                out, forward.kept[block] = lease.array, lease
            rows, first = self.class_rows(forward, block, space), sums.total is None
            forward.shifts[block] = sums.shift
            values, total, shift, highest = self.exponentials(forward, block, rows, out, space)
            if sums.shift is not None:
                self.raise_shift(sums, shift)
            sums.total = total if first else sums.total + total
            sums.shift = forward.shifts[block] = shift
            if sums.for_embeddings:
                earlier = sums.weighted_rows
                sums.weighted_rows = self.ops.matmul(values, rows, earlier, flip="a", add=not first)
            self._tally(sums, forward, block, rows, highest)
            yield

    def _drawing_scan(self, forward: ForwardPass, sums: Sums) -> Iterator[None]:
        ops, space, count = self.ops, Workspace(self.matrix), forward.options.gradient_samples
        assert count is not None
        reservoir = Reservoir(ops, count, forward.draw_key)
        for block in forward.blocks:
            rows = self.class_rows(forward, block, space)
            candidates, highest = self.candidates(forward, block, rows, space)
            reservoir.add(candidates)
            self._tally(sums, forward, block, rows, highest)
            yield
        sums.shift, classes = reservoir.draw()
        sums.total = ops.full(sums.shift.shape, 1)
        if sums.for_embeddings or sums.for_weight:
            # A row with no other class in this shard has drawn any.
            weight = ops.widen(sums.shift > FLOOR) / count
            drawn, weights, sums.weighted_rows = self.drawn_rows(forward, classes, weight)
            forward.draws = Draws(drawn, weights, sums.shift)

    def _tally(
        self, sums: Sums, forward: ForwardPass, block: range, rows: Array, highest: Array
    ) -> None:
        """Take a block into the highest logits, and into label smoothing's sums."""
        ops = self.ops
        if highest is not None:
            sums.highest = highest if sums.highest is None else ops.maximum(sums.highest, highest)
        if not forward.options.label_smoothing:
            return
        in_use = forward.in_use(block)
        sums.rows += ops.column_sum(rows if in_use is None else ops.scale_rows(rows, in_use))
        if forward.bias is not None:
            bias = forward.rows_of(ops, forward.bias, block)
            counted = bias if in_use is None else bias * in_use
            sums.biases += ops.column_sum(counted.reshape((-1, 1)))

    def _report(self, forward: ForwardPass, sums: Sums) -> Array:
        ops, batch, size = self.ops, forward.batch, forward.blocks[-1].stop
        others = ops.log(sums.total) if sums.shift is None else ops.log(sums.total) + sums.shift
        columns = [others, batch.owned, batch.target]
        if forward.options.label_smoothing:
            in_use = forward.in_use(range(size))
            count = ops.full(others.shape, 0) + (size if in_use is None else in_use.sum())
            columns += [ops.row_dot(batch.x, sums.rows.reshape((1, -1))) + sums.biases, count]
        return ops.columns(columns if sums.highest is None else [*columns, sums.highest])

    def logits(self, forward: ForwardPass, rows: np.ndarray | None = None) -> BlockLogits:
        space = Workspace(self.matrix)
        if rows is not None:
            forward = forward.shallow_copy()
            forward.sample = Sample(self.ops.index(rows), None, None)
            forward.blocks = blocks_of(range(len(rows)), len(forward.blocks[0]))
        for block in forward.blocks:
            operand = self.class_rows(forward, block, space)
            out = space.get("logits", block, forward.batch.x.shape[0])
            yield block, self._block_logits(forward, block, operand, out)[0]

    def _block_logits(
        self, forward: ForwardPass, block: range, rows: Array, out: Array
    ) -> tuple[Array, Array]:
        """(classes, B), and with sub-centres a (classes, K, B) mask of those that gave them."""
        self.ops.matmul(rows, forward.batch.operand, out, flip="b")
        if (offsets := forward.offsets(self.ops, block)) is not None:
            out += offsets.reshape((-1, 1))
        if (centers := forward.options.sub_centers) == 1:
            return out, None
        return self.ops.best_of(out.reshape((-1, centers, out.shape[1])))

    def fused_loss(
        self, reports: Array, margin: FusedMargin, scale: float
    ) -> tuple[Array, Array, Array] | None:
        return None

    def update(self, passes: Sequence[BackwardPass], weight: Update, bias: Update | None) -> bool:
        return False

    def weight_gradient(self, passes: Sequence[BackwardPass], out: Array = None) -> BlockGradients:
        terms = ExtraTerms(self.ops, passes)
        return self.finish_gradient(terms, self._products(terms, out, "float32"))

    def _products(self, terms: ExtraTerms, out: Array, dtype: str | None) -> BlockGradients:
        """Each block's exponentials times the weighted embeddings, and the bias's gradient.

        Where all passes have draws, the product is zero, or None if `dtype` is.
        """
        ops, lead, space = self.ops, terms.lead, Workspace(self.matrix)
        for block in lead.blocks:
            product = None if out is None else out[as_slice(block)]
            if out is None and dtype is not None:
                product = space.get("gradient", block, lead.options.width, dtype)
            if product is not None and not terms.exact:
                product[:] = 0
            bias = None if lead.bias is None else ops.full((len(block), 1), 0)
            for number in terms.exact:
                found = self._kept_or_recomputed(terms.forwards[number], block, space)
                self._add_pass(terms, number, found, Gradient(product, bias))
            if bias is not None:
                slopes = terms.target_slopes.reshape((-1, 1))
                ops.add_rows(bias, terms.targets - block.start, slopes)
                if (drawn := terms.drawn) is not None:
                    ops.add_rows(bias, drawn.rows - block.start, drawn.slopes.reshape((-1, 1)))
                if terms.smoothing is not None:
                    terms.add_smoothing(bias, block, terms.smoothing.bias)
            yield block, Gradient(product, None if bias is None else bias.reshape((-1,)))

    def _kept_or_recomputed(
        self, forward: ForwardPass, block: range, space: Workspace
    ) -> Exponentials:
        if block in forward.kept:
            return Exponentials(forward.kept[block].array, None, forward.shifts[block])
        out = space.get("exponentials", block, forward.batch.x.shape[0], forward.dtype)
        return self.exponentials(forward, block, self.class_rows(forward, block, space), out, space)

    def _add_pass(self, terms: ExtraTerms, number: int, found: Exponentials, out: Gradient) -> None:
        """The first pass overwrites the weight's product, and the others add to it."""
        ops, forward, slopes = self.ops, terms.forwards[number], terms.slopes[number][1]
        values, shift, add = found.values, found.shift, number > terms.exact[0]
        if forward.dtype == "float16" or out.bias is not None:
            factors = forward.softmax_factor(ops, shift) * slopes
        if out.bias is not None:
            self._multiply(values, factors.reshape((-1, 1)), forward.dtype, out.bias, add=True)
        if forward.dtype == "float16":
            weighted = ops.scale_rows(forward.batch.x, factors)
            self._multiply(values, weighted, forward.dtype, out.weight, add=add)
            return
        earlier, gain = terms.operands.get(number), _HEADROOM if shift is None else 1.0
        # Without a shift, one operand serves every block.
        if earlier is None or shift is not None:
            raised = slopes * gain if shift is None else slopes
            terms.operands[number] = (
                self.weighted_embeddings(forward, raised, shift, earlier),
                shift,
            )
        ops.matmul(values, terms.operands[number][0], out.weight, add=add, alpha=1 / gain)

    def _multiply(self, values: Array, wide: Array, dtype: str, out: Array, *, add: bool) -> None:
        """`values @ wide`, written or added to `out`, where `wide` is float32."""
        ops, operand = self.ops, self.matrix(wide.shape[0], wide.shape[1], dtype)
        if dtype != "float16":
            ops.matmul(values, ops.copy(wide, operand), out, add=add)
            return
        # Float16 has little range: put the operand's largest element at 2^14.
        unit = ops.clip(abs(wide).max() * 2.0**-14, 1e-37, math.inf)
        product = ops.matmul(values, ops.copy(wide / unit, operand))
        product *= unit
        if add:
            out += product
        else:
            ops.copy(product, out)
