"""Triton kernels over the batch's (B, D) rows. `TritonEngine` says what each is for."""

from __future__ import annotations

import triton
import triton.language as tl

from mpsoftmax.core.passes import LARGEST_EXPONENT
from mpsoftmax.engines.triton.class_rows import as_int8
from mpsoftmax.engines.triton.whole_rows import inverse_norms, row_tile

_LARGEST_EXPONENT = tl.constexpr(LARGEST_EXPONENT)


@triton.jit
def class_vectors(
    weight: tl.tensor, target: tl.tensor, NORMALIZE: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    """These rows of the weight in float32, and zeros for a negative one."""
    columns = tl.arange(0, TILING.columns)[None, :]
    inside = (target >= 0) & (columns < TILING.width)
    vectors = tl.load(weight + target * TILING.width + columns, inside, 0.0).to(tl.float32)
    if NORMALIZE:
        vectors *= inverse_norms(vectors)
    return vectors


@triton.jit
def closest_center(
    x: tl.tensor,
    weight: tl.tensor,
    target: tl.tensor,
    NORMALIZE: tl.constexpr,
    CENTERS: tl.constexpr,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The logit of the class whose first row is `target`, and which of its rows gives that."""
    logit = tl.sum(x * class_vectors(weight, target, NORMALIZE, TILING), 1)[:, None]
    closest = tl.zeros_like(target)
    for center in tl.static_range(1, CENTERS):
        row = tl.where(target >= 0, target + center, -1)
        other = tl.sum(x * class_vectors(weight, row, NORMALIZE, TILING), 1)[:, None]
        closest = tl.where(other > logit, center, closest)
        logit = tl.maximum(logit, other, tl.PropagateNan.ALL)
    return logit, closest


@triton.jit(do_not_specialize=["first_class", "classes", "ignored", "count"])
def prepare(
    inputs: tl.tuple,
    strides: tl.tuple,
    out: tl.tuple,
    scale: tl.tensor,
    first_class: tl.tensor,
    classes: tl.tensor,
    ignored: tl.tensor,
    NORMALIZE: tl.constexpr,
    CENTERS: tl.constexpr,
    count: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """Fill `out`, a `ShardBatch`."""
    embeddings, labels, weight, bias = inputs
    embedding_stride, label_stride, operand_stride = strides
    rows, columns, real, inside = row_tile(count, TILING)
    x = tl.load(embeddings + rows * embedding_stride + columns, inside, 0.0).to(tl.float32)
    factor = scale
    if out.x_factors is not None:
        factor = inverse_norms(x) * scale
        tl.store(out.x_factors + rows, factor, real)
    x *= factor
    tl.store(out.x + rows * TILING.width + columns, x, inside)
    operand = x
    if out.operand_scales is not None:
        operand, scales = as_int8(x)
        tl.store(out.operand_scales + rows, scales, real)
    tl.store(out.operand + rows * operand_stride + columns, operand, inside)

    label = tl.load(labels + rows * label_stride, real, -1)
    target = label - first_class
    owned = (target >= 0) & (target < classes) & (label != ignored)
    target = tl.where(owned, target * CENTERS, -1)
    logit, closest = closest_center(x, weight, target, NORMALIZE, CENTERS, TILING)
    if CENTERS > 1:
        tl.store(out.centers + rows, closest, real)
    if bias is not None:
        logit += tl.load(bias + target, owned, 0.0)
    tl.store(out.label_rows + rows, target, real)
    tl.store(out.owned + rows, owned.to(tl.float32), real)
    tl.store(out.target + rows, logit, real)


@triton.jit(do_not_specialize=["count"])
def raise_shift(
    sums: tl.tuple, shift: tl.tensor, raised: tl.tensor, count: tl.tensor, TILING: tl.constexpr
) -> None:
    total, weighted_rows, old_shift = sums
    rows, columns, real, inside = row_tile(count, TILING)
    factor = tl.exp(tl.load(old_shift + rows, real, 0.0) - tl.load(shift + rows, real, 0.0))
    tl.store(raised + rows, tl.load(total + rows, real, 0.0) * factor, real)
    if weighted_rows is not None:
        places, changed = weighted_rows + rows * TILING.width + columns, inside & (factor != 1)
        tl.store(places, tl.load(places, changed, 0.0) * factor, changed)


@triton.jit
def _softmax_factor(softmax: tl.tuple, rows: tl.tensor, real: tl.tensor) -> tl.tensor:
    others, shift = softmax
    exponent = -tl.load(others + rows, real, 0.0)
    if shift is not None:
        exponent += tl.load(shift + rows, real, 0.0)
    return tl.exp(tl.where(exponent > _LARGEST_EXPONENT, _LARGEST_EXPONENT, exponent))


@triton.jit(do_not_specialize=["slope_stride", "count"])
def embedding_gradient(
    batch: tl.tuple,
    arrays: tl.tuple,
    softmax: tl.tuple,
    slope_stride: tl.tensor,
    scale: tl.tensor,
    NORMALIZE: tl.constexpr,
    count: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    weight, weighted_rows, row_sum, slopes, out = arrays
    rows, columns, real, inside = row_tile(count, TILING)
    at, slopes = rows * TILING.width + columns, slopes + rows * slope_stride
    target = tl.load(batch.label_rows + rows, real, -1)
    if batch.centers is not None:
        target += tl.load(batch.centers + rows, real, 0)
    vectors = class_vectors(weight, target, NORMALIZE, TILING)
    if weighted_rows is None:
        gradient = vectors * tl.load(slopes, real, 0.0)
    else:
        factor = _softmax_factor(softmax, rows, real) * tl.load(slopes + 1, real, 0.0)
        gradient = tl.load(weighted_rows + at, inside, 0.0) * factor
        gradient += vectors * tl.load(slopes, real, 0.0)
    if row_sum is not None:
        every_row = tl.load(row_sum + columns, columns < TILING.width, 0.0)
        gradient += every_row * tl.load(slopes + 2, real, 0.0)
    if batch.x_factors is None:
        gradient *= scale
    else:
        x = tl.load(batch.x + at, inside, 0.0)
        radial = tl.sum(gradient * x, 1)[:, None] / (scale * scale)
        gradient = (gradient - x * radial) * tl.load(batch.x_factors + rows, real, 0.0)
    tl.store(out + at, gradient, inside)


@triton.jit(do_not_specialize=["slope_stride", "count"])
def weighted_embeddings(
    arrays: tl.tuple,
    softmax: tl.tuple,
    slope_stride: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """If `out` holds the result for an earlier shift, only the rows that differ are written."""
    x, slopes, earlier_shift, out = arrays
    rows, columns, real, inside = row_tile(count, TILING)
    if earlier_shift is not None:
        inside &= tl.load(softmax[1] + rows, real, 0.0) != tl.load(earlier_shift + rows, real, 0.0)
    factor = _softmax_factor(softmax, rows, real) * tl.load(slopes + rows * slope_stride, real, 0.0)
    values = tl.load(x + rows * TILING.width + columns, inside, 0.0)
    tl.store(out + rows * out_stride + columns, values * factor, inside)
