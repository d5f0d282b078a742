"""The checks of the PyTorch head. Each rank runs them."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch

from mpsoftmax.check import compiled, torch_training
from mpsoftmax.check.dense import (
    CASES,
    DRAWS,
    DRAWS_NAME,
    Problem,
    Step,
    errors,
    make_problem,
    mean_step,
)
from mpsoftmax.run.devices import Devices
from mpsoftmax.torch import ShardedSoftmaxHead, ShardSGD
from mpsoftmax.torch.distributed.collectives import ranks_of


def check(engine: str, devices: Devices) -> dict[str, list[float]]:
    device, report = "cuda" if devices.on_gpu else "cpu", {}
    problem = make_problem(devices.world_size)
    make = partial(ShardedSoftmaxHead, *problem.weight.shape, engine=engine, device=device)
    for name, options in CASES.items():
        head = make(**options)
        report[f"{name} ({head.engine})"] = errors(_step(head, problem), problem, options)
    for dtype in ("float32", "int8") if head.engine == "triton" else ("float32",):
        found = mean_step(partial(_step, make(compute_dtype=dtype, **DRAWS), problem))
        report[f"{DRAWS_NAME}, {dtype} ({head.engine})"] = errors(found, problem, DRAWS)
    # The compiled run comes last, since it sets the seed and cuDNN's benchmark mode.
    return report | torch_training.check(problem, engine, device) | compiled.check(engine, devices)


def _step(head: ShardedSoftmaxHead, problem: Problem) -> Step:
    ranks = ranks_of(None)
    head.set_weight(problem.weight)
    optimizer = ShardSGD(head, lr=1.0, momentum=0.9)
    x, labels = (
        torch.tensor(np.array_split(array, ranks.size)[ranks.rank], device=head.device)
        for array in problem[:2]
    )
    losses = head(x.requires_grad_(), labels, reduction="none")
    losses.sum().backward()
    gradient: Any = x.grad
    optimizer.step()
    everyone = ranks.allgather((losses.tolist(), gradient.tolist()))
    all_losses, x_gradient = (np.concatenate(parts) for parts in zip(*everyone))
    # The head's objective is the mean over ranks.
    return Step(all_losses, x_gradient, (problem.weight - head.get_weight()) * ranks.size)
