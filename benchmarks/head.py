"""A head's whole step on one GPU, beside its peers: forward, backward, and SGD with momentum.

    python -m benchmarks.head --insightface DIR --output benchmarks/results/head.json

DIR is a checkout of github.com/deepinsight/insightface. Each contender's first step is checked
against float64 before it is timed.
"""

import argparse
import itertools
import os
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks import timing
from benchmarks.contenders import (
    SGD,
    WIDTH,
    Compiled,
    Contender,
    InsightFace,
    Ours,
    OursAdamW,
    OursOverScores,
    OursWithLabels,
    fill,
)
from benchmarks.exact import CHUNK, exact
from benchmarks.plot import plot_steps
from benchmarks.watch_draws import watching_draws
from mpsoftmax.core.initial import random_rows
from mpsoftmax.torch import ShardedSoftmaxHead

MILLION = 2**20


def cases(insightface: Path) -> dict[str, tuple[int, int, float, dict[str, Callable]]]:
    """By name: batch, classes, sample rate, contenders."""
    peer = partial(InsightFace, folder=insightface)
    lean = {"mpsoftmax, memory_budget=0": partial(Ours, memory_budget=0)}
    pair = {"mpsoftmax": Ours, "InsightFace fp16": peer}
    others = {
        "torch.compile": Compiled,
        "mpsoftmax, native engine": partial(Ours, engine="native"),
        "mpsoftmax, ShardAdamW": OursAdamW,
    }
    sampled = {name: partial(make, sample_rate=0.1) for name, make in pair.items()}
    losses = {kind: partial(Ours, kind=kind) for kind in ("filtered", "curricular", "magface")}
    centers = {
        "mpsoftmax, 3 × the classes": lambda classes: Ours(3 * classes),
        "mpsoftmax, sub_centers=3": partial(Ours, sub_centers=3),
        "torch.compile, 3 centres": partial(Compiled, sub_centers=3),
    }
    heavy = {"bfloat16 rows": partial(Ours, weight_dtype="bfloat16")}
    light = {"bfloat16 rows, no momentum": partial(Ours, weight_dtype="bfloat16", momentum=0)}
    drawing = partial(Ours, gradient_samples=16)
    plain = partial(drawing, momentum=0, decay=0)
    draws = {
        "exact, plain SGD": partial(Ours, momentum=0, decay=0),
        "draws, plain SGD": plain,
        "draws, plain SGD, int8": partial(plain, compute_dtype="int8"),
        "draws": drawing,
        "draws, bfloat16 rows": partial(drawing, weight_dtype="bfloat16"),
    }
    most = {"draws, plain SGD, bfloat16 rows": partial(plain, weight_dtype="bfloat16")}
    return {
        "million": (1024, MILLION, 1.0, {**pair, **lean, **others}),
        "losses": (
            1024,
            MILLION,
            1.0,
            {"mpsoftmax": Ours, "over scores": OursOverScores, **losses},
        ),
        "labels": (1024, MILLION, 1.0, {"over scores": OursOverScores, "8 labels": OursWithLabels}),
        "draws": (1024, MILLION, 1.0, draws),
        "draws-large-batch": (4096, 2**18, 1.0, {"mpsoftmax": Ours, "draws": drawing}),
        "draws-75": (1024, 75_000_000, 1.0, most),
        "sub-centers": (1024, 2**18, 1.0, centers),
        "bfloat16": (1024, MILLION, 1.0, heavy | light),
        "large-batch": (4096, 2**18, 1.0, pair),
        "sampled": (1024, MILLION, 0.1, sampled),
        "small": (1024, 11_679, 1.0, pair),
        "ten-million": (1024, 10 * MILLION, 1.0, lean),
        "capacity": (1024, 16_000_000, 1.0, {"mpsoftmax": Ours}),
        "capacity-36": (1024, 36_000_000, 1.0, heavy),
        "capacity-75": (1024, 75_000_000, 1.0, light),
        "capacity-125": (1024, 125_000_000, 1.0, light),
    }


def inputs(batch: int, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    labels = torch.randint(classes, (batch,), device="cuda")
    labels[:8] = classes - 1 - torch.arange(8, device="cuda") // 2
    return torch.randn(batch, WIDTH, device="cuda", requires_grad=True), labels


def checked_first_step(
    contender: Contender, x: torch.Tensor, labels: torch.Tensor, rate: float
) -> dict:
    """Errors of the loss, the embeddings' gradient and the last rows' update."""
    weight = contender.weight.detach()
    rows = torch.arange(max(0, len(weight) - CHUNK), len(weight), device="cuda")
    if narrow := weight.dtype == torch.bfloat16:
        # An ordinary step would be lost among the rounding errors.
        contender.optimizer.param_groups[0]["lr"] = 1e6
    draws = isinstance(contender, Ours) and contender.head.gradient_samples
    if rate == 1 and not draws:
        before, expected = weight[rows], exact(x, labels, weight, contender.kind)
        timing.free_memory()
    started = time.perf_counter()
    with watching_draws() as drawn:
        loss = contender.step(x, labels)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    if draws:
        # The card may have no room for the first weights beside these.
        after = weight[rows]
        fill(weight)
        before = weight[rows]
        expected = exact(x, labels, weight, contender.kind, drawn=drawn[0].long())
        weight[rows] = after
    if rate < 1:
        sample, initial = contender.sampled_rows(), torch.empty_like(weight)
        fill(initial)
        assert len(sample) == int(rate * len(weight))
        expected = exact(x, torch.searchsorted(sample, labels), initial[sample])
        rows, before = sample[-CHUNK:], initial[sample[-CHUNK:]]
    found = (loss, x.grad, contender.first_gradient(rows, before))
    errors = [timing.relative_error(*pair) for pair in zip(found, expected)]
    if not all(error < limit for error, limit in zip(errors, contender.limits)):
        raise SystemExit(f"wrong result: errors {errors}, limits {contender.limits}")
    if narrow:
        contender.optimizer.param_groups[0]["lr"] = SGD["lr"]
        fill(weight)
    return {"errors": errors, "first_step_s": round(seconds, 2)}


def measure(make: Callable, batch: int, classes: int, rate: float) -> dict:
    contender = make(classes)
    x, labels = inputs(batch, classes := len(contender.weight))
    check = checked_first_step(contender, x, labels, rate)
    timing.free_memory()
    # Labels and embeddings vary, or the head would learn its batch by heart.
    batches = itertools.cycle(
        [(torch.randn_like(x), torch.randint_like(labels, classes)) for _ in range(8)]
    )

    def step() -> None:
        x, labels = next(batches)
        contender.step(x.detach().requires_grad_(), labels)

    row = timing.time_steps(step)
    state = [contender.weight, *contender.optimizer.state[contender.weight].values()]
    row["workspace_gib"] = round(row["peak_gib"] - sum(a.nbytes for a in state) / 2**30, 3)
    return {**row, **check}


def making(classes: int) -> dict:
    """Seconds to make a head of bfloat16 rows, whose last rows must be the seed's, rounded."""
    started = time.perf_counter()
    head = ShardedSoftmaxHead(classes, WIDTH, weight_dtype="bfloat16", seed=0, device="cuda")
    torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    for rows, values in random_rows(0, range(classes - CHUNK, classes), WIDTH):
        if not head.weight[rows.start : rows.stop].cpu().equal(torch.from_numpy(values).bfloat16()):
            raise SystemExit(f"wrong initial values in {rows}")
    return {"seconds": round(seconds, 1), "cores": os.cpu_count()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--insightface", type=Path, default=Path("peers/insightface"))
    # The last case needs an H200.
    parser.add_argument("--cases", nargs="+", choices=cases(Path()), default=[*cases(Path())][:-1])
    parser.add_argument("--rounds", type=int, default=1, help="in which the contenders take turns")
    parser.add_argument("--only", default="", help="contenders whose name has this text")
    parser.add_argument("--output", type=Path, help="JSON file for the figures")
    parser.add_argument("--plot", type=Path, help="image file for the first case")
    args = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)

    results = timing.Results(args.output, width=WIDTH, rounds=args.rounds)
    for case in args.cases:
        batch, classes, rate, contenders = cases(args.insightface)[case]
        where = {"case": case, "batch": batch, "classes": classes, "sample_rate": rate}
        runs = {
            name: partial(measure, make, batch, classes, rate)
            for name, make in contenders.items()
            if args.only in name
        }
        # At odd sizes cuBLAS leaves its fast kernels, and the bare products are no floor.
        if case in ("million", "large-batch", "bfloat16", "draws", "draws-large-batch"):
            runs["three bare products"] = partial(timing.time_bare_products, batch, classes, WIDTH)
        for name, row in timing.in_rounds(runs, args.rounds).items():
            results.add(**where, head=name, **row)
        timing.free_memory()
        if case == "capacity-75":
            results.add(**where, head="making the head", **making(classes))
    # Last, since the profiler slows every later launch.
    for case, name in {"million": "mpsoftmax", "draws": "draws, plain SGD"}.items():
        if case in args.cases:
            make = cases(args.insightface)[case][3][name]
            step = partial(make(MILLION).step, *inputs(1024, MILLION))
            timing.time_steps(step)
            results.add(case=case, head=f"{name}, by kernel", profile=timing.print_profile(step))
    if args.plot:
        plot_steps(
            results.head["card"], [r for r in results.rows if r["case"] == args.cases[0]], args.plot
        )


if __name__ == "__main__":
    main()
