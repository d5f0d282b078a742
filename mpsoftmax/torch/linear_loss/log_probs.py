"""The two passes of `linear_log_probs`.

The forward pass takes one product and keeps a few numbers for each row. The backward pass computes
a chunk's logits again, turns them into their gradient, and takes the other two products.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mpsoftmax.core.loss import soft_cap
from mpsoftmax.core.partition import as_slice, blocks_of
from mpsoftmax.engines.tensor_ops import TensorOps
from mpsoftmax.torch.linear_loss import chunk_logits, chunks
from mpsoftmax.torch.linear_loss.chunk_logits import LEAST_GAP, Layer, Slopes, Summary, merged
from mpsoftmax.torch.linear_loss.class_parallel import ClassGroup, class_group
from mpsoftmax.torch.linear_loss.gradients import target_logits
from mpsoftmax.torch.linear_loss.labels import HostLabels
from mpsoftmax.torch.linear_loss.operands import ALIGNMENT, as_operands, without_padding
from mpsoftmax.torch.linear_loss.operators import differentiable_operator
from mpsoftmax.torch.linear_loss.records import Inputs, Results, Settings


class Softmax(NamedTuple):
    """Of each row, over all ranks' classes. `top` counts as a constant, which cancels out."""

    gaps: Tensor  # (B, K) the targets', as in `chunk_logits.py`
    log_total: Tensor  # the log-sum-exp of all gaps
    entropy: Tensor
    top: Tensor
    argmax: Tensor

    @classmethod
    def zeros(cls, inputs: Inputs, settings: Settings) -> Softmax:
        labels = inputs.labels
        shapes = [labels.shape, *[labels.shape[:1]] * 3]
        floats = [labels.new_zeros(shape, dtype=torch.float32) for shape in shapes]
        return cls._make([*floats, labels.new_zeros(labels.shape[:1])])


def log_probs_of_rows(inputs: Inputs, settings: Settings) -> tuple[Tensor, ...]:
    """The fields of `LogProbs`, for (B, K) labels."""
    gaps, log_total, entropy, top, argmax = _operator(*inputs, *settings)
    log_probs = (gaps - log_total[:, None]).where(inputs.labels != settings.ignore_index, 0)
    # The backward pass keeps the operator's results, and the caller may write to these.
    return log_probs, entropy.clone(), top / settings.temperature + log_total, argmax.clone()


def _softmax(given: Inputs, settings: Settings) -> Softmax:
    group = class_group(settings, given)
    if len(given.x) == 0:
        return Softmax.zeros(given, settings)
    labels, inputs = HostLabels(given.labels, settings), as_operands(given, settings)
    layer = Layer(inputs.weight, inputs.bias, settings.softcap, 1 / settings.temperature)
    engine, size = chunks.engine_and_rows(inputs, group, settings)
    parts = [chunk_logits.summarise(x, layer, engine) for x in inputs.x.split(size)]
    summary = Summary(*map(torch.cat, zip(*parts)))
    targets = given.labels if group is None else given.labels - group.first_class
    logits = target_logits(inputs.x, inputs, targets, engine)
    if group is not None:
        summary, logits = _of_all_ranks(summary, logits, layer, group)
    top, total, moment, argmax = summary
    gaps = (soft_cap(TensorOps(top.device), logits, layer.cap) - top[:, None]) * layer.scale
    # The targets' logits were rounded differently, which must not lift a probability over 1.
    gaps.clamp_(max=0).masked_fill_(given.labels == argmax[:, None], 0)
    labels.wait()
    labels.mark_unchecked(gaps)
    return Softmax(gaps, total.log(), total.log() - moment / total, top, argmax)


def _of_all_ranks(
    mine: Summary, logits: Tensor, layer: Layer, group: ClassGroup
) -> tuple[Summary, Tensor]:
    """One all-gather, in float64 since that holds every class's number."""
    mine = mine._replace(argmax=mine.argmax + group.first_class)
    everyone = group.gather(torch.cat([torch.stack([a.double() for a in mine]), logits.T]))
    tops, totals, moments = everyone[:, :3].float().unbind(1)
    summary = merged(Summary(tops, totals, moments, everyone[:, 3]), layer)
    return summary, everyone[:, 4:].sum(0).float().T.contiguous()


def _slopes(
    softmax: Softmax, grad_outputs: Sequence[Tensor], labels: Tensor, layer: Layer
) -> tuple[Slopes, Tensor]:
    """The second result is (B, K): the whole derivative for each target's logit.

    Its two terms cancel for a likely target, so they are added before they are rounded to 16 bits.
    """
    for_gaps, for_total, for_entropy = (each * layer.scale for each in grad_outputs)
    peak = (-softmax.log_total).exp()
    base = (for_total - for_entropy * (softmax.entropy - softmax.log_total)) * peak
    tilt, gaps = -for_entropy * peak, softmax.gaps.clamp(min=LEAST_GAP)
    entries = gaps.exp() * (base[:, None] + tilt[:, None] * gaps) + _sum_repeats(for_gaps, labels)
    if layer.cap is not None:
        capped = softmax.gaps / layer.scale + softmax.top[:, None]
        entries *= chunk_logits.cap_slope(capped, layer.cap)
    return Slopes(softmax.top, base, tilt), entries


def _sum_repeats(values: Tensor, labels: Tensor) -> Tensor:
    """(B, K): for each value, the sum of those in its row that have its label."""
    if labels.shape[1] <= 1:
        return values
    first = torch.searchsorted(labels.sort().values.contiguous(), labels.contiguous())
    places = first + torch.arange(len(labels), device=labels.device)[:, None] * labels.shape[1]
    sums = values.new_zeros((values.numel(), 1))
    TensorOps(values.device).add_rows(sums, places.flatten(), values.reshape(-1, 1))
    return sums[places, 0]


def _gradients(
    given: Inputs,
    settings: Settings,
    softmax: Softmax,
    grad_outputs: Sequence[Tensor],
    wanted: Sequence[bool],
) -> Results:
    if len(given.x) == 0:
        return Results.zeros(given, wanted)
    group, inputs = class_group(settings), as_operands(given, settings)
    layer = Layer(inputs.weight, inputs.bias, settings.softcap, 1 / settings.temperature)
    slopes, entries = _slopes(softmax, grad_outputs, given.labels, layer)
    unit = None
    if settings.dtype == torch.float16:
        # Float16 has little range, so the largest derivative is brought near its top.
        sizes = torch.cat([slopes.base.abs() + slopes.tilt.abs(), entries.abs().flatten()])
        unit = (sizes.max() * 2.0**-15).clamp(min=1e-37)
        slopes, entries = Slopes(slopes.top, slopes.base / unit, slopes.tilt / unit), entries / unit

    count, classes = len(inputs.x), len(inputs.weight)
    engine, size = chunks.engine_and_rows(inputs, group, settings)
    out = Results.empty(inputs, wanted, chunks.summing_dtype(given, engine, size, settings))
    # A last row takes the entries of the targets that are ignored, or that another rank has.
    targets = given.labels if group is None else given.labels - group.first_class
    owned = (targets >= 0) & (targets < classes) & (given.labels != settings.ignore_index)
    targets, entries = targets.where(owned, classes).T, entries.to(settings.dtype).T
    space = inputs.x.new_empty((classes + 1, -(-min(size, count) // ALIGNMENT) * ALIGNMENT))
    ops = TensorOps(space.device)
    for rows in map(as_slice, blocks_of(range(count), size)):
        x, own_slopes = inputs.x[rows], Slopes(*(each[rows] for each in slopes))
        gradient = space[:classes, : len(x)]
        chunk_logits.store_gradient(x, layer, own_slopes, gradient, engine)
        space[:, : len(x)].scatter_(0, targets[:, rows], entries[:, rows])
        if out.x is not None:
            ops.matmul(gradient, inputs.weight, out.x[rows], flip="a")
        if out.weight is not None:
            ops.matmul(gradient, x, out.weight, add=rows.start > 0)
        if out.bias is not None:
            ops.matmul(gradient, x.new_ones((len(x), 1)), out.bias[:, None], add=rows.start > 0)

    for array in out[1:]:
        if array is not None and unit is not None:
            array *= unit
    if group is not None and out.x is not None:
        group.add_up(out.x)
    return out if inputs.weight.shape == given.weight.shape else without_padding(out, given)


_operator = differentiable_operator("mpsoftmax::linear_log_probs", _softmax, _gradients, Softmax, 3)
