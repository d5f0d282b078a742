"""Finds where a step first met a NaN or an infinity, and undoes what its passes changed."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from mpsoftmax.gluon.buckets import Bucket, Buckets
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.holder import squared_norm
from mpsoftmax.gluon.ndarray_ops import is_gpu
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


class Squares(NamedTuple):
    """The squared norms of things that a step computed."""

    stage: Stage
    names: Sequence[str]
    values: Any  # a float32 for each name
    # Within a stage, the lowest is blamed.
    order: Sequence[int] | None = None


def first_nonfinite(
    squares: Sequence[Squares], values: Sequence[np.ndarray], processes: Processes
) -> str | None:
    """The name of the earliest one that is not finite in any process, given their host copies."""
    found = [
        (stage, order[place] if order else 0, number, names[place])
        for number, ((stage, names, _, order), host) in enumerate(zip(squares, values, strict=True))
        for place in np.flatnonzero(~np.isfinite(host))[: None if order else 1]
    ]
    mine = None
    if found:
        stage, *_, name = min(found)
        # The trunk's gradients are already sums over the processes.
        local = processes.size > 1 and stage != Stage.TRUNK_GRADIENT
        mine = (stage, processes.rank, f"{name} of rank {processes.rank}" if local else name)
    everyone = [finding for finding in processes.allgather(mine) if finding]
    return min(everyone)[2] if everyone else None


def send_to_host(arrays: Sequence[Any]) -> Callable[[], list[np.ndarray]]:
    """Queue one copy of these float32 vectors. The result waits for it."""
    if not arrays:
        return list
    ctx, ends = arrays[0].context, np.cumsum([len(array) for array in arrays])
    joined = mx.nd.concat(*(array.as_in_context(ctx) for array in arrays), dim=0)
    on_host = joined.as_in_context(mx.cpu()) if is_gpu(ctx) else joined
    return lambda: np.split(on_host.asnumpy(), ends[:-1])


class _WatchedData:
    """Stands for a parameter's `data`, which every forward pass calls first.

    A copy taken any earlier, as at the last step, would undo a checkpoint that was loaded since.
    """

    def __init__(self, parameter: Any) -> None:
        self._parameter = parameter
        # A trainer that has been replaced takes its monitor with it.
        self._monitors: list[weakref.ref[StepMonitor]] = []

    def add(self, monitor: StepMonitor) -> None:
        self._monitors = [*(ref for ref in self._monitors if ref()), weakref.ref(monitor)]

    def __call__(self, ctx: Any = None) -> Any:
        array = type(self._parameter).data(self._parameter, ctx)
        for ref in self._monitors:
            monitor = ref()
            if monitor and self._parameter not in monitor.remembered and mx.autograd.is_training():
                monitor.remember_statistics()
        return array

    def __reduce__(self) -> Any:
        """No monitor watches a copy."""
        return _WatchedData, (self._parameter,)


class StepMonitor:
    """What a step's forward passes computed, and the running statistics from before them."""

    def __init__(self, replicated: Sequence[Any], resident: bool) -> None:
        self._watched = [p for p in replicated if not p._differentiable or _is_statistic(p)]
        self._buckets = Buckets(_is_statistic, resident)
        self._begin_step()
        for parameter in self._watched:
            if not isinstance(parameter.data, _WatchedData):
                parameter.data = _WatchedData(parameter)
            parameter.data.add(self)

    def _begin_step(self) -> None:
        self._squares: list[Squares] = []
        self.remembered: set[Any] = set()
        self._before: list[tuple[Bucket, list[Any]]] = []
        self._margins: dict[Any, Any] = {}

    def buckets(self) -> list[Bucket]:
        """Of those not yet remembered. One with a deferred shape joins when a pass finds it."""
        waiting = [p for p in self._watched if p._data is not None and p not in self.remembered]
        return self._buckets.of(waiting)

    def remember_statistics(self) -> None:
        with mx.autograd.pause():
            for bucket in self.buckets():
                self._before.append((bucket, [joined.copy() for joined in bucket.values]))
                self.remembered.update(bucket.parameters)

    def remember_margin(self, parameter: Any) -> None:
        if parameter not in self._margins:
            self._margins[parameter] = parameter.array * 1

    def note_call(self, parts: Sequence[Any], embeddings: Any, losses: Any) -> None:
        """`embeddings` and `losses` have the rows of all the `parts`."""
        for stage, name, rows in (
            (Stage.EMBEDDINGS, "the embeddings", embeddings),
            (Stage.LOSS, "the loss", losses),
        ):
            names = [each for x in parts for each in [f"{name} on {x.context}"] * len(x)]
            squares = rows.square()
            self._squares.append(
                Squares(stage, names, squares.sum(1) if rows.ndim > 1 else squares)
            )

    def squares(self) -> list[Squares]:
        """The calls', and the statistics': a variance can overflow while the loss stays finite."""
        squares = list(self._squares)
        for bucket, _ in self._before:
            for joined in bucket.values if _is_statistic(bucket.parameters[0]) else ():
                name = f"the running statistics on {joined.arrays[0].context}"
                squares.append(Squares(Stage.STATISTICS, [name], squared_norm(joined.read())))
        return squares

    def end_step(self, *, undo: bool) -> None:
        if undo:
            for bucket, copies in self._before:
                for joined, copy in zip(bucket.values, copies, strict=True):
                    joined.write(copy)
            for parameter, copy in self._margins.items():
                parameter.array[:] = copy
        self._begin_step()


def _is_statistic(parameter: Any) -> bool:
    return bool(parameter.name.endswith(_STATISTICS))
