"""The cases to check, and their dense float64 results."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mpsoftmax import ArcFace

WIDTH = 64
# Head options, by the name in the report.
CASES: dict[str, dict[str, Any]] = {
    "ArcFace": {"margin": ArcFace()},
    "ArcFace, memory_budget=0": {"margin": ArcFace(), "memory_budget": 0},
    "ArcFace, scale 128": {"margin": ArcFace(scale=128)},
    "plain logits": {},
}
# The mean gradient of so many steps with draws is within a few hundredths of the exact one.
DRAWN_STEPS = 4
DRAWS: dict[str, Any] = {"margin": ArcFace(scale=32), "gradient_samples": 256, "seed": 0}
DRAWS_NAME = f"Draws, mean of {DRAWN_STEPS} steps"


class Problem(NamedTuple):
    x: np.ndarray
    labels: np.ndarray
    weight: np.ndarray


class Step(NamedTuple):
    """Each row's loss, and the gradients of their sum."""

    losses: np.ndarray
    x_gradient: np.ndarray
    weight_gradient: np.ndarray


def make_problem(devices: int) -> Problem:
    """Neither the rows nor the classes divide evenly, and labels repeat."""
    generator, rows, classes = np.random.default_rng(0), 16 * devices + 1, 2000 * devices + 1
    labels = generator.integers(classes, size=rows)
    labels[:4] = [0, 0, classes - 1, classes - 1]
    x, weight = (generator.standard_normal((n, WIDTH), np.float32) for n in (rows, classes))
    return Problem(x, labels, weight * np.float32(0.1))


def dense_step(
    x: np.ndarray, labels: np.ndarray, weight: np.ndarray, margin: ArcFace | None
) -> Step:
    a, b, targets = x.astype(np.float64), weight.astype(np.float64), (np.arange(len(x)), labels)
    if margin is not None:
        lengths = [np.linalg.norm(array, axis=1, keepdims=True) for array in (a, b)]
        a, b = a / lengths[0], b / lengths[1]
    logits = a @ b.T
    if margin is not None:
        angle, m = np.arccos(logits[targets]), margin.margin
        applies = angle + m < math.pi
        logits[targets] = np.where(applies, np.cos(angle + m), np.cos(angle) - m * math.sin(m))
        logits *= margin.scale
    logits -= logits.max(1, keepdims=True)
    gradient = np.exp(logits)
    totals = gradient.sum(1)
    gradient /= totals[:, None]
    gradient[targets] -= 1
    losses = np.log(totals) - logits[targets]
    if margin is None:
        return Step(losses, gradient @ b, gradient.T @ a)
    gradient[targets] *= np.where(applies, np.sin(angle + m) / np.sin(angle), 1)
    for_x, for_weight = (
        margin.scale * (g - unit * (g * unit).sum(1, keepdims=True)) / length
        for g, unit, length in zip((gradient @ b, gradient.T @ a), (a, b), lengths)
    )
    return Step(losses, for_x, for_weight)


def mean_step(step: Callable[[], Step]) -> Step:
    return Step(*(np.mean(parts, 0) for parts in zip(*(step() for _ in range(DRAWN_STEPS)))))


def errors(found: Step, problem: Problem, options: dict[str, Any]) -> list[float]:
    expected = dense_step(*problem, options.get("margin"))
    return [relative_error(a, b) for a, b in zip(found, expected)]


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
