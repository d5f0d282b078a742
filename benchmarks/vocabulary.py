"""A language model's output layer on one GPU, both passes in bfloat16, beside its peers.

    pip install liger-kernel cut-cross-entropy
    python -m benchmarks.vocabulary --output benchmarks/results/vocabulary.json

All get bfloat16 weights and return bfloat16 gradients, except that the heads' are float32.
"""

import argparse
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn import functional

from benchmarks import timing
from benchmarks.exact import CHUNK, exact
from mpsoftmax.torch import ShardedSoftmaxHead, linear_cross_entropy

WIDTH, CLASSES = 2048, 131_072


class Case(NamedTuple):
    batch: int = 8192
    ignored: float = 0.0
    softcap: float | None = None
    # Of the logits. 3 gives the peaked softmax of a model in training.
    deviation: float = 3.0


CASES = {
    "default": Case(),
    "half ignored": Case(ignored=0.5),
    "softcap": Case(softcap=30.0),
    "small batch": Case(batch=1024),
    "large logits": Case(deviation=10.0),
}


def eager(x, weight, labels, softcap=None) -> torch.Tensor:
    logits = (x @ weight.T).float()
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    return functional.cross_entropy(logits, labels)


def liger(x, weight, labels, softcap=None) -> torch.Tensor:
    from liger_kernel.transformers.fused_linear_cross_entropy import (
        LigerFusedLinearCrossEntropyLoss,
    )

    return LigerFusedLinearCrossEntropyLoss(softcap=softcap)(weight, x, labels)


def cut(x, weight, labels, softcap=None) -> torch.Tensor:
    import cut_cross_entropy

    return cut_cross_entropy.linear_cross_entropy(x, weight, labels, softcap=softcap)


def pytorch_chunked(x, weight, labels, softcap=None) -> torch.Tensor:
    options = torch.nn.LinearCrossEntropyOptions()
    return functional.linear_cross_entropy(x, weight, labels, options=options)


def per_token(x, weight, labels, softcap=None) -> torch.Tensor:
    return linear_cross_entropy(x, weight, labels, reduction="none").mean()


def function(loss: Callable, values: torch.Tensor, case: Case) -> tuple[torch.Tensor, Callable]:
    weight = values.detach().requires_grad_()
    return weight, lambda x, labels: loss(x, weight, labels, softcap=case.softcap)


def head(values: torch.Tensor, case: Case, **options) -> tuple[torch.Tensor, Callable]:
    made = ShardedSoftmaxHead(*values.shape, device="meta", **options).to_empty(device="cuda")
    made.weight.detach().copy_(values)
    return made.weight, made


IN_EVERY_CASE = {
    "mpsoftmax": partial(function, linear_cross_entropy),
    "torch.compile": partial(function, torch.compile(eager, dynamic=False)),
    "Liger": partial(function, liger),
    "cut-cross-entropy": partial(function, cut),
}
CONTENDERS = IN_EVERY_CASE | {
    "mpsoftmax, per token": partial(function, per_token),
    "mpsoftmax head": head,
    "mpsoftmax head, memory_budget=0": partial(head, memory_budget=0),
    "eager PyTorch": partial(function, eager),
}
if hasattr(functional, "linear_cross_entropy"):
    CONTENDERS["PyTorch's linear_cross_entropy"] = partial(function, pytorch_chunked)


@cache
def problem(case: Case) -> tuple[torch.Tensor, ...]:
    """The inputs, the labels and the weight."""
    torch.manual_seed(0)
    x = torch.randn(case.batch, WIDTH, device="cuda").bfloat16()
    labels = torch.randint(CLASSES, (case.batch,), device="cuda")
    labels[torch.rand(case.batch, device="cuda") < case.ignored] = -100
    values = torch.randn(CLASSES, WIDTH, device="cuda") * (case.deviation / WIDTH**0.5)
    return x, labels, values.bfloat16()


@cache
def expected(case: Case) -> tuple[torch.Tensor, ...]:
    x, labels, values = problem(case)
    counted = labels >= 0
    found = exact(x[counted], labels[counted], values, margin=False, softcap=case.softcap)
    x_gradient = found.x_gradient.new_zeros(x.shape).index_put((counted,), found.x_gradient)
    return found._replace(x_gradient=x_gradient)


def prepare(name: str, case: Case) -> Callable[[], tuple[torch.Tensor, ...]]:
    """A step that returns the loss and both gradients."""
    x, labels, values = problem(case)
    x, (weight, loss_of) = x.detach().requires_grad_(), CONTENDERS[name](values, case)

    def step() -> tuple[torch.Tensor, ...]:
        x.grad = weight.grad = None
        loss = loss_of(x, labels)
        loss.backward()
        return loss.detach(), x.grad, weight.grad

    return step


def measure(name: str, case: Case) -> dict:
    wanted, step = expected(case), prepare(name, case)
    found = step()
    errors = list(map(timing.relative_error, (*found[:2], found[2][-CHUNK:]), wanted))
    if "mpsoftmax" in name and not all(error < 5e-3 for error in errors):
        raise SystemExit(f"wrong result: errors {errors}")
    del found
    held_gib = torch.cuda.memory_allocated() / 2**30
    row = timing.time_steps(step)
    workspace_gib = round(row.pop("peak_gib") - held_gib, 3)
    return row | {"workspace_gib": workspace_gib, "errors": errors}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", default="", help="a regular expression for 'case: contender'")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path, help="JSON file for the figures")
    args = parser.parse_args()

    results = timing.Results(args.output, width=WIDTH, classes=CLASSES)
    for title, case in CASES.items():
        names = CONTENDERS if title == "default" else IN_EVERY_CASE
        runs = {"bare products": partial(timing.time_bare_products, case.batch, CLASSES, WIDTH)}
        runs |= {name: partial(measure, name, case) for name in names}
        runs = {name: run for name, run in runs.items() if re.search(args.only, f"{title}: {name}")}
        for name, row in timing.in_rounds(runs, args.rounds).items():
            results.add(case=title, contender=name, rounds=args.rounds, **row)


if __name__ == "__main__":
    main()
