"""The Triton kernel of the exact scan: the logits' product, fused with their exponentials."""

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
from mpsoftmax.engines.triton.logit_functions import apply_function
from mpsoftmax.engines.triton.scan_tiles import (
    Card,
    TileWork,
    for_classes,
    other_logits,
    tile_at,
    tile_count,
)
from mpsoftmax.engines.triton.tile_sums import join_tiles

# Bfloat16 and float32 have range to spare, so their shifts are rounded to multiples of this.
# Then tiles nearly always agree on a row's shift, and nothing has to be rescaled.
_SHIFT_STEP = 64
_FLOOR = tl.constexpr(FLOOR)
_LOG2_E = tl.constexpr(math.log2(math.e))


class _Arrays(NamedTuple):
    """The first three are results of shape (tiles, B)."""

    totals: Tensor
    shifts: Tensor | None
    maxima: Tensor | None
    log_weights: Tensor | None
    peak: tl.constexpr
    shift_step: tl.constexpr


@triton.jit
def halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Storing by halves leaves shared memory for one more stage of operands."""
    return tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))


@triton.jit
def _store(
    logits: tl.tensor, slopes: tl.tensor, out: tl.tuple, tile: tl.tuple, K: tl.constexpr
) -> tl.tensor:
    """Store the shifted logits' exponentials times their slopes, and return each row's sum."""
    matrix, stride, closest, terms = out
    row, first, _, count = tile
    if terms.class_factors is not None:
        slopes *= for_classes(terms.class_factors, first, logits.shape[1])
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
    logits, slopes = apply_function(logits, out[3], rows, real, K.function)
    if arrays.log_weights is not None:
        classes = first + tl.arange(0, logits.shape[1])
        logits += tl.load(arrays.log_weights + classes, classes < count, 0.0)[None, :]
    if arrays.shifts is not None:
        shift = tl.maximum(tl.max(logits, 1), _FLOOR) - arrays.peak
        if arrays.shift_step > 0:
            shift = tl.floor(shift / arrays.shift_step + 0.5) * arrays.shift_step
        tl.store(arrays.shifts + slots, shift, real)
        logits -= shift[:, None]
    if K.tiling.descriptors and K.function == 0:
        left, right = halves(logits)
        total = _store(left, slopes, out, tile, K)
        total += _store(right, slopes, out, (row, first + left.shape[1], batch, count), K)
    else:
        total = _store(logits, slopes, out, tile, K)
    tl.store(arrays.totals + slots, total, real)


@triton.jit(do_not_specialize=["batch", "count", "first_row"])
def _exponentials(
    x: tl.tensor,
    weight: tl.tensor,
    terms: tl.tuple,
    batch: tl.tensor,
    count: tl.tensor,
    first_row: tl.tensor,
    K: tl.constexpr,
    out: tl.tensor,
    out_stride: tl.tensor,
    arrays: tl.tuple,
) -> None:
    """Each tile's exponentials and row sums. With `shifts`, relative to the tile's own maxima."""
    DESCRIPTORS: tl.constexpr = K.tiling.descriptors
    tiles = tile_count(batch, count, K)
    for number in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=DESCRIPTORS):
        tile = tile_at(number, batch, count, K)
        logits, closest = other_logits((x, weight), terms, tile, first_row, K)
        matrix = (out, out_stride, closest, terms)
        if DESCRIPTORS and K.function != 0:
            # The registers cannot hold a whole tile's values and slopes.
            left, right = halves(logits)
            _finish(left, arrays, matrix, tile, K)
            _finish(right, arrays, matrix, (tile[0], tile[1] + left.shape[1], batch, count), K)
        else:
            _finish(logits, arrays, matrix, tile, K)


def exponentials(
    forward: ForwardPass,
    block: range,
    classes: tuple[Tensor, Tensor | None],
    out: Tensor,
    card: Card,
) -> Exponentials:
    """Fill `out` (rows, B), given the block's rows and offsets."""
    long_finish = forward.raw_rows and forward.options.width <= 512
    work = TileWork.of(forward, block, classes, card, long_finish)
    tiling, matrix, parts = work.constants.tiling, out, 1
    if tiling.descriptors:
        matrix = TensorDescriptor.from_tensor(out, [tiling.classes // 2, tiling.rows])
        parts = 2 if work.constants.function else 1
    totals = out.new_empty((work.class_tiles * parts, out.shape[1]), dtype=torch.float32)
    shifts = torch.empty_like(totals) if forward.shifted else None
    maxima = torch.empty_like(totals) if forward.finds_highest else None
    shifting = map(tl.constexpr, (forward.peak, 0 if forward.dtype == "float16" else _SHIFT_STEP))
    arrays = _Arrays(totals, shifts, maxima, forward.log_weights(block), *shifting)
    work.launch(_exponentials, matrix, out.stride(0), arrays)
    tile_rows = tiling.classes * work.constants.centers // parts
    joined = join_tiles(out, totals, shifts, forward.shifts.get(block), tile_rows)
    return joined if maxima is None else joined._replace(highest=maxima.amax(0))
