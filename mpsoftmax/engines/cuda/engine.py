"""The CUDA engine's side of `core.engine.Engine`, which says what each method does.

MXNet's float16 products write float16, and take no factor. So a block's exponentials are laid out
as (B, classes) and scaled to a fixed sum, which bounds each product that reads them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from mpsoftmax.core.budget import MemoryBudget
from mpsoftmax.core.draws import Draws
from mpsoftmax.core.engine import BlockGradients, BlockLogits, FusedMargin
from mpsoftmax.core.ops import Array
from mpsoftmax.core.partition import as_slice, blocks_of
from mpsoftmax.core.passes import BackwardPass, ForwardPass, Gradient, Sums
from mpsoftmax.engines.cuda.batch import KernelBatch, batch_of, labelled_of, prepare_batch
from mpsoftmax.engines.cuda.blocks import BlockWork, cut_into_blocks, padded
from mpsoftmax.engines.cuda.gradient import PassGradient
from mpsoftmax.engines.cuda.launch import Constants, KernelOps, Launcher, thread_each, warp_each
from mpsoftmax.engines.cuda.smoothing import add_class_rows, full_report


def fused_loss(
    launch: Launcher, reports: Array, margin: FusedMargin, scale: float
) -> tuple[Array, Array, Array]:
    ops, (shards, size, _) = launch.ops, reports.shape
    results = (ops.empty((size,)), ops.empty((size,)), ops.empty((size, 2)))
    numbers = (shards, size, scale, *margin)
    launch("fused_loss", Constants(), thread_each(size), reports, *results, *numbers)
    return results


class CudaEngine:
    def __init__(self, ops: KernelOps, budget: MemoryBudget) -> None:
        self._ops, self._budget, self._launch = ops, budget, Launcher(ops)
        self._work = BlockWork(self._launch)

    def prepare(
        self, forward: ForwardPass, embeddings: Array, labels: np.ndarray, key: int | None
    ) -> None:
        prepare = partial(prepare_batch, self._launch, forward)
        if labels.ndim == 1:
            batch, forward.sample = prepare(embeddings, labels, key)
        else:
            repeated = self._ops.take(embeddings, np.arange(labels.size) // labels.shape[1])
            pairs, forward.sample = prepare(repeated, labels.reshape(-1), key)
            forward.pairs, batch = cast(Any, pairs), prepare(embeddings, labels[:, 0], None)[0]
            batch = batch._replace(sample=pairs.sample, sample_weight=pairs.sample_weight)
        rows = len(forward.weight if batch.sample is None else batch.sample)
        forward.batch = cast(Any, batch)
        forward.blocks = cut_into_blocks(rows, len(labels), Constants.of(forward))

    def scan(self, forward: ForwardPass, sums: Sums) -> Iterator[None]:
        ops, work = self._ops, self._work
        batch, constants = batch_of(forward), Constants.of(forward)
        size, sums.report = len(batch.x), batch.report
        if sums.for_embeddings:
            sums.weighted_rows = ops.empty(batch.x.shape)
        if forward.draw_key is not None:
            shape = (size, forward.options.gradient_samples or 0)
            forward.draws = Draws(ops.empty(shape, "int32"), ops.empty(shape), log_total=None)
        for block in forward.blocks:
            work.next_block()
            rows, product = work.class_rows(forward, block), None
            if forward.draws is not None:
                forward.shifts[block] = work.draw(forward, block, rows, forward.draws)
            else:
                room = self._room(forward, block, sums)
                exponentials, forward.shifts[block] = work.exponentials(forward, block, rows, room)
                if sums.for_embeddings:
                    product = work.buffer("batch", batch.operand.shape, forward.dtype)
                    ops.matmul(exponentials, rows.operand, product)
            arrays = (forward.shifts[block], product, sums.report, sums.weighted_rows)
            numbers = (*batch.report.shape, product is not None, block.start == 0)
            self._launch("merge_block", constants, warp_each(size), *arrays, *numbers)
            if constants.smoothing:
                add_class_rows(ops, sums, forward, block, rows)
            yield
        if (draws := forward.draws) is not None and sums.for_embeddings:
            arrays = (forward.weight, draws.rows, draws.weights, sums.weighted_rows)
            self._launch("sum_drawn", constants, warp_each(size), *arrays, *draws.rows.shape)
        if constants.smoothing:
            sums.report = full_report(ops, sums, forward)

    def _room(self, forward: ForwardPass, block: range, sums: Sums) -> Array:
        """Where the block's exponentials wait for the weight gradient, if the budget lets them."""
        layout = (len(forward.batch.x), padded(forward, block), forward.dtype)
        lease = self._budget.lease(layout, self._matrix) if sums.for_weight else None
        if lease is None:
            return None
        forward.kept[block] = lease
        return lease.array

    def _matrix(self, rows: int, columns: int, dtype: str) -> Array:
        return self._ops.empty((rows, columns), dtype)

    def fused_loss(
        self, reports: Array, margin: FusedMargin, scale: float
    ) -> tuple[Array, Array, Array]:
        return fused_loss(self._launch, reports, margin, scale)

    def embedding_gradient(self, forward: ForwardPass, sums: Sums, slopes: Array) -> Array:
        return self._gradient_of(batch_of(forward), forward, sums, forward.others, slopes)

    def pair_gradients(self, forward: ForwardPass, slopes: Array) -> Array:
        pairs, zeros = labelled_of(forward), self._ops.full(slopes.shape, 0)
        # The mean of the other classes has no slope here, so any finite rows can stand for it.
        sums = Sums(True, False, weighted_rows=pairs.x)
        return self._gradient_of(pairs, forward, sums, zeros, self._ops.columns([slopes, zeros]))

    def _gradient_of(
        self, batch: KernelBatch, forward: ForwardPass, sums: Sums, others: Array, slopes: Array
    ) -> Array:
        constants, size = Constants.of(forward), len(batch.x)
        row_sum = sums.rows if constants.smoothing else None
        gradient = self._ops.empty(batch.x.shape)
        scores = (sums.weighted_rows, row_sum, batch.report, others, slopes)
        arrays = (*scores, forward.weight, batch.label_lists, batch.x, batch.x_factors, gradient)
        numbers = (*batch.report.shape, forward.options.scale)
        self._launch("embedding_gradient", constants, warp_each(size), *arrays, *numbers)
        return gradient

    def weight_gradient(self, passes: Sequence[BackwardPass], out: Array = None) -> BlockGradients:
        # The pass with the shortest blocks sets them. One with other blocks is computed again.
        lead = min((p.forward for p in passes), key=lambda forward: len(forward.blocks[0]))
        gradients = [PassGradient(self._work, backward) for backward in passes]
        # It takes no memory if it is not used.
        buffer = self._ops.empty((len(lead.blocks[0]), lead.options.width))
        for block in lead.blocks:
            result = Gradient(
                buffer[: len(block)] if out is None else out[as_slice(block)],
                None if lead.bias is None else self._ops.empty((len(block),)),
            )
            for number, gradient in enumerate(gradients):
                product = gradient.product(block)
                gradient.store(product, "weight", result.weight, add=number > 0)
                if result.bias is not None:
                    gradient.store(product, "bias", result.bias, add=number > 0)
            yield block, result

    def update(self, passes: Sequence[BackwardPass], weight: Any, bias: Any) -> bool:
        """It takes one pass, and an `SGDStep` for each array that is not frozen."""
        (backward,), steps = passes, {"weight": weight, "bias": bias}
        gradient = PassGradient(self._work, backward)
        for block in backward.forward.blocks:
            product = gradient.product(block)
            for role in filter(steps.get, steps):
                gradient.apply(product, role, steps[role])
        return True

    def squared_norm(self, backward: BackwardPass, roles: Sequence[str]) -> Array:
        """(1,), of one pass's gradient. It costs a product that `update` repeats."""
        gradient, blocks = PassGradient(self._work, backward), backward.forward.blocks
        squares = self._ops.empty((len(roles), blocks[-1].stop))
        for block in blocks:
            product = gradient.product(block)
            for number, role in enumerate(roles):
                gradient.square(product, role, squares[number])
        return squares.sum()

    def logits(self, forward: ForwardPass, rows: np.ndarray | None = None) -> BlockLogits:
        operand = batch_of(forward).operand
        assert forward.dtype == "float32", "float16 logits would tie"
        if rows is not None:
            forward = forward.shallow_copy()
            forward.batch = cast(Any, batch_of(forward)._replace(sample=self._ops.integers(rows)))
            forward.blocks = blocks_of(range(len(rows)), len(forward.blocks[0]))
        for block in forward.blocks:
            classes, biases = self._work.class_rows(forward, block)
            logits = self._work.buffer("exponentials", (len(block), len(operand)))
            self._ops.matmul(classes[: len(block)], operand, logits, flip="b")
            if biases is not None:
                logits += biases[: len(block)].reshape((-1, 1))
            if (centers := forward.options.sub_centers) > 1:
                logits = logits.reshape((-1, centers, len(operand))).max(axis=1)
            yield block, logits
