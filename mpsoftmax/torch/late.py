"""A weight gradient that is not stored, but computed when the optimizer steps."""

from __future__ import annotations

import torch
from torch import Tensor

from mpsoftmax.core import checks
from mpsoftmax.core.call import Backward, Call
from mpsoftmax.core.options import Options


class LateGradient:
    """The backward passes since the last step.

    `stand_in` is a scalar parameter among the optimizer's. Its `.grad` is the factor of the whole
    gradient: 1, or NaN if that is not finite. So `GradScaler` checks and unscales it, clipping
    scales it, and `zero_grad` discards the passes, each as it would a stored gradient.
    """

    def __init__(self, device: torch.device, state_copies: int) -> None:
        self.stand_in = torch.nn.Parameter(torch.zeros((), dtype=torch.float32, device=device))
        self.state_copies = state_copies
        self._backwards: list[Backward] = []
        # False on the device once a pass has had a bad label.
        self.labels_good: Tensor | None = None
        self._unchecked: list[tuple[Tensor, torch.cuda.Event | None]] = []
        self._due: list[tuple[Tensor, torch.cuda.Event | None]] = []

    def backwards(self) -> list[Backward]:
        if self.stand_in.grad is None:
            self.clear()
        return self._backwards

    def add(self, call: Call, upstream: Tensor, labels_good: Tensor | None) -> None:
        for earlier in self.backwards():
            earlier.upstream = earlier.upstream * self.stand_in.grad
        self._backwards.append(Backward(call, upstream))
        if labels_good is not None:
            known = self.labels_good
            self.labels_good = labels_good if known is None else known & labels_good
        marker = torch.dot(upstream, call.target_slope)
        if self.stand_in.grad is not None:
            marker = marker + self.stand_in.grad
        if self.stand_in.device != marker.device:
            self.stand_in.data = self.stand_in.data.to(marker.device)
        self.stand_in.grad = marker.mul_(0).add_(1)

    def clear(self) -> None:
        for backward in self._backwards:
            backward.call.kept.clear()
        self._backwards, self.labels_good, self.stand_in.grad = [], None, None

    def check_later(self, labels: Tensor) -> None:
        """Start copying the global batch's labels to the host."""
        copy, event = labels.to("cpu", non_blocking=True, copy=True), None
        if labels.is_cuda:
            event = torch.cuda.Event()
            event.record(torch.cuda.current_stream(labels.device))
        self._unchecked.append((copy, event))

    def end_step(self) -> None:
        self.clear()
        self._due += self._unchecked
        self._unchecked = []

    def check_finished_steps(self, options: Options) -> None:
        """Raise for a bad label of an earlier step. The GPU still has that step's work queued."""
        due, self._due = self._due, []
        for labels, event in due:
            if event is not None:
                event.synchronize()
            try:
                checks.label_values(labels.numpy(), options.num_classes, options.ignore_index)
            except ValueError as error:
                raise ValueError(f"the last step left the head unchanged: {error}") from None
