"""Triton kernels of the forward pass: the logits' product, fused with their exponentials."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from mpsoftmax.core.call import FLOOR, LIFT, Exponentials
from mpsoftmax.kernels.tile_sums import join_tiles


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
_LOG2_E = tl.constexpr(math.log2(math.e))
_MINUS_INFINITY_BITS = tl.constexpr(-(1 << 23))


def has_hopper_features(device: torch.device) -> bool:
    """On later cards, the same tiling would need more shared memory than they have."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def choose_tiling(dtype: str, hopper: bool) -> Tiling:
    return _FLOAT32 if dtype == "float32" else _HOPPER if hopper else _PORTABLE


@triton.jit
def _load_tile(
    source: tl.tensor, first: tl.tensor, column: tl.tensor, count: tl.tensor,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if DESCRIPTORS:
        tile = source.load([first, column])
    else:
        rows, columns = first + tl.arange(0, ROWS), column + tl.arange(0, DEPTH)
        inside = (rows[:, None] < count) & (columns[None, :] < WIDTH)
        tile = tl.load(source + rows[:, None] * STRIDE + columns[None, :], inside, 0.0)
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
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, totals: tl.tensor, shifts: tl.tensor,
    offsets: tl.tensor, targets: tl.tensor, batch: tl.tensor, count: tl.tensor,
    first_class: tl.tensor, out_stride: tl.tensor, floor: tl.tensor, lift: tl.tensor,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr, CLASSES: tl.constexpr,
    DEPTH: tl.constexpr, DESCRIPTORS: tl.constexpr, SHIFT_STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Each tile's exponentials and row sums. With `shifts`, relative to the tile's own maxima."""
    row_tiles, class_tiles = tl.cdiv(batch, ROWS), tl.cdiv(count, CLASSES)
    tiles = row_tiles * class_tiles
    # Neighbouring programs share a tile of the weight, so that it is read from memory once.
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=DESCRIPTORS):
        group, place = tile // (class_tiles * _GROUP), tile % (class_tiles * _GROUP)
        height = tl.minimum(_GROUP, row_tiles - group * _GROUP)
        row, class_tile = (group * _GROUP + place % height) * ROWS, place // height
        first = class_tile * CLASSES
        logits = tl.zeros((ROWS, CLASSES), tl.float32)
        for column in range(0, WIDTH, DEPTH):
            a = _load_tile(x, row, column, batch, ROWS, DEPTH, WIDTH, STRIDE, DESCRIPTORS)
            b = _load_tile(weight, first, column, count, CLASSES, DEPTH, WIDTH, STRIDE, DESCRIPTORS)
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
            shift = tl.maximum(tl.max(logits, 1), floor) - lift
            if SHIFT_STEP > 0:
                shift = tl.floor(shift / SHIFT_STEP + 0.5) * SHIFT_STEP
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
    x: Tensor, weight: Tensor, out: Tensor, offsets: Tensor | None, targets: Tensor,
    first_class: int, *, shifted: bool, least: Tensor | None, tiling: Tiling, processors: int,
) -> Exponentials:  # fmt: skip
    """Fill `out` (classes, B).

    `x` and `weight` have one row stride, and all three have under 2^31 elements.
    """
    (count, batch), (rows, classes, depth) = out.shape, tiling[:3]
    class_tiles = triton.cdiv(count, classes)
    totals = out.new_empty((class_tiles, batch), dtype=torch.float32)
    shifts = torch.empty_like(totals) if shifted else None
    half = x.dtype == torch.float16
    programs = class_tiles * triton.cdiv(batch, rows)
    operands: list[Tensor | TensorDescriptor] = [x, weight, out]
    if tiling.descriptors:
        programs = min(programs, processors)
        tiles = ((x, [rows, depth]), (weight, [classes, depth]), (out, [classes // 2, rows]))
        operands = [TensorDescriptor.from_tensor(*tile) for tile in tiles]
    _exponentials[(programs,)](
        *operands, totals, shifts, offsets, targets, batch, count, first_class, out.stride(0),
        FLOOR, LIFT["float16"] * half, x.shape[1], x.stride(0), rows, classes, depth,
        tiling.descriptors, 0 if half else _SHIFT_STEP,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return join_tiles(out, totals, shifts, least, classes)
