"""Triton kernels that bring a block's tiles to one shift for each row, and add up their sums."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from mpsoftmax.core.passes import FLOOR
from mpsoftmax.engines.blocks import Exponentials
from mpsoftmax.engines.triton.whole_rows import launch_grid

_FLOOR = tl.constexpr(FLOOR)


@triton.jit(do_not_specialize=["batch", "tiles"])
def _sum_tiles(
    arrays: tl.tuple, batch: tl.tensor, tiles: tl.tensor, ROWS: tl.constexpr, TILES: tl.constexpr
) -> None:
    totals, shifts, least, total, shift = arrays
    rows, steps = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, TILES)[:, None]
    real, result = rows < batch, tl.zeros((ROWS,), tl.float32)
    top = result + _FLOOR if least is None else tl.load(least + rows, real, _FLOOR)
    for start in range(0, tiles, TILES):
        at = (start + steps) * batch + rows[None, :]
        inside = (steps < tiles - start) & real[None, :]
        parts = tl.load(totals + at, inside, 0.0)
        if shifts is not None:
            own = tl.load(shifts + at, inside, _FLOOR)
            higher = tl.maximum(top, tl.max(own, 0))
            result *= tl.exp(top - higher)
            parts *= tl.exp(own - higher[None, :])
            top = higher
        result += tl.sum(parts, 0)
    tl.store(total + rows, result, real)
    if shifts is not None:
        tl.store(shift + rows, top, real)


@triton.jit(do_not_specialize=["batch", "count"])
def _rescale(
    arrays: tl.tuple, batch: tl.tensor, count: tl.tensor, TILE_CLASSES: tl.constexpr
) -> None:
    """Make the exponentials relative to their row's `shift`, from their tile's own."""
    values, stride, shifts, shift = arrays
    ROWS: tl.constexpr = 512
    CLASSES: tl.constexpr = 16
    row_tiles = tl.cdiv(batch, ROWS)
    tile = tl.program_id(0) // row_tiles
    rows = tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS)
    real = rows < batch
    change = tl.load(shifts + tile * batch + rows, real, 0.0) - tl.load(shift + rows, real, 0.0)
    if tl.min(change) < 0:
        factors = tl.exp(change)[None, :]
        for start in range(0, TILE_CLASSES, CLASSES):
            classes = tile * TILE_CLASSES + start + tl.arange(0, CLASSES)
            places = values + classes[:, None] * stride + rows[None, :]
            inside = (classes < count)[:, None] & (rows < stride)[None, :]
            tl.store(places, tl.load(places, inside).to(tl.float32) * factors, inside)


def join_tiles(
    values: Tensor, totals: Tensor, shifts: Tensor | None, least: Tensor | None, tile_classes: int
) -> Exponentials:
    """From (classes, B) `values` and their tiles' (tiles, B) `totals` and `shifts`."""
    tiles, batch = totals.shape
    total = totals.new_empty(batch)
    shift = None if shifts is None else totals.new_empty(batch)
    sums = (totals, shifts, least, total, shift)
    launch_grid(_sum_tiles, -(-batch // 8), sums, batch, tiles, ROWS=8, TILES=512, num_warps=8)
    if shifts is not None:
        arrays = (values, values.stride(0), shifts, shift)
        launch_grid(_rescale, tiles * -(-batch // 512), arrays, batch, len(values), tile_classes)
    return Exponentials(values, total, shift)
