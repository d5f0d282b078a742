"""The part of label smoothing that is a mean of the logits. Only under a cap does it need them."""

from __future__ import annotations

import torch
from torch import Tensor

from mpsoftmax.core.partition import as_slice, blocks_of
from mpsoftmax.engines.tensor_ops import TensorOps
from mpsoftmax.torch.linear_loss.class_parallel import ClassGroup
from mpsoftmax.torch.linear_loss.records import Inputs, Results, RowTerms, Settings

# Float32 elements of the weight, or of the logits, at a time.
_BLOCK_ELEMENTS = 2**25


def _shares(inputs: Inputs, group: ClassGroup | None, settings: Settings) -> Tensor:
    """(C,) how much of each class's logit is taken from a row's loss."""
    classes, share = len(inputs.weight), settings.label_smoothing / settings.num_classes
    shares = inputs.x.new_full((classes,), share, dtype=torch.float32)
    if inputs.class_weights is not None:
        first = 0 if group is None else group.first_class
        shares *= inputs.class_weights[first : first + classes]
    return shares


def subtract_mean_logit(
    inputs: Inputs, terms: RowTerms, out: Results, group: ClassGroup | None, settings: Settings
) -> None:
    """Take `label_smoothing` times the weighted mean of its logits from each counted row's loss."""
    x, (classes, width) = inputs.x.to(settings.dtype).float(), inputs.weight.shape
    shares, mean = _shares(inputs, group, settings), x.new_zeros(width + 1)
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


def subtract_mean_capped_logit(
    inputs: Inputs, terms: RowTerms, out: Results, group: ClassGroup | None, settings: Settings
) -> None:
    """The same under a cap, in a pass of its own. `out.x` gains only this rank's classes' part."""
    x, cap, ops = inputs.x.to(settings.dtype), settings.softcap, TensorOps(inputs.x.device)
    assert cap is not None
    shares, means = _shares(inputs, group, settings), torch.zeros_like(out.losses)
    slopes = None if terms.grad_output is None else -terms.grad_output.where(terms.counted, 0)
    for block in map(as_slice, blocks_of(range(len(shares)), _BLOCK_ELEMENTS // max(x.shape) or 1)):
        rows = inputs.weight[block].to(settings.dtype)
        ratios = ops.matmul(x, rows, flip="b")
        if inputs.bias is not None:
            ratios += inputs.bias[block]
        means += ratios.div_(cap).tanh_() @ shares[block] * cap
        if slopes is None:
            continue
        gradient = ratios.square_().neg_().add_(1).mul_(shares[block]).mul_(slopes[:, None])
        if out.bias is not None:
            out.bias[block] += gradient.sum(0)
        # Float16 would lose these small numbers, so the largest is made 1.
        unit = torch.linalg.vector_norm(gradient, torch.inf).clamp(min=1e-37)
        gradient = gradient.div_(unit).to(settings.dtype)
        if out.x is not None:
            out.x.addcmul_(ops.matmul(gradient, rows), unit)
        if out.weight is not None:
            out.weight[block].addcmul_(ops.matmul(gradient, x, flip="a"), unit)
    if group is not None:
        group.add_up(means)
    out.losses.sub_(means.where(terms.counted, 0))
