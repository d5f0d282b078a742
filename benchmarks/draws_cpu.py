"""A step with 16 draws beside the exact one, on one CPU core in float32, in both frameworks.

    OMP_NUM_THREADS=1 python -m benchmarks.draws_cpu --output benchmarks/results/draws_cpu.json

A step is ArcFace's forward and backward passes and SGD with momentum. Each head's first step is
checked against float64, given its draws. The heads then take turns, and the times are CPU time.
"""

import argparse
import json
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

import mpsoftmax.torch
from benchmarks.exact import exact
from benchmarks.gluon_head import MARGIN, SGD, WIDTH, head_step, inputs, make_head, mx
from benchmarks.timing import relative_error
from benchmarks.watch_draws import watching_draws

BATCH, CLASSES, DRAWS, ROUNDS = 512, 100_000, 16, 7
# A step returns the mean loss and its gradient for the embeddings.
Step = Callable[[], tuple[torch.Tensor, torch.Tensor]]


def gluon_head(draws: int | None) -> tuple[object, Step]:
    head = make_head(CLASSES, [mx.cpu()], gradient_samples=draws)
    run = head_step(head, [mx.cpu()], BATCH)

    def step() -> tuple[torch.Tensor, torch.Tensor]:
        (losses,), (gradient,) = run()
        mx.nd.waitall()
        return torch.tensor(losses.asnumpy()).mean(), torch.tensor(gradient.asnumpy()) / BATCH

    return head, step


def torch_head(draws: int | None) -> tuple[object, Step]:
    options = {"margin": MARGIN, "gradient_samples": draws, "seed": 0}
    head = mpsoftmax.torch.ShardedSoftmaxHead(CLASSES, WIDTH, **options)
    optimizer = mpsoftmax.torch.ShardSGD(head, SGD["learning_rate"], SGD["momentum"])
    x, labels = map(torch.tensor, inputs(BATCH, CLASSES))

    def step() -> tuple[torch.Tensor, torch.Tensor]:
        loss = head(leaf := x.detach().requires_grad_(), labels)
        loss.backward()
        optimizer.step()
        return loss.detach(), leaf.grad

    return head, step


def checked_first_step(head: object, step: Step) -> list[float]:
    before = torch.tensor(head.get_weight())
    with watching_draws() as drawn:
        found = step()
    x, labels = map(torch.tensor, inputs(BATCH, CLASSES))
    expected = exact(x, labels, before, drawn=torch.as_tensor(drawn[0]) if drawn else None)
    change = (before.double() - torch.tensor(head.get_weight())) / SGD["learning_rate"]
    errors = list(map(relative_error, (*found, change[-len(expected[2]) :]), expected))
    if not all(error < 1e-4 for error in errors):
        raise SystemExit(f"wrong result: errors {errors}")
    return errors


def measure(make: Callable[[int | None], tuple[object, Step]]) -> list[dict]:
    heads = {draws: make(draws) for draws in (None, DRAWS)}
    errors = {draws: checked_first_step(*pair) for draws, pair in heads.items()}
    times = {draws: [] for draws in heads}
    for _ in range(ROUNDS):
        for draws, (_, step) in heads.items():
            started = time.process_time()
            step()
            times[draws].append(round(time.process_time() - started, 3))
    return [
        {
            "draws": k,
            "seconds": statistics.median(t),
            "range": [min(t), max(t)],
            "errors": errors[k],
        }
        for k, t in times.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, help="JSON file for the figures")
    output = parser.parse_args().output
    torch.set_num_threads(1)
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    results = {"processor": processor, "batch": BATCH, "classes": CLASSES, "width": WIDTH}
    results |= {"gluon": measure(gluon_head), "torch": measure(torch_head)}
    print(text := json.dumps(results))
    if output:
        output.write_text(text + "\n")


if __name__ == "__main__":
    main()
