"""Triton kernels for `linear_log_probs`: the logits' product, fused with what follows it.

`linear_loss/chunk_logits.py` states them plainly.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from mpsoftmax.core.options import dtype_name
from mpsoftmax.core.passes import FLOOR
from mpsoftmax.engines.triton.exponentials import halves
from mpsoftmax.engines.triton.logit_functions import tanh
from mpsoftmax.engines.triton.scan_tiles import (
    Card,
    Constants,
    Tiling,
    choose_tiling,
    tile_at,
    tile_count,
    tile_product,
)
from mpsoftmax.engines.triton.whole_rows import launch_grid

_FLOOR, _MINUS_INFINITY = tl.constexpr(FLOOR), tl.constexpr(-math.inf)
_LOG2_E = tl.constexpr(math.log2(math.e))
# Two to this power is 0 in float32.
_LEAST_BITS = tl.constexpr(-300.0)


class _Layer(NamedTuple):
    bias: Tensor | None
    cap: float | None
    scale: float


@triton.jit
def _logits(product: tl.tensor, layer: tl.tuple, tile: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """The capped logits, which are minus infinity past the last class, and the cap's slopes."""
    _, first, _, count = tile
    classes = first + tl.arange(0, product.shape[1])[None, :]
    logits, slopes = product, 1.0
    if layer.bias is not None:
        logits += tl.load(layer.bias + classes, classes < count, 0.0)
    if layer.cap is not None:
        ratio = tanh(logits * (1 / layer.cap))
        slopes = 1 - ratio * ratio
        logits = tl.where(logits == _MINUS_INFINITY, logits, ratio * layer.cap)
    return tl.where(classes < count, logits, _MINUS_INFINITY), slopes


@triton.jit
def _gaps_in_bits(logits: tl.tensor, top: tl.tensor, layer: tl.tuple) -> tl.tensor:
    """They are finite, since each is multiplied by its exponential."""
    gaps = (logits - top[:, None]) * (layer.scale * _LOG2_E)
    return tl.maximum(gaps, _LEAST_BITS, tl.PropagateNan.ALL)


@triton.jit
def _summarise(product: tl.tensor, layer: tl.tuple, out: tl.tuple, tile: tl.tuple) -> None:
    row, first, batch, _ = tile
    CLASSES: tl.constexpr = product.shape[1]
    rows, logits = row + tl.arange(0, product.shape[0]), _logits(product, layer, tile)[0]
    slots, real, top = first // CLASSES * batch + rows, rows < batch, tl.max(logits, 1)
    places = tl.where(logits < top[:, None], CLASSES, tl.arange(0, CLASSES)[None, :])
    tl.store(out.argmax + slots, first + tl.min(places, 1), real)
    top = tl.maximum(top, _FLOOR)
    gaps = _gaps_in_bits(logits, top, layer)
    values = tl.exp2(gaps)
    tl.store(out.top + slots, top, real)
    tl.store(out.total + slots, tl.sum(values, 1), real)
    tl.store(out.moment + slots, tl.sum(values * gaps, 1) / _LOG2_E, real)


@triton.jit
def _store_gradient(
    product: tl.tensor, layer: tl.tuple, out: tl.tuple, tile: tl.tuple, K: tl.constexpr
) -> None:
    matrix, stride, slopes = out
    row, first, batch, count = tile
    rows = row + tl.arange(0, product.shape[0])
    logits, cap_slopes = _logits(product, layer, tile)
    gaps = _gaps_in_bits(logits, tl.load(slopes.top + rows, rows < batch, 0.0), layer)
    base = tl.load(slopes.base + rows, rows < batch, 0.0)[:, None]
    tilt = tl.load(slopes.tilt + rows, rows < batch, 0.0)[:, None] * (1 / _LOG2_E)
    values = tl.exp2(gaps) * (base + tilt * gaps) * cap_slopes
    if K.tiling.descriptors:
        matrix.store([first, row], values.to(matrix.dtype).T)
    else:
        classes = first + tl.arange(0, product.shape[1])[None, :]
        inside = (classes < count) & (rows[:, None] < stride)
        tl.store(matrix + classes * stride + rows[:, None], values, inside)


@triton.jit(do_not_specialize=["batch", "count"])
def _chunk_logits(
    x: tl.tensor,
    weight: tl.tensor,
    layer: tl.tuple,
    summary: tl.tuple,
    matrix: tl.tensor,
    slopes: tl.tuple,
    stride: tl.tensor,
    batch: tl.tensor,
    count: tl.tensor,
    K: tl.constexpr,
) -> None:
    """Fill `summary`, or else `matrix` with the gradient."""
    DESCRIPTORS: tl.constexpr = K.tiling.descriptors
    tiles = tile_count(batch, count, K)
    for number in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=DESCRIPTORS):
        whole = tile_at(number, batch, count, K)
        # The registers cannot hold all that follows from a whole tile.
        parts = halves(tile_product(x, weight, whole, K))
        for side in tl.static_range(2):
            tile = (whole[0], whole[1] + side * (K.tiling.classes // 2), batch, count)
            if summary is not None:
                _summarise(parts[side], layer, summary, tile)
            else:
                _store_gradient(parts[side], layer, (matrix, stride, slopes), tile, K)


def _tiling(x: Tensor) -> Tiling:
    return choose_tiling(dtype_name(x.dtype), Card.of(x.device).hopper)


def _launch(x: Tensor, layer: Any, summary: Any, gradient: tuple[Any, ...]) -> None:
    tiling, (batch, width), count = _tiling(x), x.shape, len(layer.weight)
    programs = triton.cdiv(batch, tiling.rows) * triton.cdiv(count, tiling.classes)
    operands: list[Tensor | TensorDescriptor] = [x, layer.weight]
    if tiling.descriptors:
        programs = min(programs, Card.of(x.device).processors)
        operands = [
            TensorDescriptor.from_tensor(x, [tiling.rows, tiling.depth]),
            TensorDescriptor.from_tensor(layer.weight, [tiling.classes, tiling.depth]),
        ]
    arrays = (_Layer(layer.bias, layer.cap, layer.scale), summary, *gradient)
    constants = Constants(tiling, width, width)
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    launch_grid(_chunk_logits, programs, *operands, *arrays, batch, count, constants, **options)


def tile_summaries(x: Tensor, layer: Any, kind: Any) -> Any:
    """A `Summary`, which is `kind`, with a row for each half of a tile of classes."""
    shape = (2 * triton.cdiv(len(layer.weight), _tiling(x).classes), len(x))
    dtypes = (torch.float32, torch.float32, torch.float32, torch.int32)
    out = kind(*(x.new_empty(shape, dtype=dtype) for dtype in dtypes))
    _launch(x, layer, out, (None, None, None))
    return out


def store_gradient(x: Tensor, layer: Any, slopes: Any, out: Tensor) -> None:
    """`out` is (C, R), and its rows are a multiple of 16 elements apart."""
    matrix, tiling = out, _tiling(x)
    if tiling.descriptors:
        matrix = TensorDescriptor.from_tensor(out, [tiling.classes // 2, tiling.rows])
    _launch(x, layer, None, (matrix, slopes, out.stride(0)))
