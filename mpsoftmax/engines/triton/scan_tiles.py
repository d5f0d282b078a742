"""A tile of logits: the product that each scan kernel starts with, and how it is tiled."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from mpsoftmax.core.passes import ForwardPass
from mpsoftmax.engines.triton import logit_functions
from mpsoftmax.engines.triton.whole_rows import launch_grid


class Tiling(NamedTuple):
    rows: int
    classes: int
    depth: int
    warps: int
    stages: int
    # Whether tiles move through Hopper's tensor memory accelerator.
    descriptors: bool
    # With descriptors, each processor runs so many programs, which loop over the tiles.
    programs: int = 1


# Chosen by measurement, so that nothing is tuned at run time.
_HOPPER = Tiling(128, 256, 64, 8, 4, True)
# Where much work follows a short product, a second program multiplies meanwhile.
_HOPPER_LONG_FINISH = Tiling(128, 128, 64, 4, 3, True, programs=2)
_PORTABLE = Tiling(128, 128, 32, 4, 4, False)
_FLOAT32 = Tiling(128, 64, 32, 4, 3, False)
# The best logit so far and its centre take twice the registers of a product.
_SUB_CENTERS = Tiling(128, 64, 64, 4, 3, False)

# A block's last tile reads up to so many of its classes' numbers past the block, and discards them.
TILE_PADDING = _HOPPER.classes
# Row tiles that sweep the classes together: their part of the embeddings stays in the L2 cache.
_GROUP = tl.constexpr(16)
_MINUS_INFINITY_BITS = tl.constexpr(-(1 << 23))


def has_hopper_features(device: torch.device) -> bool:
    """On later cards, the same tiling would need more shared memory than they have."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


class Card(NamedTuple):
    hopper: bool
    processors: int

    @classmethod
    def of(cls, device: torch.device) -> Card:
        if device.type != "cuda":
            return cls(has_hopper_features(device), 2)
        processors = torch.cuda.get_device_properties(device).multi_processor_count
        return cls(has_hopper_features(device), processors)


def choose_tiling(dtype: str, hopper: bool, centers: int = 1, long_finish: bool = False) -> Tiling:
    if dtype == "float32":
        return _FLOAT32
    if centers > 1:
        return _SUB_CENTERS
    tiling = _PORTABLE if not hopper else _HOPPER_LONG_FINISH if long_finish else _HOPPER
    return tiling._replace(depth=2 * tiling.depth) if dtype == "int8" else tiling


class Constants(NamedTuple):
    """What a kernel is compiled for. Both operands' rows have `width` elements and one stride."""

    tiling: Tiling
    width: int
    stride: int
    integers: bool = False
    centers: int = 1
    function: int = 0
    labels: int = 1  # for each row
    label_columns: int = 1  # that, rounded up to a power of 2


class LogitTerms(NamedTuple):
    """What makes the logits of a product."""

    offsets: Tensor | None
    # What the product is multiplied by: raw rows' inverse norms, or an int8 operand's scales.
    class_factors: Tensor | None
    row_factors: Tensor | None
    targets: Tensor
    curriculum: Tensor | None
    # The cap, the logit above which filtering drops a class, or CurricularFace's scale.
    limit: float


class TileWork(NamedTuple):
    """A block's launch, but for the kernel's results."""

    programs: int
    class_tiles: int
    # The first arguments of a scan kernel.
    arguments: tuple[Any, ...]
    constants: Constants

    @classmethod
    def of(
        cls,
        forward: ForwardPass,
        block: range,
        classes: tuple[Tensor, Tensor | None],
        card: Card,
        long_finish: bool,
    ) -> TileWork:
        """`classes` is the block's rows and offsets. No array has 2^31 elements."""
        x, (weight, offsets), centers = forward.batch.operand, classes, forward.options.sub_centers
        tiling = choose_tiling(forward.dtype, card.hopper, centers, long_finish)
        (batch, width), count, labels = x.shape, len(block) // centers, forward.labels_per_row
        class_tiles = triton.cdiv(count, tiling.classes)
        programs = class_tiles * triton.cdiv(batch, tiling.rows)
        operands: list[Tensor | TensorDescriptor] = [x, weight]
        if tiling.descriptors:
            programs = min(programs, card.processors * tiling.programs)
            operands = [
                TensorDescriptor.from_tensor(x, [tiling.rows, tiling.depth]),
                TensorDescriptor.from_tensor(weight, [tiling.classes, tiling.depth]),
            ]
        function, limit = logit_functions.function_of(forward)
        scaled = forward.raw_rows or forward.dtype == "int8"
        factors = (forward.inverse_norms[block] if scaled else None, forward.batch.operand_scales)
        terms = LogitTerms(offsets, *factors, forward.targets, forward.curriculum, limit)
        counts = (centers, function, labels, triton.next_power_of_2(labels))
        constants = Constants(tiling, width, x.stride(0), forward.dtype == "int8", *counts)
        arguments = (*operands, terms, batch, count, block.start, constants)
        return cls(programs, class_tiles, arguments, constants)

    def launch(self, kernel: Any, *more: Any) -> None:
        warps, stages = self.constants.tiling.warps, self.constants.tiling.stages
        launch_grid(
            kernel, self.programs, *self.arguments, *more, num_warps=warps, num_stages=stages
        )


@triton.jit
def _load_tile(
    source: tl.tensor, place: tl.tuple, ROWS: tl.constexpr, STRIDE: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    first, column, count = place
    if K.tiling.descriptors:
        tile = source.load([first, column])
    else:
        rows, columns = first + tl.arange(0, ROWS), column + tl.arange(0, K.tiling.depth)
        inside = (rows[:, None] < count) & (columns[None, :] < K.width)
        tile = tl.load(source + rows[:, None] * STRIDE + columns[None, :], inside, 0)
    return tile


@triton.jit
def tile_product(x: tl.tensor, weight: tl.tensor, tile: tl.tuple, K: tl.constexpr) -> tl.tensor:
    row, first, batch, count = tile
    ROWS: tl.constexpr = K.tiling.rows
    CLASSES: tl.constexpr = K.tiling.classes
    logits = tl.zeros((ROWS, CLASSES), tl.int32 if K.integers else tl.float32)
    for column in range(0, K.width, K.tiling.depth):
        a = _load_tile(x, (row, column, batch), ROWS, K.stride, K)
        b = _load_tile(weight, (first, column, count), CLASSES, K.stride * K.centers, K)
        # Three TF32 products are as exact as float32. Other types ignore the option.
        logits = tl.dot(a, b.T, logits, input_precision="tf32x3", out_dtype=logits.dtype)
    return logits.to(tl.float32)


@triton.jit
def _target_places(
    terms: tl.tuple, places: tl.tensor, real: tl.tensor, first_row: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """Among the block's classes."""
    target = (tl.load(terms.targets + places, real, -1) - first_row).to(tl.int32)
    if K.centers > 1:
        target = tl.where(target < 0, -1, target // K.centers)
    return target


@triton.jit
def _hide(
    logits: tl.tensor, terms: tl.tuple, tile: tl.tuple, first_row: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """Put -inf at the targets and past the last class. Most tiles have neither."""
    row, first, batch, count = tile
    rows = row + tl.arange(0, logits.shape[0])
    if K.labels == 1:
        targets = _target_places(terms, rows, rows < batch, first_row, K)
    else:
        labels = tl.arange(0, K.label_columns)[None, :]
        real = (rows < batch)[:, None] & (labels < K.labels)
        targets = _target_places(terms, rows[:, None] * K.labels + labels, real, first_row, K)
    # Triton waits for a product where it is first used, and ptxas serialises the products if
    # that is in a branch. So the branch works on the bits.
    bits, size = logits.to(tl.int32, bitcast=True), logits.shape[1]
    if (count - first < size) | (tl.min((targets - first).to(tl.uint32)) < size):
        classes = first + tl.arange(0, logits.shape[1])[None, :]
        if K.labels == 1:
            counted = (classes < count) & (classes != targets[:, None])
            bits = tl.where(counted, bits, _MINUS_INFINITY_BITS)
        else:
            bits = tl.where(classes < count, bits, _MINUS_INFINITY_BITS)
            for label in range(K.labels):
                target = _target_places(terms, rows * K.labels + label, rows < batch, first_row, K)
                bits = tl.where(classes != target[:, None], bits, _MINUS_INFINITY_BITS)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def for_classes(vector: tl.tensor, first: tl.tensor, CLASSES: tl.constexpr) -> tl.tensor:
    """A mask would keep the loads from being vectorised, so the vector has `TILE_PADDING`."""
    return tl.load(vector + first + tl.arange(0, CLASSES))[None, :]


@triton.jit
def tile_count(batch: tl.tensor, count: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return tl.cdiv(batch, K.tiling.rows) * tl.cdiv(count, K.tiling.classes)


@triton.jit
def tile_at(
    number: tl.tensor, batch: tl.tensor, count: tl.tensor, K: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Its first row and class, and the numbers of both in the block.

    Neighbouring programs share a tile of the weight, so that it is read from memory once.
    """
    row_tiles, class_tiles = tl.cdiv(batch, K.tiling.rows), tl.cdiv(count, K.tiling.classes)
    group, place = number // (class_tiles * _GROUP), number % (class_tiles * _GROUP)
    height = tl.minimum(_GROUP, row_tiles - group * _GROUP)
    row = (group * _GROUP + place % height) * K.tiling.rows
    return row, place // height * K.tiling.classes, batch, count


@triton.jit
def other_logits(
    operands: tl.tuple, terms: tl.tuple, tile: tl.tuple, first_row: tl.tensor, K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's logits with -inf at the targets, and the centres that gave them."""
    x, weight = operands
    row, first, batch, count = tile
    logits = tile_product(x, weight, tile, K)
    closest = tl.zeros(logits.shape, tl.int32)
    if K.centers > 1:
        for center in range(1, K.centers):
            other = tile_product(x, weight + center * K.stride, tile, K)
            closest = tl.where(other > logits, center, closest)
            logits = tl.maximum(logits, other, tl.PropagateNan.ALL)
    if terms.class_factors is not None:
        logits *= for_classes(terms.class_factors, first, K.tiling.classes)
    if terms.row_factors is not None:
        rows = row + tl.arange(0, K.tiling.rows)
        logits *= tl.load(terms.row_factors + rows, rows < batch, 0.0)[:, None]
    if terms.offsets is not None:
        classes = first + tl.arange(0, K.tiling.classes)
        logits += tl.load(terms.offsets + classes * K.centers, classes < count, 0.0)[None, :]
    return _hide(logits, terms, tile, first_row, K), closest
