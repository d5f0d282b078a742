"""Checks of values that are on a GPU, made by the host without leaving the GPU idle."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable

import numpy as np
import torch
from torch import Tensor

# It raises ValueError if the values are bad.
Test = Callable[[np.ndarray], None]


def reading_waits(tensor: Tensor) -> bool:
    """Whether the host must wait for a GPU to see these values."""
    return tensor.is_cuda


def _kind(values: Tensor) -> Hashable:
    return values.shape, values.dtype, values.device


class DeviceCheck:
    """Starts copying the values to the host. Work that is queued afterwards does not delay it."""

    def __init__(self, values: Tensor, test: Test) -> None:
        self.kind = _kind(values)
        with torch.inference_mode(False):
            self._copy = torch.empty_like(values, device="cpu", pin_memory=values.is_cuda)
        self._values = self._copy.numpy()
        self._copied = torch.Event(values.device) if values.is_cuda else None
        self.start(values, test)

    def start(self, values: Tensor, test: Test) -> None:
        """Once finished, it can check other values of the same kind in the same memory."""
        self._test = test
        self._copy.copy_(values, non_blocking=True)
        if self._copied is not None:
            self._copied.record(torch.accelerator.current_stream(values.device))

    def finish(self) -> None:
        """Wait for the copy, and test it."""
        if self._copied is not None:
            self._copied.synchronize()
        self._test(self._values)


class _Alarm:
    """A flag that the device sets and the host reads without waiting. It works in a CUDA graph."""

    def __init__(self, evidence: Tensor, test: Test) -> None:
        with torch.inference_mode(False):
            self._evidence, self._test = evidence.new_zeros(evidence.shape), test
            self._set = evidence.new_zeros((), dtype=torch.bool)
            self._mirror = torch.zeros_like(self._set, device="cpu", pin_memory=evidence.is_cuda)
        self._seen = self._mirror.numpy()

    def set_unless(self, good: Tensor, evidence: Tensor) -> None:
        torch.where(self._set, self._evidence, evidence, out=self._evidence)
        self._mirror.copy_(self._set.logical_or_(~good), non_blocking=True)

    def finish(self) -> None:
        if self._seen:
            evidence = self._evidence.to("cpu", copy=True).numpy()
            self._set.zero_()
            self._mirror.zero_()
            self._test(evidence)


class LaterChecks:
    """Checks of values that make a step leave the head alone. A later call raises their errors."""

    def __init__(self) -> None:
        self._this_step: list[DeviceCheck] = []
        self._due: list[DeviceCheck] = []
        self._finished: list[DeviceCheck] = []
        self._alarms: dict[Hashable, _Alarm] = {}

    def add_to_step(self, values: Tensor, test: Test) -> None:
        """The first call after the step waits for the values, while the GPU does the update."""
        if self._finished and (check := self._finished.pop(0)).kind == _kind(values):
            check.start(values, test)
        else:
            check = DeviceCheck(values, test)
        self._this_step.append(check)

    def alarm_unless(self, good: Tensor, evidence: Tensor, test: Test) -> None:
        """The first call that finds the alarm set tests the evidence. None waits for it."""
        if (kind := _kind(evidence)) not in self._alarms:
            self._alarms[kind] = _Alarm(evidence, test)
        self._alarms[kind].set_unless(good, evidence)

    def end_step(self) -> None:
        self._due, self._this_step = self._due + self._this_step, []

    def raise_due(self) -> None:
        if due := self._due:
            self._due = []
            _finish(due, "the last step left the head unchanged")
            self._finished = due
        _finish(self._alarms.values(), "an earlier step went wrong")


def _finish(checks: Iterable[DeviceCheck | _Alarm], consequence: str) -> None:
    for check in checks:
        try:
            check.finish()
        except ValueError as error:
            raise ValueError(f"{consequence}: {error}") from None
