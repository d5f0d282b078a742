"""One backward pass's weight gradient: a product for each block, and the kernels that finish it."""

from __future__ import annotations

import math
from typing import NamedTuple

from mpsoftmax.core.draws import Draws
from mpsoftmax.core.ops import Array
from mpsoftmax.core.passes import BackwardPass
from mpsoftmax.engines.cuda.batch import batch_of, labelled_of
from mpsoftmax.engines.cuda.blocks import BlockWork, padded
from mpsoftmax.engines.cuda.launch import Constants, Grid, thread_each, warp_each
from mpsoftmax.engines.cuda.smoothing import shared_gradient

# Every thread block of `weigh_embeddings` reads the whole batch's factors, so there are few.
_MOST_WEIGHING_BLOCKS = 256


class SGDStep(NamedTuple):
    """One step of MXNet's SGD for a weight or a bias."""

    velocity: Array  # None without momentum
    learning_rate: float
    momentum: float
    weight_decay: float
    gradient_scale: float
    gradient_limit: float = math.inf  # for each element, after scaling


class BlockProduct(NamedTuple):
    """The non-targets' part of a block's gradient, divided by `unit`. Draws need neither."""

    block: range
    values: Array
    unit: Array


class PassGradient:
    """A role is "weight" or "bias"."""

    def __init__(self, work: BlockWork, backward: BackwardPass) -> None:
        self._work, self._forward = work, backward.forward
        self._batch, self._constants = batch_of(self._forward), Constants.of(self._forward)
        self._slopes = self._label_slopes = self._forward.slopes * backward.grad_output
        if self._forward.pairs is not None:
            # The kernels read each from its own column of two.
            slopes = self._forward.split_slopes(work.ops, self._slopes)
            self._label_slopes, self._slopes = (work.ops.columns([s, s]) for s in slopes)
        draws = self._forward.draws
        self._drawn = (None, None, 0) if draws is None else self._drawn_terms(draws)
        self._smoothing = None
        if self._constants.smoothing:
            self._smoothing = shared_gradient(work.ops, self._batch.x, self._slopes)

    def _drawn_terms(self, draws: Draws) -> tuple[Array, Array, int]:
        """The last three of `GradientTerms` in row_gradient.cuh."""
        ops, forward = self._work.ops, self._forward
        report, size = self._batch.report, draws.rows.size
        out = (ops.empty((2, size), "int32"), ops.empty((size,)))
        inputs = (*ops.sort(draws.rows.reshape((-1,))), draws.weights, report, forward.others)
        numbers = (size, draws.rows.shape[1], forward.labels_per_row, report.shape[1])
        arguments = (*inputs, self._slopes, *out, *numbers)
        self._work.launch("drawn_terms", self._constants, thread_each(size), *arguments)
        return *out, size

    def product(self, block: range) -> BlockProduct:
        """It lies in a buffer, and must be used before the next block's is asked for."""
        work, forward, batch = self._work, self._forward, self._batch
        if forward.draws is not None:
            return BlockProduct(block, None, None)
        work.next_block()
        if block in forward.kept:
            exponentials, scores = forward.kept[block].array, forward.shifts[block]
        else:
            exponentials, scores = work.exponentials(
                forward, block, work.class_rows(forward, block)
            )
        size, stride = len(batch.x), self._constants.gradient_stride
        operand, unit = (
            work.buffer("batch", (size, stride), forward.dtype),
            work.buffer("unit", (1,)),
        )
        blocks, threads = warp_each(size)
        grid = Grid(min(blocks, _MOST_WEIGHING_BLOCKS), threads)
        inputs = (batch.x, batch.peaks, scores, forward.others, self._slopes)
        work.launch("weigh_embeddings", self._constants, grid, *inputs, operand, unit, size)
        values = work.buffer("classes", (padded(forward, block), stride), forward.dtype)
        return BlockProduct(block, work.ops.matmul(exponentials, operand, values, flip="a"), unit)

    def store(self, product: BlockProduct, role: str, out: Array, *, add: bool) -> None:
        """`out` has a row for each of the block's classes."""
        self._finish("store_gradient", product, role, out, add)

    def square(self, product: BlockProduct, role: str, out: Array) -> None:
        """`out` has an element for each of the pass's classes."""
        self._finish("gradient_squares", product, role, out)

    def apply(self, product: BlockProduct, role: str, step: SGDStep) -> None:
        self._finish("sgd_update", product, role, step[0], step[0] is not None, *step[1:])

    def _finish(
        self, kernel: str, product: BlockProduct, role: str, out: Array, *numbers: float
    ) -> None:
        batch, block = labelled_of(self._forward), product.block
        constants = self._constants._replace(of_bias=role == "bias", drawn=product.values is None)
        arrays = (getattr(self._forward, role), out, product.values, product.unit)
        terms = (batch.x, self._label_slopes, self._smoothing, batch.label_lists, batch.sample)
        sizes = (*self._drawn, batch.sample is not None, len(batch.x), block.start, len(block))
        self._work.launch(
            kernel, constants, warp_each(len(block)), *arrays, *terms, *sizes, *numbers
        )
