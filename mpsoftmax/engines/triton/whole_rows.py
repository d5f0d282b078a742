"""What the kernels share whose programs each hold a few whole rows of a matrix."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from mpsoftmax.core.ops import TINY_SQUARE

_TINY_SQUARE = tl.constexpr(TINY_SQUARE)


class RowTiling(NamedTuple):
    """Each program takes `rows` rows of `width` elements, padded to `columns`."""

    width: tl.constexpr
    rows: tl.constexpr
    columns: tl.constexpr


@cache
def _tiling(width: int) -> tuple[RowTiling, int]:
    columns = triton.next_power_of_2(width)
    # Up to 512 columns a row belongs to one warp, whose sums then need no shared memory.
    rows, warps = max(1, 512 // columns), max(1, min(16, columns // 512))
    return RowTiling(*map(tl.constexpr, (width, rows, columns))), warps


def launch_grid(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    """Every kernel starts here, and asks for fused multiply-adds, which Triton may not assume."""
    kernel[(programs,)](*arguments, enable_fp_fusion=True, **options)


def launch(kernel: Any, shape: tuple[int, ...], *arguments: Any) -> None:
    """Run `kernel(*arguments, count, TILING)` over a matrix of `count` rows."""
    count, (tiling, warps) = shape[0], _tiling(shape[1])
    launch_grid(kernel, -(-count // tiling.rows.value), *arguments, count, tiling, num_warps=warps)


@triton.jit
def row_tile(count: tl.tensor, TILING: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's rows and columns, and the masks of the rows and of the tile."""
    rows = (tl.program_id(0) * TILING.rows + tl.arange(0, TILING.rows)[:, None]).to(tl.int64)
    columns = tl.arange(0, TILING.columns)[None, :]
    return rows, columns, rows < count, (rows < count) & (columns < TILING.width)


@triton.jit
def inverse_root(a: tl.tensor) -> tl.tensor:
    return tl.where(a > _TINY_SQUARE, tl.rsqrt(tl.maximum(a, _TINY_SQUARE)), 0.0)


@triton.jit
def inverse_norms(rows: tl.tensor) -> tl.tensor:
    return inverse_root(tl.sum(rows * rows, 1)[:, None])
