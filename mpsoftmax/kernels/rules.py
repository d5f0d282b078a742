"""Optimizer rules for rows of a shard. The Triton engine restates them in `rows.py`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class SGD:
    """`velocity = momentum · velocity + gain · (gradient + decay · w)`, `w += rate · velocity`.

    PyTorch keeps the learning rate in `rate`, and MXNet in `gain`.
    """

    momentum: float
    decay: float
    gain: float
    rate: float
    nesterov: bool = False
    # A bound on each element of the gradient, or 0.
    clip: float = 0.0

    def apply(self, w: Tensor, gradient: Tensor, state: Sequence[Tensor], go: Tensor) -> None:
        if self.clip:
            gradient.clamp_(-self.clip, self.clip)
        if self.decay:
            gradient.addcmul_(w, go, value=self.decay)
        if self.gain != 1:
            gradient.mul_(self.gain)
        if state:
            velocity = torch.addcmul(gradient, state[0], self.momentum**go, out=state[0])
            gradient = gradient.add_(velocity, alpha=self.momentum) if self.nesterov else velocity
        w.addcmul_(gradient, go, value=self.rate)


@dataclass
class AdamW:
    """As `torch.optim.AdamW`. `step` counts this one, and stays on the device."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    decay: float
    step: Tensor

    def corrections(self) -> tuple[Tensor, Tensor]:
        """The step size, and what divides the second moment's root."""
        step = self.step.clamp(min=1).double()
        return (self.lr / (1 - self.beta1**step)).float(), (1 - self.beta2**step).sqrt().float()

    def apply(self, w: Tensor, gradient: Tensor, state: Sequence[Tensor], go: Tensor) -> None:
        (mean, square), (size, root) = state, self.corrections()
        w.mul_(1 - go * (self.lr * self.decay))
        mean.lerp_(gradient, go * (1 - self.beta1))
        square.lerp_(gradient.square_(), go * (1 - self.beta2))
        denominator = torch.sqrt(square, out=gradient).div_(root).add_(self.eps)
        w.addcmul_(torch.div(mean, denominator, out=denominator), -size * go)


@dataclass
class Update:
    """One optimizer step of a weight or a bias. The device decides whether it happens."""

    rule: SGD | AdamW
    state: Sequence[Tensor]
    # Scalars on the device: the gradient's factor, and 1 or True to step, or else change nothing.
    scale: Tensor
    go: Tensor

    def apply(self, w: Tensor, gradient: Tensor, rows: slice | Tensor) -> None:
        """Step `w[rows]`, overwriting `gradient`. A row may repeat with the same gradient."""
        gradient.mul_(self.scale).masked_fill_(self.go == 0, 0)
        arrays = [w, *self.state]
        parts = [array[rows] for array in arrays]
        self.rule.apply(parts[0], gradient, parts[1:], self.go.float())
        if isinstance(rows, Tensor):
            for array, part in zip(arrays, parts, strict=True):
                array.index_copy_(0, rows, part)
