"""The training step in PyTorch: a process for each device, with a trunk and a shard."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from mpsoftmax.face.data import Batch
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.trunks.model import Embed, Model
from mpsoftmax.face.trunks.torch import Trunk
from mpsoftmax.run.devices import Devices
from mpsoftmax.torch import ShardedSoftmaxHead, ShardSGD


def _precision(asked: str, on_gpu: bool) -> str:
    if asked != "mixed":
        return asked
    if not on_gpu:
        return "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


class TorchLearner:
    def __init__(
        self, model: Model, num_classes: int, config: FaceConfig, devices: Devices
    ) -> None:
        self.precision = _precision(config.precision, devices.on_gpu)
        self._device = torch.device(f"cuda:{devices.local_rank}" if devices.on_gpu else "cpu")
        torch.backends.cudnn.benchmark = True
        self.head: Any = ShardedSoftmaxHead(
            num_classes, model.spec.embedding_size, device=self._device, **config.head_options()
        )
        self._trunk = Trunk(model).to(self._device)
        self._trunk.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

        forward: Any = self._trunk
        self._no_sync: Any = nullcontext
        if devices.world_size > 1:
            forward = DistributedDataParallel(
                forward, broadcast_buffers=False, gradient_as_bucket_view=True
            )
            self._no_sync = forward.no_sync
        self._forward = torch.compile(forward, dynamic=False) if config.compile else forward

        sgd: Any = {"lr": config.lr, "momentum": config.momentum}
        sgd["weight_decay"] = config.weight_decay
        self._trained = [p for p in self._trunk.parameters() if p.requires_grad]
        scaled = self.precision == "float16"
        self._scaler = torch.amp.GradScaler(self._device.type, enabled=scaled)
        self._optimizers = [
            # Fused SGD leaves its momentum uninitialised if the scaler skips its first step.
            torch.optim.SGD(self._trained, fused=None if scaled else True, **sgd),
            ShardSGD(self.head, **sgd),
        ]
        self._clip_norm = config.clip_norm
        self._losses: list[torch.Tensor] = []

    def step(self, batches: Sequence[Batch], lr: float) -> None:
        for position, batch in enumerate(batches, 1):
            with self._no_sync() if position < len(batches) else nullcontext():
                loss = self._loss(batch)
                self._scaler.scale(loss / len(batches)).backward()
            self._losses.append(loss.detach())
        if self._clip_norm is not None:
            self._scaler.unscale_(self._optimizers[0])
            torch.nn.utils.clip_grad_norm_(self._trained, self._clip_norm)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = lr
            self._scaler.step(optimizer)
            optimizer.zero_grad()
        self._scaler.update()

    def take_loss(self) -> float:
        losses, self._losses = self._losses, []
        return torch.stack(losses).mean().item()

    def snapshot(self) -> tuple[Model, Embed]:
        return self._trunk.to_model(), self._trunk.embed

    def _loss(self, batch: Batch) -> torch.Tensor:
        pixels = self._upload(batch.images).permute(0, 3, 1, 2)
        dtype = getattr(torch, self.precision)
        with torch.autocast(self._device.type, dtype, enabled=dtype != torch.float32):
            return self.head(self._forward(pixels), self._upload(batch.labels))

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        if self._device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self._device, non_blocking=True)
