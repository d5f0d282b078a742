"""A weight gradient that is not stored, but computed when the optimizer steps."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpsoftmax.core.accumulation import Pass, split_passes
from mpsoftmax.core.call import Backward
from mpsoftmax.torch.label_check import LabelCheck
from mpsoftmax.torch.replay import Replay


class Soundness(NamedTuple):
    """Scalars on the device about one forward pass."""

    poison: Tensor  # 0, or NaN if its gradient will not be finite
    labels_good: Tensor | None  # None if the host has checked them


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float32, device=device)


class LateGradient:
    """The backward passes since the last step.

    `stand_in` is a scalar parameter among the optimizer's. Its `.grad` is the factor of the whole
    gradient: 1, or NaN if that is not finite. So `GradScaler` checks and unscales it, clipping
    scales it, and `zero_grad` discards the passes, each as it would a stored gradient.
    """

    def __init__(self, device: torch.device, state_copies: int) -> None:
        self.stand_in = torch.nn.Parameter(torch.zeros((), dtype=torch.float32, device=device))
        self.state_copies = state_copies
        self._backwards: list[Pass] = []
        # False on the device once a pass has had a bad label.
        self.labels_good: Tensor | None = None
        self._unchecked: list[LabelCheck] = []
        self._due: list[LabelCheck] = []
        self.forward_replay: Replay[Any] = Replay()
        # The graph's results belong to one forward pass, until a step has changed the weights.
        self.replay_in_use = False

    @property
    def factor(self) -> Tensor:
        """Of the whole gradient, while there are passes."""
        assert self.stand_in.grad is not None
        return self.stand_in.grad

    def backwards(self) -> list[Pass]:
        if self.stand_in.grad is None:
            self.clear()
        return self._backwards

    def add(self, new: Pass, soundness: Soundness) -> None:
        poison, good = soundness
        if self.stand_in.device != poison.device:
            self.stand_in.data = self.stand_in.data.to(poison.device)
        for earlier in self.backwards():
            earlier.upstream = earlier.upstream * self.factor
        if self._backwards:
            poison = poison + self.factor * 0
        self._backwards.append(new)
        if good is not None:
            self.labels_good = good if self.labels_good is None else self.labels_good & good
        upstream = new.upstream.sum() if new.upstream.ndim else new.upstream
        self.stand_in.grad = torch.addcmul(_one(poison.device), upstream, poison)

    def replayed_alone(self) -> Backward | None:
        """The only pass, if there is one and the graph made it."""
        first, result = self._backwards[0], self.forward_replay.result
        if len(self._backwards) > 1 or result is None or not isinstance(first, Backward):
            return None
        return first if first.call.x is result.call.x else None

    def clear(self) -> None:
        for backward in split_passes(self._backwards)[0]:
            backward.call.kept.clear()
        self._backwards, self.labels_good, self.stand_in.grad = [], None, None

    def check_later(self, check: LabelCheck) -> None:
        self._unchecked.append(check)

    def end_step(self) -> None:
        self.clear()
        self._due += self._unchecked
        self._unchecked = []

    def check_finished_steps(self) -> None:
        """Raise for a bad label of an earlier step. The GPU still has that step's work queued."""
        due, self._due = self._due, []
        for check in due:
            try:
                check.finish()
            except ValueError as error:
                raise ValueError(f"the last step left the head unchanged: {error}") from None
