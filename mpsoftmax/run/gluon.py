"""The training step in Gluon: a process for each machine, a trunk and a shard on each context."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from mpsoftmax.gluon.adamw import AdamW
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.parameter import ShardParameter
from mpsoftmax.run import migrations
from mpsoftmax.run.config import RunConfig
from mpsoftmax.run.devices import Devices
from mpsoftmax.run.gluon_trainer import JobTrainer
from mpsoftmax.run.job import Outcome
from mpsoftmax.run.loss_scale import LossScale
from mpsoftmax.run.state import TrunkState, step_seed


def _precision(asked: str, on_gpu: bool) -> str:
    if asked == "mixed":
        return "float16" if on_gpu else "float32"
    if asked == "bfloat16" or (asked == "float16" and not on_gpu):
        raise ValueError(
            f"MXNet cannot train a {asked} trunk on {'GPUs' if on_gpu else 'the CPU'}; "
            "use precision mixed"
        )
    return asked


def _contexts(devices: Devices) -> list[Any]:
    if not devices.on_gpu:
        return [mx.cpu(number) for number in range(devices.count)]
    # Processes on one machine take its GPUs in turn, unless each sees only its own.
    first, visible = devices.local_rank * devices.count, mx.context.num_gpus()
    return [mx.gpu((first + number) % visible) for number in range(devices.count)]


class GluonLearner:
    """A subclass builds its trunk and head on `ctx`, calls `train`, and supplies `losses`.

    A step's update needs its norms on the host. It is left unfinished until the next batch is on
    its way, or until something asks for the model.
    """

    clips_head = False
    # Whether the subclass runs the trunk's backward pass itself, outside autograd.
    binds_trunk = False

    def __init__(self, config: RunConfig, devices: Devices) -> None:
        self._config, self._devices = config, devices
        self.precision = _precision(config.precision, devices.on_gpu)
        self.ctx = _contexts(devices)
        self.comm: Any = devices.team if devices.world_size > 1 else None
        # Recurrent state: for each context, an array with its rows of the batch on axis 0.
        self.carried: dict[str, list[Any]] = {}
        self._steps, self._loss_scale = 0, LossScale()
        # In a step that is logged: by name, what gives each figure once the step is done.
        self.figures: dict[str, Callable[[], float]] | None = None
        self._unfinished: Callable[[], Outcome] | None = None
        if config.deterministic:
            os.environ.update(MXNET_CUDNN_AUTOTUNE_DEFAULT="0", MXNET_ENFORCE_DETERMINISM="1")

    def train(self, trunk: Any, head: Any, dropout: bool = False) -> None:
        self._trunk, self._head, self._dropout, config = trunk, head, dropout, self._config
        self._accumulating = mx.gluon.ParameterDict()
        for block in (trunk, head) if config.accumulate > 1 else ():
            parameters = block.collect_params().items()
            self._accumulating.update({name: p for name, p in parameters if p.grad_req != "null"})
        self._accumulating.setattr("grad_req", "add")
        settings = {"learning_rate": config.lr, "wd": config.weight_decay}
        settings["multi_precision"] = self.precision == "float16"
        if config.optimizer == "adamw":
            optimizer = AdamW(**settings)
        else:
            optimizer = mx.optimizer.SGD(momentum=config.momentum, **settings)
        self._trainer = JobTrainer([trunk, head], optimizer, resident=self.binds_trunk)

    @property
    def trunk(self) -> Any:
        self._finish_step()
        return self._trunk

    @property
    def head(self) -> Any:
        self._finish_step()
        return self._head

    def send(self, batch: Any) -> Any:
        """Starts a batch's way to the devices, and returns what `losses` gets."""
        return batch

    def losses(self, batch: Any) -> list[Any]:
        """Each context's per-sample losses. Autograd is recording."""
        raise NotImplementedError

    def backward(self, losses: list[Any]) -> None:
        mx.autograd.backward(losses)

    def samples(self, batch: Any) -> int:
        """How many losses the batch has over all processes."""
        return self._config.batch_size

    def split(self, array: np.ndarray) -> list[Any]:
        parts = np.array_split(array, len(self.ctx))
        return [mx.nd.array(part, context, array.dtype) for part, context in zip(parts, self.ctx)]

    def step(self, batches: Sequence[Any], lr: float) -> Callable[[], Outcome]:
        sent = [self.send(batch) for batch in batches]
        self._finish_step()
        if self._dropout:
            mx.random.seed(step_seed(self._config.seed, self._steps, self._devices.rank))
        rates = self._config.rates(self._steps, lr)
        self._steps += 1
        logs = self._config.logs(self._steps)
        self.figures = figures = {"gradient_norm": lambda: self._trainer.norm} if logs else None
        losses, samples, trainer = [], sum(map(self.samples, batches)), self._trainer
        scale = self._loss_scale.factor
        trainer.remember_statistics()
        for batch in sent:
            with mx.autograd.record():
                of_batch = self.losses(batch)
                scaled = of_batch if scale == 1 else [loss * scale for loss in of_batch]
            self.backward(scaled)
            losses += of_batch
        update = trainer.begin_step(
            losses, rates, samples * scale, self._config.clip_norm, self.clips_head
        )

        @cache
        def outcome() -> Outcome:
            self._unfinished = None
            loss = update() / samples
            sent.clear()  # Only now are the devices sure to be done with the host's memory.
            self._end_step(skipped=trainer.skipped is not None)
            return Outcome(
                loss, trainer.skipped, {n: read() for n, read in (figures or {}).items()}
            )

        self._unfinished = outcome
        return outcome

    def _finish_step(self) -> None:
        if self._unfinished is not None:
            self._unfinished()

    def _end_step(self, skipped: bool) -> None:
        self._accumulating.zero_grad()
        if self.precision == "float16":
            self._loss_scale.update(overflowed=skipped)
        if skipped:
            self._set_carried(
                {name: np.nan_to_num(a, True, 0, 0, 0) for name, a in self._host_carried().items()}
            )

    def save(self, directory: Path) -> None:
        self.head.save(directory / "head")
        self._trainer.save_states(directory / "trainer")
        self._state().save(directory, self._devices.team)

    def load(self, directory: Path) -> None:
        state = self._state().loaded(directory, self._devices.team)
        self.head.load(directory / "head")
        weights, statistics = self._parameters()
        for name, array in state.weights.items():
            weights[name].set_data(mx.nd.array(array, dtype=array.dtype))
        for context, arrays in zip(self.ctx, state.statistics):
            for parameter, array in zip(statistics, arrays):
                parameter.data(context)[:] = array
        self._trainer.load_states(directory / "trainer")
        self._set_carried(state.carried)
        self._steps = state.values["steps"]
        self._loss_scale = LossScale(**migrations.upgraded_gluon_values(state.values)["loss_scale"])

    def _parameters(self) -> tuple[dict[str, Any], list[Any]]:
        """The trunk's trained parameters by their place in it, and those without a gradient."""
        named = self.trunk._collect_params_with_prefix().items()
        own = {
            name: p
            for name, p in named
            if isinstance(p, mx.gluon.Parameter) and not isinstance(p, ShardParameter)
        }
        weights = {name: p for name, p in own.items() if p.grad_req != "null"}
        return weights, [p for name, p in own.items() if name not in weights]

    def _state(self) -> TrunkState:
        weights, statistics = self._parameters()
        return TrunkState(
            {name: p.data(self.ctx[0]).asnumpy() for name, p in weights.items()},
            [[p.data(context).asnumpy() for p in statistics] for context in self.ctx],
            self._host_carried(),
            {"steps": self._steps, "loss_scale": asdict(self._loss_scale)},
        )

    def _host_carried(self) -> dict[str, np.ndarray]:
        return {
            name: np.concatenate([part.asnumpy() for part in parts])
            for name, parts in self.carried.items()
        }

    def _set_carried(self, arrays: dict[str, np.ndarray]) -> None:
        self.carried = {name: self.split(array) for name, array in arrays.items()}
