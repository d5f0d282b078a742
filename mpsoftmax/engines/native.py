"""The native engine: the framework's own operators, on any device."""

from __future__ import annotations

import math

from mpsoftmax.core.draws import Candidates, uniform
from mpsoftmax.core.engine import BlockGradients
from mpsoftmax.core.ops import Array, Index, Ops
from mpsoftmax.core.options import Options
from mpsoftmax.core.partition import as_slice, blocks_of
from mpsoftmax.core.passes import FLOOR, ForwardPass, ShardBatch, Sums
from mpsoftmax.core.sampling import local_rows
from mpsoftmax.engines.blocks import Exponentials, ExtraTerms, Workspace
from mpsoftmax.engines.blockwise import BlockwiseEngine

# Larger groups of classes would hardly be faster.
_LARGEST_GROUP = 256
# All rows share a class's noise, so in few groups they would draw much the same classes.
_GROUPS_FOR_A_DRAW = 32


class NativeEngine(BlockwiseEngine):
    def matrix(self, rows: int, columns: int, dtype: str) -> Array:
        return self.ops.empty((rows, columns), dtype)

    def block_size(self, batch: int, options: Options, dtype: str) -> int:
        return self.ops.block_size(batch, options.width)

    def batch(self, forward: ForwardPass, embeddings: Array, labels: Index) -> ShardBatch:
        ops, options, sample = self.ops, forward.options, forward.sample
        if forward.dtype == "int8":
            raise ValueError("compute_dtype='int8' needs the Triton engine, not the native one")
        x, factors = ops.widen(embeddings), None
        if options.unit_embeddings:
            x, factors = ops.unit_rows(x)
            factors = factors * options.scale
        x = x * options.scale
        classes = local_rows(ops, labels, forward.classes, options.ignore_index)
        rows = classes if options.sub_centers == 1 else (classes * options.sub_centers).clip(-1)
        # Labels from elsewhere read any row that takes part, and multiply it by zero.
        readable = rows.clip(0) if sample is None else ops.xp.where(rows < 0, sample.rows[:1], rows)
        owned, (vectors, centers) = ops.floats(rows >= 0), self._target_rows(forward, readable, x)
        target = ops.row_dot(ops.scale_rows(vectors, owned, vectors), x)
        if forward.bias is not None:
            # A masked class's bias is minus infinity, which no factor of zero would remove.
            target = target + ops.where(owned > 0, ops.take(forward.bias, readable), owned)
        narrow = forward.dtype != "float32"
        operand = ops.copy(x, ops.empty(x.shape, forward.dtype)) if narrow else x
        return ShardBatch(x, operand, factors, rows, owned, target, vectors, centers)

    def _target_rows(self, forward: ForwardPass, rows: Index, x: Array) -> tuple[Array, Array]:
        """(B, D): each label's closest centre, and with several a (B, K) mask of which it is."""
        ops, options = self.ops, forward.options
        candidates = [
            ops.widen(ops.take(forward.weight, rows + k)) for k in range(options.sub_centers)
        ]
        if options.unit_weights:
            candidates = [ops.unit_rows(candidate)[0] for candidate in candidates]
        if len(candidates) == 1:
            return candidates[0], None
        logits = ops.columns([ops.row_dot(candidate, x) for candidate in candidates])
        closest = ops.best_of(logits.reshape((*logits.shape, 1)))[1].reshape(logits.shape)
        return sum(map(ops.scale_rows, candidates, ops.split_columns(closest))), closest

    def class_rows(self, forward: ForwardPass, block: range, space: Workspace) -> Array:
        options, rows = forward.options, self._weight_rows(forward, block, space)
        if not options.unit_weights and forward.dtype == "float32":
            return rows
        out = space.get("operand", block, options.width, forward.dtype)
        if not options.unit_weights:
            return self.ops.copy(rows, out)
        out, forward.inverse_norms[block] = self.ops.unit_rows(rows, out)
        return out

    def _weight_rows(self, forward: ForwardPass, block: range, space: Workspace) -> Array:
        layout = (forward.options.width, forward.options.weight_dtype)
        out = None if forward.sample is None else space.get("taken", block, *layout)
        return self.ops.widen(forward.rows_of(self.ops, forward.weight, block, out))

    def exponentials(
        self, forward: ForwardPass, block: range, rows: Array, out: Array, space: Workspace
    ) -> Exponentials:
        ops = self.ops
        wide = out if forward.dtype == "float32" else space.get("logits", block, out.shape[1])
        logits, shift, highest, slopes, closest = self._shifted_logits(forward, block, rows, wide)
        values = ops.exp(logits, out if slopes is None and closest is None else logits)
        total = ops.column_sum(values)
        if slopes is not None:
            values *= slopes
        if closest is not None:
            closest *= values.reshape((-1, 1, out.shape[1]))
            values = closest.reshape(out.shape)
        return Exponentials(out if values is out else ops.copy(values, out), total, shift, highest)

    def _shifted_logits(
        self, forward: ForwardPass, block: range, rows: Array, out: Array
    ) -> tuple[Array, ...]:
        """The (classes, B) other logits, their shift and highest, slopes and closest centres."""
        ops, shift = self.ops, None
        logits, closest = self._block_logits(forward, block, rows, out)
        targets, count = forward.targets - block.start, forward.labels_per_row
        for label in range(count):
            ops.hide(logits, targets[label::count] // forward.options.sub_centers)
        highest = ops.column_max(logits) if forward.finds_highest else None
        logits, slopes = _logit_function(ops, forward, logits)
        if (log_weights := forward.log_weights(block)) is not None:
            logits += log_weights.reshape((-1, 1))
        if forward.shifted:
            shift = ops.clip(ops.column_max(logits), FLOOR, math.inf) - forward.peak
            if (least := forward.shifts.get(block)) is not None:
                shift = ops.maximum(shift, least)
            logits -= shift.reshape((1, -1))
        return logits, shift, highest, slopes, closest

    def candidates(
        self, forward: ForwardPass, block: range, rows: Array, space: Workspace
    ) -> tuple[Candidates, Array]:
        ops, options, batch = self.ops, forward.options, forward.batch.x.shape[0]
        out = space.get("logits", block, batch)
        logits, shift, highest, _, _ = self._shifted_logits(forward, block, rows, out)
        values, count = ops.exp(logits, logits), logits.shape[0]
        first = block.start // options.sub_centers
        # To multiply by the exponential of Gumbel noise is to add that noise to the logits.
        luck = -1 / ops.log(uniform(ops, forward.draw_key, forward.classes.start + first, count))
        draws = options.gradient_samples or 1
        fine = max(4, len(forward.classes) // (_GROUPS_FOR_A_DRAW * draws))
        size = max(1, min(_LARGEST_GROUP, count // (4 * draws), fine))
        sums, classes = [], []
        # Whole groups, and then one of the classes that are left.
        for part in blocks_of(range(count), count // size * size):
            members, groups = values[as_slice(part)], max(1, len(part) // size)
            sums.append(ops.column_sum(members.reshape((-1, groups, batch))))
            ops.scale_rows(members, luck[as_slice(part)], members)
            classes.append(ops.winners(members, groups, first + part.start))
        log_sums = ops.log(ops.transpose(ops.concat(sums)))
        if shift is not None:
            log_sums += shift.reshape((-1, 1))
        return Candidates(log_sums, ops.transpose(ops.concat(classes))), highest

    def drawn_rows(
        self, forward: ForwardPass, classes: Array, weight: Array
    ) -> tuple[Index, Array, Array]:
        ops, x, centers = self.ops, forward.batch.x, forward.options.sub_centers
        rows, (batch, width) = ops.to_index(classes).T * centers, x.shape
        total, weights, closest = ops.full(x.shape, 0), [], []
        # As many of each embedding's draws at a time as have a block's rows.
        for part in blocks_of(range(len(rows)), max(1, ops.block_size(batch, width) // batch)):
            some = rows[as_slice(part)].reshape(-1)
            vectors, slopes, mask = self._pairs_with_slopes(forward, some, len(part))
            weights.append(slopes * weight.reshape((1, -1)))
            ops.scale_rows(vectors, weights[-1].reshape((-1,)), vectors)
            total += ops.column_sum(vectors.reshape((-1, batch, width)))
            closest.append(mask)
        if centers > 1:
            numbers = ops.floats(ops.index_range(centers)).reshape((1, -1))
            rows = rows + ops.to_index(ops.row_dot(ops.concat(closest), numbers)).reshape(-1, batch)
        return rows.T, ops.transpose(ops.concat(weights)), total

    def _pairs_with_slopes(
        self, forward: ForwardPass, rows: Index, repeats: int
    ) -> tuple[Array, Array, Array]:
        """`_target_rows` for the batch so many times over, and `_logit_function`'s slopes there."""
        ops, ones = self.ops, self.ops.full((repeats, len(rows) // repeats), 1)
        if not forward.options.nonlinear_options:
            return self._target_rows(forward, rows, None)[0], ones, None
        x = ops.concat([forward.batch.x] * repeats)
        vectors, closest = self._target_rows(forward, rows, x)
        logits = ops.row_dot(vectors, x)
        if forward.bias is not None:
            logits += ops.take(forward.bias, rows)
        slopes = _logit_function(ops, forward, logits.reshape(ones.shape))[1]
        return vectors, ones if slopes is None else slopes, closest

    def raise_shift(self, sums: Sums, shift: Array) -> None:
        factors = self.ops.exp(sums.shift - shift)
        sums.total = sums.total * factors
        if sums.weighted_rows is not None:
            self.ops.scale_rows(sums.weighted_rows, factors, sums.weighted_rows)

    def embedding_gradient(self, forward: ForwardPass, sums: Sums, slopes: Array) -> Array:
        ops, batch = self.ops, forward.batch
        for_target, for_others, *for_sum = ops.split_columns(slopes)
        factors = forward.softmax_factor(ops, sums.shift) * for_others
        gradient = ops.scale_rows(sums.weighted_rows, factors)
        ops.add_scaled_rows(gradient, batch.target_vectors, for_target)
        if for_sum:
            gradient += for_sum[0].reshape((-1, 1)) * sums.rows.reshape((1, -1))
        return self._for_raw_embeddings(batch, gradient, forward.options.scale)

    def pair_gradients(self, forward: ForwardPass, slopes: Array) -> Array:
        gradient = self.ops.scale_rows(forward.labelled.target_vectors, slopes)
        return self._for_raw_embeddings(forward.labelled, gradient, forward.options.scale)

    def _for_raw_embeddings(self, batch: ShardBatch, gradient: Array, scale: float) -> Array:
        """From the gradient for `batch.x`, which it overwrites."""
        ops = self.ops
        if batch.x_factors is None:
            return gradient if scale == 1 else gradient * scale
        ops.add_scaled_rows(gradient, batch.x, ops.row_dot(gradient, batch.x) * -(scale**-2))
        return ops.scale_rows(gradient, batch.x_factors, gradient)

    def weighted_embeddings(
        self, forward: ForwardPass, slopes: Array, shift: Array, earlier: tuple[Array, Array] | None
    ) -> Array:
        ops, x = self.ops, forward.batch.x
        out = ops.empty(x.shape, forward.dtype) if earlier is None else earlier[0]
        return ops.scale_rows(x, forward.softmax_factor(ops, shift) * slopes, out)

    def finish_gradient(self, terms: ExtraTerms, products: BlockGradients) -> BlockGradients:
        ops, lead, space = self.ops, terms.lead, Workspace(self.matrix)
        shares = [terms.target_slopes]
        if terms.centers is not None:
            shares = [terms.target_slopes * closest for closest in ops.split_columns(terms.centers)]
        target_terms = ops.concat([ops.scale_rows(terms.x, share) for share in shares])
        targets = ops.index_concat(
            [ops.xp.where(terms.targets < 0, -1, terms.targets + k) for k in range(len(shares))]
        )
        for block, gradient in products:
            out = gradient.weight
            ops.add_rows(out, targets - block.start, target_terms)
            if (drawn := terms.drawn) is not None:
                rows = drawn.rows - block.start
                ops.add_picked_rows(out, rows, terms.x, drawn.picks, drawn.slopes)
            if terms.smoothing is not None:
                terms.add_smoothing(out, block, terms.smoothing.weight)
            if lead.options.unit_weights:
                rows, inverse = self._weight_rows(lead, block, space), lead.inverse_norms[block]
                radial = ops.row_dot(out, rows, space.get("scratch", block, out.shape[1]))
                ops.add_scaled_rows(out, rows, -radial * inverse * inverse)
                ops.scale_rows(out, inverse, out)
            yield block, gradient


def _logit_function(ops: Ops, forward: ForwardPass, logits: Array) -> tuple[Array, Array]:
    """What becomes of each non-target logit, and its slope or None. Minus infinity must stay."""
    options = forward.options
    if (cap := options.softcap) is not None:
        ratio = ops.tanh(logits / cap)
        return ops.where(logits == -math.inf, logits, ratio * cap), 1 - ratio * ratio
    if options.interclass_threshold is not None:
        dropped = logits > options.interclass_threshold * options.scale
        return ops.where(dropped, logits * 0, logits), dropped == 0
    if forward.curriculum is not None:
        threshold, mean = (row.reshape((1, -1)) for row in ops.split_columns(forward.curriculum))
        hard, cosine = logits > threshold, ops.clip(logits, FLOOR, math.inf) / options.scale
        factor = mean + cosine
        return ops.where(hard, logits * factor, logits), (factor + cosine - 1) * hard + 1
    return logits, None
