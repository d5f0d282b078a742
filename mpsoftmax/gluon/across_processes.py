"""Keeps the copies of a trunk equal across the processes of an MPI communicator."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mpsoftmax.core.partition import as_slice, consecutive
from mpsoftmax.gluon.buckets import up_to_capacity
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.processes import Processes


def broadcast_parameters(parameters: Sequence[Any], processes: Processes) -> None:
    """Copy rank 0's values to all; for a deferred shape, as soon as a forward pass finds it."""
    processes.require_same({
        f"replicated parameter {number}": (p.shape, np.dtype(p.dtype).name, p.grad_req)
        for number, p in enumerate(parameters)
    })  # fmt: skip
    for parameter in parameters:
        if parameter._deferred_init:
            parameter._finish_deferred_init = partial(_finish_init, parameter, processes)
        else:
            _broadcast(parameter, processes)


def _finish_init(parameter: Any, processes: Processes) -> None:
    if parameter._deferred_init:
        type(parameter)._finish_deferred_init(parameter)
        _broadcast(parameter, processes.named("the trunk's first forward pass"))


def _broadcast(parameter: Any, processes: Processes) -> None:
    values = processes.allgather(None if processes.rank else parameter._data[0].asnumpy())[0]
    if processes.rank:
        with mx.autograd.pause():
            parameter.set_data(mx.nd.array(values, dtype=values.dtype))


def sum_gradients(gradients: Sequence[Sequence[Any]], processes: Processes) -> None:
    """Sum over the processes, in float32. Each gradient's copies are equal within a process."""
    from mpi4py import MPI

    # Every copy to the host is queued before any wait.
    buckets = list(up_to_capacity(gradients, lambda copies: 4 * copies[0].size))
    staged = [_flattened([copies[0] for copies in bucket]) for bucket in buckets]
    for bucket, flat in zip(buckets, staged, strict=True):
        summed = flat.asnumpy()
        processes.comm.Allreduce(MPI.IN_PLACE, summed)
        flat[:] = summed
        for on_one_device in zip(*bucket, strict=True):
            _unflatten(flat.as_in_context(on_one_device[0].context), on_one_device)


def _flattened(arrays: Sequence[Any]) -> Any:
    parts = [mx.nd.reshape(array, (-1,)).astype("float32", copy=False) for array in arrays]
    return mx.nd.concat(*parts, dim=0).as_in_context(mx.cpu())


def _unflatten(flat: Any, arrays: Sequence[Any]) -> None:
    for array, places in zip(arrays, consecutive(a.size for a in arrays), strict=True):
        flat[as_slice(places)].reshape(array.shape).astype(array.dtype, copy=False).copyto(array)
