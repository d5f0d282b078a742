"""Problems for `predict(exclude=...)` and `label_rank`, with their dense float64 answers."""

from typing import NamedTuple

import numpy as np
import torch

from tests.reference import MORE_SETTINGS, SETTINGS, Problem, dense_logits, make_problem

RANKED = {
    name: (SETTINGS | MORE_SETTINGS)[name] for name in ("plain", "arcface", "capped", "centers")
}


class Ranked(NamedTuple):
    problem: Problem
    exclude: np.ndarray
    logits: np.ndarray  # with -inf where excluded
    ranks: np.ndarray
    ranks_among_all: np.ndarray

    def check_best(self, classes, scores, rows=slice(None)):
        logits = self.logits[rows]
        best = np.argsort(-logits)[:, : classes.shape[1]]
        expected = np.take_along_axis(logits, best, 1)
        np.testing.assert_array_equal(classes, np.where(expected > -np.inf, best, -1))
        np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=1e-4)


def ranked(batch, classes, **options):
    """Each row excludes its best class and random ones, and the first also its label."""
    problem, rng = make_problem(batch, classes, 16, **options), np.random.default_rng(classes)
    x, y, weight, bias = (a if a is None else torch.tensor(a) for a in problem[:4])
    wide = (x.double(), y, weight.double(), bias.double() if options.pop("bias", False) else None)
    logits, y, ignored = (a.numpy() for a in dense_logits(*wide, **options))
    exclude = np.where(rng.random((batch, 9)) < 0.7, rng.integers(classes, size=(batch, 9)), -1)
    exclude[:, 3], exclude[0, 5] = logits.argmax(1), y[0]
    allowed = np.where((exclude[:, :, None] == np.arange(classes)).any(1), -np.inf, logits)
    targets = np.take_along_axis(logits, y[:, None], 1)
    ranks = [np.where(ignored, classes, (z > targets).sum(1)) for z in (allowed, logits)]
    return Ranked(problem, exclude, allowed, *ranks)
