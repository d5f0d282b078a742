"""The check of the training job's step with `--compile`. Each rank runs it."""

from __future__ import annotations

import math
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpsoftmax.engines.choice import triton_obstacle
from mpsoftmax.run.config import RunConfig
from mpsoftmax.run.devices import Devices
from mpsoftmax.run.torch import TorchLearner
from mpsoftmax.torch import ShardedSoftmaxHead

ROWS, CHANNELS, SIDE, CLASSES = 8, 4, 4, 1001
WIDTH = CHANNELS * SIDE * SIDE
# Each step's learning rate. The one at SPOILED meets a NaN, and must be skipped.
RATES, SPOILED = (0.2, 0.1, 0.4, 0.3, 0.2), 2
CONFIG = RunConfig(compile=True, steps=len(RATES), accumulate=2, clip_norm=0.5)

Batch = tuple[np.ndarray, np.ndarray]


class _Trunk(nn.Module):
    """Three equal residual blocks. They are smooth, so that rounding cannot flip a gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1), nn.BatchNorm2d(CHANNELS))
            for _ in range(3)
        )
        self._unit: Callable[[nn.Module, Tensor], Tensor] = lambda block, x: x + block(x).tanh()

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = self._unit(block, x)
        return x.flatten(1)

    def compile_blocks(self, compiler: Callable[[Any], Any]) -> None:
        self._unit = compiler(self._unit)


class _Learner(TorchLearner):
    def loss(self, batch: Batch) -> Tensor:
        images, labels = (self.upload(array[self._devices.rank]) for array in batch)
        return self.head(self.forward(images), labels)


def check(engine: str, devices: Devices) -> dict[str, list[float]]:
    """One line for the report, or none where the compiler, which writes Triton, cannot run."""
    if not devices.on_gpu:
        return {}
    if obstacle := triton_obstacle(torch.device("cuda")):
        devices.say(f"--compile is not checked, since Triton cannot run: {obstacle}")
        return {}
    return {"training steps with --compile": step_errors(engine, devices)}


def step_errors(engine: str, devices: Devices) -> list[float]:
    """Of the losses, of the change in the trunk's weights, and of the change in the head's."""
    torch.manual_seed(0)
    first_trunk, learner = _Trunk(), _Learner(CONFIG, devices)
    head = ShardedSoftmaxHead(CLASSES, WIDTH, engine=engine, seed=0, device=learner.device)
    learner.train(deepcopy(first_trunk).to(learner.device), head)
    first_weight, steps = head.get_weight(), _make_steps(devices.world_size)

    outcomes = [learner.step(batches, lr)() for batches, lr in zip(steps, RATES)]
    losses = np.array([outcome.loss for outcome in outcomes if outcome.skipped is None])
    found = (losses, _flat(learner.trunk), head.get_weight())
    starts = (0, _flat(first_trunk), first_weight)
    expected = _dense_run(first_trunk, first_weight, steps)
    mine = [
        np.linalg.norm(a - b) / np.linalg.norm(b - start) if a.shape == b.shape else math.inf
        for a, b, start in zip(found, expected, starts)
    ]
    return np.max(devices.team.allgather(mine), axis=0).tolist()


def _make_steps(ranks: int) -> list[list[Batch]]:
    """Each array has all ranks' parts on axis 0."""
    generator, steps = np.random.default_rng(0), []
    for step in range(len(RATES)):
        shape = (CONFIG.accumulate, ranks, ROWS)
        images = generator.standard_normal((*shape, CHANNELS, SIDE, SIDE), np.float32)
        if step == SPOILED:
            images[-1, -1, -1] = math.nan
        steps.append(list(zip(images, generator.integers(CLASSES, size=shape))))
    return steps


def _dense_run(
    first_trunk: _Trunk, first_weight: np.ndarray, steps: list[list[Batch]]
) -> tuple[np.ndarray, ...]:
    """The good steps in float64, on the CPU."""
    trunk, weight = (
        deepcopy(first_trunk).double(),
        nn.Parameter(torch.tensor(first_weight).double()),
    )
    settings: Any = {"momentum": CONFIG.momentum, "weight_decay": CONFIG.weight_decay}
    sgd, losses = torch.optim.SGD([*trunk.parameters(), weight], **settings), []
    for step, (batches, lr) in enumerate(zip(steps, RATES)):
        if step == SPOILED:
            continue
        parts = [map(torch.tensor, part) for batch in batches for part in zip(*batch)]
        each = [F.cross_entropy(trunk(x.double()) @ weight.T, labels) for x, labels in parts]
        loss = torch.stack(each).mean()
        sgd.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(trunk.parameters(), CONFIG.clip_norm or math.inf)
        sgd.param_groups[0]["lr"] = lr
        sgd.step()
        losses.append(loss.item())
    return np.array(losses), _flat(trunk), weight.detach().numpy()


def _flat(trunk: nn.Module) -> np.ndarray:
    return nn.utils.parameters_to_vector(trunk.parameters()).numpy(force=True)
