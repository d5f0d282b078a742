"""Applies the trainer's optimizer to the trunk, a bucket at a time where that changes nothing."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from mpsoftmax.gluon.adamw import AdamW
from mpsoftmax.gluon.buckets import Bucket, Joined
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.updater import leaves, map_leaves, update_array

# These treat all elements alike. A subclass may not.
_ELEMENTWISE = (mx.optimizer.SGD, mx.optimizer.Adam, AdamW)


class Step(NamedTuple):
    bucket: Bucket
    fresh: tuple[bool, ...]  # on each device


class ReplicaUpdater:
    """Gluon's `updaters`, one for each device, keep every parameter's state and count as ever.

    The states of a bucket's parameters are views of one vector.
    """

    def __init__(self, updaters: Sequence[Any], indices: Mapping[Any, int]) -> None:
        self._updaters, self._indices = updaters, indices
        self._optimizer = updaters[0].optimizer

    def settings(self, parameter: Any) -> Hashable:
        """What parameters must agree on to share an update."""
        return parameter.lr_mult, parameter.wd_mult, self._counts(parameter)

    def _counts(self, parameter: Any) -> tuple[int, ...]:
        index, start = self._indices[parameter], self._optimizer.begin_num_update
        return tuple(
            [c.get(index, start) for c in self._optimizer._all_index_update_counts.values()]
        )

    def states(self, parameter: Any) -> list[Any]:
        """Each device's."""
        index = self._indices[parameter]
        for updater, weight in zip(self._updaters, parameter.list_data(), strict=True):
            if index not in updater.states:
                updater.states[index] = self._optimizer.create_state_multi_precision(index, weight)
                updater.states_synced[index] = True
        return [updater.states[index] for updater in self._updaters]

    def knows(self, parameter: Any) -> bool:
        """Whether it has a state."""
        return any(self._indices[parameter] in updater.states for updater in self._updaters)

    def reset(self, parameter: Any) -> None:
        """In place, since a bucket's vector may hold the state."""
        if not self.knows(parameter):
            return
        for state, weight in zip(self.states(parameter), parameter.list_data(), strict=True):
            new = self._optimizer.create_state_multi_precision(self._indices[parameter], weight)
            for array, values in zip(leaves(state), leaves(new), strict=True):
                values.copyto(array)

    def update(self, steps: Sequence[Step]) -> None:
        optimizer, steps = self._optimizer, [step for step in steps if any(step.fresh)]
        # Or a thawed layer would get the last step's scheduled rate on the first device alone.
        counts = [max(self._counts(step.bucket.parameters[0])) + 1 for step in steps]
        optimizer.num_update = max(optimizer.num_update, *counts, 0)
        alone, joined = [], []
        for step in steps:
            if (
                type(optimizer) in _ELEMENTWISE
                and step.bucket.parameters[0]._grad_stype == "default"
            ):
                joined.append(step)
            else:
                alone += [(self._indices[p], p, step.fresh) for p in step.bucket.parameters]
        alone.sort(key=lambda slot: slot[0])
        for device, updater in enumerate(self._updaters):
            for bucket, fresh in joined:
                if fresh[device]:
                    self._update_bucket(bucket, device)
            if slots := [(i, p._grad[device], p._data[device]) for i, p, f in alone if f[device]]:
                updater(*zip(*slots, strict=True))

    def _update_bucket(self, bucket: Bucket, device: int) -> None:
        optimizer, values = self._optimizer, bucket.values[device]
        indices = [self._indices[parameter] for parameter in bucket.parameters]
        if not bucket.states:
            each_device = zip(*map(self.states, bucket.parameters), strict=True)
            bucket.states = [_join(s, indices, u) for s, u in zip(each_device, self._updaters)]
        weights, gradient = values.read(), bucket.gradients[device].read()
        optimizer._set_current_context(weights.context.device_id)
        update_array(optimizer, indices[0], weights, gradient, bucket.states[device])
        values.write(weights)
        counts = optimizer._index_update_count
        counts.update(dict.fromkeys(indices, counts[indices[0]]))


def _join(states: Sequence[Any], indices: Sequence[int], updater: Any) -> Any:
    """One state of vectors, whose views replace these parameters' states."""
    columns = [Joined(arrays) for arrays in zip(*map(leaves, states), strict=True)]
    views = [column.move_in() for column in columns]
    for place, index in enumerate(indices):
        updater.states[index] = _with_leaves(states[place], [of_all[place] for of_all in views])
    return _with_leaves(states[0], [column.read() for column in columns])


def _with_leaves(state: Any, arrays: Sequence[Any]) -> Any:
    remaining = iter(arrays)
    return map_leaves(lambda _: next(remaining), state)
