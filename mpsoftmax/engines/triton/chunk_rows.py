"""Triton kernels for `linear_cross_entropy`. Its `PlainGradients` states the first one plainly."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mpsoftmax.engines.triton.fused_loss import softplus_and_slope
from mpsoftmax.engines.triton.logit_functions import tanh
from mpsoftmax.engines.triton.whole_rows import launch, launch_grid, row_tile

# A target's entry among the exponentials is its slope over the row's factor, so the factor must
# not vanish. Exponentials stay under e^32: this floor adds at most e^-20 of the target's term.
_LEAST_FACTOR = tl.constexpr(2.0**-75)
# Elements that the kernels over flat arrays take at a time.
_TOGETHER = tl.constexpr(2048)


@triton.jit
def _slopes(
    scores: tl.tuple, shift: tl.tensor, terms: tl.tuple, places: tl.tensor, real: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's loss, the factor of its exponentials, and the slope of its target's logit."""
    others, target = scores
    counted = tl.load(terms.counted + places, real, 0) != 0
    plain, miss = softplus_and_slope(others - target)
    surplus, _ = softplus_and_slope(-tl.abs(others - target))
    log_sum = tl.maximum(others, target) + surplus
    weights, smoothing, grad_output = 1.0, 0.0, 0.0
    if terms.label_weights is not None:
        weights = tl.load(terms.label_weights + places, real, 0.0)
    if terms.smoothing is not None:
        smoothing = tl.load(terms.smoothing)
    if terms.grad_output is not None:
        grad_output = tl.load(terms.grad_output + places, real, 0.0)
    loss = weights * plain + (smoothing + terms.z_loss * log_sum) * log_sum
    extra = smoothing + 2 * terms.z_loss * log_sum
    factor = grad_output * (weights + extra) * tl.exp(shift - log_sum)
    slope = grad_output * (extra * tl.exp(target - log_sum) - weights * miss)
    return (
        tl.where(counted, loss, 0.0),
        tl.where(counted, factor, 0.0),
        tl.where(counted, slope, 0.0),
    )


@triton.jit(do_not_specialize=["classes", "stride", "count"])
def _finish_chunk(
    chunk: tl.tuple,
    scores: tl.tuple,
    terms: tl.tuple,
    layer: tl.tuple,
    arrays: tl.tuple,
    classes: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    weight, bias, cap = layer
    softmax_rows, losses, x_gradient, weighted, factors = arrays
    rows, columns, real, inside = row_tile(count, TILING)
    at, places = rows * TILING.width + columns, tl.load(chunk.places + rows, real, 0)
    label, shift = tl.load(chunk.targets + rows, real, -1), tl.load(chunk.shift + rows, real, 0.0)
    owned = (label >= 0) & (label < classes)
    x = tl.load(chunk.x + at, inside, 0.0).to(tl.float32)
    vectors = tl.load(weight + label * TILING.width + columns, inside & owned, 0.0).to(tl.float32)
    if scores is None:
        others = tl.log(tl.load(chunk.total + rows, real, 1.0)) + shift
        target = tl.sum(x * vectors, 1)[:, None]
        if bias is not None:
            target += tl.load(bias + label, owned, 0.0)
    else:
        others = tl.load(scores.others + rows, real, 0.0)
        target = tl.load(scores.target + rows, real, 0.0)
    if cap is not None:
        ratio = tanh(target / cap)
        target = ratio * cap
    loss, factor, slope = _slopes((others, target), shift, terms, places, real)
    if cap is not None:
        slope *= 1 - ratio * ratio
    tl.store(losses + places, loss, real)
    if x_gradient is not None:
        gradient = tl.load(softmax_rows + at, inside, 0.0) * factor + vectors * slope
        tl.store(x_gradient + places * TILING.width + columns, gradient, inside)
    if weighted is not None or factors is not None:
        least = tl.abs(slope) * _LEAST_FACTOR
        factor = tl.where(tl.abs(factor) < least, least, factor)
        entry = slope / tl.where(factor == 0, 1.0, factor)
        tl.store(chunk.exponentials + label * stride + rows, entry, owned)
    if weighted is not None:
        tl.store(weighted + at, x * factor, inside)
    if factors is not None:
        tl.store(factors + rows, factor, real)


def finish_chunk(chunk: Any, scores: Any, terms: Any, layer: Any, arrays: Any) -> None:
    """Write a chunk's losses and input gradient, and the operands of its last products.

    `layer` is the weight, the bias and the cap. `arrays` are the product of the exponentials and
    the weight, then the results: the batch's losses and input gradient, and the chunk's operands
    for the weight's gradient and the bias's. Those that no gradient needs are None.
    """
    sizes = (len(chunk.exponentials), chunk.exponentials.stride(0))
    launch(_finish_chunk, chunk.x.shape, chunk, scores, terms, layer, arrays, *sizes)


@triton.jit(do_not_specialize=["each", "count"])
def _target_products(
    arrays: tl.tuple, each: tl.tensor, count: tl.tensor, TILING: tl.constexpr
) -> None:
    x, weight, targets, out = arrays
    pairs, columns, real, inside = row_tile(count, TILING)
    target = tl.load(targets + pairs, real, 0)
    row = tl.load(x + pairs // each * TILING.width + columns, inside, 0.0).to(tl.float32)
    vector = tl.load(weight + target * TILING.width + columns, inside, 0.0).to(tl.float32)
    tl.store(out + pairs, tl.sum(row * vector, 1)[:, None], real)


def target_products(x: Tensor, weight: Tensor, targets: Tensor, out: Tensor) -> None:
    """Fill `out` (R, K) with each row's products with its `targets`. All are contiguous."""
    shape, arrays = (out.numel(), x.shape[1]), (x, weight, targets, out)
    launch(_target_products, shape, arrays, targets.shape[1])


@triton.jit(do_not_specialize=["stride", "count", "ignored", "first_class"])
def _order_rows(
    labels: tl.tensor,
    out: tl.tuple,
    stride: tl.tensor,
    count: tl.tensor,
    ignored: tl.tensor,
    first_class: tl.tensor,
) -> None:
    steps, total = tl.arange(0, _TOGETHER).to(tl.int64), 0
    for start in range(0, count, _TOGETHER):
        label = tl.load(labels + (start + steps) * stride, steps < count - start, ignored)
        total += tl.sum((label != ignored).to(tl.int32))
    earlier = 0
    for start in range(0, count, _TOGETHER):
        rows, real = start + steps, steps < count - start
        label = tl.load(labels + rows * stride, real, ignored)
        counted = (label != ignored).to(tl.int32)
        counted_before = earlier + tl.cumsum(counted, 0) - counted
        place = tl.where(counted != 0, counted_before, total + rows - counted_before)
        tl.store(out.counted + rows, counted != 0, real)
        tl.store(out.places + place, rows, real)
        tl.store(out.targets + place, label - first_class, real)
        earlier += tl.sum(counted)


def order_rows(labels: Tensor, ignored: int, first_class: int, out: Any) -> None:
    """Fill `out`, a `RowOrder`, in one launch. `labels.counted_first` states it plainly."""
    sizes = (labels.stride(0), len(labels))
    launch_grid(_order_rows, 1, labels, out, *sizes, ignored, first_class, num_warps=8)


@triton.jit
def _scale(
    array: tl.tensor, out: tl.tensor, factor: tl.tensor, size: tl.tensor, STEPS: tl.constexpr
) -> None:
    value, first = tl.load(factor), tl.program_id(0).to(tl.int64) * STEPS
    if (value != 1) | (out.dtype != array.dtype):
        for step in range(STEPS):
            at = (first + step) * _TOGETHER + tl.arange(0, _TOGETHER)
            tl.store(out + at, tl.load(array + at, at < size).to(tl.float32) * value, at < size)


def scale(array: Tensor, factor: Tensor, out: Tensor) -> None:
    """`out` is contiguous `array` itself, or has another type. In place, a factor of 1 is free."""
    steps = 8 if out is array else 1
    programs = triton.cdiv(array.numel(), steps * _TOGETHER.value)
    launch_grid(_scale, programs, array, out, factor, array.numel(), steps)
