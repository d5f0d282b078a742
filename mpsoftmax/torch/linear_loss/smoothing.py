"""The part of label smoothing that is linear in the logits, and so needs none of them."""

from __future__ import annotations

import torch

from mpsoftmax.core.partition import as_slice, blocks_of
from mpsoftmax.torch.linear_loss.class_parallel import ClassGroup
from mpsoftmax.torch.linear_loss.records import Inputs, Results, RowTerms, Settings

# Of the weight, widened to float32 at a time.
_BLOCK_ELEMENTS = 2**25


def subtract_mean_logit(
    inputs: Inputs, terms: RowTerms, out: Results, group: ClassGroup | None, settings: Settings
) -> None:
    """Take `label_smoothing` times the weighted mean of its logits from each counted row's loss."""
    x, (classes, width) = inputs.x.to(settings.dtype).float(), inputs.weight.shape
    shares = x.new_full((classes,), settings.label_smoothing / settings.num_classes)
    if inputs.class_weights is not None:
        first = 0 if group is None else group.first_class
        shares *= inputs.class_weights[first : first + classes]
    mean = x.new_zeros(width + 1)
    mean_row, mean_bias = mean[:-1], mean[-1:]
    for block in map(as_slice, blocks_of(range(classes), max(1, _BLOCK_ELEMENTS // width))):
        mean_row += shares[block] @ inputs.weight[block].to(settings.dtype).float()
    if inputs.bias is not None:
        mean_bias += shares @ inputs.bias.float()
    if group is not None:
        group.add_up(mean)
    out.losses.sub_(torch.where(terms.counted, x @ mean_row + mean_bias, 0))
    if terms.grad_output is None:
        return
    slopes = -terms.grad_output.where(terms.counted, 0)
    if out.x is not None:
        out.x.addcmul_(slopes[:, None], mean_row)
    if out.weight is not None:
        out.weight.addcmul_(shares[:, None], slopes @ x)
    if out.bias is not None:
        out.bias.add_(shares * slopes.sum())
