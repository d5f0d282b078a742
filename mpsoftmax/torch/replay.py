"""CUDA graphs for heads so small that launching their kernels takes longer than running them."""

from __future__ import annotations

import gc
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
# Multiply-adds of one product, up to which a step is replayed: about 2 ms of an H100's time.
LAUNCH_BOUND = 2**37
# Calls in a row with one signature before it is captured. Odd batches are not worth a graph.
_REPEATS = 3


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Replay(Generic[T]):
    """Runs a function of tensors, as a graph once its signature has repeated.

    The signature must cover all else that the function depends on, such as the addresses of the
    tensors that it closes over. A graph's results are overwritten by its next replay.
    """

    def __init__(self) -> None:
        self._seen: tuple[Hashable, int] = (None, 0)
        self._signature: Hashable = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self.result: Any = None

    def __call__(
        self, signature: Hashable, function: Callable[..., T], inputs: Sequence[Tensor]
    ) -> T:
        signature = (signature, *((tensor.shape, tensor.dtype) for tensor in inputs))
        self._seen = (signature, self._seen[1] + 1 if signature == self._seen[0] else 1)
        if signature != self._signature:
            if self._seen[1] < _REPEATS:
                return function(*inputs)
            self._capture(function, inputs)
            self._signature = signature
        assert self._graph is not None
        for static, tensor in zip(self._inputs, inputs, strict=True):
            static.copy_(tensor)
        self._graph.replay()
        return self.result

    def _capture(self, function: Callable[..., T], inputs: Sequence[Tensor]) -> None:
        device = inputs[0].device
        self._signature = self._graph = self.result = None
        self._inputs = [torch.empty(t.shape, dtype=t.dtype, device=device) for t in inputs]
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        # Freeing another graph in the middle would spoil the capture.
        gc.disable()
        try:
            with torch.cuda.device(device), torch.cuda.stream(_capture_stream(device)):
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    self.result = function(*self._inputs)
                finally:
                    graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        self._graph = graph


def addresses(*tensors: Tensor | None) -> tuple[int, ...]:
    return tuple(0 if tensor is None else tensor.data_ptr() for tensor in tensors)
