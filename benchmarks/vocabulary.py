"""A language model's output layer on one GPU, both passes in bfloat16, beside its peers.

    pip install "liger-kernel[cutedsl]" cut-cross-entropy trl
    python -m benchmarks.vocabulary --output benchmarks/results/vocabulary.json

All get bfloat16 weights and return bfloat16 gradients, except that the heads' are float32.
The cases named "log-probs" time each token's log-probability and entropy. A peer that is not
installed is left out.
"""

import argparse
import importlib.util
import re
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn import functional

from benchmarks import timing
from benchmarks.exact import CHUNK, exact
from mpsoftmax.torch import ShardedSoftmaxHead, linear_cross_entropy, linear_log_probs

WIDTH, CLASSES = 2048, 131_072
DRAWN = "mpsoftmax, 64 draws"


class Case(NamedTuple):
    batch: int = 8192
    ignored: float = 0.0
    softcap: float | None = None
    # Of the logits. 3 gives the peaked softmax of a model in training.
    deviation: float = 3.0
    # Whether the classes' probabilities and the labels follow Zipf's law, as words do.
    popular: bool = False
    # The weight of an entropy bonus in the loss, which then needs more than a cross-entropy.
    bonus: float = 0.0
    backward: bool = True


CASES = {
    "default": Case(),
    "half ignored": Case(ignored=0.5),
    "softcap": Case(softcap=30.0),
    "small batch": Case(batch=1024),
    "large logits": Case(deviation=10.0),
    "popular classes": Case(deviation=1.0, popular=True),
    "log-probs": Case(bonus=0.5),
    "log-probs forward": Case(bonus=0.5, backward=False),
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


def eager_log_probs(x, weight, labels) -> tuple[torch.Tensor, torch.Tensor]:
    logits = x @ weight.T
    log_probs = logits.log_softmax(1, torch.promote_types(logits.dtype, torch.float32))
    return log_probs.gather(1, labels[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(1)


def liger_log_probs(x, weight, labels) -> tuple[torch.Tensor, torch.Tensor]:
    from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction as Function

    losses, entropy = Function.apply(x, weight, labels, return_entropy=True)
    return -losses, entropy


def trl_log_probs(x, weight, labels) -> tuple[torch.Tensor, ...]:
    """With the chunks that its trainers take."""
    from trl.kernels import ChunkedLogProbFunction

    return ChunkedLogProbFunction.apply(x, weight, None, labels, 1.0, 32768, None, 1.0, ["entropy"])


def with_bonus(found: Callable, values: torch.Tensor, case: Case) -> tuple[torch.Tensor, Callable]:
    weight = values.detach().requires_grad_()

    def loss(x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        log_probs, entropy, *_ = found(x, weight, labels)
        return -(log_probs + case.bonus * entropy).mean()

    return weight, loss


def head(values: torch.Tensor, case: Case, **options) -> tuple[torch.Tensor, Callable]:
    made = ShardedSoftmaxHead(*values.shape, device="meta", **options).to_empty(device="cuda")
    made.weight.detach().copy_(values)
    return made.weight, made


IN_EVERY_CASE = {
    "mpsoftmax": partial(function, linear_cross_entropy),
    DRAWN: partial(function, partial(linear_cross_entropy, gradient_samples=64)),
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
WITH_BONUS = {
    "mpsoftmax": partial(with_bonus, linear_log_probs),
    "torch.compile": partial(with_bonus, torch.compile(eager_log_probs, dynamic=False)),
    "Liger, CuTe": partial(with_bonus, liger_log_probs),
    "TRL": partial(with_bonus, trl_log_probs),
}
PACKAGES = {
    "Liger": "liger_kernel",
    "Liger, CuTe": "cutlass",
    "cut-cross-entropy": "cut_cross_entropy",
    "TRL": "trl",
}


@cache
def problem(case: Case) -> tuple[torch.Tensor, ...]:
    """The inputs, the labels and the weight."""
    torch.manual_seed(0)
    x = torch.randn(case.batch, WIDTH, device="cuda").bfloat16()
    labels = torch.randint(CLASSES, (case.batch,), device="cuda")
    labels[torch.rand(case.batch, device="cuda") < case.ignored] = -100
    values = torch.randn(CLASSES, WIDTH, device="cuda") * (case.deviation / WIDTH**0.5)
    if case.popular:
        ranks = torch.arange(1, CLASSES + 1, device="cuda")
        x[:, 0], values[:, 0], labels = 1, -ranks.log(), (1 / ranks).multinomial(case.batch, True)
    return x, labels, values.bfloat16()


def exact_with_bonus(case: Case) -> tuple[torch.Tensor, ...]:
    x, labels, values = problem(case)
    x, (weight, loss_of) = x.double(), with_bonus(eager_log_probs, values.double(), case)
    total = 0
    for rows, own in zip(x.requires_grad_().split(512), labels.split(512)):
        (loss := loss_of(rows, own) * len(rows) / len(x)).backward()
        total += loss.detach()
    return total, x.grad, weight.grad[-CHUNK:].clone()


@cache
def expected(case: Case) -> tuple[torch.Tensor, ...]:
    if case.bonus:
        return exact_with_bonus(case)
    x, labels, values = problem(case)
    counted = labels >= 0
    found = exact(x[counted], labels[counted], values, margin=False, softcap=case.softcap)
    x_gradient = found.x_gradient.new_zeros(x.shape).index_put((counted,), found.x_gradient)
    return found._replace(x_gradient=x_gradient)


def prepare(name: str, case: Case) -> Callable[[], tuple[torch.Tensor, ...]]:
    """A step that returns the loss and both gradients, or the loss alone."""
    x, labels, values = problem(case)
    make = (WITH_BONUS if case.bonus else CONTENDERS)[name]
    x, (weight, loss_of) = x.detach().requires_grad_(), make(values, case)

    def step() -> tuple[torch.Tensor, ...]:
        x.grad = weight.grad = None
        loss = loss_of(x, labels)
        loss.backward()
        return loss.detach(), x.grad, weight.grad[-CHUNK:]

    return step if case.backward else torch.no_grad()(lambda: (loss_of(x, labels),))


def errors_of(found: Iterable[torch.Tensor], case: Case) -> list[float]:
    return list(map(timing.relative_error, found, expected(case)))


def errors_allowed(name: str, step: Callable, case: Case, errors: list[float]) -> bool:
    """Without bias, the mean of 16 drawn gradients has a quarter of the error of one."""
    if name != DRAWN:
        return all(error < 5e-3 for error in errors)
    means = [part.float() / 16 for part in step()]
    for _ in range(15):
        means = [mean + part.float() / 16 for mean, part in zip(means, step())]
    pairs = zip(errors_of(means, case), errors)
    return errors[0] < 5e-3 and all(of_all < 5e-3 + of_one / 3 for of_all, of_one in pairs)


def measure(name: str, case: Case) -> dict:
    step = prepare(name, case)
    errors = errors_of(step(), case)
    if "mpsoftmax" in name and not errors_allowed(name, step, case, errors):
        raise SystemExit(f"wrong result: errors {errors}")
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
        table = WITH_BONUS if case.bonus else CONTENDERS if title == "default" else IN_EVERY_CASE
        names = [name for name in table if importlib.util.find_spec(PACKAGES.get(name, "torch"))]
        runs = {"bare products": partial(timing.time_bare_products, case.batch, CLASSES, WIDTH)}
        runs |= {name: partial(measure, name, case) for name in names}
        runs = {name: run for name, run in runs.items() if re.search(args.only, f"{title}: {name}")}
        for name, row in timing.in_rounds(runs, args.rounds).items():
            results.add(case=title, contender=name, rounds=args.rounds, **row)


if __name__ == "__main__":
    main()
