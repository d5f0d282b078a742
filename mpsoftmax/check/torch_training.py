"""Short runs of a DDP trunk and the PyTorch head, with each step checked against the dense model.

A run keeps copies on the device and is judged afterwards, so that checking hides no missing wait.
"""

from __future__ import annotations

import math
import os
import sys
import tempfile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mpsoftmax.check.dense import WIDTH, Problem, dense_step, relative_error
from mpsoftmax.core.team import Team
from mpsoftmax.torch import ArcFace, ShardedSoftmaxHead, ShardSGD, load_optimizer, save_optimizer
from mpsoftmax.torch.distributed.collectives import ranks_of

# On a GPU, the head replays the later ones as CUDA graphs.
STEPS = 8
MARGIN = ArcFace(scale=16)
# The decay moves every sampled row, which shows the sample.
LR, MOMENTUM, DECAY = 1.0, 0.9, 1e-4


class Case(NamedTuple):
    autocast: torch.dtype | None = None
    sample_rate: float = 1.0
    fixed_batch: bool = False
    # Whether a new head and optimizer take over from a checkpoint, after two steps.
    reloads: bool = False


CASES = {
    "Training": Case(),
    "Training, bfloat16": Case(torch.bfloat16),
    "Training, float16": Case(torch.float16),
    "Sampling, save and load": Case(sample_rate=0.1, reloads=True),
    "Sampling, fixed_batch": Case(sample_rate=0.1, fixed_batch=True),
    "Training, bfloat16, fixed_batch": Case(torch.bfloat16, fixed_batch=True),
}


class Record(NamedTuple):
    """One rank's view of one step."""

    loss: Any
    trunk: Any  # its weight before the step
    trunk_gradient: Any
    shard: Any  # after the step


def check(problem: Problem, engine: str, device: str) -> dict[str, list[float]]:
    """The worst errors of the loss, the trunk's gradient and the head's update."""
    team, report = ranks_of(None), {}
    with tempfile.TemporaryDirectory() as own_folder:
        folder = team.allgather(own_folder)[0]
        shared = all(team.allgather(os.path.isdir(folder)))
        for name, case in CASES.items():
            if case.reloads and not shared:
                print(f"Left out '{name}': the machines do not share {folder}", file=sys.stderr)
                continue
            run = _Run(problem, case, engine, device, team)
            records = []
            for step in range(STEPS):
                if case.reloads and step == 2:
                    run.reload(folder)
                records.append(run.step(step))
            on_host = [Record(*(tensor.cpu().numpy() for tensor in r)) for r in records]
            steps = list(zip(*team.allgather(on_host)))
            report[f"{name} ({run.head.engine})"] = _worst_errors(problem, case, steps)
    return report


def _batch(problem: Problem, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Another in each step, so that a replay of stale inputs shows."""
    return np.roll(problem.x, step, 1), (problem.labels + 37 * step) % len(problem.weight)


class _Run:
    def __init__(self, problem: Problem, case: Case, engine: str, device: str, team: Team) -> None:
        self._problem, self._case, self._engine, self._device = problem, case, engine, device
        self._linear = torch.nn.Linear(WIDTH, WIDTH, bias=False, device=device)
        torch.nn.init.eye_(self._linear.weight)
        self._trunk = DistributedDataParallel(self._linear) if team.size > 1 else self._linear
        self._trunk_optimizer = torch.optim.SGD(self._linear.parameters(), lr=0.1)
        self._scaler = torch.amp.GradScaler(device, 256, enabled=case.autocast == torch.float16)
        self._batches = [
            [torch.tensor(np.array_split(a, team.size)[team.rank], device=device) for a in batch]
            for batch in (_batch(problem, step) for step in range(STEPS))
        ]
        self._make_head()
        self.head.set_weight(problem.weight)

    def _make_head(self) -> None:
        self.head = ShardedSoftmaxHead(
            len(self._problem.weight),
            WIDTH,
            margin=MARGIN,
            sample_rate=self._case.sample_rate,
            fixed_batch=self._case.fixed_batch,
            engine=self._engine,
            seed=0,
            device=self._device,
        )
        self._optimizer = ShardSGD(self.head, LR, MOMENTUM, DECAY)

    def reload(self, folder: str) -> None:
        self.head.save(folder)
        save_optimizer(self.head, self._optimizer, folder)
        self._make_head()
        self.head.load(folder)
        load_optimizer(self.head, self._optimizer, folder)

    def step(self, number: int) -> Record:
        (x, labels), dtype = self._batches[number], self._case.autocast
        trunk, embeddings = self._linear.weight.detach().clone(), self._trunk(x)
        with torch.autocast(self._device, dtype, enabled=dtype is not None):
            loss: Tensor = self.head(embeddings, labels)
        self._scaler.scale(loss).backward()
        self._scaler.step(self._trunk_optimizer)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        gradient = self._linear.weight.grad
        self._trunk_optimizer.zero_grad()
        return Record(loss.detach(), trunk, gradient, self.head.weight.detach().clone())


def _worst_errors(problem: Problem, case: Case, steps: list[tuple[Record, ...]]) -> list[float]:
    """Each dense step starts from the weights that the run had, so that errors do not add up."""
    before, velocity = problem.weight, np.zeros(problem.weight.shape)
    errors: list[list[float]] = []
    earlier: list[np.ndarray] = []
    for step, ranks in enumerate(steps):
        (x, labels), after = _batch(problem, step), np.concatenate([r.shard for r in ranks])
        rows = np.arange(len(before))
        if case.sample_rate < 1:
            rows = np.union1d(np.flatnonzero((after != before).any(1)), labels)
            if not _is_new_sample(rows, earlier, case.sample_rate * len(before)):
                return [math.nan] * 3
            earlier.append(rows)
        embeddings = x @ ranks[0].trunk.T.astype(np.float64)
        dense = dense_step(embeddings, np.searchsorted(rows, labels), before[rows], MARGIN)
        gradient = dense.weight_gradient / len(x) + DECAY * before[rows]
        velocity[rows] = MOMENTUM * velocity[rows] + gradient
        update = relative_error((before - after)[rows], LR * velocity[rows])
        for loss, _, trunk_gradient, _ in ranks:
            for_trunk = relative_error(trunk_gradient, dense.x_gradient.T @ x / len(x))
            errors.append([relative_error(loss, dense.losses.mean()), for_trunk, update])
        before = after
    return np.max(errors, 0).tolist()


def _is_new_sample(rows: np.ndarray, earlier: list[np.ndarray], size: float) -> bool:
    repeats = (len(np.intersect1d(rows, other)) > size / 2 for other in earlier)
    return math.isclose(len(rows), size, rel_tol=0.05) and not any(repeats)
