"""The parameters of which every device of every process holds a copy."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import Any

from mpsoftmax.gluon import across_processes
from mpsoftmax.gluon.buckets import Bucket, Buckets
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.fixed_scales import FixedScales
from mpsoftmax.gluon.nonfinite import Squares, Stage
from mpsoftmax.gluon.processes import Processes
from mpsoftmax.gluon.replica_updater import ReplicaUpdater, Step


class Replicas:
    """Sums, scales and applies their gradients, with a few operators for each bucket.

    `resident` is for a trunk that runs outside autograd, and whose backward pass writes every
    gradient; see also `Buckets`.
    """

    def __init__(
        self, parameters: Sequence[Any], updaters: Sequence[Any], processes: Processes,
        *, compressed: bool, resident: bool,
    ) -> None:  # fmt: skip
        self._indices = {parameter: index for index, parameter in enumerate(parameters)}
        self.updater = ReplicaUpdater(updaters, self._indices)
        self._devices = len(updaters)
        self._processes = processes.named("allreduce_grads")
        self._compressed, self._resident = compressed, resident
        self._buckets = Buckets(self._kind, resident)
        self._fixed_scales = FixedScales(() if resident else parameters)
        self._kvstore_keys: dict[Hashable, int] = {}
        if processes.size > 1:
            across_processes.broadcast_parameters(parameters, processes)

    def _kind(self, parameter: Any) -> Hashable:
        # Compression carries each key's error over to the next step, so keys must not change.
        return parameter if self._compressed else (parameter.lr_mult, parameter.wd_mult)

    def _trainable(self) -> list[Any]:
        return [p for p in self._indices if p.grad_req != "null"]

    def buckets(self) -> list[Bucket]:
        return self._buckets.of(self._trainable())

    def _is_fresh(self, parameter: Any) -> bool:
        """Whether a backward pass has reached any of its copies since the last step."""
        return self._resident or any(array._fresh_grad for array in parameter._data)

    def _fresh(self) -> list[Bucket]:
        return [part for b in self.buckets() for fresh, part in b.parts(self._is_fresh) if fresh]

    def fill_in_for(self, idle: Collection[mx.Context]) -> None:
        """A device that had no rows adds nothing to the gradients, and takes the others' step."""
        if self._resident or not any(self._processes.allgather(bool(idle))):
            return
        trainable = self._trainable()
        everyone = self._processes.allgather([self._is_fresh(p) for p in trainable])
        for parameter, *reached in zip(trainable, *everyone, strict=True):
            for array in parameter.list_data() if any(reached) else ():
                if array.context in idle and not array._fresh_grad:
                    if parameter.grad_req == "write":
                        parameter.grad(array.context)[:] = 0
                    array._fresh_grad = True

    def sum_gradients(self, kvstore: Any) -> None:
        """Within this process through the kvstore, and then across processes."""
        across = self._processes.size > 1
        if not (kvstore or across):
            return
        # The last layers' gradients are ready first.
        buckets = sorted(self.buckets(), key=self._first_index, reverse=True)
        if across:
            sizes = [[(self._indices[p], p.shape) for p in b.parameters] for b in buckets]
            self._processes.require_same({"the sizes of the trunk's gradients": sizes})
        vectors = [[joined.read() for joined in bucket.gradients] for bucket in buckets]
        seen: Counter[Hashable] = Counter()
        for bucket, copies in zip(buckets, vectors, strict=True) if kvstore else ():
            key = index = self._first_index(bucket)
            if len(bucket.parameters) > 1:
                seen[kind := (copies[0].size, copies[0].dtype)] += 1
                key = self._kvstore_key(kvstore, (kind, seen[kind]), copies)
            if bucket.parameters[0]._grad_stype == "default":
                kvstore.pushpull(key, copies, priority=-index)
            else:
                kvstore.push(key, copies, priority=-index)
                kvstore.pull(key, copies, priority=-index, ignore_sparse=False)
        if across:
            across_processes.sum_gradients(vectors, self._processes)
        for bucket, copies in zip(buckets, vectors, strict=True):
            for joined, vector in zip(bucket.gradients, copies, strict=True):
                joined.write(vector)

    def _first_index(self, bucket: Bucket) -> int:
        return self._indices[bucket.parameters[0]]

    def _kvstore_key(self, kvstore: Any, kind: Hashable, copies: list[Any]) -> int:
        """A kvstore never frees a key, so a later bucket of the same kind takes it over."""
        if kind not in self._kvstore_keys:
            key = self._kvstore_keys[kind] = len(self._indices) + len(self._kvstore_keys)
            kvstore.broadcast(key, copies[0], [vector.copy() for vector in copies])
        return self._kvstore_keys[kind]

    def squared_norms(self) -> list[Squares]:
        """Of the fresh gradients. A NaN spreads backwards, so the last layer is blamed first."""
        return [
            Squares(
                Stage.TRUNK_GRADIENT,
                [f"the gradient of {p.name}" for p in bucket.parameters],
                bucket.gradients[0].squared_norms(),
                [-self._indices[p] for p in bucket.parameters],
            )
            for bucket in self._fresh()
        ]

    def scale_gradients(self, factor: Any) -> None:
        factors: dict[int, Any] = {}
        for bucket in self._fresh():
            for device, joined in enumerate(bucket.gradients):
                if device not in factors:
                    factors[device] = factor.as_in_context(joined.arrays[0].context)
                joined.scale(factors[device])

    def steps(self) -> list[Step]:
        """Buckets whose parameters can take one update together."""

        def key(p: Any) -> Hashable:
            fresh = everywhere if self._resident else tuple([a._fresh_grad for a in p._data])
            return fresh, self.updater.settings(p)

        everywhere = (True,) * self._devices
        return [Step(part, k[0]) for bucket in self.buckets() for k, part in bucket.parts(key)]

    def first_stale(self, steps: Sequence[Step]) -> list[str]:
        """The first copy that no backward pass has reached, if there is one."""
        for bucket, fresh in sorted(steps, key=lambda step: self._first_index(step.bucket)):
            if not all(fresh):
                first = bucket.parameters[0]
                return [f"{first.name} on {first.list_ctx()[fresh.index(False)]}"]
        return []

    def end_step(self) -> None:
        for parameter in () if self._resident else self._trainable():
            for array in parameter._data:
                array._fresh_grad = False
        self._fixed_scales.refresh()
