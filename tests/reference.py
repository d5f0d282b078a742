"""The dense float64 model. It shares no code with the package, and autograd differentiates it."""

import math
from typing import NamedTuple

import numpy as np
import torch
from hypothesis import strategies as st
from torch.nn import functional

from mpsoftmax import AdaFace, ArcFace, CombinedMargin, CosFace, CurricularFace, MagFace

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
# Options that make the other classes' logits more than a product, and margins that came with them.
MORE_SETTINGS = {
    "magface": {"margin": MagFace((3, 9), regularizer=5), "label_smoothing": 0.1},
    "curricular": {"margin": CurricularFace(), "ignore_index": -100},
    "filtered": {"margin": CosFace(), "interclass_threshold": 0.3},
    "capped": {"softcap": 2.0, "bias": True, "ignore_index": 1},
    "centers": {"margin": ArcFace(), "sub_centers": 3},
    "centers-filtered": {"margin": AdaFace(), "sub_centers": 2, "interclass_threshold": 0.4},
    "centers-curricular": {"margin": CurricularFace(0.3, 30), "sub_centers": 5},
}


@st.composite
def combinations(draw):
    """Head options that may go together."""
    margins = [None, ArcFace(), CosFace(), CombinedMargin(1.1, 0.3, 0.2), AdaFace(h=3.0)]
    margin = draw(st.sampled_from([*margins, MagFace((2, 9)), CurricularFace()]))
    options = {"margin": margin}
    if margin is None:
        options |= {"bias": draw(st.booleans()), "softcap": draw(st.sampled_from([1.5, 30, 1e4]))}
    else:
        options["sub_centers"] = draw(st.integers(1, 8))
    if margin is not None and not isinstance(margin, CurricularFace):
        options["interclass_threshold"] = draw(st.sampled_from([None, 0.2, 0.4]))
    if not isinstance(margin, AdaFace):
        options["ignore_index"] = draw(st.sampled_from([None, -100]))
    return options


def own_loss(target, others):
    """It weighs the two scores differently, and works in both frameworks."""
    return (others / 16).tanh() * (target / 8).cos() + target * 0.1


def loss_of_several(targets, others):
    """`own_loss` for (B, K) targets, each of which counts differently."""
    return sum(own_loss(targets[:, k], others) * (k + 1) for k in range(targets.shape[1]))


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
    centers = options.get("sub_centers", 1)
    weight = rng.normal(0, 0.3, (classes, width) if centers == 1 else (classes, centers, width))
    y = rng.integers(classes, size=batch)
    y[:3] = [classes - 1, 0, classes - 1][:batch]
    own = weight[y] if centers == 1 else weight[y, np.arange(batch) % centers]
    x = rng.normal(size=(batch, width)) + rng.choice([-9, 0, 0, 2], (batch, 1)) * own
    if not options.get("normalize_embeddings", True):
        x /= np.linalg.norm(x, axis=1, keepdims=True)
    if options.get("ignore_index") is not None:
        y[3::4] = options["ignore_index"]
    bias = rng.normal(size=classes).astype(np.float32) if options.get("bias") else None
    upstream = rng.uniform(0.2, 1.5, batch)
    return Problem(
        x.astype("float32"), y, weight.astype("float32"), bias, upstream.astype("float32")
    )


def with_labels(problem, count, ignore_index=None, **_):
    """So many labels a row. Some repeat, and with `ignore_index` some are padding."""
    rng = np.random.default_rng(count)
    y = rng.integers(len(problem.weight), size=(len(problem.y), count))
    y[:, 0] = problem.y
    y[::3, -1] = y[::3, 0]
    if ignore_index is not None:
        y[rng.random(y.shape) < 0.3] = ignore_index
    return problem._replace(y=y)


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


def magface_parts(x, margin):
    """Each row's margin and regulariser."""
    (low, high), (least, most) = margin.lengths, margin.margins
    a = x.norm(dim=1).clamp(low, high)
    return least + (most - least) * (a - low) / (high - low), a / high**2 + 1 / a


def with_margin(cosine, margin, x=None, statistics=None):
    theta = torch.acos(cosine)
    if isinstance(margin, CosFace):
        return cosine - margin.margin
    if isinstance(margin, MagFace):
        m = magface_parts(x, margin)[0]
        return torch.where(cosine > 0, torch.cos(theta + m), cosine)
    if isinstance(margin, ArcFace | CurricularFace):
        m = margin.margin
        if getattr(margin, "easy_margin", False):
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


def dense_logits(
    x, y, weight, bias=None, *, margin=None, normalize_embeddings=True, ignore_index=None,
    rows=None, softcap=None, sub_centers=1,
):  # fmt: skip
    """The logits without margin or filter, each label's column, and a mask of ignored rows.

    `rows` restricts them to those classes.
    """
    ignored = y == ignore_index if ignore_index is not None else torch.zeros_like(y, dtype=bool)
    if rows is not None:
        rows = torch.as_tensor(np.sort(rows), device=y.device)
        weight, bias = weight[rows], bias if bias is None else bias[rows]
        y = torch.searchsorted(rows, y)
    if margin is None:
        logits = functional.linear(x, weight, bias).to(weight.dtype)
        logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    else:
        unit = functional.normalize(x) if normalize_embeddings else x
        cosines = (unit @ functional.normalize(weight.flatten(0, -2)).T).to(weight.dtype)
        logits = margin.scale * cosines.unflatten(1, (-1, sub_centers)).amax(2)
    return logits, y.masked_fill(ignored, 0), ignored


def log_weights(y, weight, shards, rows=None, margin=None, ignore_index=None, **_):
    """Without a margin, the drawn `rows` of each equal shard stand for all that no label names."""
    if rows is None or margin is not None:
        return weight.new_zeros(())
    classes, rows = np.arange(len(weight)), np.sort(rows)
    free = ~np.isin(classes, [label for label in y.flatten().tolist() if label != ignore_index])
    shard = classes * shards // len(weight)
    pool, drawn = (np.bincount(shard[some], free[some], shards) for some in (classes, rows))
    return weight.new_tensor(np.where(free, (pool / drawn.clip(1))[shard], 1)[rows]).log()


def drawn_instead(rest, drawn):
    """Zeros, whose gradient turns that of `rest.logsumexp(1)` into its estimate from draws.

    `drawn` has each shard's range of classes, and the (B, k) that it drew.
    """
    if drawn is None:
        return 0
    change = -(softmax := rest.detach().softmax(1))
    for classes, picks in drawn:
        share = softmax[:, classes].sum(1, keepdim=True) / picks.shape[1]
        change.scatter_add_(
            1, torch.as_tensor(picks, device=rest.device), share.expand(picks.shape)
        )
    finite = rest.masked_fill(rest == -math.inf, 0)
    return (change * (finite - finite.detach())).sum(1)


def dense_scores(
    x, y, *weights, interclass_threshold=None, label_smoothing=0, shards=1, drawn=None, **options
):
    """`head.scores` as three tensors, with the documented values for ignored labels and rows."""
    offsets = log_weights(y, weights[0], shards, **options)
    logits, columns, ignored = dense_logits(x, y.reshape(len(x), -1), *weights, **options)
    named = torch.zeros_like(logits).scatter_add_(1, columns, (~ignored).to(logits.dtype)) > 0
    target = logits.gather(1, columns).masked_fill(ignored, 0).reshape(y.shape)
    rest, ignored = logits.masked_fill(named, -math.inf), ignored.all(1)
    highest = rest.amax(1).detach()
    if interclass_threshold is not None:
        rest = rest.masked_fill(rest / options["margin"].scale > interclass_threshold, 0)
    others = (rest + offsets).logsumexp(1) + drawn_instead(rest, drawn)
    return [target, others.masked_fill(ignored, -1e30), highest.masked_fill(ignored, 0)]


def dense_losses(
    x, y, *weights, label_smoothing=0.0, statistics=None, interclass_threshold=None, shards=1,
    drawn=None, **options
):  # fmt: skip
    """Per-sample losses from torch tensors. `statistics` are a margin's, after this batch."""
    offsets = log_weights(y, weights[0], shards, **options)
    logits, y, ignored = dense_logits(x, y, *weights, **options)
    if (margin := options.get("margin")) is not None:
        cosines = logits / margin.scale
        own = cosines.gather(1, y[:, None])[:, 0]
        if interclass_threshold is not None:
            cosines = cosines.masked_fill(cosines > interclass_threshold, 0)
        if isinstance(margin, CurricularFace):
            (t,) = statistics or (0.01 * own[~ignored].mean().detach(),)
            hard = cosines > torch.cos(own.acos() + margin.margin)[:, None]
            cosines = torch.where(hard, cosines * (t + cosines), cosines)
        target = with_margin(own, margin, x, statistics)
        logits = margin.scale * cosines.scatter(1, y[:, None], target[:, None].to(logits.dtype))
    rest = logits.scatter(1, y[:, None], -math.inf)
    miss = (rest.logsumexp(1) - logits.logsumexp(1)).detach().exp() * ~ignored
    y = y.masked_fill(ignored, -100)
    losses = functional.cross_entropy(logits, y, reduction="none", label_smoothing=label_smoothing)
    losses = losses + ((logits + offsets).logsumexp(1) - logits.logsumexp(1)) * ~ignored
    losses = losses + miss * drawn_instead(rest, drawn)
    if isinstance(margin, MagFace):
        losses = losses + margin.regularizer * magface_parts(x, margin)[1] * ~ignored
    return losses


def dense(problem, *, dtype=torch.float64, device="cpu", loss=None, **options):
    """The losses, and the gradients of their sum weighted by `problem.upstream`.

    `loss` is a function of the scores `target` and `others`, to use instead of the head's own.
    """
    options.pop("bias", None)
    x, weight, bias = (
        None if a is None else torch.tensor(a, dtype=dtype, device=device, requires_grad=True)
        for a in (problem.x, problem.weight, problem.bias)
    )
    arrays = (x, torch.tensor(problem.y, device=device), weight, bias)
    losses = (
        loss(*dense_scores(*arrays, **options)[:2]) if loss else dense_losses(*arrays, **options)
    )
    losses.backward(torch.tensor(problem.upstream, dtype=dtype, device=device))
    results = (losses.detach(), x.grad, weight.grad, None if bias is None else bias.grad)
    return Outcome(*(None if a is None else a.cpu().numpy() for a in results))
