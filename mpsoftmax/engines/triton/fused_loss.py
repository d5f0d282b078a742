"""The commonest losses and their slopes in one kernel. Tests hold it to `core/loss.py`."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from mpsoftmax.core.engine import FusedMargin
from mpsoftmax.core.passes import FLOOR
from mpsoftmax.engines.triton.whole_rows import inverse_root, launch_grid

_FLOOR, _ROWS = tl.constexpr(FLOOR), tl.constexpr(128)


@triton.jit
def softplus_and_slope(gap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    small = tl.exp(-tl.abs(gap))
    log1p = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.maximum(gap, 0.0) + log1p, tl.where(gap > 0, 1.0, small) / (1 + small)


@triton.jit(do_not_specialize=["shards", "batch"])
def _loss(
    arrays: tl.tuple, margin: tl.tuple, scale: tl.tensor, shards: tl.tensor, batch: tl.tensor
) -> None:
    reports, losses, all_others, slopes = arrays
    rows = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    real, zeros = rows < batch, tl.zeros((_ROWS,), tl.float32)
    top, total, counted, raw = zeros + _FLOOR, zeros + 1, zeros, zeros
    for shard in range(shards):
        report = reports + (shard * batch + rows) * 3
        part = tl.load(report, real, 0.0)
        higher = tl.maximum(top, part)
        top, total = higher, total * tl.exp(top - higher) + tl.exp(part - higher)
        counted += tl.load(report + 1, real, 0.0)
        raw += tl.load(report + 2, real, 0.0)
    others = top + tl.log(total)

    cosine = raw / scale
    sine_squared, applies = (1 - cosine) * (1 + cosine), cosine > margin.threshold
    ratio = inverse_root(sine_squared) * margin.sin_m
    turned = (cosine * margin.cos_m - sine_squared * ratio) * scale
    gap = others - tl.where(applies, turned, raw - margin.drop * scale)
    loss, miss = softplus_and_slope(gap)
    miss *= counted
    tl.store(losses + rows, loss * counted, real)
    tl.store(all_others + rows, others, real)
    tl.store(slopes + rows * 2, -miss * tl.where(applies, cosine * ratio + margin.cos_m, 1.0), real)
    tl.store(slopes + rows * 2 + 1, miss, real)


def fused_loss(reports: Tensor, margin: FusedMargin, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    shards, batch, _ = reports.shape
    results = reports.new_empty(batch), reports.new_empty(batch), reports.new_empty(batch, 2)
    launch_grid(
        _loss, triton.cdiv(batch, _ROWS.value), (reports, *results), margin, scale, shards, batch
    )
    return results
