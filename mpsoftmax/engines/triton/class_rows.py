"""Triton kernels over a block's whole class rows: the products' operand, and the gradient."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mpsoftmax.engines.triton.whole_rows import inverse_norms, row_tile


class ClassRows(NamedTuple):
    """A block is consecutive rows of `weight`, or consecutive places of a sample's rows."""

    weight: Tensor
    sample: Tensor | None
    in_use: Tensor | None
    normalize: tl.constexpr
    raw: tl.constexpr  # `ForwardPass.raw_rows`


class GradientTerms(NamedTuple):
    """A row's gradient is its product, plus `target_sums[sum_places[row]]` and `smoothing`."""

    product: Tensor | None
    stride: int
    sum_places: Tensor
    target_sums: Tensor
    smoothing: Tensor | None


class Operand(NamedTuple):
    """Where rows of the products' operand go. For raw rows it is a column of inverse norms."""

    matrix: Tensor | None = None
    stride: int = 0
    scales: Tensor | None = None  # of int8 rows


@triton.jit
def as_int8(rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Whole numbers up to 127, and what to multiply each row by."""
    # A maximum would lose a NaN.
    scales = (tl.max(tl.abs(rows), 1) / 127 + tl.sum(rows, 1) * 0)[:, None]
    return tl.floor(rows / tl.maximum(scales, 1e-30) + 0.5).to(tl.int8), scales


@triton.jit
def locate(
    rows: tl.tuple, first: tl.tensor, count: tl.tensor, TILING: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's places in the block, columns, offsets in the weight, and rows in use."""
    places, columns, real, _ = row_tile(count, TILING)
    classes = first + places
    if rows.in_use is not None:
        real &= tl.load(rows.in_use + classes, real, 0.0) > 0
    if rows.sample is not None:
        classes = tl.load(rows.sample + classes, real, 0)
    return places, columns, classes * TILING.width + columns, real


@triton.jit(do_not_specialize=["first", "count"])
def operand(
    rows: tl.tuple, out: tl.tuple, first: tl.tensor, count: tl.tensor, TILING: tl.constexpr
) -> None:
    """Gather, normalise and narrow in one pass, to an `Operand` of the block's rows."""
    places, columns, at, real = locate(rows, first, count, TILING)
    w = tl.load(rows.weight + at, real & (columns < TILING.width), 0.0).to(tl.float32)
    store_operand(w, rows, out, (places, columns, places < count), TILING)


@triton.jit
def store_operand(
    w: tl.tensor, rows: tl.tuple, out: tl.tuple, tile: tl.tuple, TILING: tl.constexpr
) -> None:
    """What the forward pass needs of the weights `w`."""
    places, columns, real = tile
    if rows.raw:
        tl.store(out.matrix + places * out.stride, inverse_norms(w), real)
    else:
        if rows.normalize:
            w *= inverse_norms(w)
        narrow = w
        if out.scales is not None:
            narrow, scales = as_int8(w)
            tl.store(out.scales + places, scales, real)
        tl.store(
            out.matrix + places * out.stride + columns, narrow, real & (columns < TILING.width)
        )


@triton.jit
def gradient_of(
    w: tl.tensor, rows: tl.tuple, terms: tl.tuple, tile: tl.tuple, TILING: tl.constexpr
) -> tl.tensor:
    """The gradient for the weights `w` of `locate`'s tile. It is 0 where they are not in use."""
    first, places, columns, real = tile
    inside = real & (columns < TILING.width)
    if terms.product is None:
        product = tl.zeros_like(w)
    else:
        at = terms.product + places * terms.stride + columns
        product = tl.load(at, inside, 0.0).to(tl.float32)
    place = tl.load(terms.sum_places + first + places, real, -1).to(tl.int64)
    sums = terms.target_sums + place * TILING.width + columns
    extra = tl.load(sums, inside & (place >= 0), 0.0)
    if terms.smoothing is not None:
        smoothing = tl.load(terms.smoothing + columns, columns < TILING.width, 0.0)
        extra += tl.where(inside, smoothing, 0.0)
    if rows.normalize:
        inverse = inverse_norms(w)
        gradient = tl.fma(extra, inverse, product) if rows.raw else (product + extra) * inverse
        # Left to the compiler, a sum of two products would round differently in each variant.
        gradient = tl.fma(w, -tl.sum(gradient * w, 1)[:, None] * inverse * inverse, gradient)
    else:
        gradient = product + extra
    return gradient


@triton.jit(do_not_specialize=["first", "count"])
def finish_gradient(
    rows: tl.tuple,
    terms: tl.tuple,
    first: tl.tensor,
    ZERO_PRODUCT: tl.constexpr,
    count: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """Turn a float32 product into the gradient, in place. A sample's padding has none."""
    places, columns, at, real = locate(rows, first, count, TILING)
    if (ZERO_PRODUCT or not rows.normalize) and terms.smoothing is None:
        # Only the rows that have a sum change.
        real &= tl.load(terms.sum_places + first + places, real, -1) >= 0
    inside = real & (columns < TILING.width)
    w = tl.load(rows.weight + at, inside, 0.0).to(tl.float32)
    gradient = gradient_of(w, rows, terms, (first, places, columns, real), TILING)
    tl.store(terms.product + places * terms.stride + columns, gradient, inside)
