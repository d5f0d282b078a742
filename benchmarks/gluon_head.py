"""The Gluon head's whole step: forward, backward, and SGD with momentum, with ArcFace.

    python -m benchmarks.gluon_head cpu     # 4 CPU contexts, beside a hand-written ctx_group graph
    python -m benchmarks.gluon_head triton  # the Triton engine in bfloat16, behind CPU embeddings

On the CPU each contender runs in a process of its own, whose peak resident memory is reported.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from mpsoftmax import ArcFace, ShardedSoftmaxHead, ShardedTrainer
from mpsoftmax.check.dense import dense_step
from mpsoftmax.gluon.compat import mx

WIDTH, MARGIN = 512, ArcFace()
SGD = {"learning_rate": 0.1, "momentum": 0.9}
CPU_BATCH, CPU_CLASSES, CPU_CONTEXTS = 512, 100_000, [mx.cpu(i) for i in range(4)]


def inputs(batch: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    # With the head's own seed, each embedding would be a multiple of a class's row.
    generator = np.random.default_rng(1)
    return generator.standard_normal((batch, WIDTH), np.float32), generator.integers(
        classes, size=batch
    )


def make_head(classes: int, ctx: list, **options) -> ShardedSoftmaxHead:
    head = ShardedSoftmaxHead(classes, WIDTH, ctx, margin=MARGIN, seed=0, **options)
    head.initialize()
    return head


def head_step(head: ShardedSoftmaxHead, ctx: list, batch: int) -> Callable[..., tuple]:
    """A step that returns the losses and the gradient of their sum, on each context."""
    trainer = ShardedTrainer(head, "sgd", SGD)
    xs, ys = (
        [mx.nd.array(part, c, part.dtype) for part, c in zip(np.split(a, len(ctx)), ctx)]
        for a in inputs(batch, head.num_classes)
    )
    for x in xs:
        x.attach_grad()

    def step(batch_size: int = batch) -> tuple:
        with mx.autograd.record():
            losses = head(xs, ys)
        mx.autograd.backward(losses)
        trainer.step(batch_size)
        return losses, [x.grad for x in xs]

    return step


def graph_step() -> Callable[[], tuple]:
    """As people write it: each group's logits in full, and a sum of denominators."""
    sym, rows = mx.sym, CPU_CLASSES // len(CPU_CONTEXTS)
    x, label, totals, targets = sym.L2Normalization(sym.var("data")), sym.var("label"), [], []
    for number in range(len(CPU_CONTEXTS)):
        with mx.AttrScope(ctx_group=f"group{number}"):
            weight = sym.L2Normalization(sym.var(f"fc{number}_weight", shape=(rows, WIDTH)))
            cosines = sym.FullyConnected(x, weight, no_bias=True, num_hidden=rows)
            mask = sym.one_hot(label - number * rows, rows)
            cosine = sym.sum(cosines * mask, axis=1, keepdims=True)
            change = cosine * (math.cos(0.5) - 1) - sym.sqrt(1 - cosine * cosine) * math.sin(0.5)
            logits = (cosines + sym.broadcast_mul(mask, change)) * MARGIN.scale
            totals.append(sym.sum(sym.exp(logits), axis=1))
            targets.append(sym.sum(logits * mask, axis=1))
    loss = sym.MakeLoss(sym.log(sym.add_n(*totals)) - sym.add_n(*targets))
    groups = {f"group{number}": ctx for number, ctx in enumerate(CPU_CONTEXTS)}
    module = mx.mod.Module(loss, ["data"], ["label"], group2ctxs=groups)
    module.bind([("data", (CPU_BATCH, WIDTH))], [("label", (CPU_BATCH,))], inputs_need_grad=True)
    parts = np.split(make_head(CPU_CLASSES, CPU_CONTEXTS).get_weight(), len(groups))
    module.set_params({f"fc{n}_weight": mx.nd.array(part) for n, part in enumerate(parts)}, {})
    module.init_optimizer(optimizer_params=SGD)
    batch = mx.io.DataBatch(*([mx.nd.array(a)] for a in inputs(CPU_BATCH, CPU_CLASSES)))

    def step() -> tuple:
        module.forward_backward(batch)
        module.update()
        return module.get_outputs(), module.get_input_grads()

    return step


def bare_step() -> Callable[[], None]:
    """The three products, each context with its share, issued in turn."""
    rows = CPU_CLASSES // len(CPU_CONTEXTS)
    shapes = [
        (CPU_BATCH, WIDTH),
        (rows, WIDTH),
        (CPU_BATCH, rows),
        (CPU_BATCH, WIDTH),
        (rows, WIDTH),
    ]
    arrays = [[mx.nd.random.normal(shape=s, ctx=ctx) for s in shapes] for ctx in CPU_CONTEXTS]

    def step() -> None:
        for x, weight, logits, _, _ in arrays:
            mx.nd.linalg.gemm2(x, weight, transpose_b=True, out=logits)
        for _, weight, logits, out, _ in arrays:
            mx.nd.linalg.gemm2(logits, weight, out=out)
        for x, _, logits, _, out in arrays:
            mx.nd.linalg.gemm2(logits, x, transpose_a=True, out=out)

    return step


CPU_CONTENDERS = {
    "three bare products": bare_step,
    "mpsoftmax": lambda: head_step(make_head(CPU_CLASSES, CPU_CONTEXTS), CPU_CONTEXTS, CPU_BATCH),
    "mpsoftmax, memory_budget=0": lambda: head_step(
        make_head(CPU_CLASSES, CPU_CONTEXTS, memory_budget=0), CPU_CONTEXTS, CPU_BATCH
    ),
    "hand-written ctx_group graph": graph_step,
}


def checked(results: tuple, expected: list[np.ndarray], limit: float) -> list[float]:
    found = (np.concatenate([part.asnumpy() for part in parts]) for parts in results)
    errors = [
        float(f"{np.linalg.norm(a - b) / np.linalg.norm(b):.1e}") for a, b in zip(found, expected)
    ]
    if not all(error < limit for error in errors):
        raise SystemExit(f"wrong result: errors {errors}")
    return errors


def serve(name: str) -> None:
    """In a child process: check a step against the first line of input, then time one a line."""
    step, expected = CPU_CONTENDERS[name](), [np.array(a) for a in json.loads(input())]
    results = step()
    mx.nd.waitall()
    print(json.dumps({"errors": checked(results, expected, 1e-4)} if results else {}), flush=True)
    for _ in sys.stdin:
        started = time.perf_counter()
        step()
        mx.nd.waitall()
        print(round(time.perf_counter() - started, 3), flush=True)


def ask(child: subprocess.Popen, line: str = ""):
    print(line, file=child.stdin, flush=True)
    if not (answer := child.stdout.readline()):
        raise SystemExit(f"{child.args[-1]} stopped")
    return json.loads(answer)


def peak_gib(child: subprocess.Popen) -> float:
    status = Path(f"/proc/{child.pid}/status").read_text()
    return round(int(status.split("VmHWM:")[1].split()[0]) / 2**20, 2)


def run_cpu(steps: int) -> dict:
    x, labels = inputs(CPU_BATCH, CPU_CLASSES)
    weight = make_head(CPU_CLASSES, CPU_CONTEXTS).get_weight()
    expected = json.dumps([a.tolist() for a in dense_step(x, labels, weight, MARGIN)[:2]])
    command = [sys.executable, "-m", "benchmarks.gluon_head", "cpu", "--child"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        children = [
            stack.enter_context(subprocess.Popen([*command, name], **pipes))
            for name in CPU_CONTENDERS
        ]
        rows = [{"head": child.args[-1], **ask(child, expected)} for child in children]
        # A shared machine's speed drifts by tens of percent, so the contenders take turns.
        rounds = [[ask(child) for child in children] for _ in range(steps)]
        for row, child, times in zip(rows, children, zip(*rounds)):
            spread = [min(times), max(times)]
            row.update(seconds=statistics.median(times), range=spread, peak_gib=peak_gib(child))
    print(*rows, sep="\n")
    return {"cores": os.cpu_count(), "mxnet": mx.__version__, "steps": steps, "rows": rows}


def run_triton() -> dict:
    import torch

    from benchmarks import timing
    from benchmarks.exact import exact

    batch, classes, ctx = 1024, 2**20, [mx.cpu()]
    rows = [{"head": "three bare products", **timing.time_bare_products(batch, classes, WIDTH)}]
    head = make_head(classes, ctx, engine="triton", compute_dtype="bfloat16")
    loss, gradient, _ = exact(
        *(torch.tensor(a).cuda() for a in (*inputs(batch, classes), head.get_weight()))
    )
    step = head_step(head, ctx, batch)
    (losses,), gradients = step()
    errors = checked(
        ([losses.mean()], gradients), [loss.item(), gradient.cpu().numpy() * batch], 1e-2
    )
    timing.free_memory()

    def finished_step() -> None:
        step()
        mx.nd.waitall()

    rows.append({"head": "mpsoftmax", **timing.time_steps(finished_step), "errors": errors})
    print(*rows, sep="\n")
    return {
        "card": torch.cuda.get_device_name(),
        "mxnet": mx.__version__,
        "rows": rows,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("where", choices=["cpu", "triton"])
    parser.add_argument("--steps", type=int, default=25, help="on the CPU")
    parser.add_argument("--output", type=Path, help="JSON file for the figures")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        serve(args.child)
        return
    results = run_cpu(args.steps) if args.where == "cpu" else run_triton()
    if args.output:
        args.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
