"""The jobs' `ShardedTrainer`, whose step has two halves with one wait for the devices between."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpsoftmax import ShardedTrainer
from mpsoftmax.gluon.nonfinite import Stage, first_nonfinite, send_to_host


class JobTrainer(ShardedTrainer):
    """The guard brings the gradients' norms to the host anyway, so clipping costs no operator."""

    def __init__(self, blocks: Sequence[Any], optimizer: Any, *, resident: bool) -> None:
        self._resident = resident
        self.norm = math.nan  # Of the last update's mean gradient, before it was clipped.
        super().__init__(blocks, optimizer, skip_nonfinite=True)
        assert self._monitor is not None
        self.remember_statistics = self._monitor.remember_statistics
        # Resident parameters get their new arrays here, before anything is bound to them.
        self._replicas.buckets()
        self._monitor.buckets()

    def begin_step(
        self,
        losses: Sequence[Any],
        rates: tuple[float, float],
        batch_size: float,
        max_norm: float | None,
        clip_head: bool,
    ) -> Callable[[], float]:
        """Queues the reduction and the norms. The result waits for them, and queues the update.

        It returns the sum of all processes' `losses`. `max_norm` is for the mean gradient,
        and `rates` are the trunk's and the head's.
        """
        self.allreduce_grads()
        # The head's norm costs a matrix product, and the guard can do without: its gradient is made
        # of the same factors as the loss and the trunk's gradient, so they would fail with it.
        squares = self._all_squares(self._measure_head() if clip_head else [])
        wait = send_to_host([*(s.values for s in squares), *(a.reshape(-1) for a in losses)])
        # The devices idle from the wait to the update, so all that can come before it does.
        steps, holders = self._replicas.steps(), self._trainable_holders()

        def finish() -> float:
            team, arrays = self._processes.named("the trainer's update"), wait()
            self.skipped = first_nonfinite(squares, arrays[: len(squares)], team)
            sums = dict.fromkeys(Stage, 0.0)
            for square, values in zip(squares, arrays):
                sums[square.stage] += _total([values])
            mine = (_total(arrays[len(squares) :]), sums[Stage.HEAD_GRADIENT])
            loss, of_head = map(sum, zip(*team.allgather(mine)))
            if self.skipped is None:
                norm = math.sqrt(sums[Stage.TRUNK_GRADIENT] + of_head)
                self.norm = norm / batch_size
                factor = 1 if max_norm is None else min(max_norm * batch_size / (norm + 1e-8), 1)
                self._optimizer.rescale_grad = factor / batch_size
                self.set_learning_rate(rates[0])
                self._replicas.updater.update(steps)
                self._optimizer.rescale_grad = (factor if clip_head else 1) / batch_size
                self.set_learning_rate(rates[1])
                self._shards.update(holders)
            self._end_step(holders)
            return float(loss)

        return finish


def _total(arrays: Sequence[np.ndarray]) -> float:
    with np.errstate(invalid="ignore"):  # A skipped step can hold both infinities.
        return sum(float(array.sum(dtype=np.float64)) for array in arrays)
