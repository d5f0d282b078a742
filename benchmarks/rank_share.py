"""What one of 8 ranks does in a step: the whole batch against an eighth of the classes.

    python -m benchmarks.rank_share --insightface DIR --output benchmarks/results/rank_share.json

Both heads run the code for several ranks, and issue every collective on an NCCL group of one.
So the figures hold the host's cost of the collectives, but no transfer.
"""

import argparse
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks import timing
from benchmarks.contenders import SGD, WIDTH, InsightFace, Ours, join_one_rank_group
from benchmarks.head import inputs, measure
from mpsoftmax.torch.distributed import collectives

BATCH = 1024
# By name: an eighth of the classes, and the sample rate.
CASES = {"MS1MV3": (11_679, 1.0), "2^20 classes": (2**17, 1.0), "WebFace42M": (257_488, 0.2)}


class OneOfMany(Ours):
    def __init__(self, classes: int, **options: object) -> None:
        ranks = collectives.Ranks(dist.group.WORLD)
        with mock.patch("mpsoftmax.torch.head.ranks_of", lambda group: ranks):
            super().__init__(classes, **options)


class Captured(OneOfMany):
    """The whole step as the caller's own CUDA graph. Two steps that change nothing come first."""

    def __init__(self, classes: int, **options: object) -> None:
        super().__init__(classes, fixed_batch=True, **options)
        lr = self.optimizer.param_groups[0]["lr"] = torch.zeros((), device="cuda")
        self.x, self.labels = inputs(BATCH, classes)
        stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(2):
                super().step(self.x, self.labels)
        with torch.cuda.graph(self.graph, stream=stream):
            self.result = super().step(self.x, self.labels)
        self.optimizer.state[self.weight]["momentum_buffer"].zero_()
        lr.fill_(SGD["lr"])

    def step(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        self.x.detach().copy_(x.detach())
        self.labels.copy_(labels)
        self.graph.replay()
        x.grad = self.x.grad
        return self.result


def pytorch_alone() -> dict:
    """A step whose loss is one sum and whose optimizer has nothing to do. No head takes less."""
    x, _ = inputs(BATCH, 8)
    optimizer = torch.optim.SGD([torch.zeros((), device="cuda")])

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = x.detach().requires_grad_().sum()
        loss.backward()
        optimizer.step()

    return timing.time_steps(step)


def with_a_trunk(compile_head: bool) -> dict:
    """A small trunk under `torch.compile`, with the head inside or outside it."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(WIDTH, 2048), torch.nn.GELU(), torch.nn.Linear(2048, WIDTH)]
    trunk, ours = torch.nn.Sequential(*layers).cuda(), OneOfMany(2**17)
    x, labels = inputs(BATCH, 2**17)
    embed = trunk if compile_head else torch.compile(trunk)

    def model(x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return ours.head(embed(x), labels)

    forward = torch.compile(model) if compile_head else model

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = forward(x.detach(), labels)
        loss.backward()
        ours.optimizer.step()

    return timing.time_steps(step)


def counts(step: Callable[[], object]) -> dict:
    """What the host issues in a step, once the head's graphs replay."""
    for _ in range(8):
        step()
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile:
        step()
        torch.cuda.synchronize()
    names = Counter(e.name for e in profile.events() if e.device_type.name == "CPU")
    kinds = {
        "collectives": ("nccl:",),
        "host_exchanges": ("gloo:",),
        "graphs": ("cudaGraphLaunch",),
        "launches": ("cudaLaunchKernel", "cuLaunchKernel", "cudaMemcpyAsync", "cudaMemsetAsync"),
    }
    return {
        kind: sum(count for name, count in names.items() if name.startswith(starts))
        for kind, starts in kinds.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--insightface", type=Path, default=Path("peers/insightface"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    parser.add_argument("--output", type=Path, help="JSON file for the figures")
    parser.add_argument("--one-thread", action="store_true", help="backward on the calling thread")
    args = parser.parse_args()
    torch.autograd.set_multithreading_enabled(not args.one_thread)
    warnings.simplefilter("ignore", FutureWarning)
    join_one_rank_group()

    results = timing.Results(
        args.output, batch=BATCH, width=WIDTH, rounds=args.rounds, one_thread=args.one_thread
    )
    heads = {
        "InsightFace fp16": partial(InsightFace, folder=args.insightface),
        "mpsoftmax": OneOfMany,
        "fixed_batch=True": partial(OneOfMany, fixed_batch=True),
    }
    for case, (classes, rate) in CASES.items():
        runs = {
            name: partial(measure, partial(make, sample_rate=rate), BATCH, classes, rate)
            for name, make in heads.items()
        }
        if classes == 11_679:
            runs["PyTorch alone"] = pytorch_alone
        if classes == 2**17:
            runs["three bare products"] = partial(timing.time_bare_products, BATCH, classes, WIDTH)
            drawing = partial(OneOfMany, gradient_samples=16)
            runs["16 draws"] = partial(measure, drawing, BATCH, classes, rate)
            runs["in the caller's graph"] = partial(measure, Captured, BATCH, classes, rate)
        for name, row in timing.in_rounds(runs, args.rounds).items():
            results.add(case=case, classes=classes, sample_rate=rate, head=name, **row)
    if args.compile:
        names = {"trunk alone": False, "trunk and head": True}
        runs = {name: partial(with_a_trunk, inside) for name, inside in names.items()}
        for name, row in timing.in_rounds(runs, args.rounds).items():
            results.add(case="torch.compile", head=name, **row)
    # Last, since the profiler slows every later launch.
    for name, make in heads.items():
        results.add(
            case="counts", head=name, **counts(partial(make(11_679).step, *inputs(BATCH, 11_679)))
        )


if __name__ == "__main__":
    main()
