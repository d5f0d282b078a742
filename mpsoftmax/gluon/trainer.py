"""`ShardedTrainer`: `gluon.Trainer` for a replicated trunk and a sharded head."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from copy import copy
from types import SimpleNamespace
from typing import Any

from mpsoftmax.core.checkpoint import PathLike
from mpsoftmax.core.checks import real_number
from mpsoftmax.core.team import raise_on_all_ranks
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.holder import ShardHolder
from mpsoftmax.gluon.inputs import refuse_numpy_mode
from mpsoftmax.gluon.layerwise import one_momentum_correction
from mpsoftmax.gluon.nonfinite import Squares, Stage, StepMonitor, first_nonfinite, send_to_host
from mpsoftmax.gluon.parameter import ShardParameter, StatisticsParameter
from mpsoftmax.gluon.prelu import PReLUCheck
from mpsoftmax.gluon.processes import Processes
from mpsoftmax.gluon.replica_updater import Step
from mpsoftmax.gluon.replicas import Replicas
from mpsoftmax.gluon.states import OptimizerStates
from mpsoftmax.gluon.updater import ShardUpdater

# These catch up with a later step, but cannot go back to an earlier one unless they start anew.
_STEP_SCHEDULES = (mx.lr_scheduler.FactorScheduler, mx.lr_scheduler.MultiFactorScheduler)


class ShardedTrainer(mx.gluon.Trainer):
    """Takes blocks, parameters or what `collect_params()` returns, alone or in a list.

    Replicated gradients are summed through the kvstore, and then over `comm`, which is the head's
    unless given. Shards are updated where they live, and BatchNorm's running statistics stay each
    device's own. With `skip_nonfinite`, a step that meets a NaN or an infinity changes nothing,
    and `skipped` says where it arose.
    """

    skipped: str | None = None
    _gradient_scale: float
    # Whether the trunk is the trainer's own to rearrange: see `Replicas`.
    _resident = False
    # `amp.init_trainer` sets these.
    _amp_loss_scaler: Any = None
    _amp_original_scale: float

    def __init__(
        self, params: Any, optimizer: Any, optimizer_params: dict[str, Any] | None = None,
        kvstore: Any = "device", compression_params: dict[str, Any] | None = None,
        update_on_kvstore: bool | None = None, *, skip_nonfinite: bool = False, comm: Any = None,
    ) -> None:  # fmt: skip
        refuse_numpy_mode()
        given = list(_flattened(params))
        blocks = [item for item in given if isinstance(item, mx.gluon.Block)]
        self._check_prelu = PReLUCheck(blocks, [item for item in given if item not in blocks])
        everything = list(dict.fromkeys(p for item in given for p in _parameters(item)))
        replicated = [p for p in everything if not isinstance(p, ShardParameter)]
        sharded = [
            p for p in everything
            if isinstance(p, ShardParameter) and not isinstance(p, StatisticsParameter)
        ]  # fmt: skip
        self._stores = list(dict.fromkeys(p.store for p in sharded))
        from_head = comm is None and self._stores
        self._processes = self._stores[0].processes if from_head else Processes.of(comm)

        def set_up() -> ShardUpdater:
            mx.gluon.Trainer.__init__(
                self, replicated, optimizer, optimizer_params, kvstore, compression_params, False
            )
            self._check_exchanges(kvstore, update_on_kvstore)
            return ShardUpdater(self._optimizer, sharded, len(replicated))

        team = self._processes.named("ShardedTrainer()")
        self._shards = raise_on_all_ranks(team, set_up)
        team.require_same(
            {"the optimizer": type(self._optimizer).__name__, "skip_nonfinite": skip_nonfinite}
        )
        self._replicas = Replicas(
            replicated, self._updaters, team, compressed=bool(compression_params),
            resident=self._resident,
        )  # fmt: skip
        self._new_schedule = copy(self._optimizer.lr_scheduler)
        self._monitor = StepMonitor(replicated, self._resident) if skip_nonfinite else None
        for store in self._stores:
            store.monitor = self._monitor
        self._set_reduced(False)

    def _set_reduced(self, reduced: bool) -> None:
        self._reduced = reduced
        # The norms that clipping took. It spreads a NaN to all gradients, so the guard needs these.
        self._head_squares: list[Squares] = []
        self._trunk_squares: list[Squares] = []

    def _check_exchanges(self, kvstore: Any, update_on_kvstore: bool | None) -> None:
        if update_on_kvstore:
            raise ValueError("update_on_kvstore=True cannot work: shards stay out of the kvstore")
        kind = getattr(kvstore, "type", kvstore) or ""
        if "dist" in kind or kind in ("horovod", "byteps"):
            raise ValueError(
                f"kvstore {kind!r} spans machines, and would leave their heads apart: pass comm"
            )
        if any(store.processes != self._processes for store in self._stores):
            raise ValueError("the trainer and its heads must all be given the same comm")
        if self._processes.size > 1 and len(self._contexts) > 1 and not kind:
            raise ValueError(
                "kvstore=None cannot work with comm: the kvstore sums a process's part"
            )
        if self._processes.size > 1 and self._contains_sparse_grad:
            raise ValueError("row_sparse gradients cannot be summed over comm: make them dense")

    def _check_contexts(self) -> list[Any]:
        return super()._check_contexts() or [mx.cpu()]

    def _init_params(self) -> None:
        # Entering the kvstore copies device 0's values over the others'. What has no gradient, as
        # running statistics have not, waits outside.
        waiting = [p for p in self._params_to_init if p.grad_req == "null"]
        self._params_to_init: list[Any] = [p for p in self._params_to_init if p.grad_req != "null"]
        super()._init_params()
        self._params_to_init += waiting

    @property
    def _scale(self) -> float:
        return self._gradient_scale

    @_scale.setter
    def _scale(self, scale: float) -> None:
        # `amp.unscale` multiplies the gradients that it knows by the scale, and then sets it to 1.
        scaler = self._amp_loss_scaler
        if scale == 1 and scaler is not None and scaler.loss_scale != self._amp_original_scale:
            with mx.autograd.pause():
                for holder in self._trainable_holders():
                    holder.scale_gradient(mx.nd.full((1,), self._gradient_scale))
        self._gradient_scale, self._knows_loss_scale = scale, scaler is not None

    def _check_loss_scale(self) -> None:
        amp = sys.modules.get("mxnet.contrib.amp.amp")
        if amp and amp._amp_loss_scale_initialized and not self._knows_loss_scale:
            raise RuntimeError(
                "AMP scales the loss for another trainer, so this one's step would be that many "
                "times too large: give the trunk and the head to one ShardedTrainer, and pass "
                "that to amp.init_trainer and amp.scale_loss"
            )

    def _allreduce_grads(self) -> None:
        for store in self._stores:
            store.collect_passes(for_step=True)
        self._replicas.fill_in_for({ctx for store in self._stores for ctx in store.idle()})
        self._replicas.sum_gradients(self._kvstore)
        self._set_reduced(True)

    def _trainable_holders(self) -> list[ShardHolder]:
        for store in self._stores:
            store.collect_passes(for_step=True)
        return [holder for holder in self._shards.holders if self._shards.parameters(holder)]

    def clip_grad_norm(self, max_norm: float, *, shards: bool = True) -> Any:
        """Scale the gradients so that their joint L2 norm is at most `max_norm`.

        Call it between `allreduce_grads` and `update`. It counts each replica and each shard once,
        before `update` divides by the batch size and without AMP's loss scale, and returns the
        norm as a (1,) NDArray. With `shards=False` it leaves the head out.
        """
        team = self._processes.named("clip_grad_norm")
        raise_on_all_ranks(team, lambda: real_number("max_norm", max_norm, 0))
        team.require_same({"max_norm": max_norm, "shards": shards})
        if not self._reduced:
            raise RuntimeError("call clip_grad_norm between allreduce_grads() and update()")
        square = mx.nd.zeros((1,), self._contexts[0])
        if shards:
            self._head_squares = self._measure_head()
            square = team.total([square, *(s.values for s in self._head_squares)])
        self._trunk_squares = self._replicas.squared_norms()
        norm = mx.nd.concat(square, *(s.values for s in self._trunk_squares), dim=0).sum().sqrt()
        if self._amp_loss_scaler is not None:
            norm *= self._scale / self._amp_original_scale
        factor = mx.nd.minimum(max_norm / (norm + 1e-8), 1)
        self._replicas.scale_gradients(factor)
        for holder in self._trainable_holders() if shards else ():
            holder.scale_gradient(factor)
        return norm

    def _measure_head(self, *, only_if_finite: bool = False) -> list[Squares]:
        fresh = [holder for holder in self._trainable_holders() if not holder.is_stale()]
        norms = ((holder, self._shards.squared_norm(holder)) for holder in fresh)
        return [
            Squares(Stage.HEAD_GRADIENT, [f"the head's gradient on {holder.ctx}"], square)
            for holder, square in (self._shards.finite_checks(fresh) if only_if_finite else norms)
        ]

    def _all_squares(self, of_head: list[Squares]) -> list[Squares]:
        of_passes = [] if self._monitor is None else self._monitor.squares()
        return of_passes + of_head + (self._trunk_squares or self._replicas.squared_norms())

    def _update(self, ignore_stale_grad: bool = False) -> None:
        holders, team = self._trainable_holders(), self._processes.named("the trainer's update")
        if team.size > 1:
            team.require_same({
                "1 / batch_size (the rows of all processes together)": self._optimizer.rescale_grad,
                "the learning rate": self._optimizer.learning_rate,
            })  # fmt: skip
        self._check_loss_scale()
        self._check_prelu()
        for holder in holders:
            holder.check_gradient(self._shards.roles(holder))
        steps = self._replicas.steps()
        if not ignore_stale_grad:
            self._refuse_stale(holders, steps, team)
        self.skipped = self._find_nonfinite(team)
        if self.skipped is None:
            with one_momentum_correction(self._optimizer):
                self._replicas.updater.update(steps)
                self._shards.update([holder for holder in holders if not holder.is_stale()])
        self._end_step(holders)

    def _end_step(self, holders: list[ShardHolder]) -> None:
        self._replicas.end_step()
        for holder in holders:
            holder.end_step(self._shards.roles(holder))
        for store in self._stores:
            store.end_step()
        if self._monitor is not None:
            self._monitor.end_step(undo=self.skipped is not None)
        self._set_reduced(False)

    def _refuse_stale(self, holders: list[ShardHolder], steps: list[Step], team: Processes) -> None:
        stale = [holder.parameters["weight"].name for holder in holders if holder.is_stale()]
        for rank, names in enumerate(
            team.allgather(stale[:1] or self._replicas.first_stale(steps))
        ):
            if names:
                raise UserWarning(
                    f"{f'on rank {rank}: ' if team.size > 1 else ''}the gradient of {names[0]} has "
                    "not been updated by backward since the last step: pass "
                    "ignore_stale_grad=True to skip it"
                )

    def _find_nonfinite(self, team: Processes) -> str | None:
        if self._monitor is None and self._amp_loss_scaler is None:
            return None
        squares = self._all_squares(self._head_squares or self._measure_head(only_if_finite=True))
        found = first_nonfinite(squares, send_to_host([s.values for s in squares])(), team)
        if self._amp_loss_scaler is not None:
            # The scaler learns of an overflow only by looking at parameters' gradients.
            verdict = mx.nd.array([0 if found is None else float("inf")], mx.cpu())
            self._amp_loss_scaler.has_overflow([SimpleNamespace(_grad=[verdict])])
        return found

    def save_states(self, fname: PathLike) -> None:
        """Write the optimizer's state to the directory `fname`. It loads on any shard count.

        In one process, a name that ends in `.states` gives one file, as Gluon's handlers expect.
        """
        self._states("save_states").save(fname)

    def load_states(self, fname: PathLike) -> None:
        self._states("load_states").load(fname)
        schedule = self._optimizer.lr_scheduler
        if isinstance(schedule, _STEP_SCHEDULES) and type(schedule) is type(self._new_schedule):
            vars(schedule).update(vars(self._new_schedule))

    def _states(self, call: str) -> OptimizerStates:
        return OptimizerStates(
            self._optimizer, self._params, self._replicas.updater, self._shards,
            self._amp_loss_scaler, self._processes.named(call),
        )  # fmt: skip


def _flattened(given: Any) -> Iterator[Any]:
    if isinstance(given, mx.gluon.Parameter | mx.gluon.Block):
        yield given
    elif isinstance(given, mx.gluon.ParameterDict | dict):
        yield from _flattened(list(given.values()))
    elif isinstance(given, list | tuple):
        for item in given:
            yield from _flattened(item)
    else:
        raise TypeError(f"ShardedTrainer takes blocks and parameters, not {given!r}")


def _parameters(item: Any) -> list[Any]:
    return list(item.collect_params().values()) if isinstance(item, mx.gluon.Block) else [item]
