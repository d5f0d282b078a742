"""The work on one block of classes that the forward and the backward pass share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mpsoftmax.core.draws import Draws
from mpsoftmax.core.ops import Array
from mpsoftmax.core.options import ITEM_BYTES
from mpsoftmax.core.partition import blocks_of
from mpsoftmax.core.passes import ForwardPass
from mpsoftmax.engines.cuda.batch import SampleWeight, batch_of, labelled_of
from mpsoftmax.engines.cuda.launch import (
    WARP,
    Constants,
    Grid,
    Launcher,
    logit_function,
    round_up,
    warp_each,
)

# For the logits and the class rows of the blocks under way.
WORKSPACE_BYTES = 768 * 2**20
# Neighbouring blocks use different buffers, so that one's product overlaps another's kernels.
BLOCKS_UNDER_WAY = 2
# Blocks are padded to a multiple of this many classes, which cuBLAS's fast kernels need.
CLASS_MULTIPLE = 64
ROW_THREADS = 1024


def cut_into_blocks(rows: int, batch: int, constants: Constants) -> list[range]:
    """As few blocks of the weight's rows as the workspace allows, all of about one size."""
    row_bytes = BLOCKS_UNDER_WAY * (batch + constants.stride) * ITEM_BYTES[constants.dtype]
    multiple = CLASS_MULTIPLE * constants.centers
    largest = max(WORKSPACE_BYTES // row_bytes // multiple, 1) * multiple
    size = math.ceil(rows / math.ceil(rows / largest))
    return blocks_of(range(rows), round_up(size, multiple))


def padded(forward: ForwardPass, block: range) -> int:
    return round_up(len(block), CLASS_MULTIPLE * forward.options.sub_centers)


class ClassRows(NamedTuple):
    operand: Array  # (padded classes, stride) in the products' type; unit vectors under a margin
    biases: Array  # (padded classes,), or None


class BlockWork:
    """One shard's buffers last from step to step: MXNet's pool reuses memory only at its size."""

    def __init__(self, launch: Launcher) -> None:
        self.launch, self.ops = launch, launch.ops
        self._buffers: dict[Any, Array] = {}
        self._turn = 0

    def next_block(self) -> None:
        self._turn = (self._turn + 1) % BLOCKS_UNDER_WAY

    def buffer(self, name: str, shape: tuple[int, ...], dtype: str = "float32") -> Array:
        """Room that this block has to itself."""
        key, size = (name, self._turn, dtype), math.prod(shape)
        if key not in self._buffers or self._buffers[key].size < size:
            self._buffers[key] = self.ops.empty(shape, dtype)
        room = self._buffers[key]
        return room if room.shape == shape else room.reshape((-1,))[:size].reshape(shape)

    def class_rows(self, forward: ForwardPass, block: range) -> ClassRows:
        constants, sample, count = (
            Constants.of(forward),
            batch_of(forward).sample,
            padded(forward, block),
        )
        rows = ClassRows(
            self.buffer("classes", (count, constants.stride), forward.dtype),
            self.buffer("biases", (count,)) if constants.bias else None,
        )
        arrays = (forward.weight, forward.bias, sample, *rows)
        numbers = (sample is not None, block.start, len(block), count)
        self.launch("operand_rows", constants, warp_each(count), *arrays, *numbers)
        return rows

    def exponentials(
        self, forward: ForwardPass, block: range, rows: ClassRows, out: Array = None
    ) -> tuple[Array, Array]:
        """The (B, padded classes) exponentials, and the (B, 2) scores that they are relative to."""
        weight = batch_of(forward).sample_weight
        constants = Constants.of(forward)._replace(weighted=weight is not None)
        numbers = weight or SampleWeight(0, 0.0)
        return self._scan("exponentials", constants, forward, block, rows, out, numbers=numbers)

    def draw(self, forward: ForwardPass, block: range, rows: ClassRows, draws: Draws) -> Array:
        """Take the block into `draws`, and return its (B, 2) scores."""
        report, (size, count) = batch_of(forward).report, draws.rows.shape
        # Each batch row takes two random numbers, which no other block or shard takes.
        first_row = forward.classes.start * forward.options.sub_centers + block.start
        counter = int(forward.draw_key[0]) + 2 * size * first_row
        more = (None, (report, draws.rows, draws.weights), (report.shape[1], count, counter))
        return self._scan("draw_classes", Constants.of(forward), forward, block, rows, *more)[1]

    def _scan(
        self, kernel: str, constants: Constants, forward: ForwardPass, block: range,
        rows: ClassRows, out: Array = None, arrays: Sequence[Any] = (), numbers: Sequence[Any] = (),
    ) -> tuple[Array, Array]:  # fmt: skip
        """The block's product, and a kernel that reads it through logits.cuh."""
        batch, count, labels = batch_of(forward), padded(forward, block), forward.labels_per_row
        size = len(batch.x)
        if out is None:
            out = self.buffer("exponentials", (size, count), forward.dtype)
        self.ops.matmul(batch.operand, rows.operand, out, flip="b")
        scores = self.ops.empty((size, 2))
        grid = Grid(size, min(ROW_THREADS, round_up(math.ceil(count / 32), WARP)))
        inputs = (out, rows.biases, forward.curriculum, labelled_of(forward).label_lists, scores)
        sizes = (labels, block.start, len(block), count, logit_function(forward)[1])
        constants = constants._replace(several_labels=labels > 1)
        self.launch(kernel, constants, grid, *inputs, *arrays, *sizes, *numbers)
        return out, scores
