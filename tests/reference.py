"""The dense float64 model. It shares no code with the package, and autograd differentiates it."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from mpsoftmax import AdaFace, ArcFace, CombinedMargin, CosFace

TOLERANCE = 1e-4

# Head options, by test id.
SETTINGS = {
    "arcface": {"margin": ArcFace()},
    "easy": {"margin": ArcFace(0.3, 32, easy_margin=True)},
    "cosface": {"margin": CosFace()},
    "combined": {"margin": CombinedMargin(1.1, 0.3, 0.2)},
    "adaface": {"margin": AdaFace(h=3.0)},
    "scale-100": {"margin": ArcFace(scale=100)},
    "caller-normalised": {"margin": ArcFace(), "normalize_embeddings": False},
    "plain": {},
    "bias": {"bias": True},
    "bias-smoothed-ignored": {"bias": True, "label_smoothing": 0.1, "ignore_index": -100},
    "arcface-smoothed-ignored": {"margin": ArcFace(), "label_smoothing": 0.2, "ignore_index": 1},
}


class Problem(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    bias: np.ndarray | None
    upstream: np.ndarray


class Outcome(NamedTuple):
    losses: np.ndarray
    x: np.ndarray
    weight: np.ndarray
    bias: np.ndarray | None


def make_problem(batch, classes, width, seed=0, **options):
    """Rows range from near their class to opposite it, and the first and last class occur."""
    rng = np.random.default_rng(seed)
    weight = rng.normal(0, 0.3, (classes, width))
    y = rng.integers(classes, size=batch)
    y[:3] = [classes - 1, 0, classes - 1][:batch]
    x = rng.normal(size=(batch, width)) + rng.choice([-9, 0, 0, 2], (batch, 1)) * weight[y]
    if not options.get("normalize_embeddings", True):
        x /= np.linalg.norm(x, axis=1, keepdims=True)
    if options.get("ignore_index") is not None:
        y[3::4] = options["ignore_index"]
    bias = rng.normal(size=classes).astype(np.float32) if options.get("bias") else None
    upstream = rng.uniform(0.2, 1.5, batch)
    return Problem(
        x.astype("float32"), y, weight.astype("float32"), bias, upstream.astype("float32")
    )


def error(actual, expected):
    actual, expected = (
        np.asarray(a.detach().double().cpu() if isinstance(a, torch.Tensor) else a, np.float64)
        for a in (actual, expected)
    )
    assert actual.shape == expected.shape
    assert np.linalg.norm(expected) > 0
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_close(actual, expected, tolerance=TOLERANCE):
    if isinstance(expected, Outcome):
        errors = {
            name: error(ours, theirs)
            for name, ours, theirs in zip(Outcome._fields, actual, expected)
            if theirs is not None
        }
        assert all(value < tolerance for value in errors.values()), errors
    else:
        assert error(actual, expected) < tolerance


def adaface_statistics(x, before=(20.0, 100.0)):
    lengths = np.linalg.norm(np.asarray(x, np.float64), axis=1).clip(1e-3, 100)
    return 0.99 * before[0] + 0.01 * lengths.mean(), 0.99 * before[1] + 0.01 * lengths.std(ddof=1)


def with_margin(cosine, margin, x=None, statistics=None):
    theta = torch.acos(cosine)
    if isinstance(margin, CosFace):
        return cosine - margin.margin
    if isinstance(margin, ArcFace):
        m = margin.margin
        if margin.easy_margin:
            return torch.where(theta < math.pi / 2, torch.cos(theta + m), cosine)
        return torch.where(theta + m < math.pi, torch.cos(theta + m), cosine - m * math.sin(m))
    if isinstance(margin, CombinedMargin):
        angle, gap = margin.m1 * theta + margin.m2, math.pi - (math.pi - margin.m2) / margin.m1
        return torch.where(angle < math.pi, angle.cos(), cosine - gap * math.sin(gap)) - margin.m3
    mean, std = statistics or adaface_statistics(x.detach().cpu().numpy())
    lengths = x.detach().norm(dim=1).clamp(1e-3, 100)
    quality = (margin.h * (lengths - mean) / (std + 1e-3)).clamp(-1, 1)
    angle = (theta - margin.margin * quality).clamp(1e-3, math.pi - 1e-3)
    return angle.cos() - margin.margin * (1 + quality)


def dense_losses(
    x, y, weight, bias=None, *, margin=None, normalize_embeddings=True, ignore_index=None,
    label_smoothing=0.0, rows=None, statistics=None,
):  # fmt: skip
    """Per-sample losses from torch tensors. `rows` restricts the softmax to those classes."""
    ignored = y == ignore_index if ignore_index is not None else torch.zeros_like(y, dtype=bool)
    if rows is not None:
        rows = torch.as_tensor(np.sort(rows), device=y.device)
        weight, bias, y = (
            weight[rows],
            bias if bias is None else bias[rows],
            torch.searchsorted(rows, y),
        )
    y = y.masked_fill(ignored, 0)
    if margin is None:
        logits = functional.linear(x, weight, bias).to(weight.dtype)
    else:
        unit = functional.normalize(x) if normalize_embeddings else x
        cosines = (unit @ functional.normalize(weight).T).to(weight.dtype)
        target = with_margin(cosines.gather(1, y[:, None])[:, 0], margin, x, statistics)
        logits = margin.scale * cosines.scatter(1, y[:, None], target[:, None].to(weight.dtype))
    y = y.masked_fill(ignored, -100)
    return functional.cross_entropy(logits, y, reduction="none", label_smoothing=label_smoothing)


def dense(problem, *, dtype=torch.float64, device="cpu", **options):
    """The losses, and the gradients of their sum weighted by `problem.upstream`."""
    options.pop("bias", None)
    x, weight, bias = (
        None if a is None else torch.tensor(a, dtype=dtype, device=device, requires_grad=True)
        for a in (problem.x, problem.weight, problem.bias)
    )
    losses = dense_losses(x, torch.tensor(problem.y, device=device), weight, bias, **options)
    losses.backward(torch.tensor(problem.upstream, dtype=dtype, device=device))
    results = (losses.detach(), x.grad, weight.grad, None if bias is None else bias.grad)
    return Outcome(*(None if a is None else a.cpu().numpy() for a in results))
