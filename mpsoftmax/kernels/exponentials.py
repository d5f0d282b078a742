"""Triton kernels of the forward pass: the logits' product, fused with their exponentials."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from mpsoftmax.core.call import FLOOR, LIFT, Exponentials


class Tiling(NamedTuple):
    rows: int
    classes: int
    depth: int
    warps: int
    stages: int
    # Whether tiles move through Hopper's tensor memory accelerator.
    descriptors: bool


# Chosen by measurement, so that nothing is tuned at run time.
_HOPPER = Tiling(128, 256, 64, 8, 3, True)
_PORTABLE = Tiling(128, 128, 32, 4, 4, False)
_FLOAT32 = Tiling(128, 64, 32, 4, 3, False)

# Row tiles that sweep the classes together: their part of the embeddings stays in the L2 cache.
_GROUP = tl.constexpr(16)
# Bfloat16 and float32 have range to spare, so their shifts are rounded to multiples of this.
# Then tiles nearly always agree on a row's shift, and nothing has to be rescaled.
_SHIFT_STEP = 64


def has_hopper_features(device: torch.device) -> bool:
    """Tensor descriptors, and 208 KiB of shared memory for a block."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)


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

        rows, classes = row + tl.arange(0, ROWS), tl.arange(0, CLASSES)
        real = classes < count - first
        target = (tl.load(targets + rows, rows < batch, -1) - first_class - first).to(tl.int32)
        if offsets is not None:
            logits += tl.load(offsets + first + classes, real, 0.0)[None, :]
        counted = real[None, :] & (classes[None, :] != target[:, None])
        logits = tl.where(counted, logits, -float("inf"))
        if shifts is not None:
            shift = tl.maximum(tl.max(logits, 1), floor) - lift
            if SHIFT_STEP > 0:
                shift = tl.floor(shift / SHIFT_STEP + 0.5) * SHIFT_STEP
            tl.store(shifts + rows * class_tiles + class_tile, shift, rows < batch)
            logits -= shift[:, None]
        values = tl.exp2(logits * 1.4426950408889634)
        tl.store(totals + rows * class_tiles + class_tile, tl.sum(values, 1), rows < batch)
        if DESCRIPTORS:
            out.store([first, row], values.to(out.dtype).T)
        else:
            places = out + (first + classes)[None, :] * out_stride + rows[:, None]
            tl.store(places, values, real[None, :] & (rows < out_stride)[:, None])


@triton.jit(do_not_specialize=["batch", "count"])
def _rescale(
    values: tl.tensor, factors: tl.tensor, batch: tl.tensor, count: tl.tensor, stride: tl.tensor,
    TILE_CLASSES: tl.constexpr, CLASSES: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply the exponentials by their tile's factor for each row."""
    row_tiles = tl.cdiv(batch, ROWS)
    first = tl.program_id(0) // row_tiles * TILE_CLASSES
    rows = tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS)
    factor = tl.load(
        factors + rows * tl.cdiv(count, TILE_CLASSES) + first // TILE_CLASSES, rows < batch, 1.0
    )
    if tl.min(factor) < 1:
        for start in range(first, first + TILE_CLASSES, CLASSES):
            classes = start + tl.arange(0, CLASSES)
            places = values + classes[:, None] * stride + rows[None, :]
            inside = (classes < count)[:, None] & (rows < stride)[None, :]
            tl.store(places, tl.load(places, inside).to(tl.float32) * factor[None, :], inside)


def exponentials(
    x: Tensor, weight: Tensor, out: Tensor, offsets: Tensor | None, targets: Tensor,
    first_class: int, *, shifted: bool, least: Tensor | None, tiling: Tiling, processors: int,
) -> Exponentials:  # fmt: skip
    """Fill `out` (classes, B).

    `x` and `weight` have one row stride, and all three have under 2^31 elements.
    """
    (count, batch), (rows, classes, depth) = out.shape, tiling[:3]
    class_tiles = triton.cdiv(count, classes)
    totals = out.new_empty((batch, class_tiles), dtype=torch.float32)
    shifts = torch.empty_like(totals) if shifted else None
    half = x.dtype == torch.float16
    programs = class_tiles * triton.cdiv(batch, rows)
    operands: list[Tensor | TensorDescriptor] = [x, weight, out]
    if tiling.descriptors:
        programs = min(programs, processors)
        tiles = ((x, [rows, depth]), (weight, [classes, depth]), (out, [classes, rows]))
        operands = [TensorDescriptor.from_tensor(*tile) for tile in tiles]
    _exponentials[(programs,)](
        *operands, totals, shifts, offsets, targets, batch, count, first_class, out.stride(0),
        FLOOR, LIFT["float16"] * half, x.shape[1], x.stride(0), rows, classes, depth,
        tiling.descriptors, 0 if half else _SHIFT_STEP,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    if shifts is None:
        return Exponentials(out, totals.sum(1), None)
    shift = shifts.amax(1) if least is None else torch.maximum(shifts.amax(1), least)
    factors = shifts.sub_(shift[:, None]).exp_()
    grid = (class_tiles * triton.cdiv(batch, 512),)
    _rescale[grid](out, factors, batch, count, out.stride(0), classes, 16, 512)
    return Exponentials(out, totals.mul_(factors).sum(1), shift)
