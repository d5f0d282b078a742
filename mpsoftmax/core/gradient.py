"""A shard's weight gradient, computed late and a block at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from mpsoftmax.core.call import Backward, Call, Exponentials, Workspace
from mpsoftmax.core.ops import Array
from mpsoftmax.core.partition import as_slice

if TYPE_CHECKING:
    from mpsoftmax.core.shard import Shard

# Unshifted exponentials reach e^64, so their factor is tiny. It is raised this much while it is
# folded into the embeddings, which could otherwise underflow.
_HEADROOM = 4096.0


class Gradient(NamedTuple):
    weight: Array
    bias: Array  # None without a bias


class GradientWalk:
    """The summed gradient of backward passes over the same classes: unsampled, or just one."""

    def __init__(self, shard: Shard, backwards: Sequence[Backward]) -> None:
        self.shard, self.ops, self.backwards = shard, shard.ops, backwards
        # The call with the shortest blocks sets them, and the others recompute if theirs differ.
        self.lead = min((b.call for b in backwards), key=lambda call: len(call.blocks[0]))
        self.blocks = self.lead.blocks
        self.space = Workspace(shard.matrix)

        ops = self.ops
        self.x = ops.concat([b.call.x for b in backwards])
        self.targets = ops.index_concat([b.call.targets for b in backwards])
        self.uniform: Gradient | None = None
        if shard.options.label_smoothing:
            factors = ops.concat([b.upstream * b.call.uniform_slope for b in backwards])
            self.uniform = Gradient(
                ops.column_sum(ops.scale_rows(self.x, factors)),
                ops.column_sum(factors.reshape((-1, 1))),
            )
        self._unshifted_operands = [self._unshifted_operand(b) for b in backwards]

    # The targets' terms are made on first use, so that a waiting device gets a product sooner.
    @cached_property
    def target_factors(self) -> Array:
        return self.ops.concat([b.upstream * b.call.target_slope for b in self.backwards])

    @cached_property
    def target_terms(self) -> Array:
        return self.ops.scale_rows(self.x, self.target_factors)

    def __iter__(self) -> Iterator[tuple[range, Gradient]]:
        """Each block's gradient, in a buffer that the next block overwrites."""
        for block in self.blocks:
            yield block, self.block(block, self.space.get("gradient", block, self.x.shape[1]))

    def block(self, block: range, out: Array) -> Gradient:
        """One block's gradient, with the weight's part written to `out`."""
        bias = self.products(block, out)
        self.finish(block, out)
        return Gradient(out, bias)

    def products(self, block: range, out: Array) -> Array:
        """Write the non-targets' terms to `out`, and return the bias's whole gradient."""
        ops = self.ops
        bias = None if self.shard.bias is None else ops.full((len(block), 1), 0)
        for number, backward in enumerate(self.backwards):
            call = backward.call
            values, _, shift = self._exponentials(call, block)
            if shift is None:
                operand = self._unshifted_operands[number]
                ops.matmul(values, operand, out, add=number > 0, alpha=1 / _HEADROOM)
                continue
            self._product(backward, values, shift, call.x, out, add=number > 0)
            if bias is not None:
                ones = ops.full((call.x.shape[0], 1), 1)
                self._product(backward, values, shift, ones, bias, add=True)
        if bias is None:
            return None
        ops.add_rows(bias, self.targets - block.start, self.target_factors.reshape((-1, 1)))
        if self.uniform is not None:
            self._add_uniform(block, bias, self.uniform.bias)
        return bias.reshape((-1,))

    def finish(self, block: range, out: Array) -> None:
        """Add the other terms to the products, and go back through the normalisation."""
        ops = self.ops
        ops.add_rows(out, self.targets - block.start, self.target_terms)
        if self.uniform is not None:
            self._add_uniform(block, out, self.uniform.weight)
        if self.shard.options.unit_weights:
            rows = self.shard.weight_rows(self.lead, block, self.space)
            inverse, scratch = (
                self.lead.inverse_norms[block],
                self.space.get("operand", block, out.shape[1]),
            )
            ops.add_scaled_rows(out, rows, -ops.row_dot(out, rows, scratch) * inverse * inverse)
            ops.scale_rows(out, inverse, out)

    def _exponentials(self, call: Call, block: range) -> Exponentials:
        if block in call.kept:
            return call.kept[block]
        rows = self.shard.operand_rows(call, block, self.space)
        out = self.space.get("exponentials", block, call.x.shape[0], call.dtype)
        return self.shard.exponentials(call, block, rows, out, self.space, call.shifts.get(block))

    def _unshifted_operand(self, backward: Backward) -> Array:
        """Without a shift, one folded operand serves every block."""
        if self.shard.options.needs_shift(backward.call.dtype):
            return None
        return self.fold(backward, None, backward.call.x, _HEADROOM)

    def fold(self, backward: Backward, shift: Array, a: Array, gain: float = 1.0) -> Array:
        """Each row of `a` times its factor and `gain`, in the products' type."""
        factors = backward.call.probability_factor(self.ops, shift) * gain * backward.upstream
        out = self.shard.matrix(a.shape[0], a.shape[1], backward.call.dtype)
        return self.ops.scale_rows(a, factors, out)

    def _product(
        self, backward: Backward, values: Array, shift: Array, a: Array, out: Array, *, add: bool
    ) -> None:
        """`values` times the folded `a`, written or added to `out`."""
        ops, call = self.ops, backward.call
        if call.dtype != "float16":
            ops.matmul(values, self.fold(backward, shift, a), out, add=add)
            return
        # Float16 has little range: put the operand's largest element at 2^14.
        wide = ops.scale_rows(a, call.probability_factor(ops, shift) * backward.upstream)
        unit = ops.clip(abs(wide).max() * 2.0**-14, 1e-37, math.inf)
        product = ops.matmul(values, self.shard.narrow(wide / unit, call.dtype))
        product *= unit
        if add:
            out += product
        else:
            ops.copy(product, out)

    def _add_uniform(self, block: range, out: Array, row: Array) -> None:
        live, row = self.lead.live(block), row.reshape((1, -1))
        out += row if live is None else live.reshape((-1, 1)) * row

    def write(self, out: Gradient, *, add: bool = False) -> Iterator[None]:
        """Store the gradient of all the walk's classes, yielding after each block."""
        for block in self.blocks:
            weight = out.weight[as_slice(block)]
            if add:
                gradient = self.block(block, self.space.get("gradient", block, weight.shape[1]))
                weight += gradient.weight
            else:
                gradient = self.block(block, weight)
            if out.bias is not None:
                bias = out.bias[as_slice(block)]
                self.ops.copy(bias + gradient.bias if add else gradient.bias, bias)
            yield
