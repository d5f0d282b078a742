"""`linear_cross_entropy` beside PyTorch's function of that name, on one CPU core in float32.

    python -m benchmarks.vocabulary_cpu

PyTorch has had the function since 2.13. Each contender runs in a process of its own.
"""

import json
import multiprocessing
import resource
import statistics
import time
from functools import partial

import torch
from torch.nn import functional

from benchmarks.exact import exact
from benchmarks.timing import relative_error
from mpsoftmax.torch import linear_cross_entropy

BATCH, WIDTH, CLASSES, STEPS = 2048, 512, 32_768, 3
CONTENDERS = {
    "mpsoftmax": linear_cross_entropy,
    "mpsoftmax, 64 draws": partial(linear_cross_entropy, gradient_samples=64),
    "PyTorch": functional.linear_cross_entropy,
    "PyTorch in chunks": partial(
        functional.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions()
    ),
}


def peak_gib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure(name: str) -> dict:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    x, labels = torch.randn(BATCH, WIDTH).requires_grad_(), torch.randint(CLASSES, (BATCH,))
    weight = torch.randn(CLASSES, WIDTH).mul_(3 / WIDTH**0.5).requires_grad_()
    before, times = peak_gib() + (x.nbytes + weight.nbytes) / 2**30, []
    for _ in range(STEPS):
        x.grad = weight.grad = None
        started = time.process_time()
        loss = CONTENDERS[name](x, weight, labels)
        loss.backward()
        times.append(time.process_time() - started)
    row = {"seconds": round(statistics.median(times), 2), "gib": round(peak_gib() - before, 2)}
    found, expected = (loss.detach(), x.grad, weight.grad), exact(x, labels, weight, margin=False)
    errors = list(map(relative_error, found, expected))
    # One drawn gradient is an estimate, whose error is about one over the root of its draws.
    if not (errors[0] < 1e-4 and all(e < (1 / 8 if "draws" in name else 1e-4) for e in errors)):
        raise ValueError(f"wrong result: errors {errors}")
    return {"contender": name, **row, "errors": errors}


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for row in pool.imap(measure, CONTENDERS):
            print(json.dumps(row), flush=True)
