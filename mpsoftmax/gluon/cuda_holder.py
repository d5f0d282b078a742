"""A shard on the CUDA engine, which can apply SGD without ever storing the gradient."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, cast

from mpsoftmax.core.budget import MemoryBudget
from mpsoftmax.core.options import Options
from mpsoftmax.core.passes import BackwardPass, Pass
from mpsoftmax.core.queue import PassQueue
from mpsoftmax.core.shard import Shard, interleave
from mpsoftmax.engines.cuda.engine import CudaEngine
from mpsoftmax.engines.cuda.gradient import SGDStep
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.holder import GradientState, ShardHolder
from mpsoftmax.gluon.ndarray_ops import NDArrayOps


class CudaHolder(ShardHolder):
    """The gradient's arrays exist as they do natively, but take no memory until they are written.

    A lone backward pass is deferred: it waits in `queue` for the trainer's step. Whatever else
    looks at the parameters first has it stored.
    """

    @staticmethod
    def make_shard(device: Any, classes: range, options: Options, share: float) -> Shard:
        ops = NDArrayOps(device)
        budget = MemoryBudget(ops, options, len(classes), share)
        return Shard(ops, classes, CudaEngine(ops, budget), budget)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._may_defer = True
        # The roles whose gradient arrays hold nothing.
        self._unwritten: set[str] = set()

    @property
    def _engine(self) -> CudaEngine:
        return cast(CudaEngine, self.shard.engine)

    def new_gradient(self, parameter: Any) -> Any:
        if parameter.grad_req == "add":
            self._unwritten.discard(parameter.role)
            return super().new_gradient(parameter)
        self._unwritten.add(parameter.role)
        return self.shard.ops.empty(parameter.shape)

    def _zero_unwritten(self) -> None:
        for parameter in self.trainable() if self.stores_gradient else ():
            if parameter.role in self._unwritten and not parameter.array._fresh_grad:
                with mx.autograd.pause():
                    parameter._grad[0][:] = 0
        self._unwritten.clear()

    def _lone_pass(self) -> BackwardPass | None:
        """The backward pass that is the whole gradient, if there is one."""
        if len(self.queue) != 1 or self._weight_copies:
            return None
        for parameter in self.trainable():
            # Another loss may have used the parameter directly.
            direct = parameter.array._fresh_grad
            if direct if self.stores_gradient else parameter._grad is not None:
                return None
        (only,) = self.queue.passes()
        return only if isinstance(only, BackwardPass) else None

    def receive(self, passes: list[Pass], add: bool) -> Iterator[None]:
        if self.stores_gradient and self._may_defer and not (add or self._raised_fresh_grad):
            self.forget()
            self.queue, self.state = PassQueue(passes), GradientState.FRESH
            return iter(())
        self._zero_unwritten()
        return super().receive(passes, add)

    def store_deferred(self) -> Iterator[None]:
        if self.stores_gradient and self.queue:
            self._zero_unwritten()
            yield from super().receive(self.queue.passes(), add=False)

    def expose_gradient(self) -> None:
        self._may_defer = False
        self._zero_unwritten()
        super().expose_gradient()

    def gradient(self) -> tuple[Any, dict[str, Any]]:
        interleave([self.store_deferred()])
        self._zero_unwritten()
        return super().gradient()

    def _rows_of(self, sample: Any) -> Any:
        return sample.device_rows

    def squared_norm(self, roles: list[str]) -> Any:
        if (backward := self._lone_pass()) is None:
            return super().squared_norm(roles)
        return self._engine.squared_norm(backward, roles)

    def scale_gradient(self, factor: Any) -> None:
        if self._lone_pass() is None:
            super().scale_gradient(factor)
        else:
            self.queue.scale(self.join([factor]))

    def can_step_sgd(self) -> bool:
        return self._lone_pass() is not None

    def step_sgd(self, optimizer: Any, slots: dict[str, tuple[int, Any]]) -> None:
        steps, limit = {}, max(optimizer.clip_gradient or 0, 0) or math.inf
        for role, (index, velocity) in slots.items():
            optimizer._update_count(index)
            rates = (optimizer._get_lr(index), optimizer.momentum, optimizer._get_wd(index))
            steps[role] = SGDStep(velocity, *rates, optimizer.rescale_grad, limit)
        (backward,) = self.queue.passes()
        assert isinstance(backward, BackwardPass)
        self._engine.update([backward], steps.get("weight"), steps.get("bias"))

    def end_step(self, roles: list[str]) -> None:
        deferred = self.stores_gradient and bool(self.queue)
        super().end_step(roles)
        if deferred:
            self._unwritten = set(self.parameters)
