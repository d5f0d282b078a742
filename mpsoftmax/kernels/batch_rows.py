"""Triton kernels over the batch's rows that serve the products: their operand, sum and targets."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from mpsoftmax.core.call import LARGEST_EXPONENT, Backward, Sums
from mpsoftmax.kernels.whole_rows import row_tiling

_LARGEST_EXPONENT = tl.constexpr(LARGEST_EXPONENT)


@triton.jit
def batch_tile(
    batch: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's rows and columns, and the masks of the rows and of the tile."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns = tl.arange(0, COLUMNS)[None, :]
    return rows, columns, rows < batch, (rows < batch) & (columns < WIDTH)


@triton.jit
def probability_factor(
    log_total: tl.tensor, stride: tl.tensor, shift: tl.tensor, rows: tl.tensor, real: tl.tensor
) -> tl.tensor:
    exponent = -tl.load(log_total + rows * stride, real, 0.0)
    if shift is not None:
        exponent += tl.load(shift + rows, real, 0.0)
    return tl.exp(tl.where(exponent > _LARGEST_EXPONENT, _LARGEST_EXPONENT, exponent))


@triton.jit(do_not_specialize=["batch"])
def _fold(
    a: tl.tensor, log_total: tl.tensor, stride: tl.tensor, shift: tl.tensor, earlier: tl.tensor,
    upstream: tl.tensor, upstream_stride: tl.tensor, gain: tl.tensor, out: tl.tensor,
    out_stride: tl.tensor, batch: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, real, inside = batch_tile(batch, WIDTH, ROWS, COLUMNS)
    if earlier is not None:
        inside &= tl.load(shift + rows, real, 0.0) != tl.load(earlier + rows, real, 0.0)
    factor = probability_factor(log_total, stride, shift, rows, real) * gain
    factor *= tl.load(upstream + rows * upstream_stride, real, 0.0)
    values = tl.load(a + rows * WIDTH + columns, inside, 0.0)
    tl.store(out + rows * out_stride + columns, values * factor, inside)


def fold(
    a: Tensor, backward: Backward, shift: Tensor | None, gain: float, out: Tensor,
    earlier: Tensor | None,
) -> Tensor:  # fmt: skip
    """If `out` holds the fold for an `earlier` shift, only the rows that differ are written."""
    grid, tiling = row_tiling(*a.shape)
    log_total, upstream = backward.call.log_total, backward.upstream.expand(len(a))
    _fold[grid](
        a, log_total, log_total.stride(0), shift, earlier, upstream, upstream.stride(0), gain, out,
        out.stride(0), len(a), **tiling,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["batch"])
def _raise_shift(
    total: tl.tensor, pull: tl.tensor, old: tl.tensor, new: tl.tensor, raised: tl.tensor,
    batch: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, real, inside = batch_tile(batch, WIDTH, ROWS, COLUMNS)
    factor = tl.exp(tl.load(old + rows, real, 0.0) - tl.load(new + rows, real, 0.0))
    tl.store(raised + rows, tl.load(total + rows, real, 0.0) * factor, real)
    if pull is not None:
        places, changed = pull + rows * WIDTH + columns, inside & (factor != 1)
        tl.store(places, tl.load(places, changed, 0.0) * factor, changed)


def raise_shift(sums: Sums, shift: Tensor, width: int) -> None:
    total, sums.total = sums.total, torch.empty_like(shift)
    grid, tiling = row_tiling(len(shift), width)
    _raise_shift[grid](total, sums.pull, sums.shift, shift, sums.total, len(shift), **tiling)


@triton.jit(do_not_specialize=["batch"])
def _sum_targets(
    x: tl.tensor, factors: tl.tensor, targets: tl.tensor, owners: tl.tensor, sums: tl.tensor,
    batch: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, SCAN: tl.constexpr,
) -> None:  # fmt: skip
    """The first row with each label adds up that label's rows, in order and without atomics."""
    row = tl.program_id(0)
    target = tl.load(targets + row)
    if target >= 0:
        earlier = tl.zeros((SCAN,), tl.int32)
        for start in range(0, row, SCAN):
            others = start + tl.arange(0, SCAN)
            earlier += (tl.load(targets + others, others < row, -1) == target).to(tl.int32)
        if tl.sum(earlier) == 0:
            columns = tl.arange(0, COLUMNS)
            total = tl.zeros((COLUMNS,), tl.float32)
            for start in range(row, batch, SCAN):
                others = start + tl.arange(0, SCAN)
                same = tl.load(targets + others, others < batch, -1) == target
                member = tl.min(tl.where(same, others, batch))
                while member < batch:
                    terms = tl.load(x + member.to(tl.int64) * WIDTH + columns, columns < WIDTH, 0.0)
                    total += terms * tl.load(factors + member)
                    member = tl.min(tl.where(same & (others - member > 0), others, batch))
            tl.store(sums + row.to(tl.int64) * WIDTH + columns, total, columns < WIDTH)
            tl.store(owners + target, row)


def sum_targets(x: Tensor, factors: Tensor, targets: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """`ExtraTerms`' owners and sums, for the terms `x[i] * factors[i]` of class `targets[i]`."""
    (batch, width), sums = x.shape, torch.empty_like(x)
    owners = torch.full((classes,), -1, dtype=torch.int32, device=x.device)
    _, tiling = row_tiling(batch, width)
    _sum_targets[(batch,)](
        x, factors, targets, owners, sums, batch, width, tiling["COLUMNS"], 1024,
        num_warps=tiling["num_warps"],
    )  # fmt: skip
    return owners, sums
