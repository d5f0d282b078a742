"""What both frameworks' tests of `gradient_samples` share."""

import numpy as np
import torch

from mpsoftmax.core.sharded_call import ShardedCall
from tests.reference import Problem, dense_logits

# `bias_of` stays below this by many deviations, where a dozen or more elements vary.
UNBIASED_BELOW = 2.0


def on_host(array):
    return np.asarray(array.asnumpy() if hasattr(array, "asnumpy") else array.tolist(), np.int64)


def record_draws(assign):
    """Returns a list, which gets each call's draws as `reference.drawn_instead` takes them."""
    calls, scan = [], ShardedCall.scan

    def recording(call):
        reports, centers = scan(call), call.settings.options.sub_centers
        passes = [forward for forward in call.forwards if forward.draws is not None]
        found = [(f.classes, on_host(f.draws.rows) // centers + f.classes.start) for f in passes]
        calls.append(found or None)
        return reports

    assign(ShardedCall, "scan", recording)
    # A CUDA graph would replay the scan without calling it.
    assign("mpsoftmax.torch.step.graphs.LAUNCH_BOUND", 0)
    return calls


def crowded_problem(classes, batch=8, width=16, seed=0):
    """Each row has a few hard negatives of unequal weight, which lie side by side with its label.

    They are 1, 16, 32 and 33 from it, so that they share a tile, and groups of any engine.
    """
    rng = np.random.default_rng(seed)
    weight, x = rng.normal(size=(classes, width)), rng.normal(size=(batch, width))
    y = np.arange(batch) * 2 + 128 * rng.integers(classes // 128, size=batch)
    for gap, noise in {0: 0.6, 1: 0.5, 16: 0.4, 32: 0.5, 33: 0.5}.items():
        weight[y + gap] = x + noise * rng.normal(size=x.shape)
    upstream = rng.normal(size=batch)
    return Problem(x.astype("f4"), y, weight.astype("f4"), None, upstream.astype("f4"))


def bias_of(estimates, exact):
    """The mean's squared error, over what the estimates' spread explains. Without bias, near 1."""
    errors = np.asarray(estimates, np.float64) - exact
    return np.square(errors.mean(0)).sum() / (errors.var(0, ddof=1).sum() / len(errors))


def bias_of_draws(calls, problem, **options):
    """`bias_of` each class's weight in the draws, against its probability among the others."""
    x, weight = (torch.tensor(a).double() for a in (problem.x, problem.weight))
    logits, y, _ = dense_logits(x, torch.tensor(problem.y), weight, **options)
    softmax = logits.scatter(1, y[:, None], -np.inf).softmax(1).numpy()
    estimates = np.zeros((len(calls), *softmax.shape))
    for estimate, drawn in zip(estimates, calls):
        for classes, picks in drawn:
            share = softmax[:, classes].sum(1, keepdims=True) / picks.shape[1]
            np.add.at(estimate, (np.arange(len(picks))[:, None], picks), share)
    return bias_of(estimates, softmax)
