"""One shard in Gluon: its parameters, and its gradient from the backward pass to the step."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np

from mpsoftmax.core.budget import MemoryBudget
from mpsoftmax.core.ops import Array, as_rows
from mpsoftmax.core.options import Options
from mpsoftmax.core.passes import BackwardPass, ForwardPass, Gradient, Pass
from mpsoftmax.core.queue import PassQueue
from mpsoftmax.core.shard import Shard, interleave
from mpsoftmax.engines.native import NativeEngine
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.ndarray_ops import NDArrayOps


class GradientState(Enum):
    STALE = auto()  # No backward pass has run since the last step.
    APPLIED = auto()  # The same, and that step did not store the gradient, so it is gone.
    FRESH = auto()
    INCOMPLETE = auto()  # A backward pass has added to a gradient that was gone.
    OUTDATED = auto()  # It is still to be made, from weights that have changed since.


class ShardHolder:
    """A shard in NDArrays. Without sampling, it stores its gradient as any Gluon parameter does.

    Otherwise the backward passes wait in `queue` until the trainer's step.
    """

    # Whether the parameters' arrays are NDArrays, which users and optimizers can work on.
    holds_ndarrays = True

    @staticmethod
    def device_for(shard: int, ctx: mx.Context) -> Any:
        return ctx

    @staticmethod
    def memory_pool(device: Any, options: Options) -> Hashable:
        """Shards in one pool share a budget. By default, CPU contexts share the host's memory."""
        return None if options.memory_budget is None and device.device_type != "gpu" else device

    @staticmethod
    def make_shard(device: Any, classes: range, options: Options, share: float) -> Shard:
        ops = NDArrayOps(device)
        budget = MemoryBudget(ops, options, len(classes), share)
        return Shard(ops, classes, NativeEngine(ops, budget), budget)

    def __init__(
        self, name: str, ctx: mx.Context, make_shard: Callable[[], Shard], options: Options
    ) -> None:
        self.name, self.ctx, self._make_shard = name, ctx, make_shard
        self.shard = self.new_shard()
        self.stores_gradient = self.holds_ndarrays and options.sample_rate == 1
        # The head adds a `ShardParameter` for "weight", and one for any "bias".
        self.parameters: dict[str, Any] = {}
        self.queue, self.state = PassQueue(), GradientState.STALE
        # For a stored gradient under sampling: the rows that it covers, or None for all.
        self._stored_rows: list[np.ndarray] | None = []
        # Whether it was we, and not autograd, who raised the arrays' `_fresh_grad` flag.
        self._raised_fresh_grad = False
        # The roles that the last step updated.
        self._stepped: set[str] = set()
        # Those that waiting passes hold in place of the weight, which an update must not work on.
        self._weight_copies: list[Array] = []

    def new_shard(self) -> Shard:
        shard = self._make_shard()
        shard.budget.copies_to_come = 2 if self.holds_ndarrays else 1
        return shard

    def join(self, parts: Sequence[Any]) -> Array:
        """NDArrays' rows as one of the engine's arrays, on this shard's device."""
        return mx.nd.concat(*map(self.shard.ops.fetch, parts), dim=0)

    def write(self, pairs: Sequence[tuple[Array, Any]]) -> None:
        """Copy each of the engine's arrays into an NDArray."""
        for array, out in pairs:
            array.copyto(out)

    def bound_shard(self) -> Shard:
        """The shard, pointed at the parameters' present arrays."""
        for role, parameter in self.parameters.items():
            setattr(self.shard, role, parameter.array)
        return self.shard

    def trainable(self) -> list[Any]:
        return [p for p in self.parameters.values() if p.grad_req != "null"]

    def has_gradient(self) -> bool:
        flags = (p.array._fresh_grad for p in self.trainable() if p._data is not None)
        # A stock trainer's step lowers only the flags.
        return bool(self.queue) or (self.holds_ndarrays and any(flags))

    def set_sampling(self, sampling: bool) -> None:
        self.stores_gradient = self.holds_ndarrays and not sampling
        self.reset_gradient()

    def reset_gradient(self) -> None:
        self.state, self._raised_fresh_grad = GradientState.STALE, False
        for parameter in self.parameters.values():
            if parameter._data is not None:
                parameter._init_grad()

    def new_gradient(self, parameter: Any) -> Any:
        return self.shard.ops.full(parameter.shape, 0)

    def store_deferred(self) -> Iterator[None]:
        """Store a gradient that was left for the trainer's step."""
        yield from ()

    def can_step_sgd(self) -> bool:
        """Whether `step_sgd` can apply the present gradient without storing it."""
        return False

    @property
    def _had_backward(self) -> bool:
        return self.state not in (GradientState.STALE, GradientState.APPLIED)

    @property
    def lost_gradient(self) -> bool:
        return self.state in (GradientState.APPLIED, GradientState.INCOMPLETE)

    def note_overwrite(self) -> None:
        """The whole gradient gets new values, so nothing of the earlier one is needed."""
        self.state = GradientState.FRESH if self._had_backward else GradientState.STALE

    def forget(self) -> None:
        """Drop the backward passes that wait here, and a gradient stored only on request."""
        self.queue.clear()
        self.note_overwrite()
        if not self.stores_gradient:
            self._stored_rows = []
            self.begin_call()
            for parameter in self.parameters.values():
                parameter._grad = None

    def before_write(self) -> None:
        """Finish a gradient that is still to be made from the present weights."""
        with mx.autograd.pause():
            interleave([self.store_deferred()])
        if self.queue:
            self._store_sampled()

    def copy_weights_for(self, forwards: Sequence[ForwardPass]) -> None:
        with mx.autograd.pause():
            for forward in forwards:
                if not any(forward.weight is copy for copy in self._weight_copies):
                    forward.weight = forward.weight.copy()
                    forward.bias = None if forward.bias is None else forward.bias.copy()
                    self._weight_copies.append(forward.weight)

    def check_gradient(self, roles: list[str]) -> None:
        """Raises if the gradient that a step is about to apply is not the dense model's."""
        self._refuse_direct_use()
        if self._stepped and self._stepped.isdisjoint(roles) and self.is_stale():
            raise ValueError(
                f"another trainer's step has used up the gradient of {self.name}: give the head's "
                "weight and bias to one trainer, and set their lr_mult and wd_mult"
            )
        if self.state is GradientState.INCOMPLETE:
            raise RuntimeError(
                f"the last step applied the gradient of {self.name} without storing it, so "
                "grad_req='add' cannot add to it: call zero_grad() after each step"
            )
        if self.state is GradientState.OUTDATED:
            raise RuntimeError(
                f"the weights of {self.name} were set after the backward pass, and engine='triton' "
                "makes the gradient from them in the step: set them after it, or use another engine"
            )

    def _refuse_direct_use(self) -> None:
        sampled = self.holds_ndarrays and not (self.stores_gradient or self._raised_fresh_grad)
        if sampled and any(p.array._fresh_grad for p in self.trainable()):
            self._flag_fresh(False)
            raise RuntimeError(
                f"a loss uses the weights of {self.name} directly, whose gradient a head with "
                "sample_rate does not store: use the optimizer's wd, or sample_rate=1"
            )

    def begin_call(self) -> None:
        """From here on, a raised flag means that autograd itself wrote to the gradient."""
        if self._raised_fresh_grad:
            self._flag_fresh(False)

    def _flag_fresh(self, value: bool) -> None:
        self._raised_fresh_grad = value
        for parameter in self.trainable():
            parameter.array._fresh_grad = value

    def receive(self, passes: list[Pass], add: bool) -> Iterator[None]:
        """Take new backward passes, which replace the gradient unless `add`."""
        self._refuse_direct_use()
        if not add:
            self.forget()
        for new in passes:
            self.queue.add(new)
        if not self._had_backward:
            self.state = GradientState.INCOMPLETE if self.lost_gradient else GradientState.FRESH
        if self.stores_gradient:
            # Another loss may have used the parameter directly.
            direct = [p.array._fresh_grad and not self._raised_fresh_grad for p in self.trainable()]
            if any(direct) and not add:
                for parameter, used in zip(self.trainable(), direct, strict=True):
                    if not used:
                        parameter._grad[0][:] = 0
            yield from self._store(add or any(direct))
            self._flag_fresh(True)

    def _store(self, add: bool) -> Iterator[None]:
        shard, queue, self.queue = self.bound_shard(), self.queue, PassQueue()
        # A frozen array's gradient is computed along with the other's, and dropped.
        arrays = {
            role: shard.ops.full(p.shape, 0) if p._grad is None else p._grad[0]
            for role, p in self.parameters.items()
        }
        yield from queue.store(shard, Gradient(arrays["weight"], arrays.get("bias")), add=add)

    def expose_gradient(self) -> None:
        """Store a sampled gradient at the shard's full size, because the user wants to see it."""
        self._store_sampled()

    def _store_sampled(self) -> None:
        for parameter in self.trainable():
            if parameter._grad is None:
                parameter._grad = [self.shard.ops.full(parameter.shape, 0)]
        if self.queue:
            rows, known = self.queue.sampled_rows(self.shard), self._stored_rows
            self._stored_rows = None if rows is None or known is None else known + rows
            with mx.autograd.pause():
                interleave([self._store(add=True)])
            self._flag_fresh(True)

    def gradient(self) -> tuple[Any, dict[str, Array]]:
        """The distinct rows to update, or None for all, and each trainable array's gradient."""
        ops, trainable = self.shard.ops, self.trainable()
        if not self.stores_gradient:
            if trainable[0]._grad is None and (lone := self._lone_sample_gradient()):
                return lone
            if trainable[0]._grad is None and self.queue.sampled_rows(self.shard):
                rows, gradient, first_places = self.queue.sampled_part(self.bound_shard())
                places = np.flatnonzero(first_places == np.arange(len(first_places)))
                parts = {p.role: getattr(gradient, p.role) for p in trainable}
                return rows[places], {role: ops.take(part, places) for role, part in parts.items()}
            self._store_sampled()
            if self._stored_rows:
                # From NumPy 2.3, `np.unique` hashes, which is far slower on these than sorting.
                rows = np.sort(np.concatenate(self._stored_rows))
                rows = rows[np.diff(rows, prepend=-1) > 0]
                return rows, {p.role: ops.take(as_rows(p._grad[0]), rows) for p in trainable}
        return None, {p.role: p._grad[0] for p in trainable}

    def _lone_sample_gradient(self) -> tuple[Any, dict[str, Array]] | None:
        """One sample's rows are distinct, so its gradient needs no sorting or adding up."""
        if len(self.queue) != 1 or not isinstance(backward := self.queue.passes()[0], BackwardPass):
            return None
        shard, forward = self.shard, backward.forward
        if forward.sample is None or forward.sample.in_use is not None:
            return None
        weight = shard.ops.empty((forward.blocks[-1].stop, forward.options.width))
        biases = [part.bias for _, part in shard.engine.weight_gradient([backward], weight)]
        parts = {
            "weight": weight,
            "bias": None if forward.bias is None else shard.ops.concat(biases),
        }
        return self._rows_of(forward.sample), {p.role: parts[p.role] for p in self.trainable()}

    def _rows_of(self, sample: Any) -> Any:
        return sample.rows

    def squared_norm(self, roles: list[str]) -> Any:
        """Of the gradient, as an NDArray of one element."""
        gradients = [part for role, part in self.gradient()[1].items() if role in roles]
        return mx.nd.add_n(*(squared_norm(part) for part in gradients))

    def squared_factors(self) -> Any:
        """For a gradient that is all in `queue`: one element, which is finite if that is."""
        return self.queue.norm_of_factors(self.shard.ops).square()

    def scale_gradient(self, factor: Any) -> None:
        if self.queue:
            self.queue.scale(self.join([factor]))
        for parameter in self.trainable():
            if parameter._grad is not None:
                parameter._grad[0] *= factor.as_in_context(self.ctx)

    def is_stale(self) -> bool:
        direct = self.stores_gradient and any(p.array._fresh_grad for p in self.trainable())
        return not (self._had_backward or direct)

    def end_step(self, roles: list[str]) -> None:
        """A stored gradient stays, as any Gluon parameter's does."""
        gone, self._stepped = bool(self.queue) or self.lost_gradient, set(roles)
        if self.queue:
            self.forget()
        self.state, self._weight_copies = GradientState.APPLIED if gone else GradientState.STALE, []
        if self.holds_ndarrays:
            self._flag_fresh(False)


def squared_norm(array: Any) -> Any:
    """(1,) float32, also for a float16 array."""
    return mx.nd.norm(array.astype("float32", copy=False)).square()
