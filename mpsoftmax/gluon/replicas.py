"""The parameters of which every device of every process holds a copy."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from mpsoftmax.core.partition import as_slice, consecutive
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.processes import Processes

# 32 MiB: few enough messages that latency does not count, and enough to overlap with the copies.
BUCKET_ELEMENTS = 2**23


class Replicas:
    """The kvstore sums their gradients within a process, and this class across processes."""

    def __init__(self, parameters: Sequence[Any], processes: Processes) -> None:
        self._parameters, self._processes = parameters, processes.during("allreduce_grads")
        if processes.size > 1:
            _broadcast_all(parameters, processes)

    def _trainable(self) -> list[Any]:
        return [p for p in self._parameters if p.grad_req != "null"]

    def fresh(self) -> list[Any]:
        """Those that a backward pass has reached since the last step."""
        return [p for p in self._trainable() if any(a._fresh_grad for a in p.list_data())]

    def stale(self) -> list[str]:
        """The copies that none has reached."""
        copies = ((p.name, array) for p in self._trainable() for array in p.list_data())
        return [f"{name} on {array.context}" for name, array in copies if not array._fresh_grad]

    def fill_in_for(self, idle: Collection[mx.Context]) -> None:
        """A device that had no rows adds nothing to the gradients, and takes the others' step."""
        if not idle and self._processes.size == 1:
            return
        fresh = set(self.fresh())
        everyone = self._processes.allgather([p in fresh for p in self._parameters])
        for parameter, *reached in zip(self._parameters, *everyone, strict=True):
            for array in parameter.list_data() if any(reached) else ():
                if array.context in idle and not array._fresh_grad:
                    if parameter.grad_req == "write":
                        parameter.grad(array.context)[:] = 0
                    array._fresh_grad = True

    def sum_over_processes(self) -> None:
        if self._processes.size > 1:
            sizes = [p.list_grad()[0].size for p in self._trainable()]
            self._processes.require_same({"the sizes of the trunk's gradients": sizes})
            _sum_gradients([p.list_grad() for p in self._trainable()], self._processes)

    def scale_gradients(self, factor: Any) -> None:
        gradients = [gradient for p in self.fresh() for gradient in p.list_grad()]
        factors = {ctx: factor.as_in_context(ctx) for ctx in {g.context for g in gradients}}
        for gradient in gradients:
            if gradient.dtype == np.float16:
                # The factor itself may be too small for float16.
                gradient[:] = (gradient.astype("float32") * factors[gradient.context]).astype("f2")
            else:
                gradient *= factors[gradient.context].astype(gradient.dtype, copy=False)

    def update(self, updaters: Sequence[Any]) -> None:
        """Step the fresh copies, with an updater for each device."""
        slots = [
            (index, p.list_grad(), p.list_data())
            for index, p in enumerate(self._parameters)
            if p.grad_req != "null"
        ]
        for device, updater in enumerate(updaters):
            if fresh := [(i, g[device], w[device]) for i, g, w in slots if w[device]._fresh_grad]:
                updater(*zip(*fresh, strict=True))

    def end_step(self) -> None:
        for parameter in self._trainable():
            for array in parameter.list_data():
                array._fresh_grad = False


def _broadcast_all(parameters: Sequence[Any], processes: Processes) -> None:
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
        _broadcast(parameter, processes.during("the trunk's first forward pass"))


def _broadcast(parameter: Any, processes: Processes) -> None:
    values = processes.allgather(None if processes.rank else parameter._data[0].asnumpy())[0]
    if processes.rank:
        with mx.autograd.pause():
            parameter.set_data(mx.nd.array(values, dtype=values.dtype))


def _sum_gradients(gradients: Sequence[Sequence[Any]], processes: Processes) -> None:
    """Sum over the processes, in float32. Each parameter's copies are equal within a process."""
    from mpi4py import MPI

    # The last layers' gradients are ready first. Every copy to the host is queued before any wait.
    buckets = list(_buckets(gradients[::-1]))
    staged = [_flattened([copies[0] for copies in bucket]) for bucket in buckets]
    for bucket, flat in zip(buckets, staged, strict=True):
        summed = flat.asnumpy()
        processes.comm.Allreduce(MPI.IN_PLACE, summed)
        flat[:] = summed
        for on_one_device in zip(*bucket, strict=True):
            _unflatten(flat.as_in_context(on_one_device[0].context), on_one_device)


def _buckets(gradients: Sequence[Sequence[Any]]) -> Iterator[list[Sequence[Any]]]:
    bucket: list[Sequence[Any]] = []
    held = 0
    for copies in gradients:
        if bucket and held + copies[0].size > BUCKET_ELEMENTS:
            yield bucket
            bucket, held = [], 0
        bucket.append(copies)
        held += copies[0].size
    if bucket:
        yield bucket


def _flattened(arrays: Sequence[Any]) -> Any:
    parts = [mx.nd.reshape(array, (-1,)).astype("float32", copy=False) for array in arrays]
    return mx.nd.concat(*parts, dim=0).as_in_context(mx.cpu())


def _unflatten(flat: Any, arrays: Sequence[Any]) -> None:
    for array, places in zip(arrays, consecutive(a.size for a in arrays), strict=True):
        flat[as_slice(places)].reshape(array.shape).astype(array.dtype, copy=False).copyto(array)
