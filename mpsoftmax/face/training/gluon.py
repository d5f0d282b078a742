"""The training step in Gluon: one process, with a trunk and a shard on each context."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpsoftmax import ShardedSoftmaxHead, ShardedTrainer
from mpsoftmax.face.data import Batch
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.trunks.gluon import Trunk
from mpsoftmax.face.trunks.model import Embed, Model
from mpsoftmax.gluon.compat import mx
from mpsoftmax.run.devices import Devices


def _precision(asked: str, on_gpu: bool) -> str:
    if asked == "mixed":
        return "float16" if on_gpu else "float32"
    if asked == "bfloat16" or (asked == "float16" and not on_gpu):
        raise ValueError(
            f"MXNet cannot train a {asked} trunk on {'GPUs' if on_gpu else 'the CPU'}; "
            "use precision mixed"
        )
    return asked


class GluonLearner:
    def __init__(
        self, model: Model, num_classes: int, config: FaceConfig, devices: Devices
    ) -> None:
        self.precision = _precision(config.precision, devices.on_gpu)
        self._ctx = [(mx.gpu if devices.on_gpu else mx.cpu)(i) for i in range(devices.count)]
        self.head = ShardedSoftmaxHead(
            num_classes, model.spec.embedding_size, ctx=self._ctx, **config.head_options()
        )
        self.head.initialize()
        self._trunk = Trunk(model, self._ctx)
        if self.precision == "float16":
            # Gluon sums the rows' gradients, so the batch size is already the loss scale.
            self._trunk.cast("float16")
        self._trunk.hybridize(static_alloc=True, static_shape=True)

        self._accumulating = []
        if config.accumulate > 1:
            for block in (self._trunk, self.head):
                parameters = block.collect_params().values()
                self._accumulating += [p for p in parameters if p.grad_req != "null"]
        for parameter in self._accumulating:
            parameter.grad_req = "add"
        sgd = {"learning_rate": config.lr, "momentum": config.momentum, "wd": config.weight_decay}
        if self.precision == "float16":
            sgd["multi_precision"] = True
        # A trainer each, because only the trunk's gradient is clipped.
        self._trainers = [ShardedTrainer(block, "sgd", sgd) for block in (self._trunk, self.head)]
        self._clip_norm = config.clip_norm
        self._reset_loss()

    def step(self, batches: Sequence[Batch], lr: float) -> None:
        for batch in batches:
            pixels = [x.transpose((0, 3, 1, 2)) for x in self._split(batch.images)]
            pixels = [x.astype(self.precision) for x in pixels]
            labels = self._split(batch.labels)
            with mx.autograd.record():
                losses = self.head([self._trunk(x) for x in pixels], labels)
            mx.autograd.backward(losses)
            for total, loss in zip(self._loss_sums, losses):
                total += loss.astype("float32").sum()
        rows = sum(len(batch.labels) for batch in batches)
        self._loss_rows += rows
        for trainer in self._trainers:
            trainer.set_learning_rate(lr)
            trainer.allreduce_grads()
        if self._clip_norm is not None:
            self._trainers[0].clip_grad_norm(self._clip_norm * rows)
        for trainer in self._trainers:
            trainer.update(rows)
        for parameter in self._accumulating:
            parameter.zero_grad()

    def take_loss(self) -> float:
        mean = sum(float(total.asscalar()) for total in self._loss_sums) / self._loss_rows
        self._reset_loss()
        return mean

    def snapshot(self) -> tuple[Model, Embed]:
        model = self._trunk.to_model()
        return model, Trunk(model, self._ctx[:1]).embed

    def _reset_loss(self) -> None:
        self._loss_sums = [mx.nd.zeros(1, context) for context in self._ctx]
        self._loss_rows = 0

    def _split(self, array: np.ndarray) -> list[Any]:
        parts = np.array_split(array, len(self._ctx))
        return [mx.nd.array(part, context, array.dtype) for part, context in zip(parts, self._ctx)]
