"""One array's worth of a shard: its parameters, its engine, and its gradient."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mpsoftmax.core.accumulation import Pass, sampled_gradient, sampled_rows, store_gradient
from mpsoftmax.core.gradient import Gradient
from mpsoftmax.core.ops import Array
from mpsoftmax.core.options import Options
from mpsoftmax.core.shard import Shard, in_turn
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.host_shard import HostShard
from mpsoftmax.gluon.ndarray_ops import NDArrayOps, is_gpu
from mpsoftmax.gluon.parameter import ShardParameter

if TYPE_CHECKING:
    from mpsoftmax.gluon.store import ShardStore


class Piece:
    """Without sampling, the native engine stores its gradient as any Gluon parameter does.

    Otherwise the backward passes wait here until the trainer's step uses them up.
    """

    parameter_type = ShardParameter

    @staticmethod
    def device_for(shard: int, ctx: mx.Context) -> Any:
        return ctx

    @staticmethod
    def memory_pool(device: Any, options: Options) -> Hashable:
        """Pieces in one pool share a budget. By default, CPU contexts share the host's memory."""
        return None if options.memory_budget is None and device.device_type != "gpu" else device

    @staticmethod
    def make_shard(device: Any, classes: range, options: Options, share: float) -> Shard:
        kind = Shard if is_gpu(device) else HostShard
        return kind(NDArrayOps(device), classes, options, share)

    def __init__(self, store: ShardStore, ctx: mx.Context, shard: Shard, name: str) -> None:
        self.store, self.ctx, self.shard = store, ctx, shard
        self.stores_gradient = shard.options.sample_rate == 1
        self.backwards: list[Pass] = []
        # Whether a backward pass has run since the last step.
        self.fresh = False
        # For a stored gradient under sampling: the rows that it covers, or None for all.
        self._stored_rows: list[np.ndarray] | None = []
        self._set_fresh_flag = False
        rows = len(shard.classes)
        shapes = {"weight": (rows, shard.options.width), "bias": (rows,)}
        self.parameters = {
            role: self.parameter_type(f"{name}_{role}", role, shape, self)
            for role, shape in shapes.items()
            if role == "weight" or shard.options.bias
        }
        shard.copies_to_come = 2

    def join(self, parts: Sequence[Any]) -> Array:
        """NDArrays' rows as one of the engine's arrays, on this piece's device."""
        return mx.nd.concat(*(part.as_in_context(self.ctx) for part in parts), dim=0)

    def write(self, pairs: Sequence[tuple[Array, Any]]) -> None:
        """Copy each of the engine's arrays into an NDArray."""
        for array, out in pairs:
            array.copyto(out)

    def bound_shard(self) -> Shard:
        for role, parameter in self.parameters.items():
            setattr(self.shard, role, parameter.array)
        return self.shard

    def trainable(self) -> list[ShardParameter]:
        return [p for p in self.parameters.values() if p.grad_req != "null"]

    def forget(self) -> None:
        """Drop the backward passes that wait here, and a gradient stored only on request."""
        self.backwards = []
        if not self.stores_gradient:
            self._stored_rows = []
            for parameter in self.parameters.values():
                parameter._grad = None

    def begin_call(self) -> None:
        """From here on, a raised flag means that autograd itself wrote to the gradient."""
        if self._set_fresh_flag:
            self._flag_fresh(False)

    def _flag_fresh(self, value: bool) -> None:
        self._set_fresh_flag = value
        for parameter in self.trainable():
            parameter.array._fresh_grad = value

    def receive(self, backwards: list[Pass], add: bool) -> Iterator[None]:
        """Take new backward passes, which replace the gradient unless `add`."""
        if not add:
            self.forget()
        self.backwards += backwards
        self.fresh = True
        if self.stores_gradient:
            # Another loss may have used the parameter directly.
            direct = [p.array._fresh_grad and not self._set_fresh_flag for p in self.trainable()]
            if any(direct) and not add:
                for parameter, used in zip(self.trainable(), direct, strict=True):
                    if not used:
                        parameter._grad[0][:] = 0
            yield from self._store(add or any(direct))
            self._flag_fresh(True)

    def _store(self, add: bool) -> Iterator[None]:
        shard, backwards, self.backwards = self.bound_shard(), self.backwards, []
        # A frozen array's gradient is computed along with the other's, and dropped.
        arrays = {
            role: shard.ops.full(p.shape, 0) if p._grad is None else p._grad[0]
            for role, p in self.parameters.items()
        }
        yield from store_gradient(
            shard, backwards, Gradient(arrays["weight"], arrays.get("bias")), add=add
        )

    def expose_gradient(self) -> None:
        """Store a sampled gradient at the shard's full size, because the user wants to see it."""
        for parameter in self.trainable():
            if parameter._grad is None:
                parameter._grad = [self.shard.ops.full(parameter.shape, 0)]
        if self.backwards:
            rows, known = sampled_rows(self.shard, self.backwards), self._stored_rows
            self._stored_rows = None if rows is None or known is None else known + rows
            with mx.autograd.pause():
                in_turn([self._store(add=True)])

    def gradient(self) -> tuple[np.ndarray | None, dict[str, Array]]:
        """The distinct rows to update, or None for all, and each trainable array's gradient."""
        ops, trainable = self.shard.ops, self.trainable()
        if not self.stores_gradient:
            if trainable[0]._grad is None and sampled_rows(self.shard, self.backwards):
                rows, first_places, gradient = sampled_gradient(self.bound_shard(), self.backwards)
                places = np.unique(first_places)
                parts = {p.role: getattr(gradient, p.role) for p in trainable}
                return rows[places], {role: ops.take(part, places) for role, part in parts.items()}
            self.expose_gradient()
            if self._stored_rows:
                rows = np.unique(np.concatenate(self._stored_rows))
                return rows, {p.role: ops.take(p._grad[0], rows) for p in trainable}
        return None, {p.role: p._grad[0] for p in trainable}

    def squared_norm(self, roles: list[str]) -> Any:
        """Of the gradient, as an NDArray of one element."""
        gradients = [part for role, part in self.gradient()[1].items() if role in roles]
        return mx.nd.add_n(*(squared_norm(part) for part in gradients))

    def scale_gradient(self, factor: Any) -> None:
        factor = factor.as_in_context(self.ctx)
        for backward in self.backwards:
            backward.upstream = backward.upstream * factor
        for parameter in self.trainable():
            if parameter._grad is not None:
                parameter._grad[0] *= factor

    def is_stale(self) -> bool:
        direct = self.stores_gradient and any(p.array._fresh_grad for p in self.trainable())
        return not (self.fresh or direct)

    def end_step(self) -> None:
        self.forget()
        self.fresh = False
        if self.stores_gradient:
            self._flag_fresh(False)


def squared_norm(array: Any) -> Any:
    """(1,) float32, also for a float16 array."""
    return mx.nd.norm(array.astype("float32", copy=False)).reshape((1,)) ** 2
