"""Finds where a step first met a NaN or an infinity, and undoes what its passes changed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.holder import squared_norm
from mpsoftmax.gluon.processes import Processes

# A loaded symbol's statistics can be told from its frozen weights only by name.
_STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_var")


class Stage(IntEnum):
    """In the order in which a NaN spreads."""

    EMBEDDINGS = 0
    LOSS = 1
    HEAD_GRADIENT = 2
    TRUNK_GRADIENT = 3
    STATISTICS = 4


class Square(NamedTuple):
    """The squared norm of something that a step computed."""

    stage: Stage
    name: str
    value: Any  # (1,) float32


def first_nonfinite(squares: Sequence[Square], processes: Processes) -> str | None:
    """The name of the earliest one that is not finite in any process. It waits once."""
    found = []
    if squares:
        ctx = squares[0].value.context
        values = mx.nd.concat(*(square.value.as_in_context(ctx) for square in squares), dim=0)
        found = [squares[place] for place in np.flatnonzero(~np.isfinite(values.asnumpy()))]
    mine = None
    if found:
        stage, name, _ = min(found, key=lambda square: square.stage)
        # The trunk's gradients are already sums over the processes.
        local = processes.size > 1 and stage != Stage.TRUNK_GRADIENT
        mine = (stage, processes.rank, f"{name} of rank {processes.rank}" if local else name)
    everyone = [finding for finding in processes.allgather(mine) if finding]
    return min(everyone)[2] if everyone else None


class StepMonitor:
    """What a step's forward passes computed, and the running statistics from before them."""

    def __init__(self, replicated: Sequence[Any]) -> None:
        self._squares: list[Square] = []
        self._before: dict[Any, list[Any]] = {}
        for parameter in replicated:
            if not parameter._differentiable or parameter.name.endswith(_STATISTICS):
                # Every forward pass calls `data` first. A copy taken any earlier, as at the last
                # step, would undo a checkpoint that was loaded since.
                parameter.data = partial(self._data, parameter, parameter.data)

    def _data(self, parameter: Any, data: Callable[[Any], Any], ctx: Any = None) -> Any:
        array = data(ctx)
        if mx.autograd.is_training():
            self.remember(parameter)
        return array

    def remember(self, parameter: Any) -> None:
        if parameter not in self._before:
            with mx.autograd.pause():
                self._before[parameter] = [array * 1 for array in parameter._data]

    def note_call(self, embeddings: Sequence[Any], losses: Sequence[Any]) -> None:
        for x, loss in zip(embeddings, losses, strict=True):
            self._squares += [
                Square(Stage.EMBEDDINGS, f"the embeddings on {x.context}", squared_norm(x)),
                Square(Stage.LOSS, f"the loss on {x.context}", squared_norm(loss)),
            ]

    def squares(self) -> list[Square]:
        """The calls', and the statistics': a variance can overflow while the loss stays finite."""
        squares = list(self._squares)
        for arrays in zip(*(p._data for p in self._before if p.name.endswith(_STATISTICS))):
            flat = [array.astype("float32", copy=False).reshape(-1) for array in arrays]
            joined = mx.nd.concat(*flat, dim=0)
            name = f"the running statistics on {joined.context}"
            squares.append(Square(Stage.STATISTICS, name, squared_norm(joined)))
        return squares

    def end_step(self, *, undo: bool) -> None:
        if undo:
            for parameter, copies in self._before.items():
                for array, copy in zip(parameter._data, copies, strict=True):
                    array[:] = copy
        self._squares, self._before = [], {}
