"""From a chunk's exponentials to its losses and its share of the gradients, in two forms."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from mpsoftmax.core.loss import soft_cap
from mpsoftmax.engines.tensor_ops import TensorOps
from mpsoftmax.torch.linear_loss.records import Chunk, Inputs, Results, RowTerms, Scores


def target_logits(x: Tensor, inputs: Inputs, targets: Tensor, engine: str = "native") -> Tensor:
    """For (R, K) rows of the weight, before any cap. They are 0 where this rank has no such row."""
    rows = targets.clamp(0, len(inputs.weight) - 1)
    logits = x.new_empty(targets.shape, dtype=torch.float32)
    if engine == "triton":
        from mpsoftmax.engines.triton.chunk_rows import target_products

        target_products(x, inputs.weight, rows.contiguous(), logits)
    else:
        for column, out in zip(rows.T, logits.T):
            torch.sum(inputs.weight[column].float() * x, 1, out=out)
    if inputs.bias is not None:
        logits += inputs.bias[rows]
    return logits.where(rows == targets, 0)


def local_scores(chunk: Chunk, inputs: Inputs) -> Scores:
    """Over this rank's classes."""
    target = target_logits(chunk.x, inputs, chunk.targets[:, None])
    return Scores(chunk.total.log() + chunk.shift, target[:, 0])


def losses_and_slopes(
    terms: RowTerms, places: Tensor, shift: Tensor, scores: Scores, cap: float | None
) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
    """The (R, 1) slopes are the exponentials' factors, and those of the targets' logits."""
    weights = 1.0 if terms.label_weights is None else terms.label_weights[places]
    smoothing = 0.0 if terms.smoothing is None else terms.smoothing
    counted, target = terms.counted[places], soft_cap(TensorOps(places.device), scores.target, cap)
    gap, log_sum = scores.others - target, scores.others.logaddexp(target)
    losses = weights * functional.softplus(gap) + (smoothing + terms.z_loss * log_sum) * log_sum
    if terms.grad_output is None:
        return losses.where(counted, 0), None
    grad_output, extra = terms.grad_output[places], smoothing + 2 * terms.z_loss * log_sum
    factors = grad_output * (weights + extra) * (shift - log_sum).exp()
    target_slopes = grad_output * (extra * (-gap).sigmoid() - weights * gap.sigmoid())
    if cap is not None:
        target_slopes *= 1 - (target / cap) ** 2
    slopes = factors.where(counted, 0)[:, None], target_slopes.where(counted, 0)[:, None]
    return losses.where(counted, 0), slopes


class ProductSum:
    """A sum of products over the chunks, in `out`, which starts with any contents."""

    def __init__(self, ops: TensorOps, out: Tensor) -> None:
        self.ops, self.out, self._started = ops, out, False
        # Float16 has little range, so its operands and the sum are in this unit.
        self._unit: Tensor | None = None

    def add(self, values: Tensor, operand: Tensor) -> None:
        if values.dtype == torch.float16:
            operand = operand / self._raise_unit(operand)
        self.ops.matmul(values, operand.to(values.dtype), self.out, add=self._started)
        self._started = True

    def _raise_unit(self, operand: Tensor) -> Tensor:
        unit = (operand.abs().max() * 2.0**-14).clamp(min=1e-37)
        if self._unit is not None:
            unit = unit.maximum(self._unit)
            self.out *= self._unit / unit
        self._unit = unit
        return unit

    def finish(self) -> Tensor:
        return self.out if self._unit is None else self.out.mul_(self._unit)


class PlainGradients:
    """With PyTorch's operators. The weight's gradient must be float32."""

    def __init__(self, inputs: Inputs, terms: RowTerms, cap: float | None, out: Results) -> None:
        self.inputs, self.terms, self.cap, self.out = inputs, terms, cap, out
        self.ops = TensorOps(inputs.x.device)
        self.weight_sum = None if out.weight is None else ProductSum(self.ops, out.weight)
        self.bias_sum = None if out.bias is None else ProductSum(self.ops, out.bias[:, None])
        # Each chunk's places, targets, and the objective's derivatives for the targets' logits.
        self._target_terms: list[tuple[Tensor, Tensor, Tensor]] = []

    def add(self, chunk: Chunk, scores: Scores | None) -> None:
        """`scores` are over all ranks' classes, and None if this rank has them all."""
        scores = scores or local_scores(chunk, self.inputs)
        losses, slopes = losses_and_slopes(self.terms, chunk.places, chunk.shift, scores, self.cap)
        self.out.losses[chunk.places] = losses
        if slopes is None:
            return
        factors, target_slopes = slopes
        if self.out.x is not None:
            weight = self.inputs.weight
            rows = chunk.targets.clamp(0, len(weight) - 1)
            gradient = self.ops.matmul(chunk.exponentials, weight, flip="a").mul_(factors)
            gradient.addcmul_(weight[rows], target_slopes * (rows == chunk.targets)[:, None])
            self.out.x[chunk.places] = gradient
        if self.weight_sum is not None:
            self.weight_sum.add(chunk.exponentials, chunk.x * factors)
        if self.bias_sum is not None:
            self.bias_sum.add(chunk.exponentials, factors)
        self._target_terms.append((chunk.places, chunk.targets, target_slopes))

    def finish(self) -> None:
        if self.weight_sum is not None:
            gradient = self.weight_sum.finish()
            for places, targets, slopes in self._target_terms:
                self.ops.add_rows(gradient, targets, self.inputs.x[places] * slopes)
        if self.bias_sum is not None:
            gradient = self.bias_sum.finish()
            for _, targets, slopes in self._target_terms:
                self.ops.add_rows(gradient, targets, slopes)


class FusedGradients(PlainGradients):
    """With one Triton kernel between the products. It is not for float16.

    The kernel puts the targets' terms among the exponentials. So they cancel against the softmax
    inside a product, in float32, and the weight's gradient can be summed in bfloat16.
    """

    def add(self, chunk: Chunk, scores: Scores | None) -> None:
        from mpsoftmax.engines.triton.chunk_rows import finish_chunk

        out, x = self.out, chunk.x
        layer = (self.inputs.weight, self.inputs.bias, self.cap)
        softmax_rows = (
            None if out.x is None else self.ops.matmul(chunk.exponentials, layer[0], flip="a")
        )
        weighted = None if out.weight is None else torch.empty_like(x)
        factors = None if out.bias is None else x.new_empty((len(x), 1))
        arrays = (softmax_rows, out.losses, out.x, weighted, factors)
        finish_chunk(chunk, scores, self.terms, layer, arrays)
        for total, operand in ((self.weight_sum, weighted), (self.bias_sum, factors)):
            if total is not None and operand is not None:
                total.add(chunk.exponentials, operand)
