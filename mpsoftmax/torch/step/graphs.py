"""CUDA graphs for heads whose kernels could take longer to launch than to run.

Collectives stay outside: each one ends a graph, and another begins after it.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
# Multiply-adds of one product, up to which a step is replayed. An H100 then needs about 9 ms,
# which is what a slow host needs to launch it.
LAUNCH_BOUND = 2**39
# Calls in a row with one signature before it is captured. Odd batches are not worth a graph.
_REPEATS = 3

_NUMBERS = (int, float, type(None))
_thread = threading.local()


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def outside_graphs(action: Callable[[], None]) -> None:
    """Do it now or, while a `Replay` is capturing, at this point of each replay."""
    recording = getattr(_thread, "recording", None)
    if recording is None:
        action()
    else:
        recording.end_graph()
        recording.actions.append(action)
        recording.begin_graph()


@cache
def _stream_and_pool(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.MemPool]:
    with torch.cuda.device(device):
        return torch.cuda.Stream(device), torch.cuda.MemPool()


@contextmanager
def capture_stream(device: torch.device, multiplies: bool = True) -> Iterator[None]:
    """The stream that all our graphs are captured on, since CUDA cannot capture the default one.

    Graphs share their stream's cuBLAS workspace, which PyTorch 2.12 and later free with any one
    of them. So a first product takes it from a pool that lasts, and that nothing else uses.
    """
    stream, pool = _stream_and_pool(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        if multiplies:
            with torch.cuda.use_mem_pool(pool):
                square = torch.empty((16, 16), dtype=torch.float32, device=device)
                # With a bias, a product goes through cuBLASLt, which may have its own workspace.
                torch.addmm(square[0], square, square @ square)
        yield


class Recording:
    """Graphs that share their memory, and the actions between them. They must run in order."""

    def __init__(self) -> None:
        self.actions: list[Callable[[], None]] = []
        self._pool = torch.cuda.graph_pool_handle()

    def begin_graph(self) -> torch.cuda.CUDAGraph:
        self._graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread goes on using CUDA meanwhile.
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")
        return self._graph

    def end_graph(self) -> None:
        self._graph.capture_end()
        self.actions.append(self._graph.replay)

    @contextmanager
    def capture(
        self, device: torch.device, multiplies: bool = True
    ) -> Iterator[torch.cuda.CUDAGraph]:
        """Begins the first graph, and ends the last."""
        # A graph cannot use the memory that the eager steps have left in the cache.
        torch.cuda.empty_cache()
        collecting = gc.isenabled()
        # Freeing another graph in the middle would spoil the capture.
        gc.disable()
        try:
            with capture_stream(device, multiplies):
                first = self.begin_graph()
                try:
                    yield first
                finally:
                    self.end_graph()
        finally:
            if collecting:
                gc.enable()


class Replay(Generic[T]):
    """Runs a function of tensors and numbers, as graphs once its signature has repeated.

    The signature must cover all else that the function depends on, such as the addresses of the
    tensors that it closes over. A graph's results are overwritten by its next replay.
    """

    def __init__(self, repeats: int = _REPEATS, multiplies: bool = True) -> None:
        self._repeats, self._multiplies = repeats, multiplies
        self._seen: tuple[object, int] = (None, 0)
        self._signature: Any = None
        self._actions: list[Callable[[], None]] = []
        self._inputs: list[Tensor | None] = []
        self._numbers: dict[int, float] = {}  # that the inputs hold, by place
        self.result: Any = None

    def input_for(self, signature: object) -> Tensor | None:
        """Where graphs of this signature read their first input. Filling it saves a copy."""
        return self._inputs[0] if self._signature and self._signature[0] == signature else None

    def __call__(
        self,
        signature: object,
        function: Callable[..., T],
        inputs: Sequence[Any],
        device: torch.device,
    ) -> T:
        """In a graph, the function gets the numbers as tensors too."""
        kinds: list[Any] = [type(a) if type(a) in _NUMBERS else (a.shape, a.dtype) for a in inputs]
        signature = (signature, *kinds)
        if signature != self._signature:
            self._seen = (signature, self._seen[1] + 1 if signature == self._seen[0] else 1)
            if self._seen[1] < self._repeats:
                return function(*inputs)
            self._capture(function, inputs, device)
            self._signature = signature
        self._seen = (None, 0)
        for place, (static, value) in enumerate(zip(self._inputs, inputs, strict=True)):
            if static is None or static is value:
                continue
            if type(value) not in _NUMBERS:
                static.copy_(value)
            elif value != self._numbers.get(place):
                static.fill_(value)
                self._numbers[place] = value
        for action in self._actions:
            action()
        return self.result

    def _capture(
        self, function: Callable[..., T], inputs: Sequence[Any], device: torch.device
    ) -> None:
        self._signature, self._actions, self._numbers, self.result = None, [], {}, None
        self._inputs = [_static(value, device) for value in inputs]
        recording = Recording()
        with recording.capture(device, self._multiplies):
            _thread.recording = recording
            try:
                self.result = function(*self._inputs)
            finally:
                _thread.recording = None
        self._actions = recording.actions


def _static(value: Tensor | float | None, device: torch.device) -> Tensor | None:
    if isinstance(value, Tensor):
        return torch.empty(value.shape, dtype=value.dtype, device=device)
    dtype = torch.int64 if isinstance(value, int) else torch.float32
    return None if value is None else torch.empty((), dtype=dtype, device=device)


def addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
