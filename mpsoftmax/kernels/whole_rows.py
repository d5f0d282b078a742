"""What the kernels share whose programs each hold a few whole rows of a matrix."""

from __future__ import annotations

from functools import cache

import triton
import triton.language as tl

from mpsoftmax.core.ops import TINY_SQUARE

_TINY_SQUARE = tl.constexpr(TINY_SQUARE)


@cache
def _constants(width: int) -> dict[str, int]:
    columns = triton.next_power_of_2(width)
    rows, warps = max(1, min(64, 2048 // columns)), max(4, min(16, columns // 512))
    return {"WIDTH": width, "ROWS": rows, "COLUMNS": columns, "num_warps": warps}


def row_tiling(rows: int, width: int) -> tuple[tuple[int], dict[str, int]]:
    """The grid, and the kernel's `WIDTH`, `ROWS` and `COLUMNS`."""
    constants = _constants(width)
    return (-(-rows // constants["ROWS"]),), constants


@triton.jit
def inverse_root(a: tl.tensor) -> tl.tensor:
    return tl.where(a > _TINY_SQUARE, tl.rsqrt(tl.maximum(a, _TINY_SQUARE)), 0.0)


@triton.jit
def inverse_norms(rows: tl.tensor) -> tl.tensor:
    return inverse_root(tl.sum(rows * rows, 1)[:, None])
