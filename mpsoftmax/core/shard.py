"""A shard's forward pass: the blockwise softmax over its non-target classes."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from mpsoftmax.core.batch import BatchMaths
from mpsoftmax.core.call import FLOOR, LIFT, Backward, Call, Exponentials, Sums, Workspace
from mpsoftmax.core.gradient import GradientWalk
from mpsoftmax.core.ops import Array, Index, Ops
from mpsoftmax.core.options import Options
from mpsoftmax.core.partition import as_slice, blocks_of
from mpsoftmax.core.sampling import Sample


class Shard:
    """The classes that one device holds, computed with its framework's own operators."""

    weight: Array
    bias: Array = None

    def __init__(self, ops: Ops, classes: range, options: Options, share: float = 1.0) -> None:
        """`share` is this shard's part of its device's memory budget."""
        self.ops, self.classes, self.options = ops, classes, options
        # Arrays of the weight's size that training has yet to allocate: gradient and moments.
        self.copies_to_come = 3
        self._share = share
        self._budget: float | None = None
        self._calls: weakref.WeakSet[Call] = weakref.WeakSet()

    def rows_of(self, classes: Index, ignored: int | None = None) -> Index:
        """Each class's row in this shard, or -1."""
        if ignored is not None and ignored in self.classes:
            classes = self.ops.xp.where(classes == ignored, -1, classes)
        rows = classes - self.classes.start
        return self.ops.xp.where(rows < len(self.classes), rows.clip(-1), -1)

    def matrix(self, rows: int, columns: int, dtype: str) -> Array:
        """Room for an operand of the products."""
        return self.ops.empty((rows, columns), dtype)

    def narrow(self, a: Array, dtype: str) -> Array:
        """A float32 matrix as an operand of the products."""
        if dtype == "float32":
            return a
        return self.ops.copy(a, self.matrix(a.shape[0], a.shape[1], dtype))

    def block_size(self, batch: int, dtype: str) -> int:
        return self.ops.block_size(batch, self.options.width)

    def maths(self) -> BatchMaths:
        return BatchMaths(self)

    def begin_call(self) -> None:
        """Called before a batch reads the weights."""

    def call(
        self,
        x: Array,
        operand: Array,
        dtype: str,
        targets: Index = None,
        sample: Sample | None = None,
    ) -> Call:
        size = len(self.classes) if sample is None else sample.rows.shape[0]
        blocks = blocks_of(range(size), self.block_size(x.shape[0], dtype))
        targets = targets if sample is None else sample.targets
        call = Call(x, operand, dtype, targets, sample, blocks)
        self._calls.add(call)
        return call

    def spare_bytes(self) -> float:
        """What is left of the memory budget."""
        if self._budget is None:
            if self.options.memory_budget is None:
                to_come = self.copies_to_come * 4 * len(self.classes) * self.options.width
                self._budget = (self.ops.free_bytes() * self._share - to_come) / 2
            else:
                self._budget = self.options.memory_budget * self._share
        return self._budget - sum(
            call.exponential_bytes(block) for call in self._calls for block in call.kept
        )

    def room_to_keep(self, call: Call, block: range) -> Array:
        """For exponentials that wait for the backward pass."""
        return self.matrix(len(block), call.x.shape[0], call.dtype)

    def scan(self, call: Call, sums: Sums, *, pull: bool, keep: bool) -> Iterator[None]:
        """Fill `sums`, yielding after each block so that a caller can serve devices in turn."""
        space, batch = Workspace(self.matrix), call.x.shape[0]
        spare = self.spare_bytes() if keep else 0
        for block in call.blocks:
            spare -= call.exponential_bytes(block)
            if spare >= 0:
                out = self.room_to_keep(call, block)
            else:
                out = space.get("exponentials", block, batch, call.dtype)
            rows = self.operand_rows(call, block, space)
            exponentials = self.exponentials(call, block, rows, out, space, sums.shift)
            call.shifts[block] = exponentials.shift
            if spare >= 0:
                call.kept[block] = exponentials
            self._accumulate(sums, exponentials, rows if pull else None)
            if self.options.label_smoothing:
                self._accumulate_rows(sums, call, block, rows)
            yield

    def walk(self, backwards: Sequence[Backward]) -> GradientWalk:
        return GradientWalk(self, backwards)

    def block_of(self, a: Array, call: Call, block: range, out: Array = None) -> Array:
        """A block's rows of the weight or the bias: a view, or a copy when sampling."""
        if call.sample is None:
            return a[as_slice(block)]
        return self.ops.take(a, call.sample.rows[as_slice(block)], out)

    def weight_rows(self, call: Call, block: range, space: Workspace) -> Array:
        out = None if call.sample is None else space.get("taken", block, self.options.width)
        return self.block_of(self.weight, call, block, out)

    def operand_rows(self, call: Call, block: range, space: Workspace) -> Array:
        """A block's class rows in the products' type: unit vectors under a margin."""
        ops, width = self.ops, self.options.width
        rows = self.weight_rows(call, block, space)
        if not self.options.unit_weights and call.dtype == "float32":
            return rows
        out = space.get("operand", block, width, call.dtype)
        if not self.options.unit_weights:
            return ops.copy(rows, out)
        out, call.inverse_norms[block] = ops.unit_rows(rows, out)
        return out

    def offsets(self, call: Call, block: range) -> Array | None:
        """What to add to each class's logits: its bias, or -inf at a sample's spare places."""
        bias = None if self.bias is None else self.block_of(self.bias, call, block)
        live = call.live(block)
        if live is None:
            return bias
        return self.ops.log(live) if bias is None else self.ops.log(live) + bias

    def logits(self, call: Call, block: range, rows: Array, out: Array) -> Array:
        """(classes, B), with no margin."""
        self.ops.matmul(rows, call.operand, out, flip="b")
        offsets = self.offsets(call, block)
        if offsets is not None:
            out += offsets.reshape((-1, 1))
        return out

    def exponentials(
        self, call: Call, block: range, rows: Array, out: Array, space: Workspace, least: Array
    ) -> Exponentials:
        """Fill `out`. The shift, if any, is no smaller than `least`, if any."""
        ops = self.ops
        logits = out if call.dtype == "float32" else space.get("logits", block, out.shape[1])
        self.logits(call, block, rows, logits)
        ops.hide(logits, call.targets - block.start)
        shift = None
        if self.options.needs_shift(call.dtype):
            shift = ops.clip(ops.column_max(logits), FLOOR, math.inf) - LIFT[call.dtype]
            shift = shift if least is None else ops.maximum(shift, least)
            logits -= shift.reshape((1, -1))
        ops.exp(logits, out)
        return Exponentials(out, ops.column_sum(out), shift)

    def _accumulate(self, sums: Sums, block: Exponentials, rows: Array | None) -> None:
        ops, first = self.ops, sums.total is None
        if sums.shift is not None:
            self.raise_shift(sums, block.shift)
        sums.total, sums.shift = block.total if first else sums.total + block.total, block.shift
        if rows is not None:
            sums.pull = ops.matmul(block.values, rows, sums.pull, flip="a", add=not first)

    def raise_shift(self, sums: Sums, shift: Array) -> None:
        """Make the total and the pull relative to `shift`, which for most rows they are already."""
        factors = self.ops.exp(sums.shift - shift)
        sums.total = sums.total * factors
        if sums.pull is not None:
            self.ops.scale_rows(sums.pull, factors, sums.pull)

    def _accumulate_rows(self, sums: Sums, call: Call, block: range, rows: Array) -> None:
        ops, live = self.ops, call.live(block)
        sums.rows = ops.column_sum(rows if live is None else ops.scale_rows(rows, live)) + sums.rows
        if self.bias is not None:
            bias = self.block_of(self.bias, call, block)
            counted = bias if live is None else bias * live
            sums.biases = ops.column_sum(counted.reshape((-1, 1))) + sums.biases


def in_turn(walks: list[Iterator[None]]) -> None:
    """Advance the shards' walks a block each, so that every device has work queued."""
    for _ in zip_longest(*walks):
        pass
