"""A weight gradient that is not stored, but computed when the optimizer steps."""

from __future__ import annotations

import torch
from torch import Tensor

from mpsoftmax.core.accumulation import Pass, split_passes
from mpsoftmax.core.checks import Classes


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
        self._unchecked: list[tuple[Tensor, Classes, torch.cuda.Event | None]] = []
        self._due: list[tuple[Tensor, Classes, torch.cuda.Event | None]] = []

    @property
    def factor(self) -> Tensor:
        """Of the whole gradient, while there are passes."""
        assert self.stand_in.grad is not None
        return self.stand_in.grad

    def backwards(self) -> list[Pass]:
        if self.stand_in.grad is None:
            self.clear()
        return self._backwards

    def add(self, new: Pass, marker: Tensor, labels_good: Tensor | None) -> None:
        """`marker` is a scalar that is finite if the new gradient is."""
        for earlier in self.backwards():
            earlier.upstream = earlier.upstream * self.factor
        self._backwards.append(new)
        if labels_good is not None:
            known = self.labels_good
            self.labels_good = labels_good if known is None else known & labels_good
        if self.stand_in.grad is not None:
            marker = marker + self.stand_in.grad
        if self.stand_in.device != marker.device:
            self.stand_in.data = self.stand_in.data.to(marker.device)
        self.stand_in.grad = marker.mul_(0).add_(1)

    def clear(self) -> None:
        for backward in split_passes(self._backwards)[0]:
            backward.call.kept.clear()
        self._backwards, self.labels_good, self.stand_in.grad = [], None, None

    def check_later(self, labels: Tensor, classes: Classes) -> None:
        """Start copying the global batch's labels to the host."""
        copy, event = labels.to("cpu", non_blocking=True, copy=True), None
        if labels.is_cuda:
            event = torch.cuda.Event()
            event.record(torch.cuda.current_stream(labels.device))
        self._unchecked.append((copy, classes, event))

    def end_step(self) -> None:
        self.clear()
        self._due += self._unchecked
        self._unchecked = []

    def check_finished_steps(self) -> None:
        """Raise for a bad label of an earlier step. The GPU still has that step's work queued."""
        due, self._due = self._due, []
        for labels, classes, event in due:
            if event is not None:
                event.synchronize()
            try:
                classes.check(labels.numpy())
            except ValueError as error:
                raise ValueError(f"the last step left the head unchanged: {error}") from None
