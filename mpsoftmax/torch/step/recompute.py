"""The two things that change with each training call: its key, and a margin's running values."""

from __future__ import annotations

import ctypes
import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from mpsoftmax.core.matrix import SamplingState
from mpsoftmax.core.team import Team
from mpsoftmax.torch.step.graphs import capturing

# Odd, with well-mixed bits: the fraction of the golden ratio, as a signed integer.
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_tracker = ModuleTracker()


class DeviceSamplingState(SamplingState):
    """Counts on the device, so that each replay of a user's CUDA graph draws another sample."""

    # The host's copy of the count. None once a graph holds a call: replays leave no trace.
    _known: int | None = None

    def __init__(self, seed: int) -> None:
        self.seed, self._known = seed, 0
        self._calls = torch.zeros((), dtype=torch.int64, device="cpu")

    @property
    def calls(self) -> int:
        return int(self._calls)

    @calls.setter
    def calls(self, calls: int) -> None:
        self._calls.fill_(calls)
        self._known = None if self._known is None else calls

    def next_key_on(self, device: torch.device) -> Tensor | int:
        """The host computes the same key while it can, which saves three launches."""
        self._calls, offset = self._calls.to(device).add_(1), SamplingState(self.seed).next_key()
        if self._known is None or capturing(device):
            self._known = None
            return (self._calls * _STRIDE + offset) >> 8
        self._known += 1
        return ctypes.c_int64(self._known * _STRIDE + offset).value >> 8


def recomputing() -> bool:
    """A forward pass inside a backward pass is activation checkpointing's second run."""
    return _tracker.is_bw


@dataclass
class PastCall:
    result: Hashable  # what was asked of the head
    labels: Tensor
    first_columns: Tensor  # of its embeddings
    key: Tensor | int | None
    margin_state: Tensor | None  # after its update
    recomputed: bool = False


class RecentCalls:
    """Lets a recomputed call use the key and the running values of its first run.

    PyTorch does not say which call it is repeating, so that is told from the inputs.
    """

    def __init__(self) -> None:
        self._calls: deque[PastCall] = deque(maxlen=256)

    def add(
        self,
        result: Hashable,
        x: Tensor,
        labels: Tensor,
        key: Tensor | int | None,
        state: Tensor | None,
    ) -> None:
        columns, state = x.detach()[:, :2].clone(), None if state is None else state.clone()
        self._calls.append(PastCall(result, labels.detach(), columns, key, state))

    @torch.no_grad()
    def find(self, result: Hashable, x: Tensor, labels: Tensor, team: Team) -> PastCall:
        """The closest call on all ranks together; among equals, the last not yet recomputed."""
        calls, mine = list(self._calls), [math.inf] * len(self._calls)
        kinds = [(call.result, call.labels.shape, call.labels.device) for call in calls]
        places = [n for n, kind in enumerate(kinds) if kind == (result, labels.shape, x.device)]
        if places:
            others = torch.stack([calls[n].labels.flatten() for n in places]) != labels.flatten()
            gaps = torch.stack([calls[n].first_columns for n in places]) - x[:, :2]
            distances = gaps.float().abs().nan_to_num(0, 0).sum((1, 2))
            for n, distance in zip(places, distances.masked_fill(others.any(1), math.inf).tolist()):
                mine[n] = distance
        totals = [sum(parts) for parts in zip(*team.allgather(mine))]
        if min(totals, default=math.inf) == math.inf:
            raise ValueError(
                "activation checkpointing ran the head again with labels that none of its last "
                f"{self._calls.maxlen} training calls had: keep the head outside the checkpoint"
            )
        found = calls[min(range(len(calls)), key=lambda n: (totals[n], calls[n].recomputed, -n))]
        found.recomputed = True
        return found
