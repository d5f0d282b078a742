"""A weight gradient that is not stored, but computed when the optimizer steps."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpsoftmax.core.passes import BackwardPass, Pass
from mpsoftmax.core.queue import PassQueue
from mpsoftmax.torch.label_check import LabelCheck
from mpsoftmax.torch.replay import Replay


class Validity(NamedTuple):
    """Scalars on the device about one forward pass."""

    zero_or_nan: Tensor  # NaN if its gradient will not be finite
    labels_good: Tensor | None  # None if the host has checked them


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float32, device=device)


class DeferredGradient:
    """The owner of a head's queue of backward passes.

    `proxy` is a scalar parameter among the optimizer's. Its `.grad` is the factor of the whole
    gradient: 1, or NaN if that is not finite. So `GradScaler` checks and unscales it, clipping
    scales it, and `zero_grad` discards the passes, each as it would a stored gradient.
    """

    def __init__(self, device: torch.device, state_copies: int) -> None:
        self.proxy = torch.nn.Parameter(torch.zeros((), dtype=torch.float32, device=device))
        self.state_copies = state_copies
        self._queue = PassQueue()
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
        assert self.proxy.grad is not None
        return self.proxy.grad

    def queue(self) -> PassQueue:
        if self.proxy.grad is None:
            self.clear()
        return self._queue

    def add(self, new: Pass, validity: Validity) -> None:
        (zero_or_nan, good), queue = validity, self.queue()
        if self.proxy.device != zero_or_nan.device:
            self.proxy.data = self.proxy.data.to(zero_or_nan.device)
        if queue:
            queue.scale(self.factor)
            zero_or_nan = zero_or_nan + self.factor * 0
        queue.add(new)
        if good is not None:
            self.labels_good = good if self.labels_good is None else self.labels_good & good
        upstream = new.upstream.sum() if new.upstream.ndim else new.upstream
        self.proxy.grad = torch.addcmul(_one(upstream.device), upstream, zero_or_nan)

    def replayed_alone(self) -> BackwardPass | None:
        """The only pass, if there is one and the graph made it."""
        first, result = self._queue.passes()[0], self.forward_replay.result
        if len(self._queue) > 1 or result is None or not isinstance(first, BackwardPass):
            return None
        return first if first.forward.batch is result.forward.batch else None

    def clear(self) -> None:
        for waiting in self._queue.passes():
            if isinstance(waiting, BackwardPass):
                # Autograd's graph may outlive the step.
                waiting.forward.kept.clear()
        self._queue, self.labels_good, self.proxy.grad = PassQueue(), None, None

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
