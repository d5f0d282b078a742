"""`BatchMaths` in five Triton kernels. Launching its eighty operators outlasts a small head."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import triton
import triton.language as tl
from torch import Tensor

from mpsoftmax.core.batch import BatchMaths, Targets
from mpsoftmax.core.call import FLOOR, Call, Sums
from mpsoftmax.core.margins import ArcFace, CosFace, Margin
from mpsoftmax.core.sampling import Sample
from mpsoftmax.kernels.batch_rows import batch_tile, probability_factor
from mpsoftmax.kernels.whole_rows import inverse_norms, inverse_root, row_tiling

if TYPE_CHECKING:
    from mpsoftmax.kernels.engine import TritonShard

_FLOOR = tl.constexpr(FLOOR)


@triton.jit(do_not_specialize=["batch"])
def _scaled(
    embeddings: tl.tensor, x: tl.tensor, factors: tl.tensor, scale: tl.tensor, batch: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, real, inside = batch_tile(batch, WIDTH, ROWS, COLUMNS)
    values = tl.load(embeddings + rows * WIDTH + columns, inside, 0.0).to(tl.float32)
    factor = scale
    if factors is not None:
        factor = inverse_norms(values) * scale
        tl.store(factors + rows, factor, real)
    tl.store(x + rows * WIDTH + columns, values * factor, inside)


@triton.jit
def _target_vectors(
    weight: tl.tensor, target: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    vectors = tl.load(weight + target * WIDTH + columns, (target >= 0) & (columns < WIDTH), 0.0)
    if NORMALIZE:
        vectors *= inverse_norms(vectors)
    return vectors


@triton.jit(do_not_specialize=["first_class", "classes", "ignored", "batch"])
def _targets(
    x: tl.tensor, labels: tl.tensor, weight: tl.tensor, bias: tl.tensor, targets: tl.tensor,
    owned: tl.tensor, logits: tl.tensor, operand: tl.tensor, stride: tl.tensor,
    first_class: tl.tensor, classes: tl.tensor, ignored: tl.tensor, batch: tl.tensor,
    NORMALIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, real, inside = batch_tile(batch, WIDTH, ROWS, COLUMNS)
    label = tl.load(labels + rows, real, -1)
    target = label - first_class
    here = (target >= 0) & (target < classes) & (label != ignored)
    target = tl.where(here, target, -1)
    values = tl.load(x + rows * WIDTH + columns, inside, 0.0)
    logit = tl.sum(values * _target_vectors(weight, target, columns, WIDTH, NORMALIZE), 1)[:, None]
    if bias is not None:
        logit += tl.load(bias + target, here, 0.0)
    tl.store(targets + rows, target, real)
    tl.store(owned + rows, here.to(tl.float32), real)
    tl.store(logits + rows, logit, real)
    tl.store(operand + rows * stride + columns, values, inside)


@triton.jit(do_not_specialize=["shards", "batch"])
def _loss_terms(
    reports: tl.tensor, losses: tl.tensor, terms: tl.tensor, scale: tl.tensor, cos_m: tl.tensor,
    sin_m: tl.tensor, threshold: tl.tensor, drop: tl.tensor, shards: tl.tensor, batch: tl.tensor,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """The target is `cos(θ + m)` above a cosine of `threshold`, and `cos θ - drop` below."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    real, zeros = rows < batch, tl.zeros((ROWS,), tl.float32)
    top, total, counted, raw = zeros + _FLOOR, zeros + 1, zeros, zeros
    for shard in range(shards):
        report = reports + (shard * batch + rows) * 3
        neg = tl.load(report, real, 0.0)
        higher = tl.maximum(top, neg)
        top, total = higher, total * tl.exp(top - higher) + tl.exp(neg - higher)
        counted += tl.load(report + 1, real, 0.0)
        raw += tl.load(report + 2, real, 0.0)
    neg = top + tl.log(total)

    cosine = raw / scale
    sine_squared, applies = (1 - cosine) * (1 + cosine), cosine > threshold
    ratio = inverse_root(sine_squared) * sin_m
    target = tl.where(applies, (cosine * cos_m - sine_squared * ratio) * scale, raw - drop * scale)
    slope = tl.where(applies, cosine * ratio + cos_m, 1.0)
    gap = neg - target
    small = tl.exp(-tl.abs(gap))
    log1p = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    miss = tl.where(gap > 0, 1.0, small) / (1 + small)
    tl.store(losses + rows, (tl.maximum(gap, 0.0) + log1p) * counted, real)
    tl.store(terms + rows * 2, tl.maximum(neg, target) + log1p + (counted - 1) * _FLOOR, real)
    tl.store(terms + rows * 2 + 1, -miss * slope * counted, real)


def _margin_numbers(margin: Margin | None) -> tuple[float, float, float, float] | None:
    """`_loss_terms`' cos_m, sin_m, threshold and drop, if it has this margin."""
    if margin is None:
        return 1.0, 0.0, math.inf, 0.0
    if type(margin) is CosFace:
        return 1.0, 0.0, math.inf, margin.margin
    if type(margin) is not ArcFace:
        return None
    cos_m, sin_m = math.cos(margin.margin), math.sin(margin.margin)
    if margin.easy_margin:
        return cos_m, sin_m, 0.0, 0.0
    return cos_m, sin_m, -cos_m, margin.margin * sin_m


@triton.jit(do_not_specialize=["batch"])
def _pull_and_targets(
    pull: tl.tensor, weight: tl.tensor, targets: tl.tensor, log_total: tl.tensor,
    target_slope: tl.tensor, stride: tl.tensor, shift: tl.tensor, batch: tl.tensor,
    NORMALIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, real, inside = batch_tile(batch, WIDTH, ROWS, COLUMNS)
    places, target = pull + rows * WIDTH + columns, tl.load(targets + rows, real, -1)
    part = tl.load(places, inside, 0.0) * probability_factor(log_total, stride, shift, rows, real)
    slope = tl.load(target_slope + rows * stride, real, 0.0)
    tl.store(
        places, part + _target_vectors(weight, target, columns, WIDTH, NORMALIZE) * slope, inside
    )


@triton.jit(do_not_specialize=["batch"])
def _through_normalisation(
    gradient: tl.tensor, x: tl.tensor, factors: tl.tensor, scale: tl.tensor, batch: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, real, inside = batch_tile(batch, WIDTH, ROWS, COLUMNS)
    at = rows * WIDTH + columns
    outer, values = tl.load(gradient + at, inside, 0.0), tl.load(x + at, inside, 0.0)
    radial = tl.sum(outer * values, 1)[:, None] / (scale * scale)
    tl.store(gradient + at, (outer - values * radial) * tl.load(factors + rows, real, 0.0), inside)


class KernelMaths(BatchMaths):
    shard: TritonShard

    def scaled(self, embeddings: Tensor) -> tuple[Tensor, Tensor | None]:
        batch, width = embeddings.shape
        x, (grid, tiling) = self.ops.empty((batch, width)), row_tiling(batch, width)
        factors = self.ops.empty((batch,)) if self.options.unit_embeddings else None
        with self.shard.on_device():
            _scaled[grid](embeddings.contiguous(), x, factors, self.options.scale, batch, **tiling)
        return x, factors

    def targets(
        self, x: Tensor, labels: Tensor, sample: Sample | None, dtype: str
    ) -> tuple[Targets, Tensor]:
        shard, options, (batch, width) = self.shard, self.options, x.shape
        rows, operand = self.ops.empty((batch,), "int64"), shard.matrix(batch, width, dtype)
        owned, logit = self.ops.empty((batch,)), self.ops.empty((batch,))
        ignored = -1 if options.ignore_index is None else options.ignore_index
        grid, tiling = row_tiling(batch, width)
        with shard.on_device():
            _targets[grid](
                x, labels.contiguous(), shard.weight, shard.bias, rows, owned, logit, operand,
                operand.stride(0), shard.classes.start, len(shard.classes), ignored, batch,
                options.unit_weights, **tiling,
            )  # fmt: skip
        return Targets(rows, owned, logit, None), operand

    def loss_terms(self, reports: Tensor, quality: Tensor | None) -> tuple[Tensor, Tensor]:
        numbers = _margin_numbers(self.options.margin)
        if numbers is None or self.options.label_smoothing:
            return super().loss_terms(reports, quality)
        shards, batch, _ = reports.shape
        losses, terms = self.ops.empty((batch,)), self.ops.empty((batch, 2))
        with self.shard.on_device():
            _loss_terms[(-(-batch // 128),)](
                reports, losses, terms, self.options.scale, *numbers, shards, batch, 128
            )
        return losses, terms

    def pull_and_targets(self, call: Call, sums: Sums, targets: Targets) -> Tensor:
        grid, tiling = row_tiling(*call.x.shape)
        with self.shard.on_device():
            _pull_and_targets[grid](
                sums.pull, self.shard.weight, targets.rows, call.log_total, call.target_slope,
                call.log_total.stride(0), sums.shift, len(call.x), self.options.unit_weights,
                **tiling,
            )  # fmt: skip
        return sums.pull

    def through_normalisation(self, gradient: Tensor, x: Tensor, factors: Tensor) -> Tensor:
        grid, tiling = row_tiling(*x.shape)
        with self.shard.on_device():
            _through_normalisation[grid](gradient, x, factors, self.options.scale, len(x), **tiling)
        return gradient
