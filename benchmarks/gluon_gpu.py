"""The Gluon head's ArcFace step on `mx.gpu(0)`: forward, backward, and SGD with momentum.

    python -m benchmarks.gluon_gpu --output gluon_gpu.json

Each head's first step is checked against float64 before the steps are timed.
"""

import argparse
import gc
import json
import math
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.gluon_head import MARGIN, SGD, WIDTH, head_step, inputs, make_head
from benchmarks.watch_draws import watching_draws
from mpsoftmax.gluon.compat import mx

BATCH, GPU = 1024, mx.gpu(0)
CHECKED_ROWS, ERROR_LIMIT = 4096, 1e-2
WARM_UP_SECONDS, WINDOW_SECONDS, WINDOWS = 0.4, 0.2, 5
FLOAT16 = {"engine": "cuda", "compute_dtype": "float16"}
HEADS = {
    "cuda, float16": FLOAT16,
    "cuda, float16, memory_budget=0": FLOAT16 | {"memory_budget": 0},
    "cuda, float16, sample_rate=0.1": FLOAT16 | {"sample_rate": 0.1},
    "cuda, float16, 16 draws": FLOAT16 | {"gradient_samples": 16},
    "cuda, float32": {"engine": "cuda"},
    "cuda, float32, memory_budget=0": {"engine": "cuda", "memory_budget": 0},
    "native": {"engine": "native"},
    "native, sample_rate=0.1": {"engine": "native", "sample_rate": 0.1},
}


def unit_rows(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.linalg.norm(a := a.astype(np.float64), axis=1, keepdims=True)
    return a / lengths, lengths


def through_normalisation(gradient: np.ndarray, a: np.ndarray) -> np.ndarray:
    unit, lengths = unit_rows(a)
    return (gradient - unit * (gradient * unit).sum(1, keepdims=True)) / lengths


def exact_step(
    x: np.ndarray, labels: np.ndarray, weight: np.ndarray, drawn: np.ndarray | None = None
) -> list[np.ndarray]:
    """The losses, the embeddings' gradient and the last rows' gradient, given any draws."""
    scaled, targets = unit_rows(x)[0] * MARGIN.scale, unit_rows(weight[labels])[0]

    def block(start: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows = unit_rows(weight[start : start + CHECKED_ROWS])[0]
        is_target = labels[:, None] == np.arange(start, start + len(rows))
        return np.where(is_target, 0, np.exp(scaled @ rows.T)), rows, is_target

    def sums(start: int) -> np.ndarray:
        exponentials, rows, _ = block(start)
        return np.column_stack([exponentials @ rows, exponentials.sum(1)])

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        weighted, others = np.hsplit(sum(pool.map(sums, range(0, len(weight), CHECKED_ROWS))), [-1])
    angle = np.arccos((scaled * targets).sum(1, keepdims=True) / MARGIN.scale)
    assert (angle + MARGIN.margin < math.pi).all()
    target = MARGIN.scale * np.cos(angle + MARGIN.margin)
    total = others + np.exp(target)
    slope = -others / total * np.sin(angle + MARGIN.margin) / np.sin(angle)
    exponentials, _, is_target = block(max(len(weight) - CHECKED_ROWS, 0))
    if drawn is not None:
        weighted = others * np.mean([unit_rows(weight[column])[0] for column in drawn.T], 0)
        last = np.arange(len(weight))[-CHECKED_ROWS:]
        exponentials = others * (drawn[:, :, None] == last).mean(1)
    for_rows = (exponentials / total + is_target * slope).T @ scaled
    return [
        (np.log(total) - target)[:, 0],
        through_normalisation((weighted / total + targets * slope) * MARGIN.scale, x),
        through_normalisation(for_rows, weight[-CHECKED_ROWS:]),
    ]


def errors(found: list[np.ndarray], expected: list[np.ndarray]) -> list[float]:
    pairs = zip(found, expected, strict=True)
    return [float(f"{np.linalg.norm(a - b) / np.linalg.norm(b):.1e}") for a, b in pairs]


def used_gib() -> float:
    mx.nd.waitall()
    free, total = mx.context.gpu_memory_info(GPU.device_id)
    return (total - free) / 2**30


def free_memory() -> float:
    """Returns the GiB that are still in use."""
    gc.collect()
    mx.nd.waitall()
    GPU.empty_cache()
    return used_gib()


def time_steps(step: Callable[[], object]) -> dict:
    """Milliseconds a step over windows of back-to-back steps, after a warm-up."""

    def run(steps: int) -> float:
        started = time.perf_counter()
        for _ in range(steps):
            step()
        mx.nd.waitall()
        return (time.perf_counter() - started) / steps

    seconds = run(math.ceil(WARM_UP_SECONDS / run(3)))
    times = [round(run(math.ceil(WINDOW_SECONDS / seconds)) * 1e3, 2) for _ in range(WINDOWS)]
    return {"ms": statistics.median(times), "range_ms": [min(times), max(times)]}


def bare_products(classes: int, dtype: str) -> dict:
    product = mx.nd.dot if dtype == "float16" else mx.nd.linalg.gemm2
    x, weight = (mx.nd.random.normal(0, 0.05, (n, WIDTH), dtype, GPU) for n in (BATCH, classes))
    logits, x_gradient, gradient = product(x, weight, transpose_b=True), x.copy(), weight.copy()

    def step() -> None:
        product(x, weight, transpose_b=True, out=logits)
        product(logits, weight, out=x_gradient)
        product(logits, x, transpose_a=True, out=gradient)

    return time_steps(step)


def sharded_head(weight: np.ndarray, expected: list[np.ndarray], options: dict) -> dict:
    before, head = free_memory(), make_head(len(weight), [GPU], **options)
    step, (parameter,) = head_step(head, [GPU], BATCH), head.collect_params().values()
    with watching_draws() as drawn:
        (losses,), (x_gradient,) = step(batch_size=1)
    rows = np.arange(len(weight))[-CHECKED_ROWS:]
    if drawn:
        expected = exact_step(*inputs(BATCH, len(weight)), weight, drawn[0].asnumpy())
    if head.sample_rate < 1:
        sample = np.flatnonzero((head.get_weight() != weight).any(1))
        x, labels = inputs(BATCH, len(weight))
        expected = exact_step(x, np.searchsorted(sample, labels), weight[sample])
        rows = sample[-CHECKED_ROWS:]
    change = weight[rows] - parameter.data()[int(rows[0]) :].asnumpy()[rows - rows[0]]
    found = [losses.asnumpy(), x_gradient.asnumpy(), change / SGD["learning_rate"]]
    if not all(error < ERROR_LIMIT for error in errors(found, expected)):
        raise SystemExit(f"wrong result with {options}: errors {errors(found, expected)}")
    row = time_steps(step)
    workspace = used_gib() - before - 2 * weight.nbytes / 2**30
    return row | {"workspace_gib": round(workspace, 2), "errors": errors(found, expected)}


class DenseHead(mx.gluon.HybridBlock):
    """ArcFace as people write it in Gluon, in float16."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.weight = self.params.get("weight", shape=(classes, WIDTH), dtype="float16")

    def hybrid_forward(self, f, x, labels, weight):
        classes, scale = self.weight.shape[0], MARGIN.scale
        operands = f.L2Normalization(x) * scale, f.L2Normalization(weight)
        logits = f.FullyConnected(*operands, no_bias=True, num_hidden=classes)
        target = f.pick(logits, labels, keepdims=True)
        change = f.cos(f.arccos(target / scale) + MARGIN.margin) * scale - target
        logits = logits + f.broadcast_mul(f.one_hot(labels, classes, dtype="float16"), change)
        return -f.pick(f.log_softmax(logits), labels)


def dense_head(weight: np.ndarray, expected: list[np.ndarray]) -> dict:
    """Its errors are reported, whatever they are."""
    before, head = free_memory(), DenseHead(len(weight))
    values = {head.weight.name: mx.nd.array(weight, GPU).astype("float16")}
    head.collect_params().load_dict(values, ctx=GPU)
    del values
    free_memory()
    head.hybridize(static_alloc=True, static_shape=True)
    trainer = mx.gluon.Trainer(head.collect_params(), "sgd", SGD | {"multi_precision": True})
    x, labels = (mx.nd.array(a, GPU, t) for a, t in zip(inputs(BATCH, len(weight)), ("f2", "i4")))
    x.attach_grad()

    def step():
        with mx.autograd.record():
            losses = head(x, labels)
        losses.backward()
        trainer.step(BATCH)
        return losses

    found = [a.asnumpy() for a in (step(), x.grad, head.weight.grad()[-CHECKED_ROWS:])]
    row = time_steps(step)
    workspace = used_gib() - before - 2 * weight.nbytes / 2**30
    return row | {"workspace_gib": round(workspace, 2), "errors": errors(found, expected)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--classes", type=int, default=2**20)
    parser.add_argument("--output", type=Path, help="JSON file for the figures")
    args = parser.parse_args()
    # Without it, the dense head's float16 softmax sums in float16, and is far off.
    os.environ["MXNET_SAFE_ACCUMULATION"] = "1"
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", "--id=0"]
    results = {
        "card": subprocess.check_output(query, text=True).strip(),
        "mxnet": mx.__version__,
        "batch": BATCH,
        "classes": args.classes,
        "rows": [],
    }

    def add(name: str, row: dict) -> None:
        results["rows"].append({"head": name, **row})
        print(results["rows"][-1], flush=True)
        if args.output:
            args.output.write_text(json.dumps(results, indent=1) + "\n")

    weight = make_head(args.classes, [GPU]).get_weight()
    expected = exact_step(*inputs(BATCH, args.classes), weight)
    for dtype in ("float16", "float32"):
        add(f"three bare products, {dtype}", bare_products(args.classes, dtype))
    for name, options in HEADS.items():
        add(name, sharded_head(weight, expected, options))
    add("dense Gluon head, float16", dense_head(weight, expected))


if __name__ == "__main__":
    main()
