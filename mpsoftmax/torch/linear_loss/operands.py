"""The caller's arrays in the form that the engines need, which they usually have already."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.nn import functional

from mpsoftmax.torch.linear_loss.records import Inputs, Results, Settings

# The kernels need rows of a multiple of this many elements, at a multiple of this many bytes.
ALIGNMENT = 16


@contextmanager
def computing_on(tensor: Tensor) -> Iterator[None]:
    """Without autocast. Triton launches on the current device, wherever the tensors are."""
    device = torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()
    with device, torch.autocast(tensor.device.type, enabled=False):
        yield


def gradient_dtype(weight: Tensor) -> torch.dtype:
    """A float16 gradient could underflow while it still lacks a term, or the loss scale."""
    return torch.bfloat16 if weight.dtype == torch.bfloat16 else torch.float32


def as_operands(inputs: Inputs, settings: Settings) -> Inputs:
    x, weight = (_aligned(array.to(settings.dtype)) for array in (inputs.x, inputs.weight))
    bias = None if inputs.bias is None else inputs.bias.float().contiguous()
    if bias is not None and settings.softcap is not None:
        # The engines take minus infinity for an absent class, which they do not cap.
        bias = bias.clamp(min=-1e30)
    if len(weight) == 0:
        # A rank with no class still takes part in the exchanges.
        weight = weight.new_zeros((1, weight.shape[1]))
        bias = torch.full((1,), -math.inf, dtype=torch.float32, device=x.device)
    return inputs._replace(x=x, weight=weight, bias=bias)


def _aligned(matrix: Tensor) -> Tensor:
    if missing := -matrix.shape[1] % ALIGNMENT:
        matrix = functional.pad(matrix, (0, missing))
    if matrix.stride() == (matrix.shape[1], 1) and matrix.data_ptr() % ALIGNMENT == 0:
        return matrix
    return matrix.clone(memory_format=torch.contiguous_format)


def without_padding(out: Results, inputs: Inputs) -> Results:
    """The results for `inputs`, from those for their operands."""
    gradients = [
        None if gradient is None else gradient[tuple(map(slice, shape))].contiguous()
        for gradient, shape in zip(out[1:], Results.shapes(inputs)[1:])
    ]
    return Results(out.losses, *gradients)
