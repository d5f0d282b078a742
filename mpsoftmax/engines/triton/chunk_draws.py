"""Triton kernels for `gradient_samples` in `linear_cross_entropy`.

`linear_loss/draws.py` states them plainly.
"""

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from mpsoftmax.engines.triton.whole_rows import launch_grid

# Points that a program takes down the tree.
_POINTS = tl.constexpr(32)


@triton.jit(do_not_specialize=["each", "count"])
def _descend(
    levels: tl.tuple,
    points: tl.tensor,
    out: tl.tensor,
    each: tl.tensor,
    count: tl.tensor,
    FAN: tl.constexpr,
) -> None:
    draws = tl.program_id(0).to(tl.int64) * _POINTS + tl.arange(0, _POINTS)
    real, rows, steps = draws < count, draws // each, tl.arange(0, FAN)[None, :]
    point, node = tl.load(points + draws, real, 0.0), tl.zeros((_POINTS,), tl.int32)
    for depth in tl.static_range(len(levels)):
        level, size, stride = levels[depth]
        children = node[:, None] * FAN + steps
        inside = real[:, None] & (children < size)
        masses = tl.load(level + children * stride + rows[:, None], inside, 0.0).to(tl.float32)
        before = tl.cumsum(masses, 1) - masses
        # However the sums were rounded, this child has a mass.
        child = tl.max(tl.where((masses > 0) & (before <= point[:, None]), steps, 0), 1)
        point -= tl.sum(tl.where(steps == child[:, None], before, 0.0), 1)
        node = node * FAN + child
    tl.store(out + draws, node, real)


def descend(levels: Sequence[Tensor], points: Tensor, fan: int, out: Tensor) -> None:
    """Fill `out` (R, k) with the leaves at `points`. `levels` are (nodes, R), from the top down."""
    described = tuple((level, len(level), level.stride(0)) for level in levels)
    sizes = (out.shape[1], out.numel())
    launch_grid(_descend, triton.cdiv(sizes[1], _POINTS.value), described, points, out, *sizes, fan)


@triton.jit
def _sum_rows(
    arrays: tl.tuple, WIDTH: tl.constexpr, TERMS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    table, picks, factors, bounds, out = arrays
    parts = tl.cdiv(WIDTH, COLUMNS)
    bag = (tl.program_id(0) // parts).to(tl.int64)
    columns = tl.program_id(0) % parts * COLUMNS + tl.arange(0, COLUMNS)
    first, stop = tl.load(bounds + bag), tl.load(bounds + bag + 1)
    total = tl.zeros((COLUMNS,), tl.float32)
    while first < stop:
        terms = first + tl.arange(0, TERMS)[:, None]
        factor = tl.load(factors + terms, terms < stop, 0.0)
        places = tl.load(picks + terms, terms < stop, 0) * WIDTH + columns[None, :]
        rows = tl.load(table + places, (factor != 0) & (columns[None, :] < WIDTH), 0.0)
        total += tl.sum(rows.to(tl.float32) * factor, 0)
        first += TERMS
    tl.store(out + bag * WIDTH + columns, total, columns < WIDTH)


def sum_rows(table: Tensor, picks: Tensor, factors: Tensor, bounds: Tensor, out: Tensor) -> None:
    """`embedding_bag`, whose own kernel would round `factors` to a 16-bit table's type."""
    (bags, width), arrays = out.shape, (table, picks, factors, bounds, out)
    columns = min(triton.next_power_of_2(width), 1024)
    # A popular class's sum has thousands of terms, so several are loaded at a time.
    terms, warps = max(8, 128 // columns), max(1, columns // 256)
    programs = bags * triton.cdiv(width, columns)
    # Left to itself, ptxas saves registers by waiting for each load.
    launch_grid(_sum_rows, programs, arrays, width, terms, columns, num_warps=warps, maxnreg=80)
