"""The checks of the PyTorch head. Each rank runs them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from mpsoftmax.check.dense import CASES, Step, errors, make_problem
from mpsoftmax.run.devices import Devices
from mpsoftmax.torch import ShardedSoftmaxHead, ShardSGD


def check(engine: str, devices: Devices) -> dict[str, list[float]]:
    device, size = "cuda" if devices.on_gpu else "cpu", devices.world_size
    problem, report = make_problem(size), {}
    for name, options in CASES.items():
        head = ShardedSoftmaxHead(
            len(problem.weight), problem.x.shape[1], engine=engine, **options
        ).to(device)
        head.set_weight(problem.weight)
        optimizer = ShardSGD(head, lr=1.0, momentum=0.9)
        x, labels = (
            torch.tensor(np.array_split(a, size)[devices.rank], device=device) for a in problem[:2]
        )
        losses = head(x.requires_grad_(), labels, reduction="none")
        losses.sum().backward()
        gradient: Any = x.grad
        optimizer.step()
        everyone = head._ranks.allgather((losses.tolist(), gradient.tolist()))
        all_losses, x_gradient = (np.concatenate(parts) for parts in zip(*everyone))
        # The head's objective is the mean over ranks.
        step = Step(all_losses, x_gradient, (problem.weight - head.get_weight()) * size)
        report[f"{name} ({head.engine})"] = errors(step, problem, options)
    return report
