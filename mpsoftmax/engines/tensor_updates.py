"""Optimizer rules for rows of a torch tensor. `triton/updates.py` restates them as kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mpsoftmax.core.ops import as_rows
from mpsoftmax.engines.rounding import NoiseKey, mix, round_stochastically


@dataclass(frozen=True)
class SGD:
    """As `torch.optim.SGD`. The state is the velocity, if there is momentum."""

    momentum: float
    decay: float
    nesterov: bool = False
    # MXNet's form: its velocity is the step itself, so it holds the past learning rates.
    lr_in_velocity: bool = False
    # A bound on each element of the gradient, or 0.
    clip: float = 0.0

    def apply(
        self, w: Tensor, gradient: Tensor, state: Sequence[Tensor], lr: Tensor, enabled: Tensor
    ) -> None:
        if self.clip:
            gradient.clamp_(-self.clip, self.clip)
        if self.decay:
            gradient.addcmul_(w, enabled, value=self.decay)
        if self.lr_in_velocity:
            gradient.mul_(-lr)
        if state:
            velocity = torch.addcmul(gradient, state[0], self.momentum**enabled, out=state[0])
            gradient = gradient.add_(velocity, alpha=self.momentum) if self.nesterov else velocity
        w.addcmul_(gradient, enabled if self.lr_in_velocity else -lr * enabled)


@dataclass(frozen=True)
class AdamW:
    """As `torch.optim.AdamW`. The state is both moments, and the count of steps with this one."""

    beta1: float
    beta2: float
    eps: float
    decay: float

    def corrections(self, lr: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
        """The step size, and what divides the second moment's root."""
        count = count.clamp(min=1).double()
        return (lr / (1 - self.beta1**count)).float(), (1 - self.beta2**count).sqrt().float()

    def apply(
        self, w: Tensor, gradient: Tensor, state: Sequence[Tensor], lr: Tensor, enabled: Tensor
    ) -> None:
        mean, square, count = state
        size, root = self.corrections(lr, count)
        w.mul_(1 - enabled * lr * self.decay)
        mean.lerp_(gradient, enabled * (1 - self.beta1))
        square.lerp_(gradient.square_(), enabled * (1 - self.beta2))
        denominator = torch.sqrt(square, out=gradient).div_(root).add_(self.eps)
        w.addcmul_(torch.div(mean, denominator, out=denominator), -size * enabled)


@dataclass
class TensorUpdate:
    """One optimizer step of a weight or a bias. The device decides whether it happens."""

    rule: SGD | AdamW
    state: Sequence[Tensor]
    # Scalars on the device: the learning rate, the gradient's factor, and 0 to skip the step.
    lr: Tensor
    scale: Tensor
    enabled: Tensor
    rounding_key: NoiseKey | None = None  # for bfloat16 arrays

    @property
    def moves_every_row(self) -> bool:
        """Whether momentum or decay changes even the rows that have no gradient."""
        return bool(self.state or self.rule.decay)

    def apply(self, w: Tensor, gradient: Tensor, rows: slice | Tensor) -> None:
        """Step `w[rows]`, overwriting `gradient`. A row may repeat with the same gradient."""
        gradient.mul_(self.scale).masked_fill_(self.enabled == 0, 0)
        arrays = [as_rows(array) for array in (w, *self.state)]
        parts = [array[rows].float() if array.ndim else array for array in arrays]
        self.rule.apply(parts[0], gradient, parts[1:], self.lr, self.enabled.float())
        if self.rounding_key is not None:
            noises = _noises(arrays[0], rows, self.rounding_key.offset())
            parts = [round_stochastically(p, noise) for p, noise in zip(parts, noises) if p.ndim]
        elif isinstance(rows, slice):
            return
        for array, part in zip(arrays, parts):
            if array.ndim:
                array[rows] = part


def _noises(w: Tensor, rows: slice | Tensor, key: Tensor) -> Iterator[Tensor]:
    """For the weight and for each array of its state."""
    if isinstance(rows, slice):
        rows = torch.arange(*rows.indices(len(w)), device=w.device)
    noise = mix(rows[:, None] * w.shape[1] + torch.arange(w.shape[1], device=w.device) + key)
    yield noise
    yield noise >> 16
    yield mix(noise)
