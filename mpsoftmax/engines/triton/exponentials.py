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
from mpsoftmax.engines.triton.tile_sums import join_tiles


class Tiling(NamedTuple):
    rows: int
    classes: int
    depth: int
    warps: int
    stages: int
    # Whether tiles move through Hopper's tensor memory accelerator.
    descriptors: bool


# Chosen by measurement, so that nothing is tuned at run time.
_HOPPER = Tiling(128, 256, 64, 8, 4, True)
_PORTABLE = Tiling(128, 128, 32, 4, 4, False)
_FLOAT32 = Tiling(128, 64, 32, 4, 3, False)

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


def choose_tiling(dtype: str, hopper: bool) -> Tiling:
    return _FLOAT32 if dtype == "float32" else _HOPPER if hopper else _PORTABLE


@triton.jit
def _load_tile(
    source: tl.tensor, place: tl.tuple, ROWS: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    first, column, count = place
    if K.tiling.descriptors:
        tile = source.load([first, column])
    else:
        rows, columns = first + tl.arange(0, ROWS), column + tl.arange(0, K.tiling.depth)
        inside = (rows[:, None] < count) & (columns[None, :] < K.width)
        tile = tl.load(source + rows[:, None] * K.stride + columns[None, :], inside, 0.0)
    return tile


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


@triton.jit(do_not_specialize=["batch", "count", "first_class"])
def _exponentials(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    arrays: tl.tuple,
    batch: tl.tensor,
    count: tl.tensor,
    first_class: tl.tensor,
    out_stride: tl.tensor,
    K: tl.constexpr,
) -> None:
    """Each tile's exponentials and row sums. With `shifts`, relative to the tile's own maxima."""
    totals, shifts, offsets, targets = arrays
    ROWS: tl.constexpr = K.tiling.rows
    CLASSES: tl.constexpr = K.tiling.classes
    DESCRIPTORS: tl.constexpr = K.tiling.descriptors
    row_tiles, class_tiles = tl.cdiv(batch, ROWS), tl.cdiv(count, CLASSES)
    tiles = row_tiles * class_tiles
    # Neighbouring programs share a tile of the weight, so that it is read from memory once.
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=DESCRIPTORS):
        group, place = tile // (class_tiles * _GROUP), tile % (class_tiles * _GROUP)
        height = tl.minimum(_GROUP, row_tiles - group * _GROUP)
        row, class_tile = (group * _GROUP + place % height) * ROWS, place // height
        first = class_tile * CLASSES
        logits = tl.zeros((ROWS, CLASSES), tl.float32)
        for column in range(0, K.width, K.tiling.depth):
            a = _load_tile(x, (row, column, batch), ROWS, K)
            b = _load_tile(weight, (first, column, count), CLASSES, K)
            # Three TF32 products are as exact as float32. Other types ignore the option.
            logits = tl.dot(a, b.T, logits, input_precision="tf32x3")

        rows = row + tl.arange(0, ROWS)
        target = (tl.load(targets + rows, rows < batch, -1) - first_class).to(tl.int32)
        if offsets is not None:
            classes = first + tl.arange(0, CLASSES)
            logits += tl.load(offsets + classes, classes < count, 0.0)[None, :]
        logits = _hide(logits, target, first, count)
        slots = class_tile * batch + rows
        if shifts is not None:
            shift = tl.maximum(tl.max(logits, 1), _FLOOR) - K.peak
            if K.shift_step > 0:
                shift = tl.floor(shift / K.shift_step + 0.5) * K.shift_step
            tl.store(shifts + slots, shift, rows < batch)
            logits -= shift[:, None]
        if DESCRIPTORS:
            # Storing by halves leaves shared memory for one more stage of operands.
            left, right = tl.split(logits.reshape(ROWS, 2, CLASSES // 2).permute(0, 2, 1))
            left = tl.exp2(left * _LOG2_E)
            out.store([first, row], left.to(out.dtype).T)
            total = tl.sum(left, 1)
            right = tl.exp2(right * _LOG2_E)
            out.store([first + CLASSES // 2, row], right.to(out.dtype).T)
            total += tl.sum(right, 1)
        else:
            values, classes = tl.exp2(logits * _LOG2_E), first + tl.arange(0, CLASSES)[None, :]
            inside = (classes < count) & (rows < out_stride)[:, None]
            tl.store(out + classes * out_stride + rows[:, None], values, inside)
            total = tl.sum(values, 1)
        tl.store(totals + slots, total, rows < batch)


def exponentials(
    forward: ForwardPass,
    block: range,
    classes: tuple[Tensor, Tensor | None],
    out: Tensor,
    card: Card,
) -> Exponentials:
    """Fill `out` (rows, B), given the block's rows and offsets. No array has 2^31 elements."""
    x, (weight, offsets), (count, batch) = forward.batch.operand, classes, out.shape
    tiling = choose_tiling(forward.dtype, card.hopper)
    class_tiles = triton.cdiv(count, tiling.classes)
    totals = out.new_empty((class_tiles, batch), dtype=torch.float32)
    shifts = torch.empty_like(totals) if forward.shifted else None
    programs = class_tiles * triton.cdiv(batch, tiling.rows)
    operands: list[Tensor | TensorDescriptor] = [x, weight, out]
    if tiling.descriptors:
        programs = min(programs, card.processors)
        operands = [
            TensorDescriptor.from_tensor(x, [tiling.rows, tiling.depth]),
            TensorDescriptor.from_tensor(weight, [tiling.classes, tiling.depth]),
            TensorDescriptor.from_tensor(out, [tiling.classes // 2, tiling.rows]),
        ]
    step = 0 if forward.dtype == "float16" else _SHIFT_STEP
    constants = _Constants(tiling, x.shape[1], x.stride(0), forward.peak, step)
    arrays = (totals, shifts, offsets, forward.targets)
    sizes = (batch, count, block.start, out.stride(0))
    _exponentials[(programs,)](
        *operands, arrays, *sizes, constants, num_warps=tiling.warps, num_stages=tiling.stages
    )
    return join_tiles(out, totals, shifts, forward.shifts.get(block), tiling.classes)
