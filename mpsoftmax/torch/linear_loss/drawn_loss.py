"""`linear_cross_entropy` with `gradient_samples`: the exact losses, and gradients from draws.

The forward pass takes one product, and keeps each row's label and drawn classes with their logits'
slopes. The backward pass gathers and scatters those rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mpsoftmax.torch.linear_loss import chunks
from mpsoftmax.torch.linear_loss.class_parallel import class_group
from mpsoftmax.torch.linear_loss.draws import Bags, draw, multiplicities
from mpsoftmax.torch.linear_loss.gradients import losses_and_slopes, target_logits
from mpsoftmax.torch.linear_loss.labels import HostLabels, counted_first, row_terms
from mpsoftmax.torch.linear_loss.operands import as_operands, gradient_dtype
from mpsoftmax.torch.linear_loss.operators import differentiable_operator
from mpsoftmax.torch.linear_loss.records import Inputs, Results, Scores, Settings


class Drawn(NamedTuple):
    losses: Tensor  # (B,)
    classes: Tensor  # (B, 1 + k) rows of this rank's weight: the label's, then the draws
    slopes: Tensor  # (B, 1 + k) their logits' share in the derivative of the row's loss

    @classmethod
    def zeros(cls, inputs: Inputs, settings: Settings) -> Drawn:
        labels = inputs.labels
        classes = labels.new_zeros((labels.shape[0], 1 + (settings.gradient_samples or 0)))
        return cls(labels.new_zeros(labels.shape, dtype=torch.float32), classes, classes.float())


def drawn_losses(inputs: Inputs, starts: Tensor, settings: Settings) -> Tensor:
    *arrays, _ = inputs
    # The backward pass keeps the operator's results, and the caller may write to this.
    return _operator(*arrays, starts, *settings)[0].clone()


def _losses_and_draws(given: Inputs, settings: Settings) -> Drawn:
    starts, samples = given.starts, settings.gradient_samples
    assert starts is not None and samples is not None
    group, out = class_group(settings, given), Drawn.zeros(given, settings)
    if len(given.x) == 0:
        return out
    first_class = 0 if group is None else group.first_class
    labels, inputs = HostLabels(given.labels, settings), as_operands(given, settings)
    engine, size = chunks.engine_and_rows(inputs, group, settings)
    order = counted_first(given.labels, settings.ignore_index, first_class, engine)
    parts = []
    for chunk in chunks.counted_chunks(inputs, order, labels, (engine, size), settings.softcap):
        # The stored exponentials carry a cap's slopes, so the draws do too.
        drawn = draw(chunk.exponentials, starts[chunk.places], samples, engine)
        parts.append((chunk.places, chunk.targets, chunk.total, chunk.shift, *drawn))
        del chunk
    places, targets, total, shift, mass, classes = map(torch.cat, zip(*parts))

    targets = targets[:, None]
    target = target_logits(inputs.x[places], inputs, targets, engine)[:, 0]
    scores = Scores(total.log() + shift, target)
    scores = scores if group is None else group.merge(scores)
    terms = row_terms(given, order.counted, torch.ones_like(out.losses), settings)
    out.losses[places], slopes = losses_and_slopes(terms, places, shift, scores, settings.softcap)
    assert slopes is not None
    factors, target_slopes = slopes
    # A popular class is drawn many times by a row, and is then read only once.
    draw_slopes = multiplicities(classes) * (factors * mass[:, None] / samples)
    rows = targets.clamp(0, len(inputs.weight) - 1)
    out.classes[places] = torch.cat([rows, classes], 1)
    out.slopes[places] = torch.cat([target_slopes * (rows == targets), draw_slopes], 1)
    labels.mark_unchecked(out.losses)
    only_losses = Results(out.losses, None, None, None)
    chunks.complete(given, terms._replace(grad_output=None), only_losses, group, settings)
    return out


def _gradients(
    inputs: Inputs,
    settings: Settings,
    drawn: Drawn,
    grad_outputs: Sequence[Tensor],
    wanted: Sequence[bool],
) -> Results:
    (_, classes, slopes), (grad_output,) = drawn, grad_outputs
    x, weight, counted = inputs.x, inputs.weight, inputs.labels != settings.ignore_index
    if len(x) == 0:
        return Results.zeros(inputs, wanted)
    if len(weight) == 0:
        # A rank with no class still takes part in the exchanges.
        out = Results.zeros(inputs, wanted)
    else:
        engine, (for_x, for_weight, for_bias) = chunks.engine_for(x.device, len(x)), wanted
        # If no row counts, a mean's derivative is infinite.
        slopes = slopes * grad_output.where(counted, 0)[:, None]
        by_class = Bags.by_class(classes, slopes, len(weight))
        out = Results(
            torch.zeros_like(grad_output),
            Bags.by_row(classes, slopes).sums(weight, torch.float32, engine) if for_x else None,
            by_class.sums(x, gradient_dtype(weight), engine) if for_weight else None,
            by_class.sums(x.new_ones(len(x), 1), torch.float32, engine)[:, 0] if for_bias else None,
        )
    terms = row_terms(inputs, counted, grad_output, settings)
    chunks.complete(inputs, terms, out, class_group(settings), settings)
    return out


_operator = differentiable_operator(
    "mpsoftmax::linear_drawn_losses", _losses_and_draws, _gradients, Drawn, 1
)
