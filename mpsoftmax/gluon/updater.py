"""Updates each piece of a head where it lives, with the trainer's optimizer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.parameter import EngineParameter, ShardParameter
from mpsoftmax.gluon.piece import Piece

# These scale the update by norms of a whole array, which a piece does not have.
_LAYERWISE = (mx.optimizer.LAMB, mx.optimizer.LARS, mx.optimizer.LBSGD)


def leaves(state: Any) -> list[Any]:
    """The arrays in an optimizer's state, which may be None or nested tuples."""
    if isinstance(state, list | tuple):
        return [leaf for part in state for leaf in leaves(part)]
    return [] if state is None else [state]


def _map_leaves(function: Callable[[Any], Any], state: Any) -> Any:
    if isinstance(state, list | tuple):
        return type(state)(_map_leaves(function, part) for part in state)
    return None if state is None else function(state)


class ShardUpdater:
    def __init__(self, optimizer: Any, parameters: list[ShardParameter], first_index: int) -> None:
        self._optimizer = optimizer
        self.indices = {p: index for index, p in enumerate(parameters, first_index)}
        self.pieces = list(dict.fromkeys(p.piece for p in parameters))
        self._states: dict[ShardParameter, Any] = {}
        optimizer.param_dict.update({index: p for p, index in self.indices.items()})
        name = type(optimizer).__name__
        if parameters and isinstance(optimizer, _LAYERWISE):
            raise ValueError(f"the {name} optimizer cannot update a sharded head")
        on_engine = any(isinstance(p, EngineParameter) for p in parameters)
        if on_engine and type(optimizer) is not mx.optimizer.SGD:
            raise ValueError(
                f"engine='triton' has no {name.lower()} optimizer ({name}): use 'sgd', or engine='native'"
            )

    def parameters(self, piece: Piece) -> list[ShardParameter]:
        """Those of `piece` that this trainer updates."""
        return [p for p in piece.trainable() if p in self.indices]

    def state(self, parameter: ShardParameter) -> Any:
        if parameter not in self._states:
            if not isinstance(parameter, EngineParameter):
                state = self._optimizer.create_state(self.indices[parameter], parameter.array)
            elif self._optimizer.momentum:
                state = parameter.piece.shard.ops.full(parameter.shape, 0)
            else:
                state = None
            self._states[parameter] = state
        return self._states[parameter]

    def update(self, piece: Any) -> None:
        optimizer, parameters = self._optimizer, self.parameters(piece)
        optimizer._set_current_context(piece.ctx.device_id)
        if isinstance(parameters[0], EngineParameter):
            piece.step_sgd(
                optimizer, {p.role: (self.indices[p], self.state(p)) for p in parameters}
            )
            return
        (rows, gradients), ops = piece.gradient(), piece.shard.ops
        for parameter in parameters:
            whole = (parameter.array, self.state(parameter))
            weight, state = (
                whole if rows is None else _map_leaves(lambda a: ops.take(a, rows), whole)
            )
            optimizer.update(self.indices[parameter], weight, gradients[parameter.role], state)
            if rows is not None:
                for array, part in zip(leaves(whole), leaves((weight, state)), strict=True):
                    ops.put(array, rows, part)
