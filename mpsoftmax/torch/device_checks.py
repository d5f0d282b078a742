"""Checks of values that are on a GPU, made by the host without leaving the GPU idle."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mpsoftmax.torch.replay import capturing

# It raises ValueError if the values are bad.
Test = Callable[[np.ndarray], None]


def reading_waits(tensor: Tensor) -> bool:
    """Whether the host must wait for a GPU to see these values."""
    return tensor.is_cuda


class DeviceCheck:
    """Starts copying the values to the host. Work that is queued afterwards does not delay it."""

    def __init__(self, values: Tensor, test: Test) -> None:
        self._values, self._test = values.to("cpu", non_blocking=True, copy=True), test
        self._copied: torch.cuda.Event | None = None
        if values.is_cuda:
            self._copied = torch.cuda.current_stream(values.device).record_event()

    def arrived(self) -> bool:
        return self._copied is None or self._copied.query()

    def finish(self) -> None:
        """Wait for the copy, and test it."""
        if self._copied is not None:
            self._copied.synchronize()
        self._test(self._values.numpy())


class LaterChecks:
    """Checks whose errors a later call of the head raises. A CUDA graph leaves none."""

    def __init__(self) -> None:
        self._this_step: list[DeviceCheck] = []
        self._due: list[tuple[str, DeviceCheck]] = []

    def add_to_step(self, values: Tensor, test: Test) -> None:
        """For values that, if bad, make the coming step leave the head alone."""
        if not capturing(values.device):
            self._this_step.append(DeviceCheck(values, test))

    def add(self, values: Tensor, test: Test) -> None:
        if not capturing(values.device):
            self._due.append(("an earlier call's loss was NaN", DeviceCheck(values, test)))

    def end_step(self) -> None:
        self._due += [("the last step left the head unchanged", c) for c in self._this_step]
        self._this_step = []

    def raise_due(self, *, wait: bool) -> None:
        """Waiting costs little, since the GPU still has the last step's update queued."""
        while self._due and (wait or self._due[0][1].arrived()):
            consequence, check = self._due.pop(0)
            try:
                check.finish()
            except ValueError as error:
                self._due = []
                raise ValueError(f"{consequence}: {error}") from None
