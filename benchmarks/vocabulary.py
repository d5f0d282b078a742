"""A language model's output layer on one GPU, both passes in bfloat16, beside its peers.

    pip install liger-kernel cut-cross-entropy
    python -m benchmarks.vocabulary --output benchmarks/results/vocabulary.json

The peers get bfloat16 weights and return bfloat16 gradients. Ours reads and writes float32.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional

from benchmarks import timing
from benchmarks.exact import CHUNK, exact
from mpsoftmax.torch import ShardedSoftmaxHead

BATCH, WIDTH, CLASSES = 8192, 2048, 131_072


def eager(x: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy((x @ weight.T).float(), labels)


def liger(x: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    from liger_kernel.transformers.fused_linear_cross_entropy import (
        LigerFusedLinearCrossEntropyLoss,
    )

    return LigerFusedLinearCrossEntropyLoss()(weight, x, labels)


def cut(x: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor, **options) -> torch.Tensor:
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(x, weight, labels, **options)


def peer(function: Callable, values: torch.Tensor) -> tuple[torch.Tensor, Callable]:
    weight = values.cuda().requires_grad_()
    return weight, lambda x, labels: function(x, weight, labels)


def ours(values: torch.Tensor, **options) -> tuple[torch.Tensor, Callable]:
    head = ShardedSoftmaxHead(CLASSES, WIDTH, device="meta", **options).to_empty(device="cuda")
    head.weight.detach().copy_(values.cuda())
    return head.weight, head


CONTENDERS = {
    "mpsoftmax": ours,
    "mpsoftmax, memory_budget=0": partial(ours, memory_budget=0),
    "eager PyTorch": partial(peer, eager),
    "torch.compile": lambda values: peer(torch.compile(eager), values),
    "Liger": partial(peer, liger),
    "cut-cross-entropy": partial(peer, cut),
    "cut-cross-entropy, no filter": partial(peer, partial(cut, filter_eps=None)),
}


def measure(name: str, x, labels, values, expected) -> dict:
    weight, loss_of = CONTENDERS[name](values)

    def step() -> torch.Tensor:
        x.grad = weight.grad = None
        loss = loss_of(x, labels)
        loss.backward()
        return loss.detach()

    found = (step(), x.grad, weight.grad[-CHUNK:])
    errors = [timing.relative_error(a, b.cuda()) for a, b in zip(found, expected)]
    if "mpsoftmax" in name and max(errors) > 5e-3:
        raise SystemExit(f"wrong result: errors {errors}")
    del found
    timing.free_memory()
    row = timing.time_steps(step)
    row["workspace_gib"] = round(row["peak_gib"] - 2 * (x.nbytes + weight.nbytes) / 2**30, 3)
    return {**row, "errors": errors}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", default="", help="contenders whose name has this text")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path, help="JSON file for the figures")
    args = parser.parse_args()

    torch.manual_seed(0)
    x = torch.randn(BATCH, WIDTH, device="cuda").bfloat16().requires_grad_()
    labels = torch.randint(CLASSES, (BATCH,), device="cuda")
    # Logits with a deviation of 3 give the peaked softmax of a model in training.
    values = (torch.randn(CLASSES, WIDTH, device="cuda") * 3 / WIDTH**0.5).bfloat16()
    expected, values = [a.cpu() for a in exact(x, labels, values, margin=False)], values.cpu()
    results = timing.Results(
        args.output, batch=BATCH, width=WIDTH, classes=CLASSES, rounds=args.rounds
    )
    bare = partial(timing.bare_products, BATCH, CLASSES, WIDTH)
    runs = {"three bare products": lambda: timing.time_steps(bare())}
    for name in CONTENDERS:
        if args.only in name:
            runs[name] = partial(measure, name, x, labels, values, expected)
    for name, row in timing.in_rounds(runs, args.rounds).items():
        results.add(head=name, **row)


if __name__ == "__main__":
    main()
