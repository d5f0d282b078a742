"""Updates each shard of a head where it lives, with the trainer's optimizer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mpsoftmax.core.ops import as_rows
from mpsoftmax.core.shard import interleave
from mpsoftmax.gluon import layerwise
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.holder import ShardHolder
from mpsoftmax.gluon.parameter import EngineParameter, ShardParameter

_LAYERWISE = {mx.optimizer.LAMB: layerwise.lamb, mx.optimizer.LARS: layerwise.lars}
_INEXACT = {
    mx.optimizer.Nadam: "it moves its momentum schedule once per array and device; use 'adam'",
    mx.optimizer.LBSGD: "its warm-up and norms follow each array alone; use 'lars' or 'sgd'",
}


def leaves(state: Any) -> list[Any]:
    """The arrays in an optimizer's state, which may be None or nested tuples."""
    if isinstance(state, list | tuple):
        return [leaf for part in state for leaf in leaves(part)]
    return [] if state is None else [state]


def map_leaves(function: Callable[[Any], Any], state: Any) -> Any:
    if isinstance(state, list | tuple):
        return type(state)(map_leaves(function, part) for part in state)
    return None if state is None else function(state)


def _check_optimizer(optimizer: Any, parameters: Sequence[ShardParameter]) -> None:
    kind, name = type(optimizer), type(optimizer).__name__
    for inexact, reason in _INEXACT.items():
        if isinstance(optimizer, inexact):
            raise ValueError(f"{name} would give other weights on each device count: {reason}")
    for parameter in parameters:
        if isinstance(parameter, EngineParameter) and kind is not mx.optimizer.SGD:
            raise ValueError(
                f"engine='triton' has no {name.lower()} optimizer ({name}): use 'sgd', or "
                "engine='native'"
            )
        if not issubclass(kind, tuple(_LAYERWISE)):
            continue
        if kind not in _LAYERWISE:
            raise ValueError(
                f"{name} is a subclass of LAMB or LARS, and would see one shard's norms"
            )
        if (rate := parameter.store.options.sample_rate) < 1:
            raise ValueError(
                f"{name} needs the whole matrix's gradient, which sample_rate={rate} does not "
                "give: use 'sgd', 'adam', 'adagrad' or 'ftrl'"
            )


def update_array(optimizer: Any, index: int, weight: Any, gradient: Any, state: Any) -> None:
    if type(optimizer) is not mx.optimizer.SGD:
        optimizer.update_multi_precision(index, weight, gradient, state)
        return
    # The stock method's operator is made for many small arrays, and takes twice as long on one.
    optimizer._update_count(index)
    velocity, master = state if isinstance(state, tuple) else (state, None)
    name = f"{'' if master is None else 'mp_'}sgd_{'' if velocity is None else 'mom_'}update"
    getattr(mx.nd, name)(
        weight, gradient, *leaves(state), out=weight, lr=optimizer._get_lr(index),
        wd=optimizer._get_wd(index), rescale_grad=optimizer.rescale_grad,
        clip_gradient=optimizer.clip_gradient or -1,
        **({} if velocity is None else {"momentum": optimizer.momentum}),
    )  # fmt: skip


class ShardUpdater:
    def __init__(self, optimizer: Any, parameters: list[ShardParameter], first_index: int) -> None:
        _check_optimizer(optimizer, parameters)
        self._optimizer = optimizer
        self.indices = {p: index for index, p in enumerate(parameters, first_index)}
        self.holders = list(dict.fromkeys(p.holder for p in parameters))
        self._states: dict[ShardParameter, Any] = {}
        optimizer.param_dict.update({index: p for p, index in self.indices.items()})
        if optimizer.idx2name:
            # LARS tells biases by these names. The user's numbering knows nothing of the shards.
            optimizer.idx2name = {index: p.name for index, p in optimizer.param_dict.items()}

    def parameters(self, holder: ShardHolder) -> list[ShardParameter]:
        """Those of `holder` that this trainer updates."""
        return [p for p in holder.trainable() if p in self.indices]

    def roles(self, holder: ShardHolder) -> list[str]:
        return [parameter.role for parameter in self.parameters(holder)]

    def squared_norm(self, holder: ShardHolder) -> Any:
        if type(self._optimizer) is not mx.optimizer.SGD:
            # The update will need the stored gradient anyway.
            interleave([holder.store_deferred()])
        return holder.squared_norm(self.roles(holder))

    def finite_checks(self, holders: Sequence[ShardHolder]) -> Iterator[tuple[ShardHolder, Any]]:
        """Numbers that are finite if the gradients are. One serves a head's unstored gradients."""
        covered = set()
        for holder in holders:
            if not self._fuses(holder):
                yield holder, self.squared_norm(holder)
            elif (store := holder.parameters["weight"].store) not in covered:
                covered.add(store)
                yield holder, holder.squared_factors()

    def _fuses(self, holder: ShardHolder) -> bool:
        """Whether the update will apply this gradient without storing it."""
        return type(self._optimizer) is mx.optimizer.SGD and holder.can_step_sgd()

    def state(self, parameter: ShardParameter) -> Any:
        if parameter not in self._states:
            if not isinstance(parameter, EngineParameter):
                state = self._optimizer.create_state(self.indices[parameter], parameter.array)
            elif self._optimizer.momentum:
                state = parameter.holder.shard.ops.full(parameter.shape, 0)
            else:
                state = None
            self._states[parameter] = state
        return self._states[parameter]

    def knows(self, parameter: ShardParameter) -> bool:
        """Whether it has a state."""
        return parameter in self._states

    def reset(self, parameter: ShardParameter) -> None:
        self._states.pop(parameter, None)

    def update(self, holders: Sequence[ShardHolder]) -> None:
        rule = _LAYERWISE.get(type(self._optimizer))
        if rule is None:
            for holder in holders:
                self._update_holder(holder)
            return
        # The head's sample_rate may have been assigned since.
        _check_optimizer(self._optimizer, list(self.indices))
        arrays = defaultdict(list)
        for holder in holders:
            gradients = holder.gradient()[1]
            for p in self.parameters(holder):
                slot = layerwise.Slot(self.indices[p], p.array, gradients[p.role], self.state(p))
                arrays[p.store, p.role].append(slot)
        for (store, _), slots in arrays.items():
            rule(self._optimizer, slots, store.processes.named("the head's update"))

    def _update_holder(self, holder: Any) -> None:
        optimizer, parameters = self._optimizer, self.parameters(holder)
        optimizer._set_current_context(holder.ctx.device_id)
        if self._fuses(holder):
            holder.step_sgd(
                optimizer, {p.role: (self.indices[p], self.state(p)) for p in parameters}
            )
            return
        (rows, gradients), ops = holder.gradient(), holder.shard.ops
        for parameter in parameters:
            whole = (parameter.array, self.state(parameter))
            whole = whole if rows is None else map_leaves(as_rows, whole)
            weight, state = (
                whole if rows is None else map_leaves(lambda a: ops.take(a, rows), whole)
            )
            update_array(
                optimizer, self.indices[parameter], weight, gradients[parameter.role], state
            )
            if rows is not None:
                for array, part in zip(leaves(whole), leaves((weight, state)), strict=True):
                    ops.put(array, rows, part)
