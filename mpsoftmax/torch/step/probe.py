"""Finds out whether a backward pass is meant for a parameter that gets no gradient from it."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor


class Probe:
    """An empty `tensor` that depends on a parameter, for a call to take as an input.

    The call's backward pass sends its result here. Autograd goes on through the probe only if the
    parameter's gradient is wanted, which it is not in `grad(loss, x)`. Only then does the result
    join `arriving`, with the CUDA stream that computed it.
    """

    def __init__(self, parameter: Tensor, arriving: list[Any]) -> None:
        self._parameter, self._storage = parameter, parameter.untyped_storage()
        self._stream = _stream_of(parameter)
        self._sent: list[Any] = []
        self.tensor = torch.slice_copy(parameter, 0, 0, 0)
        node: Any = self.tensor.grad_fn
        node.register_prehook(partial(_pass_on, self._sent, arriving))
        # The node that would store the parameter's gradient. `torch.autograd.grad` skips it.
        self.accumulator = node.next_functions[0][0]

    def send(self, *result: Any) -> None:
        self._sent[:] = [(*result, self._stream)]

    def serves(self, parameter: Tensor) -> bool:
        """Whether a new probe would be the same. Autograd's nodes keep their first stream."""
        same = parameter is self._parameter and parameter.untyped_storage() is self._storage
        return same and _stream_of(parameter) == self._stream


def _stream_of(tensor: Tensor) -> torch.Stream | None:
    return torch.accelerator.current_stream(tensor.get_device()) if tensor.is_cuda else None


def _pass_on(sent: list[Any], arriving: list[Any], gradients: Any) -> None:
    arriving.append(sent.pop())
