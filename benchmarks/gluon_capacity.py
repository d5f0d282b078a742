"""One sampled SGD step of a Gluon head with more than 2^32 elements, on stock MXNet.

    python -m benchmarks.gluon_capacity        # needs about 18 GB of free memory
    python -m benchmarks.gluon_capacity --classes 100000 --array-limit 25000000    # a rehearsal

Every sampled row is compared with a float64 step, and every other row must keep its checksum.
"""

import argparse
import json
import resource
import sys
import time

import numpy as np
import psutil

from mpsoftmax import ShardedSoftmaxHead, ShardedTrainer
from mpsoftmax.gluon import store
from mpsoftmax.gluon.compat import mx

BATCH, LAST_ROWS, CHUNK_ROWS, TOLERANCE = 64, 16, 2**14, 1e-4
# So large that even a negative's change is far above float32's rounding of its weights.
RATE = 1000.0


def read(head, wanted):
    """A checksum of every row, and the `wanted` rows, read by plain slices."""
    checksums, rows, first = [], [], 0
    for piece in head.collect_params().values():
        for start in range(0, piece.shape[0], CHUNK_ROWS):
            chunk = piece.data()[start : start + CHUNK_ROWS].asnumpy()
            checksums.append(chunk.view(np.uint32).sum(axis=1, dtype=np.uint32))
            rows.append(chunk[wanted[(wanted >= first) & (wanted < first + len(chunk))] - first])
            first += len(chunk)
    return np.concatenate(checksums), np.concatenate(rows)


def sampled_classes(head):
    head._store.collect_passes()
    samples = [
        h.queue.sampled_rows(h.shard)[0] + h.shard.classes.start for h in head._store.holders
    ]
    return np.unique(np.concatenate(samples))


def dense_step(x, targets, rows):
    """The float64 losses and the rows' changes, for a softmax over `rows` alone."""
    x = x.astype(np.float64)
    probabilities = np.exp(x @ rows.T)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    losses = -np.log(probabilities[np.arange(BATCH), targets])
    probabilities[np.arange(BATCH), targets] -= 1
    return losses, probabilities.T @ (x * (-RATE / BATCH))


def measure(classes, width, sample_rate):
    rng = np.random.default_rng(0)
    x = rng.normal(0, 4, (BATCH, width)).astype(np.float32)
    labels = rng.integers(classes, size=BATCH)
    labels[:LAST_ROWS] = np.arange(classes - LAST_ROWS, classes)
    head = ShardedSoftmaxHead(classes, width, sample_rate=sample_rate, seed=0)
    head.initialize()
    trainer = ShardedTrainer(head, "sgd", {"learning_rate": RATE})

    mx.nd.waitall()
    began = time.perf_counter()
    with mx.autograd.record():
        losses = head(mx.nd.array(x), mx.nd.array(labels, dtype="int64"))
    losses.backward()
    sample = sampled_classes(head)
    mx.nd.waitall()
    seconds = time.perf_counter() - began
    old_checksums, before = read(head, sample)
    began = time.perf_counter()
    trainer.step(BATCH)
    mx.nd.waitall()
    seconds += time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    checksums, after = read(head, sample)

    expected_losses, expected = dense_step(x, np.searchsorted(sample, labels), before)
    after -= before
    sizes = np.sqrt(np.einsum("ij,ij->i", expected, expected))
    expected -= after
    errors = np.sqrt(np.einsum("ij,ij->i", expected, expected)) / sizes
    changed = np.flatnonzero(checksums != old_checksums)
    return {
        "mxnet": mx.__version__,
        "large_tensor_build": mx.runtime.Features().is_enabled("INT64_TENSOR_SIZE"),
        "elements": classes * width,
        "arrays": len(head.collect_params().keys()),
        "sampled_rows": len(sample),
        "step_seconds": round(seconds, 2),
        "weight_gib": round(classes * width * 4 / 2**30, 2),
        "peak_gib": round(peak, 2),
        "loss_error": float(np.max(abs(losses.asnumpy() / expected_losses - 1))),
        "worst_row_error": float(errors.max()),
        "last_rows_error": float(errors[-LAST_ROWS:].max()),
        "other_rows_changed": len(np.setdiff1d(changed, sample)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--classes", type=int, default=8_400_000)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--sample-rate", type=float, default=0.005)
    parser.add_argument("--array-limit", type=int, default=store.ARRAY_LIMIT)
    args = parser.parse_args()
    needed, free = args.classes * args.width * 4 + 2**30, psutil.virtual_memory().available
    if free < needed:
        sys.exit(f"this needs {needed / 1e9:.1f} GB of free memory, and there are {free / 1e9:.1f}")
    store.ARRAY_LIMIT = args.array_limit
    result = measure(args.classes, args.width, args.sample_rate)
    print(json.dumps(result))
    exact = result["loss_error"] < TOLERANCE and result["worst_row_error"] < TOLERANCE
    if not exact or result["other_rows_changed"]:
        sys.exit("the step differs from the dense one")


if __name__ == "__main__":
    main()
