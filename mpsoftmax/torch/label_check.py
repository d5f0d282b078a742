"""The host's check of labels that are on a GPU."""

from __future__ import annotations

import torch
from torch import Tensor

from mpsoftmax.core.checks import Classes


class LabelCheck:
    """Starts copying the labels to the host. Work that is queued afterwards does not delay it."""

    def __init__(self, labels: Tensor, classes: Classes) -> None:
        self._labels, self._classes = labels.to("cpu", non_blocking=True, copy=True), classes
        self._copied: torch.cuda.Event | None = None
        if labels.is_cuda:
            self._copied = torch.cuda.current_stream(labels.device).record_event()

    def finish(self) -> None:
        """Wait for the copy, and raise for a bad label."""
        if self._copied is not None:
            self._copied.synchronize()
        self._classes.check(self._labels.numpy())
