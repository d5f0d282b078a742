"""Lightning's DDP strategy, for modules that hold a `ShardedSoftmaxHead`."""

from __future__ import annotations

import signal
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.optim import Optimizer

from mpsoftmax.torch import ShardAdamW, ShardSGD, compat, keep_sharded
from mpsoftmax.torch.distributed.collectives import ranks_of
from mpsoftmax.torch.distributed.uneven import join_until_all_finish
from mpsoftmax.torch.saving import state_dicts
from mpsoftmax.torch.state import HeadState, heads_in

__all__ = ["ShardedHeadStrategy"]


class ShardedHeadStrategy(DDPStrategy):
    """Shards the module's heads, and replicates the rest. It takes `DDPStrategy`'s arguments.

    A checkpoint holds the whole head and its optimizer state.
    """

    _requeue: _DelayedSignal | None = None

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _heads(self) -> list[HeadState]:
        return list(dict.fromkeys(heads_in(self._module).values()))

    def setup_environment(self) -> None:
        super().setup_environment()
        # Before the `setup` hooks, in which callbacks copy the module.
        keep_sharded(self._module)

    def setup(self, trainer: Trainer) -> None:
        # Those hooks may have made more heads.
        keep_sharded(self._module)
        for head in self._heads:
            if head.ranks.size != self.world_size:
                raise ValueError(
                    f"ShardedHeadStrategy shards a head over all {self.world_size} ranks, and this "
                    f"one's process_group has {head.ranks.size}: leave that argument out"
                )
        super().setup(trainer)
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(callback, _UnevenBatches) for callback in callbacks):
            callbacks.insert(0, _UnevenBatches())

    def setup_optimizers(self, trainer: Trainer) -> None:
        """Lightning's own loop steps one optimizer, so a head's is joined to the trunk's."""
        module: Any = self._module
        if module.automatic_optimization and (given := module.configure_optimizers()) is not None:
            optimizers, configs = compat.lightning_optimizers(module, given, ShardSGD | ShardAdamW)
            ours = any(isinstance(optimizer, ShardSGD | ShardAdamW) for optimizer in optimizers)
            self.optimizers = [_Joined(optimizers)] if ours else optimizers
            self.lr_scheduler_configs = configs
        else:
            super().setup_optimizers(trainer)
            optimizers = self.optimizers
        for optimizer in optimizers:
            state_dicts.watch(optimizer)

    def on_train_start(self) -> None:
        slurm = self.cluster_environment
        number = slurm.requeue_signal if isinstance(slurm, SLURMEnvironment) else None
        # Lightning has no handler if it does not requeue, or does not run on the main thread.
        if number is not None and callable(signal.getsignal(number)):
            self._requeue = _DelayedSignal(number)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._handle_requeue()

    def on_validation_start(self) -> None:
        self._handle_requeue()

    def _handle_requeue(self) -> None:
        if self._requeue is not None:
            self._requeue.handle_on_all_ranks()

    def teardown(self) -> None:
        self._requeue = None  # The trainer restores the signal's handler.
        super().teardown()


class _UnevenBatches(Callback):
    """After its last batch of a dataloader, a rank joins the calls that the others still make.

    That must come before Lightning combines the ranks' metrics.
    """

    def on_validation_batch_end(self, trainer: Trainer, *args: Any) -> None:  # type: ignore[override]
        fitting = trainer.state.fn == "fit"
        _finish(
            trainer,
            trainer.fit_loop.epoch_loop.val_loop if fitting else trainer.validate_loop,
            *args,
        )

    def on_test_batch_end(self, trainer: Trainer, *args: Any) -> None:  # type: ignore[override]
        _finish(trainer, trainer.test_loop, *args)

    def on_predict_batch_end(self, trainer: Trainer, *args: Any) -> None:  # type: ignore[override]
        _finish(trainer, trainer.predict_loop, *args)


def _finish(
    trainer: Trainer, loop: Any, module: Any, outputs: Any, batch: Any, index: int, loader: int = 0
) -> None:
    if loop.batch_progress.is_last_batch or index + 1 == loop.max_batches[loader]:
        with trainer.precision_plugin.forward_context():
            join_until_all_finish(heads_in(module).values())


class _DelayedSignal:
    """Holds a signal back until the ranks are between two steps.

    Lightning's handler saves a checkpoint wherever each rank happens to be. Their shards would
    then be of different steps, or one rank would wait for another that waits inside the head.
    """

    def __init__(self, number: int) -> None:
        self._number, self._received, self._ranks = (
            number,
            False,
            ranks_of(None).named("Lightning's training loop"),
        )
        self._handler: Any = signal.signal(number, self._note)

    def _note(self, *_: Any) -> None:
        self._received = True

    def handle_on_all_ranks(self) -> None:
        if any(self._ranks.allgather(self._received)):
            self._handler(self._number, None)
            self._received = False


class _Joined(Optimizer):
    """Several optimizers that step as one. Their schedulers go on using them directly."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._optimizers = optimizers
        super().__init__([{"params": []}], {})
        self.defaults = optimizers[0].defaults
        self._follow_groups()

    def _follow_groups(self) -> None:
        self.param_groups = [g for optimizer in self._optimizers for g in optimizer.param_groups]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """To the trunk's optimizer, as when a callback unfreezes more layers."""
        if self.param_groups or param_group["params"]:
            trunks = [o for o in self._optimizers if not isinstance(o, ShardSGD | ShardAdamW)]
            (trunks or self._optimizers)[0].add_param_group(param_group)
            self._follow_groups()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for optimizer in self._optimizers:
            optimizer.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in self._optimizers:
            optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [optimizer.state_dict() for optimizer in self._optimizers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        states = state_dict.get("optimizers", [state_dict])
        if len(states) != len(self._optimizers):
            raise ValueError(
                f"the checkpoint has the state of {len(states)} optimizers, and "
                f"configure_optimizers returned {len(self._optimizers)}"
            )
        for optimizer, state in zip(self._optimizers, states):
            optimizer.load_state_dict(state)
        self._follow_groups()
