"""Triton kernels of the forward pass: the logits' product, fused with their exponentials."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from mpsoftmax.core.passes import FLOOR, ForwardPass
from mpsoftmax.engines.blocks import Exponentials
from mpsoftmax.engines.triton import logit_functions
from mpsoftmax.engines.triton.logit_functions import apply_function
from mpsoftmax.engines.triton.tile_sums import join_tiles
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
# After a short product, applying raw rows' norms takes long enough for a second program to help.
_HOPPER_RAW_ROWS = Tiling(128, 128, 64, 4, 3, True, programs=2)
_PORTABLE = Tiling(128, 128, 32, 4, 4, False)
_FLOAT32 = Tiling(128, 64, 32, 4, 3, False)
# The best logit so far and its centre take twice the registers of a product.
_SUB_CENTERS = Tiling(128, 64, 64, 4, 3, False)

# A block's last tile reads up to so many inverse norms past the block, and discards them.
NORM_PADDING = _HOPPER.classes
# Row tiles that sweep the classes together: their part of the embeddings stays in the L2 cache.
_GROUP = tl.constexpr(16)
# Bfloat16 and float32 have range to spare, so their shifts are rounded to multiples of this.
# Then tiles nearly always agree on a row's shift, and nothing has to be rescaled.
_SHIFT_STEP = 64
_FLOOR = tl.constexpr(FLOOR)
_LOG2_E = tl.constexpr(math.log2(math.e))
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


class _Constants(NamedTuple):
    """What a kernel is compiled for. Both operands' rows have `width` elements and one stride."""

    tiling: Tiling
    width: int
    stride: int
    peak: float
    shift_step: int
    centers: int = 1
    function: int = 0


class _Arrays(NamedTuple):
    """The first three are results of shape (tiles, B)."""

    totals: Tensor
    shifts: Tensor | None
    maxima: Tensor | None
    offsets: Tensor | None
    log_weights: Tensor | None
    inverse_norms: Tensor | None
    targets: Tensor
    curriculum: Tensor | None
    # The cap, the logit above which filtering drops a class, or CurricularFace's scale.
    limit: float


def choose_tiling(
    dtype: str, hopper: bool, centers: int = 1, short_raw_rows: bool = False
) -> Tiling:
    if dtype == "float32":
        return _FLOAT32
    if centers > 1:
        return _SUB_CENTERS
    if not hopper:
        return _PORTABLE
    return _HOPPER_RAW_ROWS if short_raw_rows else _HOPPER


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
        tile = tl.load(source + rows[:, None] * STRIDE + columns[None, :], inside, 0.0)
    return tile


@triton.jit
def _product(x: tl.tensor, weight: tl.tensor, tile: tl.tuple, K: tl.constexpr) -> tl.tensor:
    row, first, batch, count = tile
    ROWS: tl.constexpr = K.tiling.rows
    CLASSES: tl.constexpr = K.tiling.classes
    logits = tl.zeros((ROWS, CLASSES), tl.float32)
    for column in range(0, K.width, K.tiling.depth):
        a = _load_tile(x, (row, column, batch), ROWS, K.stride, K)
        b = _load_tile(weight, (first, column, count), CLASSES, K.stride * K.centers, K)
        # Three TF32 products are as exact as float32. Other types ignore the option.
        logits = tl.dot(a, b.T, logits, input_precision="tf32x3")
    return logits


@triton.jit
def _hide(logits: tl.tensor, target: tl.tensor, first: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Put -inf at the targets and past the last class. Most tiles have neither."""
    # Triton waits for a product where it is first used, and ptxas serialises the products if
    # that is in a branch. So the branch works on the bits.
    bits, size = logits.to(tl.int32, bitcast=True), logits.shape[1]
    if (count - first < size) | (tl.min((target - first).to(tl.uint32)) < size):
        classes = first + tl.arange(0, logits.shape[1])[None, :]
        counted = (classes < count) & (classes != target[:, None])
        bits = tl.where(counted, bits, _MINUS_INFINITY_BITS)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _inverse_norms(arrays: tl.tuple, first: tl.tensor, CLASSES: tl.constexpr) -> tl.tensor:
    """A mask would keep the loads from being vectorised, so the array has `NORM_PADDING`."""
    return tl.load(arrays.inverse_norms + first + tl.arange(0, CLASSES))[None, :]


@triton.jit
def _halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Storing by halves leaves shared memory for one more stage of operands."""
    return tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))


@triton.jit
def _store(
    logits: tl.tensor, slopes: tl.tensor, out: tl.tuple, tile: tl.tuple, K: tl.constexpr
) -> tl.tensor:
    """Store the shifted logits' exponentials times their slopes, and return each row's sum."""
    matrix, stride, closest, arrays = out
    row, first, _, count = tile
    if arrays.inverse_norms is not None:
        slopes *= _inverse_norms(arrays, first, logits.shape[1])
    values = tl.exp2(logits * _LOG2_E)
    if K.tiling.descriptors:
        matrix.store([first, row], (values * slopes).to(matrix.dtype).T)
    else:
        rows = row + tl.arange(0, logits.shape[0])[:, None]
        classes = first + tl.arange(0, logits.shape[1])[None, :]
        places, inside = classes * K.centers * stride + rows, (classes < count) & (rows < stride)
        stored = (values * slopes).to(matrix.dtype.element_ty)
        if K.centers == 1:
            tl.store(matrix + places, stored, inside)
        else:
            for center in range(K.centers):
                part = tl.where(closest == center, stored, 0.0)
                tl.store(matrix + center * stride + places, part, inside)
    return tl.sum(values, 1)


@triton.jit
def _finish(
    logits: tl.tensor, arrays: tl.tuple, out: tl.tuple, tile: tl.tuple, K: tl.constexpr
) -> None:
    """Everything after the product, for a tile that has a row of its own in the results."""
    row, first, batch, count = tile
    rows = row + tl.arange(0, logits.shape[0])
    slots, real = first // logits.shape[1] * batch + rows, rows < batch
    if arrays.maxima is not None:
        tl.store(arrays.maxima + slots, tl.max(logits, 1), real)
    logits, slopes = apply_function(logits, arrays, rows, real, K.function)
    if arrays.log_weights is not None:
        classes = first + tl.arange(0, logits.shape[1])
        logits += tl.load(arrays.log_weights + classes, classes < count, 0.0)[None, :]
    if arrays.shifts is not None:
        shift = tl.maximum(tl.max(logits, 1), _FLOOR) - K.peak
        if K.shift_step > 0:
            shift = tl.floor(shift / K.shift_step + 0.5) * K.shift_step
        tl.store(arrays.shifts + slots, shift, real)
        logits -= shift[:, None]
    if K.tiling.descriptors and K.function == 0:
        left, right = _halves(logits)
        total = _store(left, slopes, out, tile, K)
        total += _store(right, slopes, out, (row, first + left.shape[1], batch, count), K)
    else:
        total = _store(logits, slopes, out, tile, K)
    tl.store(arrays.totals + slots, total, real)


@triton.jit(do_not_specialize=["batch", "count", "first_row"])
def _exponentials(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    arrays: tl.tuple,
    batch: tl.tensor,
    count: tl.tensor,
    first_row: tl.tensor,
    out_stride: tl.tensor,
    K: tl.constexpr,
) -> None:
    """Each tile's exponentials and row sums. With `shifts`, relative to the tile's own maxima."""
    ROWS: tl.constexpr = K.tiling.rows
    CLASSES: tl.constexpr = K.tiling.classes
    DESCRIPTORS: tl.constexpr = K.tiling.descriptors
    row_tiles, class_tiles = tl.cdiv(batch, ROWS), tl.cdiv(count, CLASSES)
    tiles = row_tiles * class_tiles
    # Neighbouring programs share a tile of the weight, so that it is read from memory once.
    for number in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=DESCRIPTORS):
        group, place = number // (class_tiles * _GROUP), number % (class_tiles * _GROUP)
        height = tl.minimum(_GROUP, row_tiles - group * _GROUP)
        row, first = (group * _GROUP + place % height) * ROWS, place // height * CLASSES
        tile = (row, first, batch, count)
        logits = _product(x, weight, tile, K)
        closest = tl.zeros((ROWS, CLASSES), tl.int32)
        if K.centers > 1:
            for center in range(1, K.centers):
                other = _product(x, weight + center * K.stride, tile, K)
                closest = tl.where(other > logits, center, closest)
                logits = tl.maximum(logits, other, tl.PropagateNan.ALL)

        rows = row + tl.arange(0, ROWS)
        target = (tl.load(arrays.targets + rows, rows < batch, -1) - first_row).to(tl.int32)
        if K.centers > 1:
            target = tl.where(target < 0, -1, target // K.centers)
        if arrays.inverse_norms is not None:
            logits *= _inverse_norms(arrays, first, CLASSES)
        if arrays.offsets is not None:
            classes = first + tl.arange(0, CLASSES)
            logits += tl.load(arrays.offsets + classes * K.centers, classes < count, 0.0)[None, :]
        logits, matrix = _hide(logits, target, first, count), (out, out_stride, closest, arrays)
        if DESCRIPTORS and K.function != 0:
            # The registers cannot hold a whole tile's values and slopes.
            left, right = _halves(logits)
            _finish(left, arrays, matrix, tile, K)
            _finish(right, arrays, matrix, (row, first + CLASSES // 2, batch, count), K)
        else:
            _finish(logits, arrays, matrix, tile, K)


def exponentials(
    forward: ForwardPass,
    block: range,
    classes: tuple[Tensor, Tensor | None],
    out: Tensor,
    card: Card,
) -> Exponentials:
    """Fill `out` (rows, B), given the block's rows and offsets. No array has 2^31 elements."""
    x, (weight, offsets), centers = forward.batch.operand, classes, forward.options.sub_centers
    count, batch = len(out) // centers, out.shape[1]
    tiling = choose_tiling(
        forward.dtype, card.hopper, centers, forward.raw_rows and x.shape[1] <= 512
    )
    function, limit = logit_functions.function_of(forward)
    class_tiles, parts = triton.cdiv(count, tiling.classes), 1
    programs = class_tiles * triton.cdiv(batch, tiling.rows)
    operands: list[Tensor | TensorDescriptor] = [x, weight, out]
    if tiling.descriptors:
        programs, parts = min(programs, card.processors * tiling.programs), 2 if function else 1
        operands = [
            TensorDescriptor.from_tensor(x, [tiling.rows, tiling.depth]),
            TensorDescriptor.from_tensor(weight, [tiling.classes, tiling.depth]),
            TensorDescriptor.from_tensor(out, [tiling.classes // 2, tiling.rows]),
        ]
    totals = out.new_empty((class_tiles * parts, batch), dtype=torch.float32)
    shifts = torch.empty_like(totals) if forward.shifted else None
    maxima = torch.empty_like(totals) if forward.finds_highest else None
    step = 0 if forward.dtype == "float16" else _SHIFT_STEP
    constants = _Constants(tiling, x.shape[1], x.stride(0), forward.peak, step, centers, function)
    inputs = (
        offsets,
        forward.log_weights(block),
        forward.inverse_norms.get(block) if forward.raw_rows else None,
        forward.targets,
    )
    arrays = _Arrays(totals, shifts, maxima, *inputs, forward.curriculum, limit)
    sizes = (batch, count, block.start, out.stride(0))
    launch_grid(
        _exponentials,
        programs,
        *operands,
        arrays,
        *sizes,
        constants,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    tile_rows = tiling.classes * centers // parts
    joined = join_tiles(out, totals, shifts, forward.shifts.get(block), tile_rows)
    return joined if maxima is None else joined._replace(highest=maxima.amax(0))
